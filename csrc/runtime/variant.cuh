// What this library is compiled for. ds_ops/jit/variants.py sets the macros.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <type_traits>

#include "params.h"

namespace ds_ops {

using Element = DS_OPS_ELEMENT;
using MaskElement = DS_OPS_MASK;
using KeyBiasElement = DS_OPS_KEY_BIAS;

constexpr int kHeadSize = DS_OPS_HEAD_SIZE;  // Params::head_size, rounded up; the extra channels are zeros
constexpr int kSlices = kHeadSize > 256 ? 4 : 1, kSliceSize = kHeadSize / kSlices;  // see attention/slices.cuh
constexpr bool kIsFloat32 = std::is_same_v<Element, float>;
constexpr bool kSoftcap = DS_OPS_SOFTCAP;
constexpr bool kAlibi = DS_OPS_ALIBI;
constexpr bool kPaged = DS_OPS_PAGED;
constexpr bool kTree = DS_OPS_TREE;
constexpr bool kRagged = DS_OPS_RAGGED;
constexpr bool kFp8Cache = DS_OPS_FP8_CACHE;
constexpr bool kLatent = DS_OPS_LATENT;
constexpr bool kHasTerms = !std::is_void_v<MaskElement> || !std::is_void_v<KeyBiasElement>;

using Stored = std::conditional_t<kFp8Cache, uint8_t, Element>;  // what the cache holds

enum class Weights { kPlain, kFp8, kInt8, kInt4, kMxfp4 };
constexpr Weights kWeights = Weights::DS_OPS_WEIGHTS;
constexpr bool kQuantized = kWeights != Weights::kPlain;
constexpr int kGroup = DS_OPS_GROUP;  // the inputs that share a scale of quantised weights; 0 for a whole row

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

template <typename Integer>
__host__ __device__ constexpr Integer ceil_div(Integer count, Integer size) {
  return (count + size - 1) / size;
}

__device__ inline int lane() { return threadIdx.x % kWarp; }

// The shuffle tells the compiler that the lanes agree, so that it may use uniform registers.
__device__ inline int warp() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

}  // namespace ds_ops
