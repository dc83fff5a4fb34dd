// What comes before and after the decode kernel in latent attention.
//
// In `append` a block takes one token: it turns the queries' rotary channels in place, stores the normed latent and the
// turned rotary key, and in a ragged batch lists the token as a step of its own. Unless the tokens are many, further
// blocks fold each head's matrix of keys into its queries, and `unfold` turns the attended latents into values. Both
// fetch their weights before the kernel before them has ended.
#include "attention/cache.cuh"
#include "attention/fragment.cuh"
#include "attention/rotary.cuh"
#include "latent_params.h"
#include "layers/row.cuh"
#include "ptx/mma.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kFoldedChannels = 64, kFoldBlocks = kLatentRank / kFoldedChannels;  // of a block, and of a head
constexpr int kMostPlainSize = 256;                                               // as in ds_ops/ops/latent.py
constexpr int kUnfoldedTokens = 32, kLanePieces = kLatentRank / kPiece / kWarp;

using Piece = RowPiece<true>;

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

// A block holds kFoldedChannels of a head's matrix in shared memory, and each warp takes 16 tokens at a time.
__device__ inline void fold(const LatentParams& p, int tokens, int head, int first_channel) {
  __shared__ __align__(16) Element matrix[kMostPlainSize][kFoldedChannels + kPiece];  // padded against bank conflicts
  constexpr int kRowPieces = kFoldedChannels / kPiece;
  for (int i = threadIdx.x; i < p.plain_size * kRowPieces; i += kThreads) {
    const int row = i / kRowPieces, channel = i % kRowPieces * kPiece;
    ptx::copy_async(true, &matrix[row][channel], up_row(p, head, row) + first_channel + channel, true);
  }
  ptx::wait_for_copies();
  __syncthreads();
  ptx::wait_for_earlier_kernels();
#pragma unroll 1
  for (int first = 16 * warp(); first < tokens; first += 16 * kWarps) {
    uint32_t queries[kMostPlainSize / 16][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Element* const query =
          vector_of(p, p.q, min(first + fragment_row(half), tokens - 1), head) + first_column();
#pragma unroll
      for (int row = 0; row < kMostPlainSize; row += 8) {
        if (row < p.plain_size)
          queries[row / 16][row / 8 % 2 * 2 + half] = *reinterpret_cast<const uint32_t*>(query + row);
      }
    }
    Fragment<kFoldedChannels> sums{};
#pragma unroll
    for (int row = 0; row < kMostPlainSize; row += 16) {
      if (row >= p.plain_size) break;
#pragma unroll
      for (int channel = 0; channel < kFoldedChannels; channel += 16) {
        uint32_t weights[4];
        ptx::load_matrices_transposed(weights, &matrix[row + lane() % 16][channel + lane() / 16 * 8]);
        ptx::mma<Element>(sums.pair(0, channel), queries[row / 16], weights[0], weights[1]);
        ptx::mma<Element>(sums.pair(0, channel + 8), queries[row / 16], weights[2], weights[3]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first + fragment_row(half) >= tokens) break;
      Element* const out = vector_of(p, p.out, first + fragment_row(half), head) + first_channel + first_column();
#pragma unroll
      for (int channel = 0; channel < kFoldedChannels; channel += 8) {
        const float* const pair = sums.pair(half, channel);
        *reinterpret_cast<uint32_t*>(out + channel) = ptx::pack<Element>(pair[0], pair[1]);
      }
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2) append(const __grid_constant__ LatentParams p, int tokens) {
  ptx::let_next_kernel_start();
  const int number = blockIdx.x - tokens;
  number < 0 ? append_token(p, blockIdx.x)
             : fold(p, tokens, number / kFoldBlocks, number % kFoldBlocks * kFoldedChannels);
}

// A block takes 16 values of one head for kUnfoldedTokens, and each warp an eighth of the latent. A product may sum its
// channels in any order, so a lane takes whole pieces of both operands.
__global__ void __launch_bounds__(kThreads, 2) unfold(const __grid_constant__ LatentParams p, int tokens) {
  constexpr int kOwnPieces = kLatentRank / kWarps / 4 / kPiece, kTiles = kUnfoldedTokens / 8;
  __shared__ float of_warps[kWarps][kUnfoldedTokens][16 + 4];  // padded against bank conflicts
  ptx::let_next_kernel_start();
  const int all_values = p.heads * p.value_size, number = blockIdx.x * 16 % all_values;
  const int head = number / p.value_size, first_value = number % p.value_size;
  const int first = blockIdx.x * 16 / all_values * kUnfoldedTokens, count = min(tokens - first, kUnfoldedTokens);
  const int own_warp = warp(), own_piece = own_warp * 4 * kOwnPieces + lane() % 4;
  uint4 weights[kOwnPieces][2], latents[kTiles][kOwnPieces] = {};
#pragma unroll
  for (int i = 0; i < 2 * kOwnPieces; ++i) {
    const Element* const row = up_row(p, head, p.plain_size + first_value + fragment_row(i % 2));
    weights[i / 2][i % 2] = reinterpret_cast<const uint4*>(row)[own_piece + i / 2 * 4];
  }
  ptx::wait_for_earlier_kernels();
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (8 * tile + lane() / 4 >= count) continue;
    const uint4* const row = reinterpret_cast<const uint4*>(vector_of(p, p.q, first + 8 * tile + lane() / 4, head));
#pragma unroll
    for (int i = 0; i < kOwnPieces; ++i) latents[tile][i] = row[own_piece + 4 * i];
  }
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (8 * tile >= count) break;
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < kOwnPieces; ++i) {
      const auto& [upper, lower] = weights[i];
      const uint32_t left[2][4] = {{upper.x, lower.x, upper.y, lower.y}, {upper.z, lower.z, upper.w, lower.w}};
      ptx::mma<Element>(sums, left[0], latents[tile][i].x, latents[tile][i].y);
      ptx::mma<Element>(sums, left[1], latents[tile][i].z, latents[tile][i].w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) of_warps[own_warp][8 * tile + first_column() + i % 2][fragment_row(i / 2)] = sums[i];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < count * 16; i += kThreads) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) sum += of_warps[other][i / 16][i % 16];
    vector_of(p, p.out, first + i / 16, head)[first_value + i % 16] = sum;
  }
}

void launch_latent(const LatentParams& p) {
  check_work_count(int64_t(batch_rows(p)) * p.queries);
  const int tokens = batch_rows(p) * p.queries;
  if (p.unfolds) {
    const int blocks = p.heads * p.value_size / 16 * ceil_div(tokens, kUnfoldedTokens);
    launch<unfold>({blocks, kThreads, 0, /*shares_sm=*/true}, p, tokens);
  } else {
    launch<append>({tokens + (p.out.data ? p.heads * kFoldBlocks : 0), kThreads, 0, /*shares_sm=*/true}, p, tokens);
  }
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::LatentParams* p) {
  return run_launcher(ds_ops::launch_latent, *p);
}
