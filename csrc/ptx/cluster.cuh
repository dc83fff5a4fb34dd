// Blocks that read each other's shared memory. Before Hopper a cluster is one block.
#pragma once

#include <cstdint>

namespace ds_ops::ptx {

__device__ inline void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.release.aligned; barrier.cluster.wait.acquire.aligned;" ::: "memory");
#else
  __syncthreads();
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

}  // namespace ds_ops::ptx
