// What the lanes of a warp work out together. All of them call each function.
#pragma once

#include "runtime/variant.cuh"

namespace ds_ops {

// The lanes' values joined into one, which every lane gets.
template <typename T, typename Join>
__device__ T across_warp(T value, Join join) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) {
    value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

__device__ inline float warp_sum(float value) {
  return across_warp(value, [](float a, float b) { return a + b; });
}

// The sum of this lane's value and those of the lanes before it.
template <typename T>
__device__ T running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

}  // namespace ds_ops
