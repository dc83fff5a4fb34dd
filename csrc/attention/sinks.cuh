// Attention sinks: each query head has one more logit in its softmax, with no value behind it.
//
// They are a run-time parameter, since a row meets its sink only once, after its last key. No sink is one of -inf.
#pragma once

#include "attention/softmax.cuh"

namespace ds_ops {

__device__ inline const void* sink_address(const Params& p, int head) {
  return static_cast<const char*>(p.sinks.data) + head * p.sinks.head_bytes;
}

__device__ inline float sink_of(const Params& p, int head) {
  if (!p.sinks.data) return -INFINITY;
  const void* const address = sink_address(p, head);
  if (p.sinks.type == Sinks::kFloat32) return *static_cast<const float*>(address);
  const uint16_t bits = *static_cast<const uint16_t*>(address);
  return p.sinks.type == Sinks::kFloat16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(uint32_t(bits) << 16);
}

// What a sink adds to the sum of a row that has seen a key. If that overflows, the row's normaliser is 0.
// All the row's channels share its error, so for float32 it is taken in double.
__device__ inline float sink_weight(float sink, float reference) {
  if constexpr (kIsFloat32) return exp2(sink * M_LOG2E - reference);
  return ptx::exp2(fmaf(sink, float(M_LOG2E), -reference));
}

// A sink as a key whose value is zeros. Its reference stays finite, or a merge would compute inf - inf.
__device__ inline Partial sink_as_partial(float sink) {
  constexpr float kLargest = 1e38f;
  return {{0, 0, 0, 0}, (sink > kLargest ? kLargest : sink) * float(M_LOG2E), 1};
}

}  // namespace ds_ops
