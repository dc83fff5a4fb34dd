// A projection of more tokens than project.cu takes, with the bias, activation, gate and residual after it. It reads
// all the parts of the weights in one launch, where cuBLAS needs one for each.
//
// A block computes up to 128 outputs of up to 128 tokens. The weights are on wgmma's 64-row side, a warpgroup to each
// 64 outputs, and a gate's and its scaled outputs' sums lie in the same threads. One thread of a further warp fetches
// with TMA. It starts on the weights before the kernel ahead has ended.
//
// Shared memory holds the ring's barriers, and then its stages: 64 inputs of the block's weights, of their scaled
// twins, and of the tokens. In the end the sums pass through the same memory, so that they are stored in whole pieces.
#include <algorithm>

#include "layers/row.cuh"
#include "layers/weight_boxes.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/pipeline.cuh"

namespace ds_ops {

constexpr int kGroupThreads = 4 * kWarp, kGroupRows = 64, kGroups = 2;  // the warpgroups that multiply
constexpr int kMostTokens = 128;  // of a block: a gate's sums for more would not fit the registers
constexpr int kThreads = kGroups * kGroupThreads + kWarp;
constexpr int kRowUnit = 8;      // the rows that TMA swizzles together
constexpr int kMostStages = 24;  // what the smallest stages need to keep the memory busy
constexpr int kSumPadding = 4;   // floats after a token's sums, against bank conflicts

struct Plan {
  CUtensorMap tokens, weights[kMostWeightParts];  // a gated projection has one part, whose scaled weights come second
  PartBlocks tiles;
  int rows, tile_tokens;  // a block's outputs and tokens, and the rows of its boxes
  int token_tiles, stages;
};

template <int kTokens, bool kGated>
class Block {
 public:
  static constexpr int kMatrices = 1 + kGated;
  __host__ __device__ static int stage_bytes(int rows) { return (kMatrices * rows + kTokens) * kRowBytes; }

  __device__ Block(const ProjectParams& p, const Plan& plan, char* memory)
      : p_(p),
        plan_(plan),
        ring_(*reinterpret_cast<Ring<kMostStages>*>(memory)),
        stages_(memory + kBarrierBytes),
        own_(plan.tiles.find(p, blockIdx.x / plan.token_tiles)),
        outputs_(own_.index, plan.rows, own_.part.outputs),
        tokens_(blockIdx.x % plan.token_tiles, plan.tile_tokens, p.tokens),
        chunks_(ceil_div(p.inputs, kChunk)) {}

  __device__ void run() {
    const int groups = ceil_div(plan_.rows, kGroupRows), group = warp() / (kGroupThreads / kWarp);
    if (threadIdx.x < plan_.stages) {
      ring_.full[threadIdx.x].init(1), ring_.empty[threadIdx.x].init(groups * kGroupThreads / kWarp);
      ptx::fence_async_proxy();
    }
    __syncthreads();
    float sums[kMatrices][kTokens / 2];
    if (group < groups) multiply(group, sums);
    if (threadIdx.x == kGroups * kGroupThreads) fetch();
    __syncwarp();
    __syncthreads();
    if (group < groups) pass_on(group, sums);
    ptx::wait_for_earlier_kernels();
    __syncthreads();
    store();
  }

 private:
  // Matrix number kMatrices is the tokens.
  __device__ char* matrix(int stage, int number) const {
    return stages_ + stage * stage_bytes(plan_.rows) + number * plan_.rows * kRowBytes;
  }

  __device__ float* sums_of(int number, int token) const {
    return reinterpret_cast<float*>(stages_) + (number * kTokens + token) * (plan_.rows + kSumPadding);
  }

  __device__ void fetch_weights(int stage, int chunk) const {
    ring_.full[stage].arrive_with_bytes((kMatrices * plan_.rows + plan_.tile_tokens) * kRowBytes);
#pragma unroll
    for (int i = 0; i < kMatrices; ++i) {
      ptx::load_box(matrix(stage, i), plan_.weights[own_.number + i], ring_.full[stage], chunk * kChunk,
                    outputs_.box());
    }
  }

  __device__ void fetch_tokens(int stage, int chunk) const {
    ptx::load_box(matrix(stage, kMatrices), plan_.tokens, ring_.full[stage], chunk * kChunk, tokens_.box());
  }

  __device__ void fetch() const {
    ptx::prefetch_tensor_map(plan_.tokens);
    const int first_lap = min(plan_.stages, chunks_);
    for (int chunk = 0; chunk < first_lap; ++chunk) fetch_weights(chunk, chunk);
    ptx::wait_for_earlier_kernels();
    for (int chunk = 0; chunk < first_lap; ++chunk) fetch_tokens(chunk, chunk);
    Cursor at{0, 1};
    for (int chunk = first_lap; chunk < chunks_; ++chunk, at.advance(plan_.stages)) {
      ring_.wait_until_empty(at);
      fetch_weights(at.stage, chunk), fetch_tokens(at.stage, chunk);
    }
  }

  // Rows past the block's outputs or tokens read whatever follows in shared memory, and their sums are dropped.
  __device__ void multiply(int group, float (&sums)[kMatrices][kTokens / 2]) const {
    Cursor at;
#pragma unroll 1
    for (int chunk = 0, previous = 0; chunk < chunks_; ++chunk, previous = at.stage, at.advance(plan_.stages)) {
      const ptx::SharedOperand tokens(matrix(at.stage, kMatrices), 0);
      ring_.wait_until_full(at);
      ptx::begin_products();
#pragma unroll
      for (int offset = 0; offset < kRowBytes; offset += kMmaDepth * sizeof(Element)) {
#pragma unroll
        for (int i = 0; i < kMatrices; ++i) {
          const ptx::SharedOperand weights(matrix(at.stage, i) + group * kGroupRows * kRowBytes, 0);
          ptx::wgmma<Element>(sums[i], weights.descriptor(offset), tokens.descriptor(offset), chunk || offset);
        }
      }
      ptx::commit_products();
      ptx::wait_for_products<1>();
      if (chunk && lane() == 0) ring_.empty[previous].arrive();
    }
    ptx::wait_for_products<0>();
#pragma unroll
    for (auto& each : sums) ptx::pin(each);
  }

  __device__ void pass_on(int group, const float (&sums)[kMatrices][kTokens / 2]) const {
    const int first_row = threadIdx.x / kWarp * 16 + lane() / 4;
#pragma unroll
    for (int i = 0; i < kMatrices * kTokens / 2; ++i) {
      const int number = i / (kTokens / 2), own = i % (kTokens / 2), row = first_row + own / 2 % 2 * 8;
      float* const of_token = sums_of(number, own / 4 * 8 + lane() % 4 * 2 + own % 2);
      if (outputs_.shared <= row && row < plan_.rows) of_token[row - outputs_.shared] = sums[number][own];
    }
  }

  __device__ void store() const {
    using Piece = RowPiece<false>;
    const WeightPart& part = own_.part;
    const int pieces = plan_.rows / kPiece, tokens = plan_.tile_tokens - tokens_.shared;
    const auto plus = [](float x, float y) { return x + y; };
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < tokens * pieces; index += kThreads) {
      const int token = index / pieces, row = index % pieces * kPiece, start = outputs_.first + row;
      if (start >= part.outputs) continue;
      Piece results[kMatrices];
#pragma unroll
      for (int i = 0; i < kMatrices; ++i) {
        memcpy(results[i].values, __builtin_assume_aligned(sums_of(i, tokens_.shared + token) + row, 16),
               sizeof(Piece));
        const auto* bias = static_cast<const Element*>(i ? part.scaled_bias : part.bias);
        if (bias) results[i].update(Piece::load(bias, start, part.outputs), plus);
      }
      if (kGated || p_.activation != Activation::kNone) {
        results[0].update(results[kGated],
                          [&](float x, float y) { return activated(p_.activation, x) * (kGated ? y : 1); });
      }
      Element* out = static_cast<Element*>(p_.out) + int64_t(tokens_.first + token) * p_.outputs + part.first_output;
      if (p_.adds) results[0].update(Piece::load(out, start, part.outputs), plus);
      results[0].store(out, start, part.outputs);
    }
  }

  const ProjectParams& p_;
  const Plan& plan_;
  Ring<kMostStages>& ring_;
  char* const stages_;
  const OwnPart own_;
  const Span outputs_, tokens_;
  const int chunks_;
};

template <int kTokens, bool kGated>
__global__ void __launch_bounds__(kThreads, 1)
    project_hopper(const __grid_constant__ ProjectParams p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char memory[];
  ptx::let_next_kernel_start();
  Block<kTokens, kGated>(p, plan, memory).run();
}

// The fewest outputs for a block that take no more waves of blocks than the most would.
int rows_of_block(const ProjectParams& p, int token_tiles) {
  const int multiprocessors = device_attribute<cudaDevAttrMultiProcessorCount>(p.device);
  const auto waves = [&](int rows) {
    return ceil_div(PartBlocks(p, [&](int outputs) { return ceil_div(outputs, rows); }).total() * token_tiles,
                    multiprocessors);
  };
  int rows = kGroups * kGroupRows;
  for (const int fewest = waves(rows); rows > kRowUnit && waves(rows - kRowUnit) == fewest;) rows -= kRowUnit;
  return rows;
}

template <int kTokens, bool kGated>
void launch_blocks(const ProjectParams& p) {
  using Own = Block<kTokens, kGated>;
  constexpr auto kKernel = project_hopper<kTokens, kGated>;
  const int token_tiles = ceil_div(p.tokens, kTokens), tile_tokens = ceil_div(p.tokens, token_tiles);
  const int rows = rows_of_block(p, token_tiles);
  const int fixed = kBarrierBytes + kGroupRows * kRowBytes;  // the last stage's dropped rows must exist too
  const int room = shared_room<kKernel>(p.device);
  Plan plan{rows_map(p.x, p.tokens, p.inputs, p.inputs, tile_tokens),
            {},
            PartBlocks(p, [&](int outputs) { return ceil_div(outputs, rows); }),
            rows,
            tile_tokens,
            token_tiles,
            std::min((room - fixed) / Own::stage_bytes(rows), kMostStages)};
  map_weights(p, rows, plan.weights);
  launch<kKernel>({int64_t(plan.tiles.total()) * token_tiles, kThreads, room, /*shares_sm=*/true}, p, plan);
}

// Without a gate a block has few weights, and the tokens are most of what it reads. So up to three blocks share them,
// if all have an SM at once.
bool suits_narrow_blocks(const ProjectParams& p) {
  const int token_tiles = ceil_div(p.tokens, kMostTokens / 2), tiles = ceil_div(p.outputs, kGroups * kGroupRows);
  return !p.gated && token_tiles <= 3 &&
         tiles * token_tiles <= device_attribute<cudaDevAttrMultiProcessorCount>(p.device);
}

template <int kTokens = 16>
void launch_fitting(const ProjectParams& p) {
  if constexpr (kTokens < kMostTokens) {
    if (p.tokens > kTokens && !(kTokens == kMostTokens / 2 && suits_narrow_blocks(p)))
      return launch_fitting<2 * kTokens>(p);
  }
  p.gated ? launch_blocks<kTokens, true>(p) : launch_blocks<kTokens, false>(p);
}

void launch_project(const ProjectParams& p) {
  decline_unless_aligned(p);
  if (p.transposed || p.norm.exists) throw Declined();
  launch_fitting(p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ProjectParams* p) {
  return run_launcher(ds_ops::launch_project, *p);
}
