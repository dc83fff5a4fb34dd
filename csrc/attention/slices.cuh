// A warp has registers for 256 channels of 16 rows. So kSlices warps share the rows of a wider head, and each takes a
// slice of the channels in both products. They add up their partial scores in shared memory, and then all take the
// same softmax.
#pragma once

#include "attention/fragment.cuh"

namespace ds_ops {

__device__ inline int own_slice() { return kSlices > 1 ? threadIdx.x / kWarp % kSlices : 0; }

__device__ inline int own_row_tile() { return threadIdx.x / (kSlices * kWarp); }

// Of the warps that share 16 rows. They meet at a barrier of their own, from number 1 on.
template <int kKeys>
struct PartialScores {
  static constexpr int kQuads = Fragment<kKeys>::kSize / 4;
  float4 quads[kSlices][kQuads][kWarp];

  // In one order for all, so that they agree to the bit.
  __device__ void add_up(Fragment<kKeys>& scores) {
    const int barrier = 1 + own_row_tile();
    float* const own = scores.values;
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      quads[own_slice()][i][lane()] = {own[4 * i], own[4 * i + 1], own[4 * i + 2], own[4 * i + 3]};
    }
    ptx::sync(barrier, kSlices * kWarp);
    scores.clear();
#pragma unroll
    for (int i = 0; i < kSlices * kQuads; ++i) {
      const float4 quad = quads[i / kQuads][i % kQuads][lane()];
      float* const sums = own + i % kQuads * 4;
      sums[0] += quad.x, sums[1] += quad.y, sums[2] += quad.z, sums[3] += quad.w;
    }
    ptx::sync(barrier, kSlices * kWarp);
  }
};

}  // namespace ds_ops
