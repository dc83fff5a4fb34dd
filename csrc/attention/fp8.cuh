// The codes of an FP8 cache. Every one of them is a half-precision number too, so reading them rounds nothing.
#pragma once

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

// Of eight channels.
__device__ inline uint2 to_codes(const Element* channels, float scale) {
  const float reciprocal = __frcp_rn(scale);
  return ptx::pack_fp8([&](int i) { return quotient_of(channels[i], scale, reciprocal); });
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

__device__ inline uint4 elements_of_codes(uint2 codes) {
  return {elements_of_codes(codes.x, 0), elements_of_codes(codes.x, 1), elements_of_codes(codes.y, 0),
          elements_of_codes(codes.y, 1)};
}

// Every block of queries would turn the same codes into elements again. So where a call has scratch memory, append
// leaves the new tokens' there for the Hopper prefill, as [2, B, S, Hkv, D].
__host__ __device__ inline Vectors expanded_tokens(const Params& p, bool values) {
  const int64_t token = p.kv_heads * p.head_size, row = p.queries * token;
  return {static_cast<Element*>(p.scratch) + values * batch_rows(p) * row, kRagged ? 0 : row, p.head_size, token};
}

}  // namespace ds_ops
