// Adds each token's low-rank adapter to a projection's result: `narrow` takes the tokens to the rank, and `widen` from
// there to the outputs, where it also applies the activation.
//
// Both take tiles of 16 tokens, and within a tile one adapter's tokens at a time. For few tokens, several blocks share
// those turns. The operands go straight from global memory to the tensor cores: the order of a product's inputs does
// not matter, so a lane loads adjacent ones.
//
// Little is computed, and the time is that of the loads' latencies. With one adapter for all, the first weights are
// loaded while the kernel before still runs.
#include <algorithm>

#include "adapter_params.h"
#include "layers/row.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kTile = 16;  // tokens, and ranks
constexpr int kNarrowWarps = 8, kWarpInputs = 128, kWidenWarps = 4, kWarpOutputs = 32;
constexpr int kFewTokens = 256;

// A warp's tile of tokens, and the adapters among them that fall to its block.
class Turns {
 public:
  __device__ Turns(const AdaptParams& p, int tile, int turn, int turns) : first(tile * kTile), p_(p) {
    const int token = first + lane();
    if (lane() < kTile && token < p.tokens) {
      const auto [data, row, column] = p.picks;
      const int pick = data ? data[token / p.sequence_tokens * row + token % p.sequence_tokens * column] : 0;
      pick_ = unsigned(pick) < p.adapters ? pick : kNone;
    }
    const unsigned alike = __match_any_sync(kAllLanes, pick_), before = (1u << lane()) - 1;
    const bool leads = pick_ != kAbsent && !(alike & before);
    const int place = __popc(__ballot_sync(kAllLanes, leads) & before);
    leaders_ = __ballot_sync(kAllLanes, leads && place % turns == turn);
  }

  __device__ bool next() {
    if (!leaders_) return false;
    adapter_ = __shfl_sync(kAllLanes, pick_, __ffs(leaders_) - 1);
    members_ = __ballot_sync(kAllLanes, pick_ == adapter_), leaders_ &= leaders_ - 1;
    return true;
  }

  __device__ bool has(int token) const { return members_ >> token & 1; }
  __device__ LowRank part(int number) const {
    return adapter_ == kNone ? LowRank{} : p_.table[adapter_ * p_.parts + number];
  }

  __device__ float* inner(int split, int token, int part) const {
    return p_.inner + ((int64_t(split) * p_.tokens + first + token) * p_.parts + part) * p_.ranks;
  }

  const int first;

 private:
  static constexpr int kNone = -1, kAbsent = -2;

  const AdaptParams& p_;
  int pick_ = kAbsent, adapter_;
  unsigned leaders_, members_;
};

__device__ void start(const AdaptParams& p) {
  ptx::let_next_kernel_start();
  if (p.picks.data) ptx::wait_for_earlier_kernels();
}

// Takes a number apart, digit by digit.
__device__ int take(unsigned& number, unsigned base) {
  const unsigned digit = number % base;
  number /= base;
  return digit;
}

__device__ uint4 piece_or_zeros(bool exists, const void* matrix, int64_t row, int width, int column) {
  if (!exists || column >= width) return {};
  return *reinterpret_cast<const uint4*>(static_cast<const Element*>(matrix) + row * width + column);
}

// A block has 16 ranks of one part, and its warps take turns at the inputs of one split.
__global__ void __launch_bounds__(kNarrowWarps* kWarp) narrow(const __grid_constant__ AdaptParams p, int turn_count) {
  constexpr int kPieces = kWarpInputs / 32;
  __shared__ float of_warps[kNarrowWarps][kTile][kTile + 1];
  start(p);
  unsigned number = blockIdx.x;
  const int split = take(number, p.splits), first_rank = take(number, p.ranks / kTile) * kTile;
  const int part = take(number, p.parts), turn = take(number, turn_count), row = lane() / 4;
  for (Turns turns(p, number, turn, turn_count); turns.next();) {
    const LowRank adapter = turns.part(part);
    if (first_rank >= adapter.rank) continue;
    float sums[2][4] = {};
    for (int first = (split * kNarrowWarps + warp()) * kWarpInputs; first < p.inputs;
         first += p.splits * kNarrowWarps * kWarpInputs) {
      uint4 weights[kPieces][2], tokens[kPieces][2];
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        const int rank = first_rank + row + i % 2 * 8, input = first + i / 2 * 32 + lane() % 4 * kPiece;
        weights[i / 2][i % 2] = piece_or_zeros(rank < adapter.rank, adapter.down, rank, p.inputs, input);
      }
      ptx::wait_for_earlier_kernels();
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        const int token = row + i % 2 * 8, input = first + i / 2 * 32 + lane() % 4 * kPiece;
        tokens[i / 2][i % 2] = piece_or_zeros(turns.has(token), p.x, turns.first + token, p.inputs, input);
      }
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) {
        const uint4 upper = weights[i / 2][0], lower = weights[i / 2][1], x = tokens[i / 2][i % 2];
        const uint32_t halves[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
        ptx::mma<Element>(sums[i % 2], halves[0], x.x, x.y);
        ptx::mma<Element>(sums[i % 2], halves[1], x.z, x.w);
      }
    }
    ptx::wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      of_warps[warp()][i / 4 * 8 + lane() % 4 * 2 + i % 2][row + i / 2 % 2 * 8] = sums[i / 4][i % 4];
    }
    __syncthreads();
    if (const int token = threadIdx.x / kTile, rank = threadIdx.x % kTile; turns.has(token)) {
      float total = 0;
#pragma unroll
      for (const auto& of_warp : of_warps) total += of_warp[token][rank];
      turns.inner(split, token, part)[first_rank + rank] = total;
    }
    __syncthreads();
  }
  ptx::wait_for_earlier_kernels();  // the next kernel waits for this one alone
}

// A warp's 32 outputs of one part. A lane has eight adjacent ones, of tokens lane / 4 and lane / 4 + 8.
class Change {
 public:
  // `first` counts within the part, and `end` is where these outputs end there.
  __device__ Change(const AdaptParams& p, const Turns& turns, int part, int first, int end)
      : p_(p), turns_(turns), part_(part), first_(first), end_(end), adapter_(turns.part(part)) {
    load_weights(0);
  }

  __device__ void compute() {
    for (int first_rank = 0; first_rank < adapter_.rank; first_rank += kTile) {
      if (first_rank) load_weights(first_rank);
      const uint2 upper = narrowed(lane() / 4, first_rank), lower = narrowed(lane() / 4 + 8, first_rank);
      const uint32_t tokens[4] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::mma<Element>(sums_[i], tokens, weights_[i].x, weights_[i].y);
    }
  }

  __device__ void add_to(RowPiece<true>& piece, int is_lower) const {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      piece.values[i] = fmaf(sums_[i / 2][is_lower * 2 + i % 2], float(adapter_.scale), piece.values[i]);
    }
  }

 private:
  __device__ void load_weights(int first_rank) {
    const int ranks = adapter_.rank, rank = first_rank + lane() % 4 * 4, column = lane() / 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int output = first_ + column / 2 * kPiece + i * 2 + column % 2;
      const auto* own = static_cast<const uint16_t*>(adapter_.up) + int64_t(output) * ranks + rank;
      const auto one = [&](int place) -> uint32_t { return rank + place < ranks ? own[place] : 0; };
      weights_[i] = output >= end_ || rank >= ranks ? uint2{}
                    : ranks % 4                     ? uint2{one(0) | one(1) << 16, one(2) | one(3) << 16}
                                                    : *reinterpret_cast<const uint2*>(own);
    }
  }

  // Four ranks of a token, summed over the splits in their order.
  __device__ uint2 narrowed(int token, int first_rank) const {
    constexpr int kAtOnce = 8;
    float4 total{};
    for (int first = 0; first < p_.splits && turns_.has(token); first += kAtOnce) {
      float4 splits[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const auto* own = reinterpret_cast<const float4*>(turns_.inner(first + i, token, part_) + first_rank);
        ptx::load_if(first + i < p_.splits, own + lane() % 4, splits[i]);
      }
#pragma unroll
      for (const float4& own : splits) total = {total.x + own.x, total.y + own.y, total.z + own.z, total.w + own.w};
    }
    return {ptx::pack<Element>(total.x, total.y), ptx::pack<Element>(total.z, total.w)};
  }

  const AdaptParams& p_;
  const Turns& turns_;
  const int part_, first_, end_;
  const LowRank adapter_;
  uint2 weights_[4];
  float sums_[4][4] = {};
};

// Each part's outputs begin with a warp of their own.
template <bool kGated>
__global__ void __launch_bounds__(kWidenWarps* kWarp, 4)
    widen(const __grid_constant__ AdaptParams p, int turn_count, int blocks) {
  using Piece = RowPiece<true>;
  start(p);
  const int width = p.all_outputs >> kGated;
  unsigned number = blockIdx.x;
  int first = (take(number, blocks) * kWidenWarps + warp()) * kWarpOutputs, part = 0, offset = 0;
  for (; !kGated && part + 1 < p.parts && first >= p.outputs[part]; offset += p.outputs[part++]) {
    first -= ceil_div(p.outputs[part], kWarpOutputs) * kWarpOutputs;
  }
  const int turn = take(number, turn_count), end = kGated ? width : p.outputs[part];
  const int column = offset + first + lane() % 4 * kPiece, scaled_lead = p.parts == 1 ? width : 0;
  for (Turns turns(p, number, turn, turn_count); turns.next();) {
    Change change(p, turns, part, first, end);
    Change scaled_change(p, turns, p.parts - 1, first + scaled_lead, kGated ? end + scaled_lead : 0);
    ptx::wait_for_earlier_kernels();
    Piece pieces[2][1 + kGated];
    const auto is_own = [&](int is_lower) { return turns.has(lane() / 4 + is_lower * 8) && column - offset < end; };
    const auto token_of = [&](int is_lower) { return int64_t(turns.first + lane() / 4 + is_lower * 8); };
#pragma unroll
    for (int i = 0; i < 2 << kGated; ++i) {
      const Element* const row = static_cast<const Element*>(p.base) + token_of(i % 2) * p.all_outputs + i / 2 * width;
      if (is_own(i % 2)) pieces[i % 2][i / 2] = Piece::load(row, column, width);
    }
    change.compute();
    if (kGated) scaled_change.compute();
#pragma unroll
    for (int is_lower = 0; is_lower < 2; ++is_lower) {
      if (!is_own(is_lower)) continue;
      Piece &piece = pieces[is_lower][0], &scaled = pieces[is_lower][kGated];
      change.add_to(piece, is_lower);
      if (kGated) scaled_change.add_to(scaled, is_lower);
      with_constant(p.activation, [&](Activation known) {
        piece.update(scaled, [=](float x, float y) { return activated(known, x) * (kGated ? y : 1); });
      });
      piece.store(static_cast<Element*>(p.out) + token_of(is_lower) * width, column, width);
    }
  }
}

void launch_adapt(const AdaptParams& p) {
  const bool shares_turns = p.picks.data && p.tokens <= kFewTokens;
  const int turns = shares_turns ? std::min({p.adapters + 1, p.tokens, kTile}) : 1;
  const int64_t tiles = int64_t(ceil_div(p.tokens, kTile)) * turns;
  launch<narrow>({tiles * p.parts * (p.ranks / kTile) * p.splits, kNarrowWarps * kWarp, 0, /*shares_sm=*/true}, p,
                 turns);
  int warps = 0;
  for (int part = 0; part < p.parts; ++part) warps += ceil_div(p.outputs[part], kWarpOutputs);
  const int blocks = ceil_div(p.gated ? ceil_div(p.all_outputs / 2, kWarpOutputs) : warps, kWidenWarps);
  const Grid grid{tiles * blocks, kWidenWarps * kWarp, 0, /*shares_sm=*/true};
  p.gated ? launch<widen<true>>(grid, p, turns, blocks) : launch<widen<false>>(grid, p, turns, blocks);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::AdaptParams* p) { return run_launcher(ds_ops::launch_adapt, *p); }
