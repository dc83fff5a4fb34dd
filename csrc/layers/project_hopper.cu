// A projection of more tokens than project.cu takes, with the bias, activation, gate and residual after it. It reads
// all the parts of the weights in one launch, where cuBLAS needs one for each.
//
// A block computes up to 128 outputs of up to 128 tokens. The weights are on wgmma's 64-row side, a warpgroup to each
// 64 outputs, and a gate's and its scaled outputs' sums lie in the same threads. One thread of a further warp fetches
// with TMA. It starts on the weights before the kernel ahead has ended.
//
// Quantised weights are decoded into registers, from which wgmma takes them. That costs a warp the same for one row as
// for 16, so where there are few tiles, the blocks of a cluster split a tile's inputs. One more warp fetches the
// scales.
//
// Shared memory holds the ring's barriers, and then its stages: 128 bytes of each row of the block's weights and of
// their scaled twins, the tokens for those inputs, and the scales of their groups. In the end the sums pass through the
// same memory, so that they are stored in whole pieces. A cluster adds them up there, in the order of its blocks.
#include <algorithm>

#include "layers/row.cuh"
#include "layers/weight_boxes.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/pipeline.cuh"

namespace ds_ops {

constexpr int kGroupThreads = 4 * kWarp, kGroupRows = 64, kGroups = 2;  // the warpgroups that multiply
constexpr int kMostTokens = 128;  // of a block: a gate's sums for more would not fit the registers
constexpr int kMostRows = kGroups * kGroupRows, kFetcher = kGroups * kGroupThreads;
constexpr int kThreads = kFetcher + (kGroup ? 2 : 1) * kWarp;
constexpr int kMostSplits = kQuantized ? 4 : 1;  // larger clusters would leave SMs over
constexpr int kFewestStages = 3;                 // of a block that leaves half of its SM to the next kernel
constexpr int kRowUnit = 8;                      // the rows that TMA swizzles together
constexpr int kMostStages = 24;                  // what the smallest stages need to keep the memory busy
constexpr int kSumPadding = 4;                   // floats after a token's sums, against bank conflicts

struct Plan {
  CUtensorMap tokens, weights[kMostWeightParts];  // a gated projection has one part, whose scaled weights come second
  PartBlocks tiles;
  int rows, tile_tokens;  // a block's outputs and tokens, and the rows of its boxes
  int token_tiles, stages, splits;
};

template <int kTokens, bool kGated>
class Block {
 public:
  static constexpr int kMatrices = 1 + kGated;
  static constexpr bool kFitsTwice = kQuantized && kMatrices * kTokens <= 32;  // in an SM's registers
  static constexpr int kScaleBytes = ceil_div<int>(kMatrices * kLineGroups * kMostRows * sizeof(float), 1024) * 1024;
  __host__ __device__ static int stage_bytes(int rows) {
    return (kMatrices * rows + kPack * kTokens) * kRowBytes + kScaleBytes;
  }

  __device__ Block(const ProjectParams& p, const Plan& plan, char* memory)
      : p_(p),
        plan_(plan),
        ring_(*reinterpret_cast<Ring<kMostStages>*>(memory)),
        stages_(memory + kBarrierBytes),
        splits_(kMostSplits > 1 ? plan.splits : 1),
        split_(blockIdx.x % splits_),
        own_(plan.tiles.find(p, blockIdx.x / splits_ / plan.token_tiles)),
        outputs_(own_.index, plan.rows, own_.part.outputs),
        tokens_(blockIdx.x / splits_ % plan.token_tiles, plan.tile_tokens, p.tokens),
        first_chunk_(ceil_div(p.inputs, kLineInputs) * split_ / splits_),
        chunks_(ceil_div(p.inputs, kLineInputs) * (split_ + 1) / splits_ - first_chunk_) {}

  __device__ void run() {
    const int groups = ceil_div(plan_.rows, kGroupRows), group = warp() / (kGroupThreads / kWarp);
    if (threadIdx.x < plan_.stages) {
      ring_.full[threadIdx.x].init(kGroup ? 1 + kWarp : 1),
          ring_.empty[threadIdx.x].init(groups * kGroupThreads / kWarp);
      ptx::fence_async_proxy();
    }
    __syncthreads();
    float sums[kMatrices][kTokens / 2];
    if (group < groups) kQuantized ? multiply_codes(sums) : multiply(group, sums);
    if (threadIdx.x == kFetcher) fetch();
    if (kGroup && threadIdx.x >= kFetcher + kWarp) fetch_scales();
    __syncwarp();
    __syncthreads();
    if (group < groups) pass_on(group, sums);
    ptx::wait_for_earlier_kernels();
    splits_ > 1 ? ptx::sync_cluster() : __syncthreads();
    store();
    if (splits_ > 1) __syncwarp(), ptx::sync_cluster();  // the others may still read this block's sums
  }

 private:
  using Piece = RowPiece<false>;

  // Matrix number kMatrices is the tokens.
  __device__ char* matrix(int stage, int number) const {
    return stages_ + stage * stage_bytes(plan_.rows) + number * plan_.rows * kRowBytes;
  }

  // The tokens for a chunk's inputs from 64 x `box` on.
  __device__ char* tokens_at(int stage, int box) const { return matrix(stage, kMatrices) + box * kTokens * kRowBytes; }

  __device__ float* scales_at(int stage, int number, int group) const {
    return reinterpret_cast<float*>(tokens_at(stage, kPack)) + (number * kLineGroups + group) * kMostRows;
  }

  // Rows past the part's last take that one's.
  __device__ const float* scale_of(int number, int row, int group) const {
    return scale_at(p_, own_.number + number, min(outputs_.box() + row, own_.part.outputs - 1), group);
  }

  __device__ float* sums_of(int number, int token) const {
    return reinterpret_cast<float*>(stages_) + (number * kTokens + token) * (plan_.rows + kSumPadding);
  }

  __device__ void fetch_weights(int stage, int chunk) const {
    ring_.full[stage].arrive_with_bytes((kMatrices * plan_.rows + kPack * plan_.tile_tokens) * kRowBytes);
#pragma unroll
    for (int i = 0; i < kMatrices; ++i) {
      ptx::load_box(matrix(stage, i), plan_.weights[own_.number + i], ring_.full[stage],
                    (first_chunk_ + chunk) * kChunk, outputs_.box());
    }
  }

  __device__ void fetch_tokens(int stage, int chunk) const {
#pragma unroll
    for (int box = 0; box < kPack; ++box) {
      const int input = (first_chunk_ + chunk) * kLineInputs + box * kChunk;
      ptx::load_box(tokens_at(stage, box), plan_.tokens, ring_.full[stage], input, tokens_.box());
    }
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

  // A group past the last takes the last one's scale, since its tokens are zeros and its sums must be too.
  __device__ void fetch_scales() const {
    Cursor at;
#pragma unroll 1
    for (int chunk = first_chunk_; chunk < first_chunk_ + chunks_; ++chunk, at.advance(plan_.stages)) {
      ring_.wait_until_empty(at);
#pragma unroll 1
      for (int i = 0; i < kLineGroups; ++i) {
        const int group = min(chunk * kLineGroups + i, int(group_of(p_.inputs - 1)));
#pragma unroll
        for (int own = 0; own < kMatrices * kMostRows; own += kWarp) {
          const int number = own / kMostRows, place = own % kMostRows + lane();
          ptx::copy_value_async(true, scales_at(at.stage, number, i) + place,
                                scale_of(number, row_of_scale(place), group));
        }
      }
      ring_.full[at.stage].arrive_with_copies();
    }
    ptx::wait_for_copies();
  }

  // Rows past the block's outputs or tokens read whatever follows in shared memory, and their sums are dropped.
  __device__ void multiply(int group, float (&sums)[kMatrices][kTokens / 2]) const {
    Cursor at;
#pragma unroll 1
    for (int chunk = 0, previous = 0; chunk < chunks_; ++chunk, previous = at.stage, at.advance(plan_.stages)) {
      const ptx::SharedOperand tokens(tokens_at(at.stage, 0), 0);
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

  __device__ void multiply_codes(float (&sums)[kMatrices][kTokens / 2]) const {
    Decoder<Element> of_rows[kMatrices][2];
#pragma unroll
    for (int i = 0; i < 2 * kMatrices && kHasRowScales; ++i) {
      of_rows[i / 2][i % 2] = Decoder<Element>(*scale_of(i / 2, warp() * 16 + lane() / 4 + i % 2 * 8, 0));
    }
#pragma unroll
    for (int i = 0; i < kMatrices * kTokens / 2; ++i) sums[i / (kTokens / 2)][i % (kTokens / 2)] = 0;
    Cursor at;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk, at.advance(plan_.stages)) {
      ring_.wait_until_full(at);
      multiply_stage(at.stage, sums);
      __syncwarp();
      if (lane() == 0) ring_.empty[at.stage].arrive();
    }
#pragma unroll
    for (int i = 0; i < kMatrices * kTokens / 2 && kHasRowScales; ++i) {
      sums[i / (kTokens / 2)][i % (kTokens / 2)] *= of_rows[i / (kTokens / 2)][i / 2 % 2].scale();
    }
  }

  // In steps of one or two runs of one matrix. A step is decoded while the products of the one before it run.
  __device__ void multiply_stage(int stage, float (&sums)[kMatrices][kTokens / 2]) const {
    constexpr int kStepRuns = kGroup == kRun || (kGroup && kTokens == kMostTokens) ? 1 : 2;
    constexpr int kSteps = kLineInputs / kRun / kStepRuns, kGroupSteps = kGroup ? kGroup / kRun / kStepRuns : kSteps;
    const int first_row = warp() * 16;
    const ptx::SharedOperand tokens(tokens_at(stage, 0), 0);
    uint32_t weights[2][2 * kStepRuns][4];
    Decoder<Element> decoders[2][2];  // of this group, and of the one before
    float of_group[kTokens / 2];
#pragma unroll
    for (int i = 0; i <= kMatrices * kSteps; ++i) {
      const int number = i / kSteps, step = i % kSteps, group = i / kGroupSteps;
      const bool opens_group = i % kGroupSteps == 0;
      if (number < kMatrices) {
        if (kGroup && opens_group) load_scales(decoders[group % 2], scales_at(stage, 0, group) + first_row);
#pragma unroll
        for (int run = 0; run < kStepRuns; ++run) {
          load_run(weights[i % 2] + 2 * run, matrix(stage, number) + first_row * kRowBytes, step * kStepRuns + run,
                   decoders[group % 2]);
        }
#pragma unroll
        for (auto& each : weights[i % 2]) ptx::pin(each);
      }
      if (i) {
        ptx::wait_for_products<0>();
#pragma unroll
        for (auto& each : weights[1 - i % 2]) ptx::pin(each);
        ptx::pin(kGroup ? of_group : sums[(i - 1) / kSteps]);
        if (kGroup && opens_group) add_scaled(sums[(i - 1) / kSteps], of_group, decoders[1 - group % 2]);
      }
      if (number == kMatrices) break;
      ptx::begin_products();
#pragma unroll
      for (int own = 0; own < 2 * kStepRuns; ++own) {
        const int input = step * kStepRuns * kRun + own * kMmaDepth;
        const int offset = input / kChunk * kTokens * kRowBytes + input % kChunk * sizeof(Element);
        ptx::wgmma_from_registers<Element>(kGroup ? of_group : sums[number], weights[i % 2][own],
                                           tokens.descriptor(offset), !kGroup || !opens_group || own);
      }
      ptx::commit_products();
    }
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

  __device__ Piece total_at(const float* sums) const {
    Piece total, other;
    memcpy(total.values, __builtin_assume_aligned(splits_ > 1 ? ptx::in_block(0, sums) : sums, 16), sizeof(Piece));
#pragma unroll
    for (int split = 1; split < kMostSplits; ++split) {
      if (split >= splits_) continue;
      memcpy(other.values, __builtin_assume_aligned(ptx::in_block(split, sums), 16), sizeof(Piece));
      total.update(other, [](float x, float y) { return x + y; });
    }
    return total;
  }

  __device__ void store() const {
    const WeightPart& part = own_.part;
    const int pieces = plan_.rows / kPiece, tokens = plan_.tile_tokens - tokens_.shared;
    const auto plus = [](float x, float y) { return x + y; };
#pragma unroll 1
    for (unsigned index = threadIdx.x + (threadIdx.x / kWarp * (splits_ - 1) + split_) * kWarp; index < tokens * pieces;
         index += splits_ * kThreads) {
      const int token = index / pieces, row = index % pieces * kPiece, start = outputs_.first + row;
      if (start >= part.outputs) continue;
      Piece results[kMatrices];
#pragma unroll
      for (int i = 0; i < kMatrices; ++i) {
        results[i] = total_at(sums_of(i, tokens_.shared + token) + row);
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
  const int splits_, split_;
  const OwnPart own_;
  const Span outputs_, tokens_;
  const int first_chunk_, chunks_;
};

template <int kTokens, bool kGated>
__global__ void __launch_bounds__(kThreads, Block<kTokens, kGated>::kFitsTwice ? 2 : 1)
    project_hopper(const __grid_constant__ ProjectParams p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char memory[];
  ptx::let_next_kernel_start();
  Block<kTokens, kGated>(p, plan, memory).run();
}

PartBlocks tiles_of(const ProjectParams& p, int rows) {
  return PartBlocks(p, [&](int outputs) { return ceil_div(outputs, rows); });
}

// As many blocks to a tile as have SMs, and a chunk each.
int split_count(const ProjectParams& p, int token_tiles) {
  const int spare = device_attribute<cudaDevAttrMultiProcessorCount>(p.device) / tiles_of(p, kMostRows).total();
  return std::clamp(std::min(spare / token_tiles, ceil_div(p.inputs, kLineInputs)), 1, kMostSplits);
}

// The fewest outputs for a block that take no more waves of blocks than the most would.
int rows_of_block(const ProjectParams& p, int blocks_of_tile) {
  const int multiprocessors = device_attribute<cudaDevAttrMultiProcessorCount>(p.device);
  const auto waves = [&](int rows) { return ceil_div(tiles_of(p, rows).total() * blocks_of_tile, multiprocessors); };
  int rows = kMostRows;
  for (const int fewest = waves(rows); rows > kRowUnit && waves(rows - kRowUnit) == fewest;) rows -= kRowUnit;
  return rows;
}

template <int kTokens, bool kGated>
void launch_blocks(const ProjectParams& p) {
  using Own = Block<kTokens, kGated>;
  constexpr auto kKernel = project_hopper<kTokens, kGated>;
  const int token_tiles = ceil_div(p.tokens, kTokens), tile_tokens = ceil_div(p.tokens, token_tiles);
  const int splits = split_count(p, token_tiles), rows = rows_of_block(p, token_tiles * splits);
  const int fixed = kBarrierBytes + kGroupRows * kRowBytes;  // the last stage's dropped rows must exist too
  const int whole = shared_room<kKernel>(p.device), half = half_room(p, whole);
  const int room = Own::kFitsTwice && fixed + kFewestStages * Own::stage_bytes(rows) <= half ? half : whole;
  Plan plan{rows_map(p.x, p.tokens, p.inputs, p.inputs, tile_tokens),
            {},
            tiles_of(p, rows),
            rows,
            tile_tokens,
            token_tiles,
            std::min((room - fixed) / Own::stage_bytes(rows), kMostStages),
            splits};
  map_weights(p, rows, plan.weights);
  launch<kKernel>({int64_t(plan.tiles.total()) * token_tiles * splits, kThreads, room, /*shares_sm=*/true, splits}, p,
                  plan);
}

// Without a gate a block has few weights, and the tokens are most of what it reads. So up to three blocks share them,
// if all have an SM at once.
bool suits_narrow_blocks(const ProjectParams& p) {
  const int token_tiles = ceil_div(p.tokens, kMostTokens / 2), tiles = ceil_div(p.outputs, kMostRows);
  return !kQuantized && !p.gated && token_tiles <= 3 &&
         tiles * token_tiles <= device_attribute<cudaDevAttrMultiProcessorCount>(p.device);
}

template <bool kGated, int kTokens = 16>
void launch_fitting(const ProjectParams& p) {
  if constexpr (kTokens < kMostTokens >> (kQuantized && kGated)) {  // decoding takes registers too
    if (p.tokens > kTokens && !(kTokens == kMostTokens / 2 && suits_narrow_blocks(p)))
      return launch_fitting<kGated, 2 * kTokens>(p);
  }
  launch_blocks<kTokens, kGated>(p);
}

void launch_project(const ProjectParams& p) {
  decline_unless_aligned(p);
  if (p.transposed || p.norm.exists) throw Declined();
  p.gated ? launch_fitting<true>(p) : launch_fitting<false>(p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ProjectParams* p) {
  return run_launcher(ds_ops::launch_project, *p);
}
