// A projection of so many tokens that its products take longer than its reads, with the bias and the gate after
// it. cuBLAS would need a launch for each part of the weights, and the activation one more pass over the result.
//
// A tile is 128 tokens by kRows rows of the weights, and a warpgroup takes 64 of its tokens. With a gate, half of the
// rows are the gate's, so that a thread has both factors of an output. A block works through many tiles, and its
// fetching thread runs ahead into the next one while the others store.
//
// The two blocks of a cluster take tiles with the same weights or the same tokens. Each fetches half of those for both.
//
// With FP8 weights the tokens are FP8 too. The tensor cores sum those with too few bits, so every few chunks' products
// are added to true float32 sums, with their block's scale if they have one.
#include <cuda_fp8.h>

#include <algorithm>

#include "layers/row.cuh"
#include "layers/weight_boxes.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/pipeline.cuh"

namespace ds_ops {

constexpr int kGroupWarps = 4, kGroupTokens = 64, kGroups = 2;  // the warpgroups that multiply
constexpr int kTileTokens = kGroups * kGroupTokens, kThreads = (kGroups + 1) * kGroupWarps * kWarp;
constexpr int kMultiplierRegisters = 224, kFetcherRegisters = 56;
constexpr int kPair = 2;  // the blocks of a cluster
constexpr int kMostStages = kQuantized ? 8 : 6;
constexpr int kBandTiles = 16;  // of tokens: they stay in L2 while all the weights pass

// The sizes of a tile, which the registers limit. Only FP8 comes here with so few outputs that it needs narrow ones.
struct RowChoices {
  int fewest, most, step;
};

constexpr int kScaleRows = 128;  // of a block of scales, in which each half of a tile must lie

constexpr RowChoices row_choices(bool is_gated) {
  if (!kQuantized) return {128, 256, 32};
  if (kGroup) return {is_gated ? kScaleRows : kScaleRows / 2, kScaleRows, kScaleRows / 2};
  return is_gated ? RowChoices{128, 192, 32} : RowChoices{64, 192, 16};
}

struct Plan {
  CUtensorMap tokens, weights[kMostWeightParts];  // a gated projection has one part, whose scaled weights come second
  PartBlocks output_tiles;
  int token_tiles;
  bool shares_weights;            // else the pair has the same tokens
  int token_turns, output_turns;  // the tiles along each axis, where a pair's two count as one
  int stages;
};

struct Tile {
  OwnPart own;
  Span outputs, tokens;
  bool is_spare;  // the other block of the pair has the same tile
};

template <int kRows, bool kGated>
class Block {
 public:
  static constexpr int kOutputs = kRows >> kGated, kStageBytes = (kTileTokens + kRows) * kRowBytes;

  __device__ Block(const ProjectParams& p, const Plan& plan, char* memory)
      : p_(p),
        plan_(plan),
        ring_(*reinterpret_cast<Ring<kMostStages>*>(memory)),
        stages_(memory + kBarrierBytes),
        chunks_(ceil_div(p.inputs, kLineInputs)) {}

  __device__ void run() {
    if (threadIdx.x == 0) {
      ring_.init(1, kPair * kGroups * kGroupWarps);
      ptx::fence_async_proxy();
    }
    __syncthreads();
    ptx::publish_barriers_to_cluster();
    if (const int group = warp() / kGroupWarps; group < kGroups) {
      ptx::take_registers<kMultiplierRegisters>();
      compute(group);
      leave();
    } else {
      ptx::give_up_registers<kFetcherRegisters>();
      if (threadIdx.x == kGroups * kGroupWarps * kWarp) fetch();
      leave();
    }
  }

 private:
  static constexpr int kOwnPieces = kOutputs / (2 * kPiece);

  __device__ static int rank() { return blockIdx.x % kPair; }

  // Not while the other block may still free this one's stages.
  __device__ static void leave() {
    __syncwarp();
    ptx::sync_cluster();
  }

  template <typename Visitor>
  __device__ void for_own_turns(Visitor visit) const {
    const int turns = plan_.token_turns * plan_.output_turns;
#pragma unroll 1
    for (int turn = blockIdx.x / kPair; turn < turns; turn += gridDim.x / kPair) visit(turn);
  }

  // Where the tiles do not pair up, both blocks compute the last.
  __device__ Tile tile_of(unsigned turn) const {
    const unsigned band_turns = kBandTiles >> plan_.shares_weights, of_band = band_turns * plan_.output_turns;
    const unsigned first = turn / of_band * band_turns, height = min(plan_.token_turns - first, band_turns);
    int tokens = first + turn % of_band % height, outputs = turn % of_band / height;
    bool is_spare = false;
    if (plan_.shares_weights) {
      tokens = tokens * kPair + rank();
    } else {
      is_spare = outputs * kPair + rank() >= plan_.output_tiles.total();
      outputs = min(outputs * kPair + rank(), plan_.output_tiles.total() - 1);
    }
    const OwnPart own = plan_.output_tiles.find(p_, outputs);
    return {own, Span(own.index, kOutputs, own.part.outputs), Span(tokens, kTileTokens, p_.tokens), is_spare};
  }

  __device__ char* tokens_at(int stage) const { return stages_ + stage * kStageBytes; }
  __device__ char* weights_at(int stage) const { return tokens_at(stage) + kTileTokens * kRowBytes; }

  __device__ void fetch_half(int half, bool is_shared, char* place, const CUtensorMap& map, int stage, int chunk,
                             int row) const {
    if (!is_shared) {
      ptx::load_box(place, map, ring_.full[stage], chunk * kChunk, row);
    } else if (half == rank()) {
      ptx::load_box_for_blocks((1 << kPair) - 1, place, map, ring_.full[stage], chunk * kChunk, row);
    }
  }

  __device__ void fetch_weights(const Tile& tile, int stage, int chunk) const {
    ring_.full[stage].arrive_with_bytes(kStageBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      fetch_half(half, plan_.shares_weights, weights_at(stage) + half * kRows / 2 * kRowBytes,
                 plan_.weights[kGated ? half : tile.own.number], stage, chunk,
                 tile.outputs.box() + (kGated ? 0 : half * kRows / 2));
    }
  }

  __device__ void fetch_tokens(const Tile& tile, int stage, int chunk) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      fetch_half(half, !plan_.shares_weights, tokens_at(stage) + half * kGroupTokens * kRowBytes, plan_.tokens, stage,
                 chunk, tile.tokens.box() + half * kGroupTokens);
    }
  }

  // It starts on the weights before the kernel ahead has ended.
  __device__ void fetch() const {
    ptx::prefetch_tensor_map(plan_.tokens);
    const Tile first = tile_of(blockIdx.x / kPair);
    int chunk = min(plan_.stages, chunks_);
    Cursor at;
    for (int early = 0; early < chunk; ++early) fetch_weights(first, early, early);
    ptx::wait_for_earlier_kernels();
    for (int early = 0; early < chunk; ++early, at.advance(plan_.stages)) fetch_tokens(first, early, early);
    for_own_turns([&](int turn) {
      const Tile tile = tile_of(turn);
#pragma unroll 1
      for (; chunk < chunks_; ++chunk, at.advance(plan_.stages)) {
        ring_.wait_until_empty(at);
        fetch_weights(tile, at.stage, chunk), fetch_tokens(tile, at.stage, chunk);
      }
      chunk = 0;
    });
  }

  __device__ void compute(int group) const {
    Cursor at;
    if (group) pass_lead(group);
    ptx::wait_for_earlier_kernels();
    for_own_turns([&](int turn) {
      float sums[kRows / 2];
      if constexpr (kQuantized) {
        multiply_codes(tile_of(turn), group, at, sums);
      } else {
        multiply(group, at, sums, chunks_);
      }
      const Tile tile = tile_of(turn);
      if constexpr (kQuantized) apply_scales(tile, sums);
      add_bias(tile, sums);
      if constexpr (kGated) {
        with_constant(p_.activation, [&](Activation activation) {
#pragma unroll
          for (int i = 0; i < kOutputs / 2; ++i) sums[i] = activated(activation, sums[i]) * sums[i + kOutputs / 2];
        });
      }
      store(tile, sums);
    });
    if (!group) wait_for_lead(group);  // leaves no barrier half arrived
  }

  // With FP8 the warpgroups lead in turn at the tensor cores. Left alone they fall into step, and add up together.
  __device__ void wait_for_lead(int group) const {
    if (kQuantized) ptx::sync(1 + group, kGroups * kGroupWarps * kWarp);
  }

  __device__ void pass_lead(int group) const {
    if (kQuantized) ptx::arrive(1 + !group, kGroups * kGroupWarps * kWarp);
  }

  __device__ void release(int stage) const {
    if (lane() < kPair) ptx::arrive_in_block(lane(), ring_.empty[stage]);
  }

  // Starts a stage's products, which overwrite the sums unless it `adds`.
  __device__ void start_products(int group, const Cursor& at, float (&sums)[kRows / 2], bool adds) const {
    using Operand = std::conditional_t<kQuantized, __nv_fp8_e4m3, Element>;
    const ptx::SharedOperand tokens(tokens_at(at.stage) + group * kGroupTokens * kRowBytes, 0);
    const ptx::SharedOperand weights(weights_at(at.stage), 0);
    ring_.wait_until_full(at);
    ptx::begin_products();
#pragma unroll
    for (int offset = 0; offset < kRowBytes; offset += kMmaDepth * sizeof(Element)) {
      ptx::wgmma<Operand>(sums, tokens.descriptor(offset), weights.descriptor(offset), adds || offset);
    }
    ptx::commit_products();
  }

  __device__ void multiply(int group, Cursor& at, float (&sums)[kRows / 2], int chunks) const {
    int previous = 0;
    wait_for_lead(group);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, previous = at.stage, at.advance(plan_.stages)) {
      start_products(group, at, sums, chunk);
      if (chunk == chunks - 1) pass_lead(group);
      ptx::wait_for_products<1>();
      if (chunk) release(previous);
    }
    ptx::wait_for_products<0>();
    ptx::pin(sums);
    release(previous);
  }

  // While one warpgroup adds its products up, the other has the tensor cores.
  __device__ void multiply_codes(const Tile& tile, int group, Cursor& at, float (&sums)[kRows / 2]) const {
    // The chunks of FP8 whose sum the tensor cores keep within the rounding of the result, even if all have one sign.
    constexpr int kSummedChunks = kGroup || std::is_same_v<Element, half> ? 1 : 2;
    prefetch_scales(tile);
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks_; chunk += kSummedChunks) {
      float of_chunks[kRows / 2], scales[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) scales[half] = kGroup ? scale_of(tile, half * kRows / 2, chunk) : 1;
      multiply(group, at, of_chunks, min(kSummedChunks, chunks_ - chunk));
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) sums[i] = fmaf(of_chunks[i], scales[i / (kRows / 4)], sums[i]);
    }
  }

  // Of a row of the tile. Rows past the part's last take that one's.
  __device__ const float* row_scale(const Tile& tile, int row, int group) const {
    const int output = min(tile.outputs.box() + row % kOutputs, tile.own.part.outputs - 1);
    return scale_at(p_, kGated ? row / kOutputs : tile.own.number, output, group);
  }

  __device__ float scale_of(const Tile& tile, int row, int group) const { return __ldg(row_scale(tile, row, group)); }

  __device__ void prefetch_scales(const Tile& tile) const {
    if (kHasRowScales && threadIdx.x < kRows) ptx::prefetch_to_l1(row_scale(tile, threadIdx.x, 0));
    ptx::prefetch_to_l1(p_.token_scales + tile.tokens.box() + threadIdx.x / 2);
  }

  __device__ void apply_scales(const Tile& tile, float (&sums)[kRows / 2]) const {
    const float* const of_tokens = p_.token_scales + tile.tokens.box() + threadIdx.x / kWarp * 16 + lane() / 4;
    const float upper = of_tokens[0], lower = of_tokens[8];
    float shared[ceil_div(kRows, kWarp)];  // a warp loads each row's scale once
#pragma unroll
    for (int first = 0; first < kRows && kHasRowScales; first += kWarp) {
      const int row = min(first + lane(), kRows - 1);
      shared[first / kWarp] = scale_of(tile, row, 0);
    }
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int row = i / 2 * 8 + i % 2;
      const float scale = kHasRowScales ? __shfl_sync(kAllLanes, shared[row / kWarp], row + lane() % 4 * 2) : 1;
      sums[i / 2 * 4 + i % 2] *= scale * upper, sums[i / 2 * 4 + i % 2 + 2] *= scale * lower;
    }
  }

  // Of every eight rows of the weights a thread has two, for two tokens that lie eight apart.
  __device__ void add_bias(const Tile& tile, float (&sums)[kRows / 2]) const {
    const WeightPart& part = tile.own.part;
    const int first = tile.outputs.box() + lane() % 4 * 2;
#pragma unroll
    for (int matrix = 0; matrix <= kGated; ++matrix) {
      const auto* bias = static_cast<const Element*>(matrix ? part.scaled_bias : part.bias);
      if (!bias) continue;
#pragma unroll
      for (int i = 0; i < kOutputs / 4; ++i) {
        const int output = first + i / 2 * 8 + i % 2, own = matrix * kOutputs / 2 + i / 2 * 4 + i % 2;
        const float term = output < part.outputs ? float(bias[output]) : 0;
        sums[own] += term, sums[own + 2] += term;
      }
    }
  }

  // visit(its number, its place) for each piece of the result that this thread stores.
  template <typename Visitor>
  __device__ void for_own_pieces(const Tile& tile, Visitor visit) const {
    if (kQuantized && tile.is_spare) return;  // it would add the residual again
    const WeightPart& part = tile.own.part;
    const int token = tile.tokens.box() + threadIdx.x / kWarp * 16 + lane() / 4 + lane() % 2 * 8;
    const int first = tile.outputs.box() + lane() / 2 % 2 * kPiece;
    Element* const out = static_cast<Element*>(p_.out) + int64_t(token) * p_.outputs + part.first_output + first;
#pragma unroll
    for (int i = 0; i < kOwnPieces; ++i) {
      const int output = first + i * 2 * kPiece;
      if (token >= tile.tokens.first && output >= tile.outputs.first && output < part.outputs) {
        visit(i, reinterpret_cast<uint4*>(out) + 2 * i);
      }
    }
  }

  // Four lanes trade their pairs, so that each has eight adjacent outputs of one token.
  __device__ void store(const Tile& tile, const float (&sums)[kRows / 2]) const {
    uint32_t pieces[kOwnPieces][4];
#pragma unroll
    for (int own = 0; own < kOwnPieces; ++own) {
      auto& pairs = pieces[own];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = ptx::pack<Element>(sums[8 * own + 2 * i], sums[8 * own + 2 * i + 1]);
      trade(1, pairs[0], pairs[1]), trade(1, pairs[2], pairs[3]);
      trade(2, pairs[0], pairs[2]), trade(2, pairs[1], pairs[3]);
    }
    for_own_pieces(tile, [&](int i, uint4* piece) {
      if (kQuantized && p_.adds) return ptx::add_in_place<Element>(piece, pieces[i]);
      *piece = {pieces[i][0], pieces[i][1], pieces[i][2], pieces[i][3]};
    });
  }

  // Of two lanes, the lower gives its `high` for the other's `low`.
  __device__ static void trade(int distance, uint32_t& low, uint32_t& high) {
    const bool is_upper = lane() & distance;
    const uint32_t taken = __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
    low = is_upper ? taken : low, high = is_upper ? high : taken;
  }

  const ProjectParams& p_;
  const Plan& plan_;
  Ring<kMostStages>& ring_;
  char* const stages_;
  const int chunks_;
};

template <int kRows, bool kGated>
__global__ void __launch_bounds__(kThreads, 1)
    project_tiles(const __grid_constant__ ProjectParams p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char memory[];
  ptx::let_next_kernel_start();
  Block<kRows, kGated>(p, plan, memory).run();
}

// Without its maps and stages.
Plan tiling(const ProjectParams& p, int rows) {
  const PartBlocks output_tiles(p, [&](int outputs) { return ceil_div(outputs, rows >> p.gated); });
  const int token_tiles = ceil_div(p.tokens, kTileTokens);
  if (token_tiles % kPair == 0)
    return {{}, {}, output_tiles, token_tiles, true, token_tiles / kPair, output_tiles.total()};
  return {{}, {}, output_tiles, token_tiles, false, token_tiles, ceil_div(output_tiles.total(), kPair)};
}

int64_t turns_of(const Plan& plan) { return int64_t(plan.token_turns) * plan.output_turns; }
int pairs_of(const ProjectParams& p) { return device_attribute<cudaDevAttrMultiProcessorCount>(p.device) / kPair; }

// The tile with which the busiest block ends first.
int best_rows(const ProjectParams& p) {
  constexpr int kOverhead = 24;  // of a tile, in rows: a narrow one reads more for each product
  const auto cost = [&](int rows) {
    return ceil_div<int64_t>(turns_of(tiling(p, rows)), pairs_of(p)) * (rows + kOverhead);
  };
  const RowChoices choices = row_choices(p.gated);
  int best = choices.most;
  for (int rows = best; rows >= choices.fewest; rows -= choices.step) {
    if (cost(rows) < cost(best)) best = rows;
  }
  return best;
}

template <int kRows, bool kGated>
void launch_tiles(const ProjectParams& p) {
  constexpr auto kKernel = project_tiles<kRows, kGated>;
  const int room = shared_room<kKernel>(p.device);
  Plan plan = tiling(p, kRows);
  check_work_count(turns_of(plan) * kBandTiles);
  plan.tokens = rows_map(p.x, p.tokens, columns_of(p.inputs), columns_of(p.inputs), kGroupTokens);
  map_weights(p, kRows / 2, plan.weights);
  plan.stages = std::min((room - kBarrierBytes) / Block<kRows, kGated>::kStageBytes, kMostStages);
  const int64_t blocks = kPair * std::min<int64_t>(turns_of(plan), pairs_of(p));
  launch<kKernel>({blocks, kThreads, room, /*shares_sm=*/true, kPair}, p, plan);
}

template <bool kGated, int kRows = row_choices(kGated).fewest>
void launch_with_rows(const ProjectParams& p, int rows) {
  if constexpr (kRows < row_choices(kGated).most) {
    if (rows > kRows) return launch_with_rows<kGated, kRows + row_choices(kGated).step>(p, rows);
  }
  launch_tiles<kRows, kGated>(p);
}

void launch_project(const ProjectParams& p) {
  decline_unless_aligned(p);
  const auto is_whole = [](const WeightPart& part) { return part.outputs % (kGroup ? kScaleRows / 2 : kPiece) == 0; };
  const bool stores_pieces = std::all_of(p.parts, p.parts + p.part_count, is_whole);
  const bool needs_more = p.norm.exists || (p.adds && !kQuantized) || (!p.gated && p.activation != Activation::kNone);
  if (p.transposed || needs_more || p.tokens < kTileTokens || !stores_pieces) throw Declined();
  const int rows = best_rows(p);
  p.gated ? launch_with_rows<true>(p, rows) : launch_with_rows<false>(p, rows);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ProjectParams* p) {
  return run_launcher(ds_ops::launch_project, *p);
}
