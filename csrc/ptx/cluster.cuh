// Blocks that use each other's shared memory. Before Hopper a cluster is one block.
#pragma once

#include "ptx/sync.cuh"

namespace ds_ops::ptx {

__device__ inline void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;" ::: "memory");
#else
  __syncthreads();
#endif
}

// The same, but it orders only the accesses to shared memory, which takes far less time.
__device__ inline void share_with_cluster() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed.aligned;\n"
      "barrier.cluster.wait.acquire.aligned;" ::
          : "memory");
#else
  sync_cluster();
#endif
}

// The same, but it orders no access to memory.
__device__ inline void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// The same shared variable in another block of the cluster.
template <typename T>
__device__ inline const T* in_block(int rank, const T* shared) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
#endif
  return shared;
}

// All threads of the cluster meet, and may then use the mbarriers that any has initialised. It waits for no other
// access to memory, as sync_cluster() would.
__device__ inline void publish_barriers_to_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
#endif
}

// Arrives at the same barrier in any block of the cluster. It orders no access to memory.
__device__ inline void arrive_in_block(int rank, Mbarrier& barrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 barrier; mapa.shared::cluster.u32 barrier, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [barrier]; }" ::"r"(barrier.address()),
      "r"(rank)
      : "memory");
#endif
}

// Writes a variable of another block, and counts its bytes at that block's barrier.
__device__ inline void send_to_block(int rank, float* shared, float value, Mbarrier& barrier) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{ .reg .b32 to, barrier; mapa.shared::cluster.u32 to, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], %1, [barrier]; }" ::"r"(
          shared_address(shared)),
      "r"(__float_as_uint(value)), "r"(barrier.address()), "r"(rank)
      : "memory");
#endif
}

}  // namespace ds_ops::ptx
