// The norm and the activations, in float32, on rows that threads share out 16 bytes at a time.
#pragma once

#include "layer_params.h"
#include "runtime/warp.cuh"

namespace ds_ops {

constexpr int kPiece = 16 / sizeof(Element);

// A row's elements from `start` on. With kWhole, rows are known to consist of aligned pieces. Otherwise one may have
// any width and alignment, and reads as zeros past its end.
template <bool kWhole>
struct RowPiece {
  float values[kPiece];

  __device__ static RowPiece load(const Element* row, int start, int width) {
    Packed packed;
    if (is_whole(row, start, width)) {
      packed = *reinterpret_cast<const Packed*>(row + start);
    } else {
#pragma unroll
      for (int i = 0; i < kPiece; ++i) packed.elements[i] = start + i < width ? row[start + i] : Element(0.f);
    }
    RowPiece piece;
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
  __device__ void update(const RowPiece& other, Change change) {
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] = change(values[i], other.values[i]);
  }

 private:
  struct alignas(16) Packed {
    Element elements[kPiece];
  };

  __device__ static bool is_whole(const Element* row, int start, int width) {
    return kWhole || (start + kPiece <= width && reinterpret_cast<uintptr_t>(row) % 16 == 0);
  }
};

// Turns a piece of a row into that of its norm, given the row's mean and the factor that its spread asks for.
template <bool kWhole>
__device__ void finish_norm(const Norm& norm, float mean, float factor, RowPiece<kWhole>& piece, int start, int width) {
  using Piece = RowPiece<kWhole>;
  const auto *weight = static_cast<const Element*>(norm.weight), *bias = static_cast<const Element*>(norm.bias);
  const float offset = norm.offset;
  piece.update(piece, [&](float x, float) { return (x - mean) * factor; });
  if (weight) piece.update(Piece::load(weight, start, width), [&](float x, float w) { return x * (w + offset); });
  if (bias) piece.update(Piece::load(bias, start, width), [](float x, float y) { return x + y; });
}

// The adjacent warps that share a row. A block may hold several crews, which then all call the same functions.
template <bool kWhole>
struct Crew {
  using Piece = RowPiece<kWhole>;
  int threads, member;

  template <typename Visitor>
  __device__ void for_own_pieces(int width, Visitor visit) const {
    for (int start = member * kPiece; start < width; start += threads * kPiece) visit(start);
  }

  // The sum of term(x) over the row, in every member. `of_warps` is shared memory that no other call uses.
  template <typename Term>
  __device__ float sum(const Element* row, int width, float* of_warps, Term term) const {
    float total = 0;
    for_own_pieces(width, [&](int start) {
      const Piece piece = Piece::load(row, start, width);
#pragma unroll
      for (int i = 0; i < kPiece; ++i) total += kWhole || start + i < width ? term(piece.values[i]) : 0;
    });
    total = warp_sum(total);
    if (lane() == 0) of_warps[threadIdx.x / kWarp] = total;
    __syncthreads();
    total = 0;
    for (int i = 0; i < threads / kWarp; ++i) total += of_warps[(threadIdx.x - member) / kWarp + i];
    return total;
  }

  // In place, and once in a kernel.
  __device__ void normalize(const Norm& norm, Element* row, int width) const {
    __shared__ float of_warps[2][kWarp];
    const float share = 1.f / width;
    const float mean = norm.centred ? share * sum(row, width, of_warps[0], [](float x) { return x; }) : 0;
    const float squares = sum(row, width, of_warps[1], [&](float x) { return (x - mean) * (x - mean); });
    const float factor = rsqrtf(fmaf(squares, share, norm.eps));
    for_own_pieces(width, [&](int start) {
      Piece piece = Piece::load(row, start, width);
      finish_norm(norm, mean, factor, piece, start, width);
      piece.store(row, start, width);
    });
  }
};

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

// Calls use(the activation as a constant), so that a loop in there holds no branch.
template <Activation kTried = Activation::kNone, typename User>
__device__ void with_constant(Activation activation, User use) {
  if constexpr (kTried != Activation::kGeluTanh) {
    if (activation != kTried) return with_constant<Activation(int(kTried) + 1)>(activation, use);
  }
  use(kTried);
}

}  // namespace ds_ops
