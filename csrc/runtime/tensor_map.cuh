// Describes a tensor of 16-bit elements to TMA, for boxes whose rows are 128 bytes and land swizzled.
#pragma once

#include "runtime/launch.cuh"

namespace ds_ops {

// Axes go from the innermost outwards, and the strides are in bytes.
template <int kRank>
CUtensorMap encode_tensor_map(const void* data, const cuuint64_t (&sizes)[kRank],
                              const cuuint64_t (&strides)[kRank - 1], const cuuint32_t (&box)[kRank],
                              CUtensorMapL2promotion promotion) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, const_cast<void*>(data), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail("cuTensorMapEncodeTiled failed with code %d", status);
  }
  return map;
}

}  // namespace ds_ops
