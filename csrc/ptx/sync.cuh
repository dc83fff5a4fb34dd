// Barriers and other ordering: within a block, between blocks, between kernels.
#pragma once

#include <cstdint>

namespace ds_ops::ptx {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

class Mbarrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory"); }

  // Arrives once this thread's earlier cp.async copies have landed.
  __device__ void arrive_with_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // The phase also waits for this many bytes of asynchronous writes. On Hopper and later.
  __device__ void arrive_with_bytes(int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
#endif
  }

  __device__ void wait(int parity) {
#if __CUDA_ARCH__ >= 900
#define DS_OPS_POLL "try_wait"
#else
#define DS_OPS_POLL "test_wait"
#endif
    asm volatile("{ .reg .pred done;\n again: mbarrier." DS_OPS_POLL
                 ".parity.shared.b64 done, [%0], %1;\n @!done bra again; }" ::"r"(address()),
                 "r"(parity)
                 : "memory");
#undef DS_OPS_POLL
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Named barriers. Number 0 is __syncthreads().
__device__ inline void sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Whether `holds` does for any of the threads that meet.
__device__ inline bool sync_any(int barrier, int threads, bool holds) {
  int any;
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.s32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(barrier), "r"(threads), "r"(int(holds))
               : "memory");
  return any;
}

__device__ inline void arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// True for the last of `arrivals` callers, which then sees the others' writes. The counter ends at zero again.
__device__ inline bool arrives_last(unsigned* counter, unsigned arrivals) {
  unsigned earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(arrivals - 1)
               : "memory");
  return earlier == arrivals - 1;
}

// Programmatic dependent launch. Before Hopper kernels do not overlap, and these do nothing.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace ds_ops::ptx
