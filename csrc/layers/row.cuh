// The norm and the activations, in float32, on rows that threads share out 16 bytes at a time.
#pragma once

#include "layer_params.h"
#include "runtime/variant.cuh"

namespace ds_ops {

constexpr int kPiece = 16 / sizeof(Element);

// A row's elements from `start` on. A row may have any width and alignment, and reads as zeros past its end.
struct Piece {
  float values[kPiece];

  __device__ static Piece load(const Element* row, int start, int width) {
    Packed packed;
    if (is_whole(row, start, width)) {
      packed = *reinterpret_cast<const Packed*>(row + start);
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) packed.elements[i] = start + i < width ? row[start + i] : Element(0.f);
    }
    Piece piece;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece.values[i] = packed.elements[i];
    return piece;
  }

  __device__ void store(Element* row, int start, int width) const {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) packed.elements[i] = values[i];
    if (is_whole(row, start, width)) {
      *reinterpret_cast<Packed*>(row + start) = packed;
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        if (start + i < width) row[start + i] = packed.elements[i];
      }
    }
  }

  // value = change(value, the other's value)
  template <typename Change>
  __device__ void update(const Piece& other, Change change) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] = change(values[i], other.values[i]);
  }

 private:
  struct alignas(16) Packed {
    Element elements[kPiece];
  };

  __device__ static bool is_whole(const Element* row, int start, int width) {
    return start + kPiece <= width && reinterpret_cast<uintptr_t>(row) % 16 == 0;
  }
};

template <typename Visitor>
__device__ void for_own_pieces(int width, Visitor visit) {
  for (int start = threadIdx.x * kPiece; start < width; start += blockDim.x * kPiece) visit(start);
}

// The mean of term(x) over a row, in every thread of the block.
template <typename Term>
__device__ float row_mean(const Element* row, int width, Term term) {
  __shared__ float of_warps[kWarp];
  float sum = 0;
  for_own_pieces(width, [&](int start) {
    const Piece piece = Piece::load(row, start, width);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) sum += start + i < width ? term(piece.values[i]) : 0;
  });
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  if (lane() == 0) of_warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = 0;
  for (int i = 0; i < blockDim.x / kWarp; ++i) sum += of_warps[i];
  __syncthreads();
  return sum / width;
}

// The whole block calls this. A thread reads only its own pieces, of the row and of the norm's weight and bias.
__device__ inline void normalize_row(const Norm& norm, const Element* row, Element* out, bool adds, int width) {
  const float mean = norm.centred ? row_mean(row, width, [](float x) { return x; }) : 0;
  const float factor = rsqrtf(row_mean(row, width, [&](float x) { return (x - mean) * (x - mean); }) + norm.eps);
  const auto *weight = static_cast<const Element*>(norm.weight), *bias = static_cast<const Element*>(norm.bias);
  for_own_pieces(width, [&](int start) {
    const auto sum = [](float x, float y) { return x + y; };
    Piece piece = Piece::load(row, start, width);
    piece.update(piece, [&](float x, float) { return (x - mean) * factor; });
    if (weight)
      piece.update(Piece::load(weight, start, width), [&](float x, float w) { return x * (w + norm.offset); });
    if (bias) piece.update(Piece::load(bias, start, width), sum);
    if (adds) piece.update(Piece::load(out, start, width), sum);
    piece.store(out, start, width);
  });
}

__device__ inline float times_sigmoid(float x, float argument) {
  return kIsFloat32 ? x / (1 + expf(-argument)) : __fdividef(x, 1 + __expf(-argument));
}

__device__ inline float activated(Activation activation, float x) {
  constexpr float kTwiceRootOfTwoOverPi = M_2_SQRTPI * M_SQRT2;
  switch (activation) {
    case Activation::kRelu:
      return x < 0 ? 0 : x;
    case Activation::kSilu:
      return times_sigmoid(x, x);
    case Activation::kGelu:
      return 0.5f * x * (1 + erff(x * float(M_SQRT1_2)));
    case Activation::kGeluTanh:  // (1 + tanh(y)) / 2 is the sigmoid of 2y
      return times_sigmoid(x, kTwiceRootOfTwoOverPi * x * fmaf(0.044715f * x, x, 1));
    default:
      return x;
  }
}

}  // namespace ds_ops
