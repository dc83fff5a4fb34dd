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
#define TUNE_STAGES 3
#endif
#ifndef TUNE_PREFETCH
#define TUNE_PREFETCH 3
#endif
#ifndef TUNE_KEYS
#define TUNE_KEYS (kHeadSize <= 64 ? 128 : 64)
#endif
#ifndef TUNE_TRIGGER
#define TUNE_TRIGGER 1
#endif
#ifndef TUNE_TWO
#define TUNE_TWO 16
#endif
#ifdef TUNE_TRACE
__device__ unsigned long long trace[64][132][16];
__device__ unsigned trace_at[132];
#define MARK(i) if (threadIdx.x % 128 == 0) { unsigned long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); shared.control().marks[i] = t; }
#else
#define MARK(i)
#endif
constexpr int kRows = DS_OPS_ROWS;
constexpr int kKeys = TUNE_KEYS;  // 32 KB a stage at the usual head sizes
constexpr int kMostStages = TUNE_STAGES;            // fewer where the device has less shared memory
constexpr int kPrefetchedTiles = TUNE_PREFETCH;
constexpr int kMostTokens = 16;
constexpr int kRoleThreads = kThreads / 2;
constexpr int kRoleWarps = kRoleThreads / kWarp;
constexpr int kKeySplits = kRoleWarps * 16 / kRows;  // warps that share 16 rows
constexpr int kWarpKeys = kKeys / kKeySplits;
constexpr int kStageBytes = 2 * kKeys * kRowBytes;
constexpr int kMathBarrier = 1;

using Schedule = DecodeSchedule<kRows, kKeys>;

// What a segment needs beside its keys.
struct alignas(128) Header {
  union {
    char q[kRows * kRowBytes];
    float2 totals[kRoleWarps * 16];  // at the segment's end: reference and sum of each warp's rows
  };
  float inv_freq[kHeadSize / 2];
  int64_t positions[kMostTokens];
  Segment segment;
  bool is_past_end;
};

struct alignas(128) Control {
  Header headers[2];
  Ring<2> header_ring;
  Ring<kMostStages> ring;
  Segment ends[2];
  int end_count;
  bool merges[2];
#ifdef TUNE_TRACE
  unsigned long long marks[16];
#endif
};

struct Shared {
  char* start;
  int stages;

  __device__ Control& control() const { return *reinterpret_cast<Control*>(start); }
  __device__ Tile k(int stage) const { return {start + sizeof(Control) + stage * kStageBytes}; }
  __device__ Tile v(int stage) const { return k(stage).from_row(kKeys); }

  // The pooled results: a row of floats for each row of each warp, its quads permuted against bank conflicts.
  __device__ float4* pooled(int stage, int row, int quad) const {
    return reinterpret_cast<float4*>(k(stage).start + row * 2 * kRowBytes) + (quad ^ row % 4 * 2);
  }
};

struct Cursors {
  Cursor header, tile;
};

// Single rows are shared out so that each stays within a warp, with one chunk to a lane.
constexpr int kRowLanes = kChunks <= 8 ? 8 : kChunks <= 16 ? 16 : 32;
constexpr int kRowsAtOnce = kRoleThreads / kRowLanes;
__device__ inline int own_row() { return threadIdx.x % kRoleThreads / kRowLanes; }
__device__ inline int own_channel() { return threadIdx.x % kRowLanes * 8; }

__device__ inline HeadVectors kv_vectors(const Vectors& vectors, const Segment& segment) {
  return {vectors, segment.sequence.batch, segment.kv_head};
}

__device__ inline Element* query_vector(const Params& p, const Segment& segment, int row) {
  const QueryRow at = segment.query_row(p, row);
  return HeadVectors(p.q, segment.sequence.batch, at.head)[at.query];
}

// Runs while the kernel before this one ends. The lengths may not be final yet, so this is a hint and no more.
__device__ void prefetch(const Params& p, const Segment& segment) {
  if (segment.sequence.batch >= p.batch) return;
  const int vector_bytes = p.head_size * sizeof(Element);
  const int i = threadIdx.x % kRoleThreads;
  if (i < segment.rows) ptx::prefetch_line(query_vector(p, segment, i), vector_bytes);
  if (const int token = kRoleThreads - 1 - i; token < segment.new_tokens) {
    ptx::prefetch_line(kv_vectors(p.new_k, segment)[token], vector_bytes);
    ptx::prefetch_line(kv_vectors(p.new_v, segment)[token], vector_bytes);
  }
  if (p.k.token != p.head_size || p.v.token != p.head_size || lane() != 0) return;
  const int begin = max(segment.keys.end - kPrefetchedTiles * kKeys, segment.keys.begin);
  for (int end = segment.keys.end - i / kWarp * kKeys; end > begin; end -= kRoleWarps * kKeys) {
    const int first = max(end - kKeys, begin);
    ptx::prefetch_to_l2(kv_vectors(p.k, segment)[first], (end - first) * vector_bytes);
    ptx::prefetch_to_l2(kv_vectors(p.v, segment)[first], (end - first) * vector_bytes);
  }
}

__device__ inline void copy_row(const Params& p, TileRow target, const Element* source) {
  const int channel = own_channel();
  if (channel < kHeadSize) ptx::copy_async(target + channel, source + channel, channel < p.head_size);
}

// The new keys and values go straight to the last rows of the segment's first tile.
__device__ void load_header(const Params& p, const Segment& segment, Header& header, Tile k, Tile v) {
#pragma unroll 1
  for (int row = own_row(); row < segment.rows; row += kRowsAtOnce) {
    copy_row(p, {{header.q}, row}, query_vector(p, segment, row));
  }
#pragma unroll 1
  for (int token = own_row(); token < segment.new_tokens; token += kRowsAtOnce) {
    copy_row(p, {k, kKeys - segment.new_tokens + token}, kv_vectors(p.new_k, segment)[token]);
    copy_row(p, {v, kKeys - segment.new_tokens + token}, kv_vectors(p.new_v, segment)[token]);
  }
  const int i = threadIdx.x % kRoleThreads;
  if (i == 0) header.segment = segment, header.is_past_end = false;
  if (i < p.rotary.pairs) ptx::copy_async(header.inv_freq + i, p.rotary.inv_freq + i);
  if (const Table<int64_t>& given = p.rotary.positions; given.data && i < p.queries) {
    ptx::copy_async(header.positions + i, given.data + segment.sequence.batch * given.row + i * given.column);
  }
}

__device__ void load(const Params& p, const Shared& shared, const Segment& segment, Cursors& at) {
  Control& control = shared.control();
  control.header_ring.wait_until_empty(at.header);
  control.ring.wait_until_empty(at.tile);
  load_header(p, segment, control.headers[at.header.stage], shared.k(at.tile.stage), shared.v(at.tile.stage));
  control.header_ring.full[at.header.stage].arrive_with_copies();
  at.header.advance(2);

  const HeadVectors k = kv_vectors(p.k, segment), v = kv_vectors(p.v, segment);
  for (int first = segment.keys.end - kKeys, stored = kKeys - segment.new_tokens;; first -= kKeys, stored = kKeys) {
    const KeyRange present = {segment.keys.begin - first, kKeys};
    copy_tile<kKeys, kRoleThreads>(shared.k(at.tile.stage), k, first, p.head_size, present, stored);
    copy_tile<kKeys, kRoleThreads>(shared.v(at.tile.stage), v, first, p.head_size, present, stored);
    control.ring.full[at.tile.stage].arrive_with_copies();
    at.tile.advance(shared.stages);
    if (first <= segment.keys.begin) return;
    control.ring.wait_until_empty(at.tile);
  }
}

// Rotates the queries and the new keys where they lie, and stores those keys and their values in the cache.
__device__ void rotate_and_append(const Params& p, const Segment& segment, Header& header, Tile k, Tile v) {
  Rotary rotary = p.rotary;
  rotary.inv_freq = header.inv_freq;
  rotary.positions = {p.rotary.positions.data ? header.positions : nullptr, 0, 1};
  const int channel = own_channel(), count = segment.rows + segment.new_tokens;
#pragma unroll 1
  for (int base = 0; base < count; base += kRowsAtOnce) {
    const int i = base + own_row();
    const bool is_key = i >= segment.rows, exists = i < count && channel < p.head_size;
    const int token = is_key ? i - segment.rows : segment.query_row(p, i).query;
    const TileRow row = is_key ? TileRow{k, kKeys - count + i} : TileRow{{header.q}, i};
    Octet turned;
    if (exists) {
      const PairedOctet plain = load_paired(rotary, row, channel);
      turned = OctetTurn(rotary, segment.sequence, token, channel)(plain);
    }
    __syncwarp();
    if (exists) octet_at(row + channel) = turned;
    if (exists && is_key && segment.first_row == 0) {
      const int slot = segment.sequence.position(token);
      octet_at(kv_vectors(p.k, segment)[slot] + channel) = turned;
      octet_at(kv_vectors(p.v, segment)[slot] + channel) = octet_at(TileRow{v, row.row} + channel);
    }
  }
}

__device__ void compute(const Params& p, const Shared& shared, Cursors& at) {
  Control& control = shared.control();
  Header& header = control.headers[at.header.stage];
  const Segment& segment = header.segment;
  const int rows = segment.rows;
  // Warp w pools its rows at 16 w, so the splits of one row lie kRows apart.
  const int pooled_row = 16 * warp(), first_row = pooled_row % kRows, first_key = pooled_row / kRows * kWarpKeys;

  rotate_and_append(p, segment, header, shared.k(at.tile.stage), shared.v(at.tile.stage));
  WarpAttention<kWarpKeys> attention;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(half);
    const QueryRow query = segment.query_row(p, row);
    attention.set_row(p, half, segment.sequence, query.head, query.query, row < rows);
  }
  ptx::sync(kMathBarrier, kRoleThreads);
  MARK(5);

  const Tile q = Tile{header.q}.from_row(first_row);
  for (int first = segment.keys.end - kKeys;; first -= kKeys) {
    const Tile k = shared.k(at.tile.stage).from_row(first_key), v = shared.v(at.tile.stage).from_row(first_key);
    const Fragment<kWarpKeys> terms = attention.terms_from(p, first + first_key);
    control.ring.wait_until_full(at.tile);
    if (first == segment.keys.end - kKeys) MARK(6);
    MARK(7);
    attention.attend(p, q, k, v, first + first_key, terms);
    if (first <= segment.keys.begin) break;
    control.ring.empty[at.tile.stage].arrive();
    at.tile.advance(shared.stages);
  }

  ptx::sync(kMathBarrier, kRoleThreads);
  MARK(9);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = pooled_row + fragment_row(half);
    const float sum = quad_sum(attention.softmax.lane_sum[half]);
    if (first_row + fragment_row(half) >= rows) continue;
    if (first_column() == 0) header.totals[row] = {attention.softmax.reference[half], sum};
#pragma unroll
    for (int column = 0; column < kHeadSize; column += 8) {
      const float* pair = attention.out.pair(half, column);
      float4* quad = shared.pooled(at.tile.stage, row, column % 32 / 4 + first_column() / 4) + column / 32 * 8;
      reinterpret_cast<float2*>(quad)[lane() % 2] = {pair[0], pair[1]};
    }
  }
  ptx::sync(kMathBarrier, kRoleThreads);

  const SegmentMerge<kRows> merge(p, segment);
  for (int cell = threadIdx.x; cell < rows * kQuads; cell += kRoleThreads) {
    Partial splits[kKeySplits], joined;
#pragma unroll
    for (int split = 0; split < kKeySplits; ++split) {
      const int row = split * kRows + cell / kQuads;
      splits[split] = {*shared.pooled(at.tile.stage, row, cell % kQuads), header.totals[row].x, header.totals[row].y};
    }
    joined.absorb(splits);
    merge.put(cell, joined);
  }
  control.ring.empty[at.tile.stage].arrive();
  at.tile.advance(shared.stages);
  control.header_ring.empty[at.header.stage].arrive();
  at.header.advance(2);
  MARK(10);
}

__device__ void run_loader(const Params& p, const Shared& shared) {
  Control& control = shared.control();
  // The first segment is worked out while the kernel before this one ends, and again if that changed a length.
  Schedule schedule(p);
  Segment segment;
  bool has_work;
#pragma unroll 1
  for (bool is_early = true;; is_early = false) {
    schedule.start();
    if ((has_work = schedule.has_next())) segment = schedule.next();
    if (!is_early) break;
    if (has_work && kPrefetchedTiles) prefetch(p, segment);
    MARK(1);
    ptx::wait_for_earlier_kernels();
    MARK(2);
    if (schedule.is_current()) break;
  }
  MARK(3);
  if (TUNE_TRIGGER == 2) ptx::let_next_kernel_start();

  // Only a run's first and last segment can be part of an item.
  Cursors at;
  int end_count = 0;
  while (has_work) {
    load(p, shared, segment, at);
    end_count = min(end_count + 1, 2);
    if (threadIdx.x == kRoleThreads) control.ends[end_count - 1] = segment;
    if ((has_work = schedule.has_next())) segment = schedule.next();
  }
  MARK(14);
  ptx::let_next_kernel_start();
  control.header_ring.wait_until_empty(at.header);
  if (threadIdx.x == kRoleThreads) control.headers[at.header.stage].is_past_end = true, control.end_count = end_count;
  control.header_ring.full[at.header.stage].arrive();
  ptx::wait_for_copies();
}

__global__ void __launch_bounds__(kThreads, kHeadSize <= 128 && kRows <= TUNE_TWO ? 2 : 1)
    decode(const __grid_constant__ Params p, int stages, unsigned* counters) {
  extern __shared__ __align__(128) char memory[];
  const Shared shared{memory, stages};
  Control& control = shared.control();
  const bool is_loader = warp() >= kRoleWarps;
  if (TUNE_TRIGGER == 0) ptx::let_next_kernel_start();
#ifdef TUNE_TRACE
  if (threadIdx.x == 0) for (int i = 0; i < 16; ++i) control.marks[i] = 0;
#endif
  if (!is_loader) MARK(0);
  if (threadIdx.x == 0) {
    control.header_ring.init(kRoleThreads, kRoleThreads);
    control.ring.init(kRoleThreads, kRoleThreads);
  }
  __syncthreads();

  if (is_loader) {
    run_loader(p, shared);
  } else {
    ptx::let_next_kernel_start();
    ptx::wait_for_earlier_kernels();
    for (Cursors at;; compute(p, shared, at)) {
      control.header_ring.wait_until_full(at.header);
      if (control.headers[at.header.stage].is_past_end) break;
      MARK(4);
    }
  }

  __syncthreads();
  if (!is_loader) MARK(11);
  if (threadIdx.x < 2) {
    control.merges[threadIdx.x] = threadIdx.x < control.end_count && SegmentMerge<kRows>(p, control.ends[threadIdx.x]).arrives_last(counters);
  }
  __syncthreads();
  if (!is_loader) MARK(12);
#pragma unroll 1
  for (int end = 0; end < 2; ++end) {
    if (control.merges[end]) SegmentMerge<kRows>(p, control.ends[end]).finish(counters);
  }
#ifdef TUNE_TRACE
  if (!is_loader) MARK(13);
  if (threadIdx.x == 0) {
    const unsigned at = p.scoring.to_log2 > 0 ? (reinterpret_cast<uint64_t>(p.lengths.data) / 4) % 64 : 0;
    for (int i = 0; i < 16; ++i) trace[at][blockIdx.x][i] = control.marks[i];
  }
#endif
}

void launch_decode(const Params& p) {
  const int64_t most_tiles =
      int64_t(p.batch) * p.kv_heads * Schedule::row_groups(p) * std::max(ceil_div(p.capacity, kKeys), 1);
  check_work_count(most_tiles);
  const int blocks = std::min(device_attribute(cudaDevAttrMultiProcessorCount, p.device), kCounters / kSlotsPerBlock);
  const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, p.device) - sizeof(Control);
  const int stages = std::min(room / kStageBytes, kMostStages);
  launch<decode>({std::min<int64_t>(blocks, most_tiles), kThreads, int(sizeof(Control)) + stages * kStageBytes}, p,
                 stages, CounterPool::counters_for(p));
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) { return run_launcher(ds_ops::launch_decode, *p); }

DS_OPS_EXPORT int64_t ds_ops_scratch_bytes(int multiprocessors) {
  return multiprocessors * ds_ops::kSlotsPerBlock * sizeof(ds_ops::PartialSlot<ds_ops::kRows>);
}
#ifdef TUNE_TRACE
DS_OPS_EXPORT void read_trace(void* host) { cudaMemcpyFromSymbol(host, ds_ops::trace, sizeof(ds_ops::trace)); void* a; cudaGetSymbolAddress(&a, ds_ops::trace); cudaMemset(a, 0, sizeof(ds_ops::trace)); }
#endif
