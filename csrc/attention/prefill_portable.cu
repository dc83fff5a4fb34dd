// Prefill for Ampere and later: on mma.sync in half precision, and in plain arithmetic for float32.
//
// A block computes kRows queries of one head, 16 to a warp or to the warps of a wide head's slices. Shared memory holds
// their Q and two stages of K and V: one is copied while the other is used, and a single __syncthreads() a tile
// separates the two.
#include "attention/sinks.cuh"
#include "attention/warp_attention.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

// Tiles shrink as vectors grow, since the smallest Ampere parts allow a block 99 KB.
// Float32 keeps whole rows of weights in registers, so it takes half as many keys.
// Hopper has no other prefill for wide heads, so it gives those as many rows as have registers.
constexpr bool kFillsHopper = kSlices > 1 && !kIsFloat32 && __CUDA_ARCH_LIST__ == 900;
constexpr int kKeys = (kSlices > 1 && !kFillsHopper ? 16 : kRowBytes > 256 ? 32 : 64) >> kIsFloat32;
constexpr int kRows = kFillsHopper ? 48 : kSlices > 1 ? 16 : 2 * kKeys;
constexpr int kThreads = kRows / 16 * kSlices * kWarp;
constexpr int kTileBytes = kRows * kRowBytes + 4 * kKeys * CacheTile::kRowBytes;
constexpr int kSharedBytes = kTileBytes + (kSlices > 1) * kRows / 16 * sizeof(PartialScores<kKeys>);
static_assert(kSharedBytes <= (kFillsHopper ? 227 : 99) * 1024);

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

__global__ void __launch_bounds__(kThreads, 1) prefill_portable(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char shared[];
  const Tile q_tile{shared};
  const auto k_tile = [&](int stage) { return CacheTile{shared + kRows * kRowBytes}.from_row(2 * stage * kKeys); };
  const auto v_tile = [&](int stage) { return k_tile(stage).from_row(kKeys); };

  // Heads run fastest, then blocks from the longest to the shortest.
  const int blocks = query_blocks<kRows>(p);
  const int head = blockIdx.x % p.heads, kv_head = head / p.group;
  ptx::wait_for_earlier_kernels();
  if (kRagged && blockIdx.x / p.heads >= chunk_blocks<kRows>(p)) return;
  const QueryBlock block = query_block<kRows>(p, blockIdx.x / p.heads / blocks, blockIdx.x / p.heads % blocks);
  const Sequence& sequence = block.sequence;
  if (block.first + kRows <= 0) return;

  // In a tree, a token stands no further on than its slot says, and may stand as far back as the first.
  const int first_position = sequence.position(kTree ? 0 : max(block.first, 0));
  const KeyRange keys = band(p, sequence.keys, first_position, sequence.position(block.first + kRows - 1));
  const CachedHead k(cached_keys(p), sequence.batch, kv_head), v(cached_values(p), sequence.batch, kv_head);
  const auto copy_keys = [&](int stage, int first) {
    const CachedTokens<kKeys, kThreads> tokens(
        sequence.first_key + first, keys.from(first),
        [&](int token, bool wanted) { return page_of(p, sequence.batch, token, wanted); });
    tokens.copy(p, k, k_tile(stage));
    tokens.copy(p, v, v_tile(stage));
  };
  if (keys.begin < keys.end) {
    using Copy = TileCopy<kRows, kThreads>;
    const HeadVectors q(p.q, sequence.batch, head);
    const int own_query = sequence.first_query + block.first + Copy::first_row();
    Copy::start(q_tile, p.head_size, {-block.first, kRows}, kRows, [&](int base) { return q[own_query + base]; });
    copy_keys(0, keys.begin);
  }

  const int first_row = warp() / kSlices * 16;
  const auto query = [&](int half) { return block.first + first_row + fragment_row(half); };
  WarpAttention<kKeys> attention(shared + kTileBytes);
#pragma unroll
  for (int half = 0; half < 2; ++half) attention.set_row(p, half, sequence, head, query(half), query(half) >= 0);

  StretchTotals totals;
  float correction[2] = {1, 1};
  for (int first = keys.begin, stage = 0; first < keys.end; first += kKeys, stage ^= 1) {
    if (const unsigned done = first - keys.begin; kIsFloat32 && done && done % kStretchKeys == 0) {
      end_stretch(attention.out, totals, correction, done / kStretchKeys - 1, false);
    }
    ptx::wait_for_copies();
    __syncthreads();
    if (first + kKeys < keys.end) copy_keys(stage ^ 1, first + kKeys);
    if (kFp8Cache && first == keys.begin)
      attention.take_queries(q_tile.from_row(first_row), *cache_scale(p, false, kv_head));
    attention.attend(p, q_tile.from_row(first_row), k_tile(stage), v_tile(stage), first,
                     attention.terms_from(p, first));
    correction[0] *= attention.softmax.correction[0], correction[1] *= attention.softmax.correction[1];
  }

  if (kIsFloat32 && keys.end - keys.begin > kStretchKeys) {
    end_stretch(attention.out, totals, correction, (keys.end - keys.begin - 1) / kStretchKeys, true);
  }

  const HeadVectors out(p.out, sequence.batch, head);
  const float scale = kFp8Cache ? *cache_scale(p, true, kv_head) : 1, sink = sink_of(p, head);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float of_sink = sink_weight(sink, attention.softmax.reference[half]);
    const float factor = normaliser(quad_sum(attention.softmax.lane_sum[half]), sequence.broken, of_sink) * scale;
    Element* const row = out[sequence.first_query + query(half)] + own_slice() * kSliceSize;
    if constexpr (kHasFp8Products) {
      store_row_of_fours(row, query(half) >= 0, attention.out, half, factor);
    } else {
      store_row(row, query(half) >= 0, attention.out, half, factor, p.head_size - own_slice() * kSliceSize);
    }
  }
}

void launch_prefill(const Params& p) {
  const int64_t blocks = int64_t(batch_rows(p)) * query_blocks<kRows>(p) * p.heads;
  launch<prefill_portable>({blocks, kThreads, kSharedBytes}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) { return run_launcher(ds_ops::launch_prefill, *p); }
