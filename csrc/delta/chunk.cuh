// What the kernels for chunks share: their work, and their scratch memory.
#pragma once

#include "attention/products_mma.cuh"
#include "delta/run.cuh"

namespace ds_ops {

static_assert(kHeadSize == kDeltaSize && !kIsFloat32);

constexpr int kChunkWarps = kChunkTokens / 16, kChunkThreads = kChunkWarps * kWarp;
constexpr int kRowLanes = kDeltaSize / 8;  // that take eight channels each of one vector

__device__ inline KeyRecord* key_records(const DeltaParams& p, const ValueHead& head) {
  return static_cast<KeyRecord*>(p.scratch) + int64_t(head.key_head) * p.tokens;
}

__device__ inline ValueRecord* value_records(const DeltaParams& p, const ValueHead& head) {
  KeyRecord* const end_of_keys = static_cast<KeyRecord*>(p.scratch) + int64_t(p.key_heads) * p.tokens;
  return reinterpret_cast<ValueRecord*>(end_of_keys) + int64_t(head.head) * p.tokens;
}

__device__ inline Element* elements(uint16_t* bits) { return reinterpret_cast<Element*>(bits); }

__device__ inline float quick_silu(float x) { return x * ptx::reciprocal(1 + ptx::exp2(x * float(-M_LOG2E))); }

__device__ inline float row_sum(float value) {
#pragma unroll
  for (int distance = kRowLanes / 2; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Only the device knows which sequences bring chunks. Their items are laid end to end, and the blocks take them in
// turn. All threads call this, and each gets the same visit(run, the item's number in its run).
template <typename Count, typename Visitor>
__device__ void for_own_items(const DeltaParams& p, Count items_of, Visitor visit) {
  int next = blockIdx.x;
#pragma unroll 1
  for (int base = 0; base < p.batch; base += kWarp) {
    const Run own = run_of(p, base + lane() < p.batch ? base + lane() : 0);
    unsigned waiting = __ballot_sync(kAllLanes, base + lane() < p.batch && !own.is_broken && own.count > p.step_tokens);
#pragma unroll 1
    for (const int own_items = items_of(own); waiting; waiting &= waiting - 1) {
      const int owner = __ffs(waiting) - 1, items = __shfl_sync(kAllLanes, own_items, owner);
#pragma unroll 1
      for (; next < items; next += gridDim.x) visit(run_of(p, base + owner), next);
      next -= items;
    }
  }
}

// Up to kChunkTokens of one sequence, for one value head.
struct Chunk {
  Run run;
  ValueHead head;
  int start;  // in the run
  int first, count;
};

template <typename Visitor>
__device__ void for_own_chunks(const DeltaParams& p, Visitor visit) {
  const auto items_of = [&](const Run& run) { return ceil_div(run.count, kChunkTokens) * p.value_heads; };
  for_own_items(p, items_of, [&](const Run& run, int item) {
    const int start = item / p.value_heads * kChunkTokens;
    visit(Chunk{run, {p, item % p.value_heads}, start, run.first + start, min(run.count - start, kChunkTokens)});
  });
}

}  // namespace ds_ops
