// Moving data to and from global memory.
#pragma once

#include "ptx/sync.cuh"

namespace ds_ops::ptx {

// Copies 16 bytes, or writes 16 zeros and reads nothing.
__device__ inline void copy_async(void* shared, const void* global, bool read) {
#ifndef TUNE_L2
#define TUNE_L2 2
#endif
#if TUNE_L2 == 2
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(shared_address(shared)), "l"(global),
               "r"(read ? 16 : 0), "l"(policy)
               : "memory");
#elif TUNE_L2 == 1
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(read ? 16 : 0)
               : "memory");
#else
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(read ? 16 : 0)
               : "memory");
#endif
}

template <typename T>
__device__ inline void copy_async(T* shared, const T* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(shared)), "l"(global), "n"(sizeof(T))
               : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Eight bytes. As plain C++ this becomes a branch, with the address computed again inside it.
__device__ inline void store_if(bool wanted, void* global, uint32_t low, uint32_t high) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int(wanted)),
               "l"(global), "r"(low), "r"(high)
               : "memory");
}

__device__ inline void prefetch_line(const void* global, int bytes) {
  for (int at = 0; at < bytes; at += 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(global) + at));
}

// A hint, on Hopper and later. Address and size are multiples of 16.
__device__ inline void prefetch_to_l2(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
#if TUNE_PL2
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(global), "r"(bytes), "l"(policy));
#else
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
#endif
}

}  // namespace ds_ops::ptx
