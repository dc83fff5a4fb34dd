// Writes quantised weights out as plain ones, for so many tokens that cuBLAS is worth it. A block takes a row.
#include "layers/codes.cuh"
#include "layers/row.cuh"
#include "layers/weight_parts.cuh"
#include "ptx/sync.cuh"

namespace ds_ops {

constexpr int kThreads = 128, kHeld = 4;  // a thread has that many loads in flight
constexpr int kOwnInputs = 8;             // of one load

using Codes = std::conditional_t<kWeights == Weights::kInt4, uint4, uint2>;

__device__ void store(const Codes& codes, const Decoder<half>& decoder, Element* row, int start, int width) {
  uint32_t words[sizeof(Codes) / sizeof(uint32_t)], pairs[kOwnInputs / 2];
  memcpy(words, &codes, sizeof codes);
#pragma unroll
  for (int i = 0; i < kOwnInputs / 2; ++i) {
    pairs[i] = kWeights == Weights::kInt4 ? decoder.pair(words[i], start % kRun / kOwnInputs)
                                          : decoder.pair(words[i / 2], i % 2);
  }
  half values[kOwnInputs];
  memcpy(values, pairs, sizeof pairs);
#pragma unroll
  for (int first = 0; first < kOwnInputs; first += kPiece) {
    RowPiece<false> piece;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) piece.values[i] = float(values[first + i]) * decoder.scale();
    piece.store(row, start + first, width);
  }
}

__global__ void __launch_bounds__(kThreads)
    expand(const __grid_constant__ ProjectParams p, const __grid_constant__ PartBlocks rows) {
  constexpr int kStep = kThreads * kOwnInputs, kCodesInputs = sizeof(Codes) / 2 * kPack;
  const OwnPart own = rows.find(p, blockIdx.x);
  const auto* source = static_cast<const uint16_t*>(own.part.weight) + int64_t(own.index) * p.stride;
  Element* const row = static_cast<Element*>(p.out) + int64_t(blockIdx.x) * p.inputs;
  ptx::wait_for_earlier_kernels();
  for (int first = threadIdx.x * kOwnInputs; first < p.inputs; first += kHeld * kStep) {
    Codes codes[kHeld];
    float scales[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const unsigned start = min(first + i * kStep, p.inputs - 1);
      codes[i] = reinterpret_cast<const Codes*>(source)[start / kCodesInputs];
      scales[i] = *scale_at(p, own.number, own.index, group_of(start));
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * kStep < p.inputs) store(codes[i], Decoder<half>(scales[i]), row, first + i * kStep, p.inputs);
    }
  }
}

void launch_expand(const ProjectParams& p) {
  const PartBlocks rows(p, [](int outputs) { return outputs; });
  launch<expand>({rows.total(), kThreads}, p, rows);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ProjectParams* p) {
  return run_launcher(ds_ops::launch_expand, *p);
}
