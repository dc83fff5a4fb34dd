// Rounds tokens to FP8, after their norm, each with the scale that makes its largest value FP8's largest.
// A block takes a token, and holds it in shared memory. A thread touches only its own pieces there.
#include "layers/row.cuh"
#include "ptx/copy.cuh"
#include "ptx/math.cuh"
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
  const int64_t token = gridDim.x - 1 - blockIdx.x;  // L2 still has the last ones, and the first are needed next
  const Element* const x = static_cast<const Element*>(p.x) + token * p.width;
  const Crew<true> crew{kThreads, int(threadIdx.x)};
  if (const auto* weight = static_cast<const Element*>(p.norm.weight)) {  // or it would queue behind the next weights
    crew.for_own_pieces(p.width, [&](int start) { ptx::prefetch_to_l2(weight + start); });
  }
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  crew.for_own_pieces(
      p.stride, [&](int start) { ptx::copy_async(true, row + start, x + start * (start < p.width), start < p.width); });
  ptx::wait_for_copies();
  if (p.norm.exists) crew.normalize(p.norm, row, p.width);
  const float peak = peak_of(crew, row, p.width), factor = kLargestFp8 / peak;
  if (threadIdx.x == 0) p.scales[token] = peak / kLargestFp8;
  crew.for_own_pieces(p.stride, [&](int start) {
    const auto piece = RowPiece<true>::load(row, start, p.stride);
    const uint2 codes = ptx::pack_fp8([&](int i) { return piece.values[i] * factor; });
    *reinterpret_cast<uint2*>(p.codes + token * p.stride + start) = codes;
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
