// The blocks of a cluster, working on one row of scores. Results do not depend on timing: sums are of integers.
#pragma once

#include "ptx/cluster.cuh"
#include "runtime/warp.cuh"

namespace ds_ops {

constexpr int kThreads = 512;
constexpr int kMostBlocks = 8;  // the largest cluster that needs no opting in
constexpr int kDigitBits = 8, kBins = 1 << kDigitBits;

// Every thread calls each method. What blocks exchange alternates between two places, so one barrier is enough.
class Team {
 public:
  struct Shared {
    uint64_t of_warps[kThreads / kWarp], of_block[2];
    uint32_t bins[2][kBins], of_scanning_warps[kBins / kWarp];
    uint32_t digit, weight_before;
  };

  __device__ Team(Shared& shared, int blocks) : shared_(shared), blocks_(blocks) {
    if (threadIdx.x < kBins) shared_.bins[0][threadIdx.x] = 0;
    __syncthreads();
  }

  // No block may leave while another still reads from it.
  __device__ ~Team() { ptx::sync_cluster(); }

  __device__ uint64_t largest(uint64_t value) {
    return reduce(value, [](uint64_t a, uint64_t b) { return max(a, b); });
  }

  __device__ uint64_t sum(uint64_t value) {
    return reduce(value, [](uint64_t a, uint64_t b) { return a + b; });
  }

  // The smallest key at which the weights of all keys up to it reach `target`, by radix selection on the digits from
  // `top_bit` down to `low_bit`. The bits below are ones. each_item(add) calls add(key, weigh) for a thread's items.
  template <typename EachItem>
  __device__ uint64_t select(uint32_t target, int top_bit, int low_bit, EachItem each_item) {
    uint64_t found = 0;
    for (int shift = top_bit - kDigitBits; shift >= low_bit; shift -= kDigitBits) {
      uint32_t* const bins = shared_.bins[histograms_ % 2];
      each_item([&](uint64_t key, auto weigh) {
        if (key >> shift >> kDigitBits == found) atomicAdd(bins + (key >> shift) % kBins, weigh());
      });
      ptx::sync_cluster();
      find_digit(bins, target);
      found = found << kDigitBits | shared_.digit;
      target -= shared_.weight_before;
    }
    return ((found + 1) << low_bit) - 1;
  }

 private:
  // Zero must be neutral to `join`.
  template <typename Join>
  __device__ uint64_t reduce(uint64_t value, Join join) {
    uint64_t* const own = shared_.of_block + reductions_++ % 2;
    value = across_warp(value, join);
    if (lane() == 0) shared_.of_warps[threadIdx.x / kWarp] = value;
    __syncthreads();
    if (threadIdx.x < kWarp) {
      value = across_warp(lane() < kThreads / kWarp ? shared_.of_warps[lane()] : 0, join);
      if (lane() == 0) *own = value;
    }
    ptx::sync_cluster();
    return across_warp(lane() < blocks_ ? *ptx::in_block(lane(), own) : 0, join);
  }

  // The bin in which the running sum reaches the target, or the last if it never does.
  __device__ void find_digit(const uint32_t* bins, uint32_t target) {
    const int bin = threadIdx.x;
    uint32_t weight = 0, running = 0;
    ++histograms_;
    if (bin < kBins) {
#pragma unroll
      for (int rank = 0; rank < kMostBlocks; ++rank) weight += rank < blocks_ ? *ptx::in_block(rank, bins + bin) : 0;
      running = running_sum(weight);
      if (lane() == kWarp - 1) shared_.of_scanning_warps[bin / kWarp] = running;
      shared_.bins[histograms_ % 2][bin] = 0;
    }
    __syncthreads();
    if (bin < kBins) {
      for (int earlier = 0; earlier < bin / kWarp; ++earlier) running += shared_.of_scanning_warps[earlier];
      if (running - weight < target && (running >= target || bin == kBins - 1)) {
        shared_.digit = bin;
        shared_.weight_before = running - weight;
      }
    }
    __syncthreads();
  }

  Shared& shared_;
  const int blocks_;
  int reductions_ = 0, histograms_ = 0;
};

}  // namespace ds_ops
