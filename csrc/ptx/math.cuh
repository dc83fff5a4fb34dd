// The special function unit, packing to half precision, and work on bits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

namespace ds_ops::ptx {

// Within 2 float32 ulps.
__device__ inline float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 float32 ulp.
__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Relative error 2^-11: for half precision only.
__device__ inline float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <typename T>
__device__ inline uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The e4m3 codes of value(0) to value(7). One that is too large saturates, and a NaN stays one.
template <typename Source>
__device__ uint2 pack_fp8(Source value) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    words[i / 4] |= uint32_t(__nv_cvt_float2_to_fp8x2({value(i), value(i + 1)}, __NV_SATFINITE, __NV_E4M3))
                    << i % 4 * 8;
  }
  return {words[0], words[1]};
}

template <typename To, typename From>
__device__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

__device__ inline float2 unpack_halves(uint32_t pair) {
  return {__half2float(__ushort_as_half(pair)), __half2float(__ushort_as_half(pair >> 16))};
}

// Each of the selector's low four nibbles picks one of the eight bytes, or with 8 added that byte's sign, eight times.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Hides where a value came from, so that the compiler neither works it out again nor shares work with its source.
__device__ inline int opaque(int value) { return __shfl_sync(~0u, value, threadIdx.x % 32); }

template <typename T>
__device__ T* opaque(T* pointer) {
  return reinterpret_cast<T*>(__shfl_sync(~0u, reinterpret_cast<uint64_t>(pointer), threadIdx.x % 32));
}

// The same at no cost, which hides it from the optimiser but not from the assembler.
__device__ inline int veiled(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// (a & mask) | bits. With two constants the compiler would take two instructions.
__device__ inline uint32_t and_or(uint32_t a, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(bits));
  return a;
}

// Two e4m3 codes as float16, exactly.
__device__ inline uint32_t halves_of_fp8(uint16_t codes) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ >= 890 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
#else
  // The fields become float16's, and 256 makes up for the bias. Only a NaN carries into the exponent's top bit.
  const uint32_t fields = permute_bytes(codes, 0, 0x9180) << 7 & 0xbf80bf80;
  const uint32_t small = and_or(fields + 0x00800080, 0x40004000, fields);
  asm("mul.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(small), "r"(0x5c005c00));
#endif
  return pair;
}

}  // namespace ds_ops::ptx
