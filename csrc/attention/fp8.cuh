// The codes of an FP8 cache. Every one of them is a half-precision number too, so reading them rounds nothing.
#pragma once

#include <cuda_fp8.h>

#include "attention/sequence.cuh"
#include "ptx/math.cuh"

namespace ds_ops {

__device__ inline const float* cache_scale(const Params& p, bool of_values, int kv_head) {
  return entry(p.cache_scales[of_values], kv_head, 0);
}

// The same number as x / scale, wherever FP8 can tell. A division would be a call, and eight of them a long chain.
__device__ inline float quotient_of(float x, float scale, float reciprocal) {
  const float rough = x * reciprocal;
  return fabsf(rough) < 512 ? fmaf(fmaf(-rough, scale, x), reciprocal, rough) : rough;
}

// Eight channels. A quotient that is too large saturates, and a NaN stays one.
__device__ inline uint2 to_codes(const Element* channels, float scale) {
  const float reciprocal = __frcp_rn(scale);
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const float2 pair{quotient_of(channels[i], scale, reciprocal), quotient_of(channels[i + 1], scale, reciprocal)};
    words[i / 4] |= uint32_t(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)) << i % 4 * 8;
  }
  return {words[0], words[1]};
}

// The lower or the upper two of a word's codes.
__device__ inline float2 floats_of_codes(uint32_t codes, int pair) {
  return ptx::unpack_halves(ptx::halves_of_fp8(codes >> 16 * pair));
}

__device__ inline uint32_t elements_of_codes(uint32_t codes, int pair) {
  if constexpr (std::is_same_v<Element, half>) return ptx::halves_of_fp8(codes >> 16 * pair);
  const float2 values = floats_of_codes(codes, pair);
  return ptx::pack<Element>(values.x, values.y);
}

}  // namespace ds_ops
