// A warp's 16 x N matrix in registers, in the layout that mma.sync and wgmma share.
//
// A lane holds rows lane / 4 and lane / 4 + 8, and of every 8 columns the pair from 2 * (lane % 4) on. The four lanes
// that share a row are a quad.
#pragma once

#include "ptx/copy.cuh"
#include "ptx/math.cuh"
#include "runtime/variant.cuh"

namespace ds_ops {

template <int kColumns>
struct Fragment {
  static constexpr int kSize = kColumns / 2;
  float values[kSize];

  // visit(value, half, column): `half` picks one of the lane's two rows, and `column` counts from first_column().
  template <typename Visitor>
  __device__ void for_each(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) visit(values[i], i / 2 % 2, i / 4 * 8 + i % 2);
  }

  // The first of the lane's two values in one row of a group of 8 columns.
  __device__ float* pair(int half, int column) { return values + column / 2 + 2 * half; }

  // Where products_fp8.cuh has left a lane four adjacent columns of the 16 from `column` on: those, times a factor.
  __device__ float4 four(int half, int column, float factor) {
    const float *even = pair(half, column), *odd = pair(half, column + 8);
    return {even[0] * factor, odd[0] * factor, even[1] * factor, odd[1] * factor};
  }

  __device__ void clear() {
    for_each([](float& value, int, int) { value = 0; });
  }

  // In half precision, where every four registers are the left operand of a product over 16 columns.
  template <typename T = Element>
  __device__ void pack(uint32_t (&packed)[kSize / 2]) const {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) packed[i] = ptx::pack<T>(values[2 * i], values[2 * i + 1]);
  }
};

__device__ inline int fragment_row(int half) { return lane() / 4 + 8 * half; }
__device__ inline int first_column() { return lane() % 4 * 2; }

// Writes one of the lane's rows, times `factor`. The whole warp calls it; `wanted` says whether this row exists.
__device__ inline void store_row(Element* row, bool wanted, Fragment<kSliceSize>& matrix, int half, float factor,
                                 int head_size) {
  const bool odd = lane() % 2;
  Element* own = row + first_column() + (odd && !kIsFloat32 ? 6 : 0);
  asm("" : "+l"(own));  // or the compiler keeps a 64-bit offset for every store
#pragma unroll
  for (int column = 0; column < kSliceSize; column += 16) {
    if (kSlices > 1 && column >= head_size) break;
    const float *left = matrix.pair(half, column), *right = matrix.pair(half, column + 8);
    const bool has_right = kSlices > 1 ? column + 8 < head_size : column + 16 < kHeadSize || head_size == kHeadSize;
    if constexpr (kIsFloat32) {
      auto* pairs = reinterpret_cast<float2*>(own + column);
      if (wanted) pairs[0] = {left[0] * factor, left[1] * factor};
      if (wanted && has_right) pairs[4] = {right[0] * factor, right[1] * factor};
    } else {
      // Neighbours trade a pair, so that each has four adjacent columns and the quad fills a 32-byte sector.
      const uint32_t low = ptx::pack<Element>(left[0] * factor, left[1] * factor);
      const uint32_t high = ptx::pack<Element>(right[0] * factor, right[1] * factor);
      const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      ptx::store_if(wanted && (has_right || !odd), own + column, odd ? traded : low, odd ? high : traded);
    }
  }
}

// The same for a matrix that is held in fours.
__device__ inline void store_row_of_fours(Element* row, bool wanted, Fragment<kSliceSize>& matrix, int half,
                                          float factor) {
#pragma unroll
  for (int column = 0; column < kSliceSize; column += 16) {
    const float4 four = matrix.four(half, column, factor);
    ptx::store_if(wanted, row + 2 * first_column() + column, ptx::pack<Element>(four.x, four.y),
                  ptx::pack<Element>(four.z, four.w));
  }
}

}  // namespace ds_ops
