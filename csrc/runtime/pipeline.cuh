// A ring of shared-memory stages between loading warps and computing warps.
#pragma once

#include "ptx/sync.cuh"

namespace ds_ops {

// A thread's place in a ring.
struct Cursor {
  int stage = 0;
  int lap = 0;  // its parity only

  __device__ void advance(int stages) {
    if (++stage == stages) {
      stage = 0;
      lap ^= 1;
    }
  }
};

template <int kStages>
struct Ring {
  ptx::Mbarrier full[kStages], empty[kStages];

  __device__ void init(int loaders, int users) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(loaders);
      empty[stage].init(users);
    }
  }

  // A fresh barrier counts as having finished the phase before its first, so the first lap does not wait.
  __device__ void wait_until_empty(const Cursor& at) { empty[at.stage].wait(at.lap ^ 1); }
  __device__ void wait_until_full(const Cursor& at) { full[at.stage].wait(at.lap); }
};

}  // namespace ds_ops
