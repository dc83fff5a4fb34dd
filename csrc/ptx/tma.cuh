// Hopper's tensor memory accelerator.
#pragma once

#include <cuda.h>

#include "ptx/sync.cuh"

namespace ds_ops::ptx {

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads the map's box from these coordinates, innermost first. Whatever lies outside the tensor arrives as zeros.
__device__ inline void load_box(void* shared, const CUtensorMap& map, Mbarrier& barrier, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], "
      "[%2];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(barrier.address()), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

__device__ inline void load_box(void* shared, const CUtensorMap& map, Mbarrier& barrier, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
          shared_address(shared)),
      "l"(&map), "r"(barrier.address()), "r"(x), "r"(y)
      : "memory");
}

// For what is read once: it is the first to leave L2 again.
__device__ inline void stream_box(void* shared, const CUtensorMap& map, Mbarrier& barrier, int x, int y) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4}], [%2], policy; }" ::"r"(shared_address(shared)),
      "l"(&map), "r"(barrier.address()), "r"(x), "r"(y)
      : "memory");
}

// To the same place, and the same barrier, in each block of the cluster whose bit is set.
__device__ inline void load_box_for_blocks(uint16_t blocks, void* shared, const CUtensorMap& map, Mbarrier& barrier,
                                           int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(barrier.address()), "r"(x), "r"(y), "h"(blocks)
      : "memory");
}

// Orders this thread's ordinary shared-memory accesses against TMA and wgmma.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace ds_ops::ptx
