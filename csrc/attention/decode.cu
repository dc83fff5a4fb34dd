// Decode: the norms of Q and K, rotary, cache append, attention and the merge of splits, in one launch.
//
// One block runs on each SM, as a team that works through its segments (decode_schedule.cuh). The query heads of a KV
// head and the new tokens together are the rows of the tensor-core tiles, so K and V are read once for up to kRows
// rows.
//
// Four loader warps fill two rings in shared memory (decode_loader.cuh, decode_plan.cuh). Four math warps rotate the
// queries and the new keys, then divide each tile by rows and by keys. At a segment's end they pool their results in
// the last tile's stage, and pass them on. At the run's end the whole team joins split items (decode_merge.cuh).
//
// A segment's start and end are long chains of instructions, which no number of warps would shorten. The tiles of an
// FP8 cache arrive too soon to hide them. So for a large batch on one, a block is four teams of one loader and one math
// warp each.
//
// For a wide head the math warps divide a tile by channels instead (slices.cuh). Latent attention is such a head, whose
// tile of K also serves as V, and which leaves the rotary and the append to latent.cu.
#include <algorithm>

#include "attention/decode_loader.cuh"
#include "attention/decode_merge.cuh"
#include "attention/rotary.cuh"
#include "attention/sinks.cuh"
#include "attention/warp_attention.cuh"
#include "runtime/counters.cuh"

namespace ds_ops {

constexpr int kKeySplits = kRoleWarps / kSlices * 16 / kRows;  // of the keys, among warps that share 16 rows
constexpr int kWarpKeys = kKeys / kKeySplits;
constexpr int kSlotsPerBlock = kTeams * kSlotsPerTeam;

class MathWarp {
 public:
  __device__ MathWarp(const Params& p, Shared& shared, int stages, int warp)
      : p_(p),
        shared_(shared),
        stages_(stages),
        pooled_row_(warp / kSlices * 16),
        first_row_(pooled_row_ % kRows),
        first_key_(pooled_row_ / kRows * kWarpKeys) {}

  __device__ void compute(const Segment& segment) {
    WarpAttention<kWarpKeys> attention(&shared_.partial_scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + fragment_row(half);
      const QueryRow at = segment.query_row(p_, row);
      attention.set_row(p_, half, segment.sequence, segment.first_head + at.head, at.query, row < segment.rows);
    }
    Header& header = shared_.headers[header_at_.stage];
    shared_.header_ring.wait_until_full(header_at_);
    if constexpr (!kLatent) rotate_and_append(segment, header);
    if constexpr (kFp8Cache) round_and_append(segment, header);
    meet();
    if constexpr (kFp8Cache) attention.take_queries(Tile{header.q}.from_row(first_row_), cache_scale(false));

    for (int first = segment.keys.end - kKeys;; first -= kKeys) {
      const Fragment<kWarpKeys> terms = attention.terms_from(p_, first + first_key_);
      shared_.tile_ring.wait_until_full(tile_at_);
      const CacheTile k = shared_.k(tile_at_.stage).from_row(first_key_);
      char* const v = shared_.v(tile_at_.stage).from_row(first_key_).start;
      if constexpr (kLatent) {
        attention.attend_latents(p_, Tile{header.q}, header.rotary_q(), k, RotaryTile{v}, first, terms);
      } else {
        attention.attend(p_, Tile{header.q}.from_row(first_row_), k, CacheTile{v}, first + first_key_, terms);
      }
      if (first <= segment.keys.begin) break;
      release_tile();
    }

    if constexpr (kSlices > 1) {
      release_tile();
      put_slices(attention, segment);
    } else {
      meet();
      pool(attention, segment.rows);
      meet();
      join_pooled(segment);
      release_tile();
    }
    shared_.header_ring.empty[header_at_.stage].arrive();
    header_at_.advance(2);
  }

 private:
  __device__ static void meet() { meet_role(false); }

  __device__ void release_tile() {
    shared_.tile_ring.empty[tile_at_.stage].arrive();
    tile_at_.advance(stages_);
  }

  __device__ float cache_scale(bool of_values) const { return shared_.cache_scales[header_at_.stage][of_values]; }

  __device__ float position_of(const Segment& segment, const Header& header, int token) const {
    return p_.rotary.positions.data ? header.positions[token] : segment.sequence.position(token);
  }

  // Rotates the queries and the new keys where they lie, and stores those keys and their values in the cache.
  // On an FP8 cache it takes the queries alone.
  __device__ void rotate_and_append(const Segment& segment, Header& header) {
    const Tile k{shared_.k(tile_at_.stage).start}, v{shared_.v(tile_at_.stage).start};
    const int count = segment.rows + (kFp8Cache ? 0 : segment.new_tokens);
#pragma unroll 1
    for (int base = 0; base < count; base += kRowsAtOnce) {
      const int i = base + own_row();
      const bool exists = i < count, is_key = !kFp8Cache && i >= segment.rows;
      const int token = is_key ? i - segment.rows : segment.query_row(p_, i).query;
      const int row = is_key ? kKeys - count + i : i, slot = segment.sequence.position(token);
      normalize_row(is_key ? k : Tile{header.q}, row, exists, is_key);
      if (exists && p_.rotary.pairs) {
        rotate_row(is_key ? k : Tile{header.q}, row, position_of(segment, header, token), header.inv_freq);
      }
      __syncwarp();
      if (!exists || !is_key) continue;
      const auto chunk = [](void* address) -> uint4& { return *reinterpret_cast<uint4*>(address); };
      const int page = kPaged ? shared_.new_pages[header_at_.stage][token] : 0;
#pragma unroll
      for (int piece = 0; piece < kLaneChunks; ++piece) {
        const int own = own_chunk() + piece * kRowLanes, channel = own * kChunkElements;
        if (channel >= p_.head_size) break;
        if (!is_page(p_, page)) {
          chunk(v.chunk(row, own)) = {~0u, ~0u, ~0u, ~0u};  // NaN, as a read from that page would give
        } else if (segment.first_row == 0) {
          chunk(segment.k.at(p_, page, slot) + channel) = chunk(k.chunk(row, own));
          chunk(segment.v.at(p_, page, slot) + channel) = chunk(v.chunk(row, own));
        }
      }
    }
  }

  // Rotates the new keys, and puts their codes and their values' in the first tile and in the cache. The loaders have
  // brought the first few.
  __device__ void round_and_append(const Segment& segment, Header& header) {
    const int channel = own_chunk() * kChunkElements;
    const bool is_value = own_new_vector() % 2;
    uint4& own = *reinterpret_cast<uint4*>(header.unrounded().chunk(own_row(), own_chunk()));
#pragma unroll 1
    for (int base = 0; base < 2 * segment.new_tokens; base += kRowsAtOnce) {
      const int number = base + own_new_vector(), token = number / 2, slot = segment.sequence.position(token);
      const bool exists = token < segment.new_tokens, has_channels = exists && channel < kHeadSize;
      if (base && has_channels) own = *reinterpret_cast<const uint4*>(segment.new_vector(number) + channel);
      __syncwarp();
      normalize_row(header.unrounded(), own_row(), exists && !is_value, true);
      if (exists && !is_value && p_.rotary.pairs) {
        rotate_row(header.unrounded(), own_row(), position_of(segment, header, token), header.inv_freq);
      }
      __syncwarp();
      if (!has_channels) continue;
      Element channels[kChunkElements];
      memcpy(channels, &own, sizeof own);
      const int page = kPaged ? shared_.new_pages[header_at_.stage][token] : 0;
      const uint2 codes = is_page(p_, page) ? to_codes(channels, cache_scale(is_value)) : uint2{~0u, ~0u};
      const CacheTile tile{is_value ? shared_.v(tile_at_.stage).start : shared_.k(tile_at_.stage).start};
      *reinterpret_cast<uint2*>(tile.element(kKeys - segment.new_tokens + token, channel)) = codes;
      if (segment.first_row || !is_page(p_, page)) continue;
      Stored* const vector = is_value ? segment.v.at(p_, page, slot) : segment.k.at(p_, page, slot);
      *reinterpret_cast<uint2*>(vector + channel) = codes;
    }
  }

  // The whole warp calls it.
  __device__ void normalize_row(Tile tile, int row, bool exists, bool is_key) const {
    const HeadNorms& norms = p_.head_norms;
    if (!norms.weights[0]) return;
    struct alignas(16) Chunk {
      Element channels[kChunkElements];
    } pieces[kLaneChunks] = {};
    const int first = ptx::opaque(own_chunk());  // or what follows from it would hold registers for the whole kernel
    const auto place = [&](int chunk) -> Chunk& { return *reinterpret_cast<Chunk*>(tile.chunk(row, chunk)); };
    float squares = 0;
#pragma unroll
    for (int piece = 0, chunk = first; piece < kLaneChunks; ++piece, chunk += kRowLanes) {
      if (exists && chunk * kChunkElements < p_.head_size) pieces[piece] = place(chunk);
#pragma unroll
      for (const Element channel : pieces[piece].channels) squares = fmaf(channel, channel, squares);
    }
#pragma unroll
    for (int distance = kRowLanes / 2; distance; distance /= 2) {
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    }
    const float factor = rsqrtf(__fdividef(squares, p_.head_size) + norms.eps);
#pragma unroll
    for (int piece = 0, chunk = first; piece < kLaneChunks; ++piece, chunk += kRowLanes) {
      if (!exists || chunk * kChunkElements >= p_.head_size) break;
      Chunk& own = pieces[piece];
      const Chunk weight = static_cast<const Chunk*>(norms.weights[is_key])[chunk];
#pragma unroll
      for (int i = 0; i < kChunkElements; ++i) {
        own.channels[i] = float(own.channels[i]) * factor * (float(weight.channels[i]) + norms.offset);
      }
      place(chunk) = own;
    }
    __syncwarp();
  }

  // A lane owns both channels of its pairs. One that runs out of pairs repeats its first, which spares the branches.
  __device__ void rotate_row(Tile tile, int row, float position, const float* inv_freq) const {
    constexpr int kLanePairs = ceil_div(kHeadSize / 2, kRowLanes);
    const Rotary& rotary = p_.rotary;
    if (own_chunk() >= rotary.pairs) return;
    __builtin_assume(__isShared(tile.start));
    Element *places[kLanePairs][2], turned[kLanePairs][2];
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const int pair = own_chunk() + (own_chunk() + i * kRowLanes < rotary.pairs ? i * kRowLanes : 0);
      places[i][0] = tile.element(row, first_channel(rotary, pair));
      places[i][1] = tile.element(row, first_channel(rotary, pair) + partner_distance(rotary));
      const Turn turn(position, inv_freq[pair], rotary.scale);
      turned[i][0] = turn(*places[i][0], *places[i][1], true);
      turned[i][1] = turn(*places[i][1], *places[i][0], false);
    }
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) *places[i][0] = turned[i][0], *places[i][1] = turned[i][1];
  }

  // A row of floats for each row of each warp, its quads permuted against bank conflicts.
  __device__ float4* pooled(int row, int quad) const {
    return reinterpret_cast<float4*>(shared_.k(tile_at_.stage).start + row * 2 * kRowBytes) + (quad ^ row % 4 * 2);
  }

  __device__ void pool(WarpAttention<kWarpKeys>& attention, int rows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first_row_ + 8 * half >= rows) break;
      const unsigned row = pooled_row_ + fragment_row(half);
      const float sum = quad_sum(attention.softmax.lane_sum[half]);
      if (first_column() == 0) shared_.totals[row] = {attention.softmax.reference[half], sum};
#pragma unroll
      for (int column = 0; column < kHeadSize && kFp8Cache; column += 16) {
        pooled(row, column % 32 / 4 + lane() % 4)[column / 32 * 8] =
            attention.out.four(half, column, cache_scale(true));
      }
#pragma unroll
      for (int column = 0; column < kSliceSize && !kFp8Cache; column += 8) {
        const float* pair = attention.out.pair(half, column);
        float4* quad = pooled(row, column % 32 / 4 + first_column() / 4) + column / 32 * 8;
        reinterpret_cast<float2*>(quad)[lane() % 2] = {pair[0], pair[1]};
      }
    }
  }

  // An item's first segment takes the sinks in, so each counts once, and the merges need not know of them.
  __device__ Partial before_keys(const Segment& segment, int row) const {
    if (!p_.sinks.data || segment.first_team != own_team()) return Partial::of_no_keys();
    return sink_as_partial(sink_of(p_, segment.first_head + segment.query_row(p_, row).head));
  }

  // Each warp has seen all the keys, so there is nothing to pool.
  __device__ void put_slices(WarpAttention<kWarpKeys>& attention, const Segment& segment) const {
    const SegmentMerge merge(p_, segment);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Partial own[] = {{{1}, attention.softmax.reference[half], quad_sum(attention.softmax.lane_sum[half])}};
      Partial totals = before_keys(segment, fragment_row(half));
      totals.absorb(own);
      merge.put_slice(attention.out, half, totals);
    }
  }

  // The splits of one row were pooled kRows apart.
  __device__ void join_pooled(const Segment& segment) const {
    const SegmentMerge merge(p_, segment);
#pragma unroll 1
    for (unsigned cell = team_member(); cell < segment.rows * kQuads; cell += kRoleThreads) {
      Partial splits[kKeySplits], joined = before_keys(segment, cell / kQuads);
#pragma unroll
      for (int split = 0; split < kKeySplits; ++split) {
        const unsigned row = split * kRows + cell / kQuads;
        splits[split] = {*pooled(row, cell % kQuads), shared_.totals[row].x, shared_.totals[row].y};
      }
      joined.absorb(splits);
      merge.put(cell, joined);
    }
  }

  const Params& p_;
  Shared& shared_;
  const int stages_, pooled_row_, first_row_, first_key_;
  Cursor header_at_, tile_at_;
};

__global__ void __launch_bounds__(kThreads, 1)
    decode(const __grid_constant__ Params p, int stages, unsigned* counters) {
  extern __shared__ __align__(128) char memory[];
  const int own_warp = warp();
  Shared& shared = *reinterpret_cast<Shared*>(memory + bytes_before(own_warp % kTeams, stages));
  const bool is_loader = own_warp >= kTeams * kRoleWarps;
  ptx::let_next_kernel_start();
  if (team_member() == kTeamThreads - 1) {
    shared.header_ring.init(kRoleThreads, kRoleThreads);
    shared.tile_ring.init(kRoleThreads, kRoleThreads);
  }

  // The first segment is worked out while the kernel before this one ends, and again if that changed a length.
  // A ragged batch's lists hold anything until that kernel has ended.
  Schedule schedule(p, *reinterpret_cast<Sequences*>(memory));
  Loader loader(p, shared, stages);
  Segment first;
  bool has_work;
  const bool plans_early = !kRagged && p.batch <= kRememberedLengths;
  if (!plans_early) ptx::wait_for_earlier_kernels();
  if (kRagged && p.partition.counts->steps == 0) return;
#pragma unroll 1
  for (bool is_early = plans_early;; is_early = false) {
    schedule.start();
    if ((has_work = schedule.has_next())) first = schedule.next();
    if (!is_early) break;
    if (has_work && is_loader) loader.prefetch(first);
    ptx::wait_for_earlier_kernels();
    if (!schedule.is_outdated()) break;
  }
  if (!has_work) return;

  Segment last = first;
  const bool has_two_ends = schedule.has_next();
  if (is_loader) {
    for (;; last = schedule.next(), loader.wait_for_room()) {
      loader.load(last);
      if (!schedule.has_next()) break;
    }
    ptx::wait_for_copies();
  } else {
    for (MathWarp math(p, shared, stages, kTeams > 1 ? 0 : own_warp);; last = schedule.next()) {
      math.compute(last);
      if (!schedule.has_next()) break;
    }
  }

  merge_ends(p, shared, first, last, has_two_ends, counters);
}

void launch_decode(const Params& p) {
  const int64_t items = int64_t(p.kv_heads) * Schedule::row_groups(p);
  const int64_t most_steps = kRagged && kLatent ? p.queries : p.batch + kRagged;
  const int64_t most_tiles = most_steps * items * std::max(ceil_div(p.capacity, kKeys), 1);
  check_work_count(most_tiles);
  const int tokens = Schedule::most_tokens(p);
  if ((!kLatent && tokens > kMostTokens) || int64_t(p.heads) * tokens >= kSmallDividends) {
    fail("a decode step takes up to %d tokens, and tokens x heads under %d, not %d x %d: split the heads", kMostTokens,
         kSmallDividends, tokens, p.heads);
  }
  const int blocks = std::min(device_attribute<cudaDevAttrMultiProcessorCount>(p.device), kCounters / kSlotsPerBlock);
  const int room = shared_room<decode>(p.device) - bytes_before(kTeams, 0);
  const int stages = std::min(room / (kTeams * kStageBytes), kMostStages);
  launch<decode>({std::min<int64_t>(blocks, most_tiles), kThreads, bytes_before(kTeams, stages), /*shares_sm=*/true}, p,
                 stages, CounterPool::counters_for(p));
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) { return run_launcher(ds_ops::launch_decode, *p); }

DS_OPS_EXPORT int64_t ds_ops_scratch_bytes(int multiprocessors) {
  return multiprocessors * ds_ops::kSlotsPerBlock * sizeof(ds_ops::PartialSlot);
}
