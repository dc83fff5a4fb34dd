// Rounds tokens to FP8, after their norm, each with the scale that makes its largest value FP8's largest.
// A block takes a token, and holds it in shared memory. A thread touches only its own pieces there.
#include <cuda_fp8.h>

#include "layers/row.cuh"
#include "ptx/copy.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kThreads = 256;
constexpr float kLargestFp8 = 448, kLeastPeak = 1e-30f;  // the second keeps a token of zeros from dividing by zero

__device__ float peak_of(const Crew<true>& crew, const Element* row, int width) {
  __shared__ float of_warps[kThreads / kWarp];
  float peak = kLeastPeak;
  crew.for_own_pieces(width, [&](int start) {
    for (const float value : RowPiece<true>::load(row, start, width).values) peak = fmaxf(peak, fabsf(value));
  });
  peak = across_warp(peak, [](float a, float b) { return fmaxf(a, b); });
  if (lane() == 0) of_warps[threadIdx.x / kWarp] = peak;
  __syncthreads();
  for (const float other : of_warps) peak = fmaxf(peak, other);
  return peak;
}

__global__ void __launch_bounds__(kThreads) round_tokens(const __grid_constant__ RoundParams p) {
  extern __shared__ uint4 pieces[];
  Element* const row = reinterpret_cast<Element*>(pieces);
  const Element* const x = static_cast<const Element*>(p.x) + int64_t(blockIdx.x) * p.width;
  const Crew<true> crew{kThreads, int(threadIdx.x)};
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  crew.for_own_pieces(
      p.stride, [&](int start) { ptx::copy_async(true, row + start, x + start * (start < p.width), start < p.width); });
  if (const auto* weight = static_cast<const Element*>(p.norm.weight)) {
    crew.for_own_pieces(p.width, [&](int start) { ptx::prefetch_to_l1(weight + start); });
  }
  ptx::wait_for_copies();
  if (p.norm.exists) crew.normalize(p.norm, row, p.width);
  const float peak = peak_of(crew, row, p.width), factor = kLargestFp8 / peak;
  if (threadIdx.x == 0) p.scales[blockIdx.x] = peak / kLargestFp8;
  crew.for_own_pieces(p.stride, [&](int start) {
    const auto piece = RowPiece<true>::load(row, start, p.stride);
    uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < kPiece; i += 2) {
      const float2 pair{piece.values[i] * factor, piece.values[i + 1] * factor};
      words[i / 4] |= uint32_t(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3)) << i % 4 * 8;
    }
    *reinterpret_cast<uint2*>(p.codes + int64_t(blockIdx.x) * p.stride + start) = {words[0], words[1]};
  });
}

void launch_round_tokens(const RoundParams& p) {
  uintptr_t offsets = p.width * sizeof(Element);
  for (const void* data : {p.x, p.norm.weight, p.norm.bias}) offsets |= reinterpret_cast<uintptr_t>(data);
  const int64_t bytes = p.stride * sizeof(Element);
  if (offsets % 16 || bytes > shared_room<round_tokens>(p.device)) throw Declined();
  launch<round_tokens>({p.tokens, kThreads, int(bytes), /*shares_sm=*/true}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::RoundParams* p) {
  return run_launcher(ds_ops::launch_round_tokens, *p);
}
