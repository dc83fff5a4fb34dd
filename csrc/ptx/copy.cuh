// Moving data to and from global memory.
//
// Each access takes its condition as an argument. As plain C++ that would become a branch, with the address computed
// again inside it.
#pragma once

#include "ptx/math.cuh"
#include "ptx/sync.cuh"

namespace ds_ops::ptx {

// Copies 16 bytes, or without `read` writes 16 zeros. It takes no L2 cache hint: with one, ptxas 13.0 emits an illegal
// instruction for some address forms.
__device__ inline void copy_async(bool wanted, void* shared, const void* global, bool read) {
  asm volatile(
      "{ .reg .pred wanted, zeros; setp.ne.s32 wanted, %0, 0; setp.eq.s32 zeros, %3, 0;\n"
      "@wanted cp.async.cg.shared.global [%1], [%2], 16, zeros; }" ::"r"(int(wanted)),
      "r"(shared_address(shared)), "l"(global), "r"(int(read))
      : "memory");
}

template <typename T>
__device__ inline void copy_value_async(bool wanted, T* shared, const T* global) {
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], %3; }" ::"r"(int(wanted)),
      "r"(shared_address(shared)), "l"(global), "n"(sizeof(T))
      : "memory");
}

__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until only the latest kPending of this thread's groups may still be under way.
template <int kPending>
__device__ inline void wait_for_groups_of_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// These read from L2, where the writes of other blocks are.
__device__ inline void load_if(bool wanted, const int* global, int& to) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %1, 0; @p ld.global.cg.s32 %0, [%2]; }"
               : "+r"(to)
               : "r"(int(wanted)), "l"(global)
               : "memory");
}

__device__ inline void load_if(bool wanted, const float2* global, float& x, float& y) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; @p ld.global.cg.v2.f32 {%0, %1}, [%3]; }"
               : "+f"(x), "+f"(y)
               : "r"(int(wanted)), "l"(global)
               : "memory");
}

__device__ inline void load_if(bool wanted, const float4* global, float4& to) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %4, 0; @p ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%5]; }"
               : "+f"(to.x), "+f"(to.y), "+f"(to.z), "+f"(to.w)
               : "r"(int(wanted)), "l"(global)
               : "memory");
}

__device__ inline void store_if(bool wanted, void* global, uint32_t low, uint32_t high) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int(wanted)),
               "l"(global), "r"(low), "r"(high)
               : "memory");
}

// Adds four pairs of T to 16 bytes where they lie, and waits for nothing. On Hopper and later.
template <typename T>
__device__ void add_in_place(uint4* global, const uint32_t (&pairs)[4]) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
#define DS_OPS_ADD(type)                                                                                               \
  asm volatile("red.global.add.noftz.v4." type " [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(pairs[0]), "r"(pairs[1]), \
               "r"(pairs[2]), "r"(pairs[3])                                                                            \
               : "memory")
#else
#define DS_OPS_ADD(type)      \
  for (int i = 0; i < 4; ++i) \
  asm volatile("red.global.add.noftz." type " [%0], %1;" ::"l"(&global->x + i), "r"(pairs[i]) : "memory")
#endif
  if constexpr (std::is_same_v<T, half>) {
    DS_OPS_ADD("f16x2");
  } else {
    DS_OPS_ADD("bf16x2");
  }
#undef DS_OPS_ADD
}

__device__ inline void prefetch_to_l1(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }
__device__ inline void prefetch_to_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// On Hopper and later. Address and size are multiples of 16.
__device__ inline void prefetch_to_l2(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

}  // namespace ds_ops::ptx
