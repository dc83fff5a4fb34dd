// Decode: rotary, cache append, attention and the merge of splits, in one launch.
//
// One block runs on each SM and works through its segments (decode_schedule.cuh). The query heads of a KV head and
// the new tokens together are the rows of the tensor-core tiles, so K and V are read once for up to kRows rows.
//
// Four loader warps copy key tiles into a ring, and run ahead across segments. Where a tile holds a new slot they
// rotate the new key themselves, and write it to both the tile and the cache. Four math warps rotate Q, then divide
// each tile by rows and by keys. At a segment's end they pool their results in the last tile's stage, and pass them
// on (decode_merge.cuh).
//
// Shared memory: Control, Q, then the stages of K and V. Control::ring guards the stages; the math warps meet at
// kMathBarrier around Q and the pooled results.
#include <algorithm>

#include "attention/decode_merge.cuh"
#include "attention/pipeline.cuh"
#include "attention/rotary.cuh"
#include "attention/warp_attention.cuh"
#include "runtime/counters.cuh"

namespace ds_ops {

#ifndef TUNE_STAGES
#define TUNE_STAGES 6
#endif
#ifndef TUNE_PREFETCH
#define TUNE_PREFETCH 4
#endif
#ifndef TUNE_KEYS
#define TUNE_KEYS (kHeadSize <= 64 ? 128 : 64)
#endif
constexpr int kRows = DS_OPS_ROWS;
constexpr int kKeys = TUNE_KEYS;  // 32 KB a stage at the usual head sizes
constexpr int kMostStages = TUNE_STAGES;            // fewer where the device has less shared memory
constexpr int kPrefetchedTiles = TUNE_PREFETCH;
constexpr int kRoleWarps = 4;
constexpr int kRoleThreads = kRoleWarps * kWarp;
constexpr int kKeySplits = kRoleWarps * 16 / kRows;  // warps that share 16 rows
constexpr int kWarpKeys = kKeys / kKeySplits;
constexpr int kStageBytes = 2 * kKeys * kRowBytes;
constexpr int kMathBarrier = 1;

using Schedule = DecodeSchedule<kRows, kKeys>;

struct alignas(128) Control {
  Ring<kMostStages> ring;
  float2 totals[kRoleWarps * 16];  // reference and sum of each warp's rows
};

constexpr int kFixedBytes = sizeof(Control) + kRows * kRowBytes;

struct Shared {
  char* start;
  int stages;

  __device__ Control& control() const { return *reinterpret_cast<Control*>(start); }
  __device__ Tile q() const { return {start + sizeof(Control)}; }
  __device__ Tile k(int stage) const { return {start + kFixedBytes + stage * kStageBytes}; }
  __device__ Tile v(int stage) const { return k(stage).from_row(kKeys); }

  // The pooled results: a row of floats for each row of each warp, its quads permuted against bank conflicts.
  __device__ float4* pooled(int stage, int row, int quad) const {
    return reinterpret_cast<float4*>(k(stage).start + row * 2 * kRowBytes) + (quad ^ row % 4 * 2);
  }
};

// Runs while the kernel before this one ends. The lengths may not be final yet, so this is a hint and no more.
__device__ void prefetch_first_tiles(const Params& p) {
  Schedule schedule(p);
  if (!schedule.has_next()) return;
  const Segment segment = schedule.next();
  if (segment.sequence.batch >= p.batch) return;
  const HeadVectors k(p.k, segment.sequence.batch, segment.kv_head), v(p.v, segment.sequence.batch, segment.kv_head);
  const int end = min(segment.keys.end, segment.keys.begin + kPrefetchedTiles * kKeys);
#ifdef TUNE_PLAIN_PREFETCH
  for (int key = segment.keys.begin + threadIdx.x % kRoleThreads; key < end; key += kRoleThreads) {
    ptx::prefetch_to_l2(k[key], p.head_size * sizeof(Element));
    ptx::prefetch_to_l2(v[key], p.head_size * sizeof(Element));
  }
#else
  if (p.k.token != p.head_size || p.v.token != p.head_size) return;
  const int key = segment.keys.begin + threadIdx.x % kRoleThreads / kWarp * kKeys;
  for (int at = key; lane() == 0 && at < end; at += kRoleWarps * kKeys) {
    ptx::prefetch_to_l2(k[at], min(end - at, kKeys) * p.head_size * sizeof(Element));
    ptx::prefetch_to_l2(v[at], min(end - at, kKeys) * p.head_size * sizeof(Element));
  }
#endif
}

// Writes the new tokens among `rows` to the tile that starts at key `first`, and to the cache.
__device__ void append_to_tile(const Params& p, const Segment& segment, Tile k_tile, Tile v_tile, int first,
                               KeyRange rows) {
  const Sequence& sequence = segment.sequence;
  const auto head_of = [&](const Vectors& vectors) { return HeadVectors(vectors, sequence.batch, segment.kv_head); };
  for (int i = rows.begin * kChunks + threadIdx.x % kRoleThreads; i < rows.end * kChunks; i += kRoleThreads) {
    const int row = i / kChunks, chunk = i % kChunks, channel = chunk * 8;
    const int slot = first + row, query = slot - sequence.position(0);
    Octet key{}, value{};
    if (channel < p.head_size) {
      value = octet_at(head_of(p.new_v)[query] + channel);
      const PairedOctet plain = load_paired(p.rotary, head_of(p.new_k)[query], channel);
      key = OctetTurn(p.rotary, sequence, query, channel)(plain);
      if (segment.first_row == 0) {
        octet_at(head_of(p.k)[slot] + channel) = key;
        octet_at(head_of(p.v)[slot] + channel) = value;
      }
    }
    octet_at(k_tile.chunk(row, chunk)) = key;
    octet_at(v_tile.chunk(row, chunk)) = value;
  }
}

__device__ void load(const Params& p, const Shared& shared, const Segment& segment, Cursor& at) {
  Ring<kMostStages>& ring = shared.control().ring;
  const Sequence& sequence = segment.sequence;
  const HeadVectors k(p.k, sequence.batch, segment.kv_head), v(p.v, sequence.batch, segment.kv_head);
  const KeyRange fresh = {max(sequence.keys - appended_tokens(p), 0), sequence.keys};
  int first = segment.keys.begin;
  do {
    const KeyRange present = segment.keys.from(first);
    const KeyRange new_rows = {max(fresh.begin - first, 0), min(fresh.end - first, kKeys)};
    ring.wait_until_empty(at);
    if (new_rows.begin >= kKeys && present.end >= kKeys) {
      copy_tile<kKeys, kRoleThreads>(shared.k(at.stage), k, first, p.head_size, {0, kKeys});
      copy_tile<kKeys, kRoleThreads>(shared.v(at.stage), v, first, p.head_size, {0, kKeys});
    } else {
      copy_tile<kKeys, kRoleThreads>(shared.k(at.stage), k, first, p.head_size, present, new_rows);
      copy_tile<kKeys, kRoleThreads>(shared.v(at.stage), v, first, p.head_size, present, new_rows);
      if (new_rows.begin < new_rows.end) {
        append_to_tile(p, segment, shared.k(at.stage), shared.v(at.stage), first, new_rows);
      }
    }
    ring.full[at.stage].arrive_with_copies();
    at.advance(shared.stages);
  } while ((first += kKeys) < segment.keys.end);
}

__device__ void rotate_queries(const Params& p, const Segment& segment, int rows, Tile q) {
#pragma unroll 1
  for (int i = threadIdx.x; i < kRows * kChunks; i += kRoleThreads) {
    const int row = i / kChunks, chunk = i % kChunks, channel = chunk * 8;
    Octet rotated{};
    if (row < rows && channel < p.head_size) {
      const QueryRow at = segment.query_row(p, row);
      const PairedOctet plain = load_paired(p.rotary, HeadVectors(p.q, segment.sequence.batch, at.head)[at.query], channel);
      rotated = OctetTurn(p.rotary, segment.sequence, at.query, channel)(plain);
    }
    octet_at(q.chunk(row, chunk)) = rotated;
  }
}

__device__ void compute(const Params& p, const Shared& shared, const Segment& segment, Cursor& at, unsigned* counters) {
  Control& control = shared.control();
  const int rows = min(p.group * p.queries - segment.first_row, kRows);
  // Warp w pools its rows at 16 w, so the splits of one row lie kRows apart.
  const int pooled_row = 16 * warp(), first_row = pooled_row % kRows, first_key = pooled_row / kRows * kWarpKeys;

  rotate_queries(p, segment, rows, shared.q());
  WarpAttention<kWarpKeys> attention;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(half);
    const QueryRow query = segment.query_row(p, row);
    attention.set_row(p, half, segment.sequence, query.head, query.query, row < rows);
  }
  ptx::sync(kMathBarrier, kRoleThreads);

  for (int first = segment.keys.begin;; first += kKeys) {
    control.ring.wait_until_full(at);
    attention.attend(p, shared.q().from_row(first_row), shared.k(at.stage).from_row(first_key),
                     shared.v(at.stage).from_row(first_key), first + first_key);
    if (first + kKeys >= segment.keys.end) break;
    control.ring.empty[at.stage].arrive();
    at.advance(shared.stages);
  }

  ptx::sync(kMathBarrier, kRoleThreads);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = pooled_row + fragment_row(half);
    const float sum = quad_sum(attention.softmax.lane_sum[half]);
    if (first_row + fragment_row(half) >= rows) continue;
    if (first_column() == 0) control.totals[row] = {attention.softmax.reference[half], sum};
#pragma unroll
    for (int column = 0; column < kHeadSize; column += 8) {
      const float* pair = attention.out.pair(half, column);
      float4* quad = shared.pooled(at.stage, row, column % 32 / 4 + first_column() / 4) + column / 32 * 8;
      reinterpret_cast<float2*>(quad)[lane() % 2] = {pair[0], pair[1]};
    }
  }
  ptx::sync(kMathBarrier, kRoleThreads);

  const SegmentMerge<kRows, kRoleThreads, kMathBarrier> merge(p, segment, rows);
  for (int cell = threadIdx.x; cell < rows * kQuads; cell += kRoleThreads) {
    Partial splits[kKeySplits], joined;
#pragma unroll
    for (int split = 0; split < kKeySplits; ++split) {
      const int row = split * kRows + cell / kQuads;
      splits[split] = {*shared.pooled(at.stage, row, cell % kQuads), control.totals[row].x, control.totals[row].y};
    }
    joined.absorb(splits);
    merge.put(cell, joined);
  }
  control.ring.empty[at.stage].arrive();
  at.advance(shared.stages);
  merge.finish(counters);
}

__global__ void __launch_bounds__(2 * kRoleThreads, 1)
    decode(const __grid_constant__ Params p, int stages, unsigned* counters) {
  extern __shared__ __align__(128) char memory[];
  const Shared shared{memory, stages};
  const bool is_loader = warp() >= kRoleWarps;
  ptx::let_next_kernel_start();
  if (threadIdx.x == 0) shared.control().ring.init(kRoleThreads, kRoleThreads);
#if __CUDA_ARCH__ >= 900
  if (kPrefetchedTiles && is_loader) prefetch_first_tiles(p);
#endif
  __syncthreads();
  ptx::wait_for_earlier_kernels();

  Schedule schedule(p);
  Cursor at;
  if (is_loader) {
    while (schedule.has_next()) load(p, shared, schedule.next(), at);
    ptx::wait_for_copies();
  } else {
    while (schedule.has_next()) compute(p, shared, schedule.next(), at, counters);
  }
}

void launch_decode(const Params& p) {
  const int64_t most_tiles =
      int64_t(p.batch) * p.kv_heads * Schedule::row_groups(p) * std::max(ceil_div(p.capacity, kKeys), 1);
  check_work_count(most_tiles);
  const int blocks = std::min(device_attribute(cudaDevAttrMultiProcessorCount, p.device), kCounters / kSlotsPerBlock);
  const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, p.device) - kFixedBytes;
  const int stages = std::min(room / kStageBytes, kMostStages);
  launch<decode>({std::min<int64_t>(blocks, most_tiles), 2 * kRoleThreads, kFixedBytes + stages * kStageBytes}, p,
                 stages, CounterPool::counters_for(p));
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) { return run_launcher(ds_ops::launch_decode, *p); }

DS_OPS_EXPORT int64_t ds_ops_scratch_bytes(int multiprocessors) {
  return multiprocessors * ds_ops::kSlotsPerBlock * sizeof(ds_ops::PartialSlot<ds_ops::kRows>);
}
