// What comes before and after the decode kernel in latent attention.
//
// In `append` a block takes one token: it turns the queries' rotary channels in place, stores the normed latent and the
// turned rotary key, and in a ragged batch lists the token as a step of its own. For a few tokens, further blocks fold
// each head's matrix of keys into its queries, and `unfold` turns the attended latents into values. Both hold their
// weights in registers before the kernel before them has ended.
#include "attention/cache.cuh"
#include "attention/rotary.cuh"
#include "latent_params.h"
#include "layers/row.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kFoldedChannels = 64, kFoldBlocks = kLatentRank / kFoldedChannels;  // of a block, and of a head
constexpr int kMostPlainSize = 256, kMostFoldedTokens = 8;                        // as in ds_ops/ops/latent.py
constexpr int kWarpValues = 2, kLanePieces = kLatentRank / kPiece / kWarp;

using Piece = RowPiece<true>;

__device__ inline float warp_sum(float value) {
  return across_warp(value, [](float a, float b) { return a + b; });
}

__device__ inline Element* vector_of(const Params& p, const Vectors& vectors, int token, int head) {
  return HeadVectors(vectors, token / p.queries, head)[token % p.queries];
}

__device__ inline const Element* up_row(const LatentParams& p, int head, int row) {
  return static_cast<const Element*>(p.up) + (int64_t(head) * (p.plain_size + p.value_size) + row) * kLatentRank;
}

// A token's sequence, and its keys up to itself. They are negative for a token that must not be stored.
__device__ inline Partition::Entry entry_of(const Params& p, int token) {
  int batch = token / p.queries, first = batch * p.queries, end = first + p.queries;
  if constexpr (kRagged) {
    for (int high = p.batch; batch < high;) {
      const int middle = (batch + high + 1) / 2;
      packed_boundary(p, middle) <= token ? batch = middle : high = middle - 1;
    }
    first = packed_boundary(p, batch), end = packed_boundary(p, batch + 1);
  }
  const int stored = batch < p.batch ? stored_keys(p, batch) : -1;
  const bool is_sound = stored >= 0 && stored <= p.capacity - (end - first) && token < end;
  return {min(batch, p.batch - 1), token, 1, is_sound ? stored + token - first + 1 : -1};
}

__device__ inline void append_token(const LatentParams& p, int token) {
  const float frequency = p.rotary.inv_freq[lane()];
  ptx::wait_for_earlier_kernels();
  const Turn turn(*entry(p.rotary.positions, token / p.queries, token % p.queries), frequency, p.rotary.scale);
  const auto rotate = [&](const Element* from, Element* to) {
    const int channel = first_channel(p.rotary, lane());
    const Element first = from[channel], second = from[channel + partner_distance(p.rotary)];
    __syncwarp();
    to[p.splits_pairs ? lane() : channel] = turn(first, second, true);
    to[p.splits_pairs ? lane() + kWarp : channel + partner_distance(p.rotary)] = turn(second, first, false);
  };
  if (warp() >= 2) {
    for (int head = warp() - 2; head < p.heads; head += kWarps - 2) {
      Element* const channels = vector_of(p, p.q, token, head) + p.plain_size;
      rotate(channels, channels);
    }
    return;
  }

  const bool is_latent = warp() == 0;
  const Element* const source = vector_of(p, is_latent ? p.new_k : p.new_v, token, 0);
  Piece pieces[kLanePieces] = {};
#pragma unroll
  for (int i = 0; i < kLanePieces && is_latent; ++i) pieces[i] = Piece::load(source, (i * kWarp + lane()) * kPiece, 0);
  const Partition::Entry own = entry_of(p, token);
  if (kRagged && threadIdx.x == 0) p.partition.steps[token] = own;
  if (kRagged && threadIdx.x == 0 && token == 0) *p.partition.counts = {p.queries, 0, 0};
  const int slot = own.keys - 1, page = page_of(p, own.batch, slot, slot >= 0);
  if (slot < 0 || !is_page(p, page)) return;
  Element* const target = CachedHead(cached(p, !is_latent), own.batch, 0).at(p, page, slot);
  if (!is_latent) return rotate(source, target);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kLanePieces * kPiece; ++i)
    squares += pieces[i / kPiece].values[i % kPiece] * pieces[i / kPiece].values[i % kPiece];
  const float factor = rsqrtf(warp_sum(squares) / kLatentRank + p.eps);
#pragma unroll
  for (int i = 0; i < kLanePieces; ++i) {
    finish_norm({true, false, p.norm_weight}, 0, factor, pieces[i], (i * kWarp + lane()) * kPiece, 0);
    pieces[i].store(target, (i * kWarp + lane()) * kPiece, 0);
  }
}

// A thread has eight channels of every 32nd row.
__device__ inline void fold(const LatentParams& p, int tokens, int head, int first_channel) {
  constexpr int kRowLanes = kFoldedChannels / kPiece, kRowsAtOnce = kThreads / kRowLanes;
  constexpr int kOwnRows = kMostPlainSize / kRowsAtOnce;
  __shared__ float of_warps[kMostFoldedTokens][kWarps][kFoldedChannels];
  const int channel = threadIdx.x % kRowLanes * kPiece, first_row = threadIdx.x / kRowLanes;
  Piece weights[kOwnRows] = {};
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) {
    const int row = first_row + i * kRowsAtOnce;
    if (row < p.plain_size) weights[i] = Piece::load(up_row(p, head, row), first_channel + channel, 0);
  }
  ptx::wait_for_earlier_kernels();
  for (int token = 0; token < tokens; ++token) {
    const Element* const query = vector_of(p, p.q, token, head);
    Piece sums{};
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float factor = query[min(first_row + i * kRowsAtOnce, p.plain_size - 1)];
      sums.update(weights[i], [&](float sum, float weight) { return fmaf(factor, weight, sum); });
    }
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      for (int distance = kRowLanes; distance < kWarp; distance *= 2) {
        sums.values[i] += __shfl_xor_sync(kAllLanes, sums.values[i], distance);
      }
      if (lane() < kRowLanes) of_warps[token][threadIdx.x / kWarp][channel + i] = sums.values[i];
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < tokens * kFoldedChannels; i += kThreads) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) sum += of_warps[i / kFoldedChannels][other][i % kFoldedChannels];
    vector_of(p, p.out, i / kFoldedChannels, head)[first_channel + i % kFoldedChannels] = sum;
  }
}

__global__ void __launch_bounds__(kThreads, 2) append(const __grid_constant__ LatentParams p, int tokens) {
  ptx::let_next_kernel_start();
  const int number = blockIdx.x - tokens;
  number < 0 ? append_token(p, blockIdx.x)
             : fold(p, tokens, number / kFoldBlocks, number % kFoldBlocks * kFoldedChannels);
}

// A warp takes kWarpValues of one head.
__global__ void __launch_bounds__(kThreads, 2) unfold(const __grid_constant__ LatentParams p, int tokens) {
  ptx::let_next_kernel_start();
  const int number = (blockIdx.x * kWarps + warp()) * kWarpValues, head = number / p.value_size;
  const int first_value = number % p.value_size;
  Piece weights[kWarpValues][kLanePieces];
#pragma unroll
  for (int i = 0; i < kWarpValues * kLanePieces; ++i) {
    const Element* const row = up_row(p, head, p.plain_size + first_value + i / kLanePieces);
    weights[i / kLanePieces][i % kLanePieces] = Piece::load(row, (i % kLanePieces * kWarp + lane()) * kPiece, 0);
  }
  ptx::wait_for_earlier_kernels();
#pragma unroll 2
  for (int token = 0; token < tokens; ++token) {
    float sums[kWarpValues] = {};
#pragma unroll
    for (int number = 0; number < kLanePieces; ++number) {
      const Piece piece = Piece::load(vector_of(p, p.q, token, head), (number * kWarp + lane()) * kPiece, 0);
#pragma unroll
      for (int i = 0; i < kWarpValues * kPiece; ++i) {
        sums[i / kPiece] =
            fmaf(piece.values[i % kPiece], weights[i / kPiece][number].values[i % kPiece], sums[i / kPiece]);
      }
    }
#pragma unroll
    for (int i = 0; i < kWarpValues; ++i) {
      if (const float sum = warp_sum(sums[i]); lane() == 0) vector_of(p, p.out, token, head)[first_value + i] = sum;
    }
  }
}

void launch_latent(const LatentParams& p) {
  const int64_t tokens = int64_t(batch_rows(p)) * p.queries;
  if (p.out.data && tokens > kMostFoldedTokens) throw Declined();
  if (p.unfolds) {
    launch<unfold>({p.heads * p.value_size / (kWarps * kWarpValues), kThreads, 0, /*shares_sm=*/true}, p, int(tokens));
  } else {
    launch<append>({tokens + (p.out.data ? p.heads * kFoldBlocks : 0), kThreads, 0, /*shares_sm=*/true}, p,
                   int(tokens));
  }
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::LatentParams* p) {
  return run_launcher(ds_ops::launch_latent, *p);
}
