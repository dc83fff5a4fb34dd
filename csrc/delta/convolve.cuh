// The causal convolution of all chunks, with SiLU. q and k go to the records with unit length, and v to `out`.
#pragma once

#include "delta/chunk.cuh"

namespace ds_ops {

constexpr int kConvolversOnSm = 3;
constexpr int kThreadTokens = kChunkTokens * kRowLanes / kChunkThreads;  // of which a thread takes eight channels

__device__ inline void convolve_part(const DeltaParams& p, const Chunk& chunk, int part) {
  const int channel = threadIdx.x % kRowLanes * 8, first_row = threadIdx.x / kRowLanes * kThreadTokens;
  const Element* const inputs = chunk.head.input(chunk.first + first_row, part) + channel;
  uint4 window[kTaps - 1 + kThreadTokens] = {};
#pragma unroll
  for (int i = 0; i < kTaps - 1 + kThreadTokens; ++i) {
    const int row = i - (kTaps - 1);
    const bool exists = chunk.start + first_row + row >= 0 && first_row + row < chunk.count;
    if (exists) window[i] = *reinterpret_cast<const uint4*>(inputs + row * p.width);
  }
  if (chunk.start + first_row == 0 && !chunk.run.is_new) {
    const Element* const history = chunk.head.history(chunk.run.source) + (part * kDeltaSize + channel) * kTaps;
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      Elements<8> token;
#pragma unroll
      for (int j = 0; j < 8; ++j) token.values[j] = history[j * kTaps + 1 + i];
      window[i] = ptx::bit_cast<uint4>(token);
    }
  }
  const auto filters = Elements<8 * kTaps>::at(chunk.head.filters(part) + channel * kTaps);

  const bool is_value = part == ValueHead::kV;
  Element* const of_keys = elements(key_records(p, chunk.head)[chunk.first + first_row].q) + part * kDeltaSize;
  Element* const target = is_value ? chunk.head.out(chunk.first + first_row) : of_keys;
  const int stride = is_value ? p.value_heads * kDeltaSize : sizeof(KeyRecord) / sizeof(Element);
#pragma unroll
  for (int row = 0; row < kThreadTokens; ++row) {
    RowPiece<true> piece;
    float squares = kLengthEps / kRowLanes;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        sum = fmaf(ptx::bit_cast<Elements<8>>(window[row + tap])[i], filters[i * kTaps + tap], sum);
      }
      piece.values[i] = quick_silu(sum);
      squares = fmaf(piece.values[i], piece.values[i], squares);
    }
    squares = row_sum(squares);
    piece.update(piece, [factor = is_value ? 1 : rsqrtf(squares)](float x, float) { return x * factor; });
    if (first_row + row < chunk.count) piece.store(target + row * stride, channel, kDeltaSize);
  }
}

// Of the value heads that share a key head, the first also takes q, and the last k.
__global__ void __launch_bounds__(kChunkThreads, kConvolversOnSm) convolve(const __grid_constant__ DeltaParams p) {
  ptx::wait_for_earlier_kernels();
  for_own_chunks(p, [&](const Chunk& chunk) {
#pragma unroll 1
    for (int part = chunk.head.leads_group() ? ValueHead::kQ : ValueHead::kK; part <= ValueHead::kV; ++part) {
      if (part != ValueHead::kK || chunk.head.ends_group()) convolve_part(p, chunk, part);
    }
  });
}

}  // namespace ds_ops
