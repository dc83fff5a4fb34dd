// A projection of more tokens than project.cu takes, with the bias, activation, gate and residual after it. It reads
// all the parts of the weights in one launch, where cuBLAS needs one for each.
//
// A block computes up to 128 outputs of up to 128 tokens. The weights are on wgmma's 64-row side, so it takes a pair of
// warpgroups. A second pair has what a gate scales, or else the second half of each chunk of quantised weights. Those
// are decoded into registers, from which wgmma takes them, and four warpgroups hide each other's waits in that.
//
// Further warps fetch the weights and the tokens with TMA, and the scales of groups. The weights start before the
// kernel ahead has ended. Where there are few tiles, the blocks of a cluster split a tile's inputs.
//
// Shared memory holds the barriers, and then a ring of stages: 128 bytes of each row of the block's weights and of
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

constexpr int kGroupWarps = 4, kGroupRows = 64, kPairWarps = 2 * kGroupWarps, kMostRows = 2 * kGroupRows;
constexpr int kMostTokens = kGroup ? 64 : 128;  // of a block: the sums for more would not fit the registers
constexpr int kMostSplits = 4;
constexpr int kEarlyBytes = 48 << 10;  // in flight while the ring first fills: tokens and norms would queue behind more
constexpr int kFollowingBytes = 80 << 10;  // of a block: the memory gives that much between two kernels
constexpr int kRowUnit = 8;                // the rows that TMA swizzles together
constexpr int kMostStages = 24;            // what the smallest stages need to keep the memory busy
constexpr int kSumPadding = 4;             // floats after a token's sums, against bank conflicts
constexpr int kLightThreads = 768;         // as many as would have 80 registers each
constexpr int kNormBytes = 2048;           // of shared memory, for a block of the norm

// Where weights are decoded for many tokens. The five warpgroups start with 96 each.
constexpr int kMultiplierRegisters = kGroup ? 104 : 112, kFetcherRegisters = 5 * 96 - 4 * kMultiplierRegisters;

struct Plan {
  CUtensorMap tokens, weights[kMostWeightParts];  // a gated projection has one part, whose scaled weights come second
  PartBlocks tiles;
  int rows, tile_tokens;  // a block's outputs and tokens, and the rows of its boxes
  int token_tiles, splits;
  int turns;  // 2 where one warpgroup has all the rows: the two of a pair then take the stages in turn
  int stages;
  int early_stages;       // that hold kEarlyBytes
  bool has_whole_pieces;  // in each part of the result, and in the biases
};

struct Barriers {
  Ring<kMostStages> ring;  // full once a stage's weights and scales have landed
  ptx::Mbarrier tokens_landed[kMostStages];
};

template <int kTokens, bool kGated>
class Block {
 public:
  static constexpr int kMatrices = 1 + kGated, kPairs = kGated || kQuantized ? 2 : 1;
  static constexpr int kWeightWarp = kPairs * kPairWarps, kTokenWarp = kWeightWarp + 1, kScaleWarp = kTokenWarp + 1;
  static constexpr int kMultipliers = kWeightWarp * kWarp, kThreads = kMultipliers + kGroupWarps * kWarp;
  // With few tokens, a block leaves registers for one of the norm that follows, which then need not be launched late.
  static constexpr bool kIsLight = kTokens <= (kQuantized ? 32 : 64), kSharesRegisters = kQuantized && !kIsLight;
  static constexpr int kScaleBytes = ceil_div<int>(kMatrices * kLineGroups * kMostRows * sizeof(float), 1024) * 1024;
  __host__ __device__ static int stage_bytes(int rows) {
    return (kMatrices * rows + kPack * kTokens) * kRowBytes + kScaleBytes;
  }

  __device__ Block(const ProjectParams& p, const Plan& plan, char* memory)
      : p_(p),
        plan_(plan),
        ring_(reinterpret_cast<Barriers*>(memory)->ring),
        tokens_landed_(reinterpret_cast<Barriers*>(memory)->tokens_landed),
        stages_(memory + kBarrierBytes),
        split_(blockIdx.x % plan.splits),
        own_(plan.tiles.find(p, blockIdx.x / plan.splits / plan.token_tiles)),
        outputs_(own_.index, plan.rows, part().outputs),
        tokens_(blockIdx.x / plan.splits % plan.token_tiles, plan.tile_tokens, p.tokens),
        first_chunk_(ceil_div(p.inputs, kLineInputs) * split_ / plan.splits),
        chunks_(ceil_div(p.inputs, kLineInputs) * (split_ + 1) / plan.splits - first_chunk_) {}

  __device__ void run() {
    const int own_warp = warp(), groups = ceil_div(plan_.rows, kGroupRows);
    if (threadIdx.x < plan_.stages) {
      ring_.full[threadIdx.x].init(kGroup ? 1 + kWarp : 1);
      ring_.empty[threadIdx.x].init(kPairs * groups * kGroupWarps);
      tokens_landed_[threadIdx.x].init(1);
      ptx::fence_async_proxy();
    }
    __syncthreads();
    if (own_warp < kWeightWarp) {
      if constexpr (kSharesRegisters) ptx::take_registers<kMultiplierRegisters>();
      const int in_pair = own_warp % kPairWarps, turn = turns() > 1 ? in_pair / kGroupWarps : 0;
      const int first_row = (in_pair - turn * kGroupWarps) * 16;
      compute(own_warp / kPairWarps, turn, first_row, first_row / kGroupRows < groups);
    } else {
      if constexpr (kSharesRegisters) ptx::give_up_registers<kFetcherRegisters>();
      if (own_warp == kWeightWarp && lane() == 0) fetch_weights();
      if (own_warp == kTokenWarp && lane() == 0) fetch_tokens();
      if (kGroup && own_warp == kScaleWarp) fetch_scales();
    }
  }

 private:
  __device__ const WeightPart& part() const { return p_.parts[own_.number]; }
  __device__ int turns() const { return kQuantized ? plan_.turns : 1; }
  __device__ static void meet() { ptx::sync(1, kMultipliers); }

  // A cluster's barrier does not wait for the fetching warps, which have ended.
  __device__ void compute(int pair, int turn, int first_row, bool has_rows) const {
    float sums[kTokens / 2];
    prefetch_residual();
    if (has_rows) kQuantized ? multiply_codes(pair, turn, first_row, sums) : multiply(pair, first_row, sums);
    meet();
    if (has_rows) pass_on(turn * kPairs + pair, first_row, sums);
    ptx::wait_for_earlier_kernels();
    plan_.splits > 1 ? ptx::share_with_cluster() : meet();
    plan_.has_whole_pieces ? store<true>() : store<false>();
    if (plan_.splits > 1) __syncwarp(), ptx::meet_cluster();  // the others may still read this block's sums
  }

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
    return scale_at(p_, own_.number + number, min(outputs_.box() + row, part().outputs - 1), group);
  }

  __device__ float* sums_of(int pair, int token) const {
    return reinterpret_cast<float*>(stages_) + (pair * kTokens + token) * (plan_.rows + kSumPadding);
  }

  __device__ Element* out_of(int token) const {
    return static_cast<Element*>(p_.out) + int64_t(tokens_.first + token) * p_.outputs + part().first_output;
  }

  __device__ void fetch_weights() const {
    Cursor at;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk, at.advance(plan_.stages)) {
      if (plan_.early_stages <= chunk && chunk < plan_.stages) ring_.full[chunk - plan_.early_stages].wait(0);
      ring_.wait_until_empty(at);
      ring_.full[at.stage].arrive_with_bytes(kMatrices * plan_.rows * kRowBytes);
#pragma unroll
      for (int i = 0; i < kMatrices; ++i) {
        const auto load = [&](auto&&... box) {
          plan_.token_tiles == 1 ? ptx::stream_box(box...) : ptx::load_box(box...);
        };
        load(matrix(at.stage, i), plan_.weights[own_.number + i], ring_.full[at.stage], (first_chunk_ + chunk) * kChunk,
             outputs_.box());
      }
    }
    if (p_.following_bytes) prefetch_following(max(chunks_ - 1, 0));
  }

  // The memory would idle from a chunk's landing until the next kernel's first load.
  __device__ void prefetch_following(int chunk) const {
    constexpr int kBytesAtOnce = 8 << 10;
    ring_.full[chunk % plan_.stages].wait(chunk / plan_.stages % 2);
#pragma unroll 1
    for (int piece = 0; piece < kFollowingBytes / kBytesAtOnce; ++piece) {
      const int64_t start = (int64_t(piece) * gridDim.x + blockIdx.x) * kBytesAtOnce;
      if (start + kBytesAtOnce <= p_.following_bytes) ptx::prefetch_to_l2(p_.following + start, kBytesAtOnce);
    }
  }

  __device__ void fetch_tokens() const {
    ptx::prefetch_tensor_map(plan_.tokens);
    ptx::wait_for_earlier_kernels();
    Cursor at;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; ++chunk, at.advance(plan_.stages)) {
      ring_.wait_until_empty(at);
      tokens_landed_[at.stage].arrive_with_bytes(kPack * plan_.tile_tokens * kRowBytes);
#pragma unroll
      for (int box = 0; box < kPack; ++box) {
        const int input = (first_chunk_ + chunk) * kLineInputs + box * kChunk;
        ptx::load_box(tokens_at(at.stage, box), plan_.tokens, tokens_landed_[at.stage], input, tokens_.box());
      }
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

  // The weights of the kernels between have pushed it out of L2.
  __device__ void prefetch_residual() const {
    const int token = threadIdx.x / 2, output = outputs_.first + threadIdx.x % 2 * kChunk;
    if (p_.adds && split_ == 0 && token < plan_.tile_tokens - tokens_.shared && output < part().outputs) {
      ptx::prefetch_to_l2(out_of(token) + output);
    }
  }

  __device__ void wait_until_full(const Cursor& at) const {
    ring_.wait_until_full(at);
    tokens_landed_[at.stage].wait(at.lap);
  }

  // Rows past the block's outputs or tokens read whatever follows in shared memory, and their sums are dropped.
  __device__ void multiply(int pair, int first_row, float (&sums)[kTokens / 2]) const {
    Cursor at;
#pragma unroll 1
    for (int chunk = 0, previous = 0; chunk < chunks_; ++chunk, previous = at.stage, at.advance(plan_.stages)) {
      const ptx::SharedOperand tokens(tokens_at(at.stage, 0), 0);
      const ptx::SharedOperand weights(matrix(at.stage, pair) + first_row / kGroupRows * kGroupRows * kRowBytes, 0);
      wait_until_full(at);
      ptx::begin_products();
#pragma unroll
      for (int offset = 0; offset < kRowBytes; offset += kMmaDepth * sizeof(Element)) {
        ptx::wgmma<Element>(sums, weights.descriptor(offset), tokens.descriptor(offset), chunk || offset);
      }
      ptx::commit_products();
      ptx::wait_for_products<1>();
      if (chunk && lane() == 0) ring_.empty[previous].arrive();
    }
    ptx::wait_for_products<0>();
    ptx::pin(sums);
  }

  __device__ void multiply_codes(int pair, int turn, int first_row, float (&sums)[kTokens / 2]) const {
    Decoder<Element> of_rows[2];
#pragma unroll
    for (int i = 0; i < 2 && kHasRowScales; ++i) {
      of_rows[i] = Decoder<Element>(*scale_of(kGated ? pair : 0, first_row + lane() / 4 + i * 8, 0));
    }
#pragma unroll
    for (float& sum : sums) sum = 0;
    Cursor own;  // among the stages of this turn
#pragma unroll 1
    for (int chunk = turn; chunk < chunks_; chunk += turns(), own.advance(plan_.stages >> (turns() - 1))) {
      const Cursor at{own.stage * turns() + turn, own.lap};
      wait_until_full(at);
      multiply_stage(at.stage, pair, first_row, sums);
      __syncwarp();
      if (lane() == 0) ring_.empty[at.stage].arrive();
    }
#pragma unroll
    for (int i = 0; i < kTokens / 2 && kHasRowScales; ++i) sums[i] *= of_rows[i / 2 % 2].scale();
  }

  // A pair's share of a stage, in steps of one or two runs.
  __device__ void multiply_stage(int stage, int pair, int first_row, float (&sums)[kTokens / 2]) const {
    constexpr int kRuns = kLineInputs / kRun * kMatrices / kPairs;
    constexpr int kGroupRuns = kGroup && kGroup / kRun < kRuns ? kGroup / kRun : kRuns;
    constexpr int kStepRuns = kGroupRuns == 1 || kTokens == kMostTokens ? 1 : 2;
    constexpr int kHeldRuns = kTokens == kMostTokens ? 2 : kRuns;
    const int number = kGated ? pair : 0, first_run = kGated ? 0 : pair * kRuns;
    const ptx::SharedOperand tokens(tokens_at(stage, first_run * kRun / kChunk), 0);
    const char* const lines = matrix(stage, number) + first_row * kRowBytes;
    Runs<kHeldRuns> codes;
    Decoder<Element> decoders[2];
    float of_group[kTokens / 2];
#pragma unroll
    for (int run = 0; run < kRuns; run += kStepRuns) {
      if (kGroup && run % kGroupRuns == 0) {
        load_scales(decoders, scales_at(stage, number, group_of(first_run * kRun) + run / kGroupRuns) + first_row);
      }
      if (run % kHeldRuns == 0) codes = {lines, first_run + run};
      uint32_t weights[2 * kStepRuns][4];
#pragma unroll
      for (int i = 0; i < kStepRuns; ++i) codes.decode(weights + 2 * i, (run + i) % kHeldRuns, decoders);
#pragma unroll
      for (auto& each : weights) ptx::pin(each);
      ptx::begin_products();
#pragma unroll
      for (int i = 0; i < 2 * kStepRuns; ++i) {
        const int input = run * kRun + i * kMmaDepth;
        const int offset = input / kChunk * kTokens * kRowBytes + input % kChunk * sizeof(Element);
        ptx::wgmma_from_registers<Element>(kGroup ? of_group : sums, weights[i], tokens.descriptor(offset),
                                           !kGroup || run % kGroupRuns || i);
      }
      ptx::commit_products();
      ptx::wait_for_products<0>();
#pragma unroll
      for (auto& each : weights) ptx::pin(each);
      ptx::pin(kGroup ? of_group : sums);
      if (kGroup && (run + kStepRuns) % kGroupRuns == 0) add_scaled(sums, of_group, decoders);
    }
  }

  __device__ void pass_on(int pair, int first_row, const float (&sums)[kTokens / 2]) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int row = first_row + lane() / 4 + i / 2 % 2 * 8;
      float* const of_token = sums_of(pair, i / 4 * 8 + lane() % 4 * 2 + i % 2);
      if (outputs_.shared <= row && row < plan_.rows) of_token[row - outputs_.shared] = sums[i];
    }
  }

  // Each pair's total over the turns and the cluster. Two of its terms are on their way at a time.
  template <typename Piece>
  __device__ void add_up(Piece (&totals)[kPairs], int token, int row) const {
    const int turn_bit = turns() - 1, terms = plan_.splits << turn_bit;
#pragma unroll 1
    for (int first = 0; first < terms; first += 2) {
#pragma unroll
      for (int i = 0; i < 2 * kPairs; ++i) {
        const int term = first + i / kPairs, pair = i % kPairs;
        const float* sums = sums_of((term & turn_bit) * kPairs + pair, token) + row;
        if (plan_.splits > 1) sums = ptx::in_block(term >> turn_bit, sums);
        Piece piece{};
        if (term < terms) memcpy(&piece, __builtin_assume_aligned(sums, 16), sizeof piece);
        totals[pair].update(piece, plus);
      }
    }
  }

  __device__ static float plus(float x, float y) { return x + y; }

  template <bool kWhole>
  __device__ void store() const {
    using Piece = RowPiece<kWhole>;
    const WeightPart& part = this->part();
    const int piece_bits = 32 - __clz(plan_.rows / kPiece - 1), tokens = plan_.tile_tokens - tokens_.shared;
#pragma unroll 1
    for (unsigned index = threadIdx.x + (threadIdx.x / kWarp * (plan_.splits - 1) + split_) * kWarp;
         index < tokens << piece_bits; index += plan_.splits * kMultipliers) {
      const int token = index >> piece_bits, row = (index - (token << piece_bits)) * kPiece,
                start = outputs_.first + row;
      if (row >= plan_.rows || start >= part.outputs) continue;
      const Piece residual = p_.adds ? Piece::load(out_of(token), start, part.outputs) : Piece{};
      Piece results[kPairs] = {};
      add_up(results, tokens_.shared + token, row);
      if (kPairs > kMatrices) results[0].update(results[kPairs - 1], plus);
#pragma unroll
      for (int i = 0; i < kMatrices; ++i) {
        const auto* bias = static_cast<const Element*>(i ? part.scaled_bias : part.bias);
        if (bias) results[i].update(Piece::load(bias, start, part.outputs), plus);
      }
      with_constant(p_.activation, [&](Activation activation) {
        results[0].update(results[kGated],
                          [&](float x, float y) { return activated(activation, x) * (kGated ? y : 1); });
      });
      results[0].update(residual, plus);
      results[0].store(out_of(token), start, part.outputs);
    }
  }

  const ProjectParams& p_;
  const Plan& plan_;
  Ring<kMostStages>& ring_;
  ptx::Mbarrier* const tokens_landed_;
  char* const stages_;
  const int split_;
  const OwnPart own_;
  const Span outputs_, tokens_;
  const int first_chunk_, chunks_;
};

template <int kTokens, bool kGated>
__global__ void __launch_bounds__(Block<kTokens, kGated>::kIsLight ? kLightThreads : Block<kTokens, kGated>::kThreads,
                                  1)
    project_hopper(const __grid_constant__ ProjectParams p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char memory[];
  ptx::let_next_kernel_start();
  Block<kTokens, kGated>(p, plan, memory).run();
}

PartBlocks tiles_of(const ProjectParams& p, int rows) {
  return PartBlocks(p, [&](int outputs) { return ceil_div(outputs, rows); });
}

int waves_of(const ProjectParams& p, int rows, int token_tiles, int splits) {
  const int at_once = blocks_in_clusters<project_hopper<16, false>, kMostSplits>(p.device, splits);
  return ceil_div(tiles_of(p, rows).total() * token_tiles * splits, std::max(at_once, 1));
}

// The fewest outputs for a block that take no more waves of blocks than the most would.
int rows_of_block(const ProjectParams& p, int token_tiles, int splits) {
  const int fewest = waves_of(p, kMostRows, token_tiles, splits);
  int rows = kMostRows;
  while (rows > kRowUnit && waves_of(p, rows - kRowUnit, token_tiles, splits) == fewest) rows -= kRowUnit;
  return rows;
}

// The fewest blocks to a tile that give each the rows of a warpgroup. All must run at once, and have a chunk.
int split_count(const ProjectParams& p, int token_tiles) {
  const int most = std::min(ceil_div(p.inputs, kLineInputs), kMostSplits);
  int splits = 1;
  while (splits < most && rows_of_block(p, token_tiles, splits) < kGroupRows &&
         waves_of(p, kMostRows, token_tiles, splits + 1) == 1) {
    ++splits;
  }
  return splits;
}

bool has_whole_pieces(const ProjectParams& p) {
  uintptr_t offsets = reinterpret_cast<uintptr_t>(p.out);
  for (const WeightPart& part : p.parts) {
    offsets |= part.outputs * sizeof(Element) | reinterpret_cast<uintptr_t>(part.bias) |
               reinterpret_cast<uintptr_t>(part.scaled_bias);
  }
  return offsets % 16 == 0;
}

template <int kTokens, bool kGated>
void launch_blocks(const ProjectParams& p) {
  using Own = Block<kTokens, kGated>;
  constexpr auto kKernel = project_hopper<kTokens, kGated>;
  const int token_tiles = ceil_div(p.tokens, kTokens), tile_tokens = ceil_div(p.tokens, token_tiles);
  const int splits = split_count(p, token_tiles), rows = rows_of_block(p, token_tiles, splits);
  const int fixed = kBarrierBytes + kGroupRows * kRowBytes;  // the last stage's dropped rows must exist too
  const int room = shared_room<kKernel>(p.device) - kNormBytes;
  const int turns = kQuantized && rows <= kGroupRows ? 2 : 1;
  const int stages = std::min((room - fixed) / Own::stage_bytes(rows), kMostStages) / turns * turns;
  Plan plan{rows_map(p.x, p.tokens, p.inputs, p.inputs, tile_tokens),
            {},
            tiles_of(p, rows),
            rows,
            tile_tokens,
            token_tiles,
            splits,
            turns,
            stages,
            ceil_div(kEarlyBytes, Own::kMatrices * rows * kRowBytes),
            has_whole_pieces(p)};
  map_weights(p, rows, plan.weights);
  const Grid grid{int64_t(plan.tiles.total()) * token_tiles * splits, Own::kThreads, room, /*shares_sm=*/true, splits};
  launch<kKernel>(grid, p, plan);
}

template <bool kGated, int kTokens = 16>
void launch_fitting(const ProjectParams& p) {
  if constexpr (kTokens < kMostTokens) {
    constexpr int kMore = kQuantized || kTokens >= 64 ? kTokens : 16;  // plain weights gain stages by a close fit
    if (p.tokens > kTokens) return launch_fitting<kGated, kTokens + kMore>(p);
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
