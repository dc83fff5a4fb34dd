// Prefill for Ampere and later: on mma.sync in half precision, and in plain arithmetic for float32.
//
// A block computes a run of one head's queries. A warp, or the warps of a wide head's slices, take kTiles tiles of 16.
// Shared memory holds their Q, one tile of K and one of V. V is copied while the warps work on K, and the next K while
// they work on V: each of a turn's two barriers says that one tile has landed, and that the other is free. Up to heads
// of 192, an A100's SM then holds two blocks, which hide each other's waits.
#include "attention/sinks.cuh"
#include "attention/warp_attention.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

// With one tile a warp, the loads of K and V from shared memory take as long as the products. Two share each load, and
// fill the registers: a few values may spill, which costs less than fewer keys would.
constexpr bool kIsPlain = !kIsFloat32 && !kFp8Cache && !kHasTerms && !kTree;
constexpr int kMostTiles = kIsPlain && kHeadSize <= 128 ? 2 : 1;

// Hopper has no other prefill for wide heads, so it gives those as many rows as have registers.
constexpr bool kFillsHopper = kSlices > 1 && !kIsFloat32 && __CUDA_ARCH_LIST__ == 900;
constexpr int kRowWarps = kFillsHopper ? 3 : kSlices > 1 ? 1 : 4, kThreads = kRowWarps * kSlices * kWarp;

// As many as the registers hold. Float32 keeps whole rows of weights there, and a paged cache its pages.
constexpr int keys_of_tile() {
  if (kFillsHopper) return kIsPlain ? 48 : 32;
  if (kSlices > 1) return 16 >> kIsFloat32;
  if (kMostTiles > 1) return (kHeadSize <= 64 ? 96 : 64) - 16 * kPaged;
  return (kRowBytes > 256 && !kIsPlain ? 32 : 64) >> kIsFloat32;
}

constexpr int kKeys = keys_of_tile();

template <int kTiles>
constexpr int kRows = kRowWarps * kTiles * 16;

template <int kTiles>
constexpr int kTileBytes = kRows<kTiles> * kRowBytes + 2 * kKeys * CacheTile::kRowBytes;

// The softmax's slack spares most corrections, which matters only where the products are quick.
using Attention = WarpAttention<kKeys, kIsFloat32 || kFp8Cache ? 0 : 8>;

// After a key with most of the weight, each later tile costs a float32 sum half a digit. So a long row is summed in
// stretches, and the total of the finished ones waits in local memory: the registers have no room for it.
constexpr int kStretchKeys = 2048;

using StretchTotals = float[2][Fragment<kSliceSize>::kSize];  // they take turns, and that index keeps them in memory

// Adds the stretches before number `index` to its sum, and unless it is the last, sets the total aside.
// `correction` is what the softmax has asked of them since then.
__device__ void end_stretch(Fragment<kSliceSize>& out, StretchTotals& totals, float (&correction)[2], unsigned index,
                            bool is_last) {
  int i = 0;
  out.for_each([&](float& value, int half, int) {
    if (index) value = fmaf(totals[(index - 1) % 2][i], correction[half], value);
    if (!is_last) totals[index % 2][i] = value, value = 0;
    ++i;
  });
  correction[0] = correction[1] = 1;
}

template <int kTiles>
__device__ void score(Attention (&tiles)[kTiles], Fragment<kKeys> (&scores)[kTiles], Tile q, CacheTile k) {
  if constexpr (kTiles == 1) {
    tiles[0].score(scores[0], q, k);
  } else {
    scores[0].clear(), scores[1].clear();
    TensorCoreProducts::add_scores<kChunks, kTiles>(scores, q, Tile{k.start}, 0);
  }
}

template <int kTiles>
__device__ void accumulate(const Params& p, Attention (&tiles)[kTiles], Fragment<kKeys> (&weights)[kTiles],
                           CacheTile v) {
  if constexpr (kTiles == 1) {
    tiles[0].accumulate(p, weights[0], v);
  } else {
    TensorCoreProducts::accumulate_tiles({&tiles[0].out, &tiles[1].out}, weights, Tile{v.start});
  }
}

// Of the tile whose first query is `first`, which may be negative.
__device__ __forceinline__ void store(const Params& p, const Sequence& sequence, int head, int first, Attention& tile) {
  const HeadVectors out(p.out, sequence.batch, head);
  const float scale = kFp8Cache ? *cache_scale(p, true, head / p.group) : 1, sink = sink_of(p, head);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = first + fragment_row(half);
    const float of_sink = sink_weight(sink, tile.softmax.reference[half]);
    const float factor = normaliser(quad_sum(tile.softmax.lane_sum[half]), sequence.broken, of_sink) * scale;
    Element* const row = out[sequence.first_query + query] + own_slice() * kSliceSize;
    if constexpr (kHasFp8Products) {
      store_row_of_fours(row, query >= 0, tile.out, half, factor);
    } else {
      store_row(row, query >= 0, tile.out, half, factor, p.head_size - own_slice() * kSliceSize);
    }
  }
}

template <int kTiles>
__global__ void __launch_bounds__(kThreads, 1) prefill_portable(const __grid_constant__ Params p) {
  constexpr int kOwnRows = kRows<kTiles>;
  extern __shared__ __align__(128) char shared[];
  const Tile q_tile{shared + ptx::veiled(0)};  // from a known start, each load's address would take a register
  const CacheTile k_tile{q_tile.from_row(kOwnRows).start}, v_tile = k_tile.from_row(kKeys);

  // Heads run fastest, then blocks from the longest to the shortest.
  const int blocks = query_blocks<kOwnRows>(p);
  const int head = blockIdx.x % p.heads, kv_head = head / p.group;
  ptx::wait_for_earlier_kernels();
  if (kRagged && blockIdx.x / p.heads >= chunk_blocks<kOwnRows>(p)) return;
  const QueryBlock block = query_block<kOwnRows>(p, blockIdx.x / p.heads / blocks, blockIdx.x / p.heads % blocks);
  const Sequence& sequence = block.sequence;
  if (block.first + kOwnRows <= 0) return;

  // In a tree, a token stands no further on than its slot says, and may stand as far back as the first.
  const int first_position = sequence.position(kTree ? 0 : max(block.first, 0));
  const KeyRange keys = band(p, sequence.keys, first_position, sequence.position(block.first + kOwnRows - 1));
  const CachedHead k(cached_keys(p), sequence.batch, kv_head), v(cached_values(p), sequence.batch, kv_head);
  const auto tokens_from = [&](int first) {
    return CachedTokens<kKeys, kThreads>(sequence.first_key + first, keys.from(first), [&](int token, bool wanted) {
      return page_of(p, sequence.batch, token, wanted);
    });
  };
  auto tokens = tokens_from(keys.begin);
  if (keys.begin < keys.end) {
    using Copy = TileCopy<kOwnRows, kThreads>;
    const HeadVectors q(p.q, sequence.batch, head);
    const int own_query = sequence.first_query + block.first + Copy::first_row();
    Copy::start(q_tile, p.head_size, {-block.first, kOwnRows}, kOwnRows, [&](int base) { return q[own_query + base]; });
    tokens.copy(p, k, k_tile);
  }

  const int first_row = warp() / kSlices * kTiles * 16;
  Attention tiles[kTiles]{shared + kTileBytes<kTiles>};
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int query = block.first + first_row + i / 2 * 16 + fragment_row(i % 2);
    tiles[i / 2].set_row(p, i % 2, sequence, head, query, query >= 0);
  }

  StretchTotals totals;
  float correction[2] = {1, 1};
#pragma unroll 1
  for (int first = keys.begin; first < keys.end; first += kKeys) {
    if (const unsigned done = first - keys.begin; kIsFloat32 && done && done % kStretchKeys == 0) {
      end_stretch(tiles[0].out, totals, correction, done / kStretchKeys - 1, false);
    }
    Fragment<kKeys> terms;  // on their way during the waits, if they have registers
    if (!kFillsHopper) terms = tiles[0].terms_from(p, first);
    ptx::wait_for_copies();
    __syncthreads();
    tokens.copy(p, v, v_tile);
    tokens = tokens_from(first + kKeys);
    if (kFp8Cache && first == keys.begin)
      tiles[0].take_queries(q_tile.from_row(first_row), *cache_scale(p, false, kv_head));
    Fragment<kKeys> scores[kTiles];
    score(tiles, scores, q_tile.from_row(first_row), k_tile);

    ptx::wait_for_copies();
    __syncthreads();
    tokens.copy(p, k, k_tile, first + kKeys < keys.end ? kKeys : 0);  // with no branch, it runs among the softmax
    if (kFillsHopper) terms = tiles[0].terms_from(p, first);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) tiles[i].weigh(p, scores[i], first, terms);
    accumulate(p, tiles, scores, v_tile);
    correction[0] *= tiles[0].softmax.correction[0], correction[1] *= tiles[0].softmax.correction[1];
  }

  if (kIsFloat32 && keys.end - keys.begin > kStretchKeys) {
    end_stretch(tiles[0].out, totals, correction, (keys.end - keys.begin - 1) / kStretchKeys, true);
  }
#pragma unroll
  for (int i = 0; i < kTiles; ++i) store(p, sequence, head, block.first + first_row + i * 16, tiles[i]);
}

template <int kTiles>
void launch_prefill(const Params& p) {
  constexpr int kSharedBytes = kTileBytes<kTiles> + (kSlices > 1) * kRowWarps * sizeof(PartialScores<kKeys>);
  static_assert(kSharedBytes <= (kFillsHopper ? 227 : 99) * 1024);
  const int64_t blocks = int64_t(batch_rows(p)) * query_blocks<kRows<kTiles>>(p) * p.heads;
  if constexpr (kTiles > 1) {  // a small call ends sooner in more and smaller blocks
    const bool is_small = blocks <= device_attribute<cudaDevAttrMultiProcessorCount>(p.device);
    if (is_small || p.queries <= kRows<1>) return launch_prefill<1>(p);
  }
  launch<prefill_portable<kTiles>>({blocks, kThreads, kSharedBytes}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) {
  return run_launcher(ds_ops::launch_prefill<ds_ops::kMostTiles>, *p);
}
