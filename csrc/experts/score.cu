// A router's logits in float32 for a few tokens, with the RMS norm before them. A block takes one expert of one token,
// and holds its weights in registers before the kernel before it has ended. The first expert's also stores the norm.
#include "expert_params.h"
#include "layers/row.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kMostThreads = 1024;  // each takes one piece of the row

using Piece = RowPiece<true>;

__device__ inline float block_sum(float value, float (&of_warps)[kWarp]) {
  value = warp_sum(value);
  if (lane() == 0) of_warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  return warp_sum(lane() < blockDim.x / kWarp ? of_warps[lane()] : 0);
}

__global__ void __launch_bounds__(kMostThreads) score(const __grid_constant__ ScoreParams p) {
  __shared__ float of_warps[2][kWarp];
  ptx::let_next_kernel_start();
  const int expert = blockIdx.x % p.experts, token = blockIdx.x / p.experts;
  const bool has_piece = threadIdx.x * kPiece < p.width;
  const int start = has_piece ? threadIdx.x * kPiece : 0;
  Piece weights;
  if (p.has_float_weights) {
    const float4* const quads = static_cast<const float4*>(p.weights) + (int64_t(expert) * p.width + start) / 4;
    const float4 low = quads[0], high = quads[1];
    weights = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  } else {
    weights = Piece::load(static_cast<const Element*>(p.weights) + int64_t(expert) * p.width, start, p.width);
  }
  const Piece norm_weights = Piece::load(static_cast<const Element*>(p.norm.weight), start, p.width);
  ptx::wait_for_earlier_kernels();

  Piece x = Piece::load(static_cast<const Element*>(p.x) + token * p.width, start, p.width);
  float squares = 0, logit = 0;
#pragma unroll
  for (const float value : x.values) squares = fmaf(value, value, squares);
  const float factor = rsqrtf(block_sum(has_piece ? squares : 0, of_warps[0]) / p.width + p.norm.eps);
  x.update(norm_weights, [&](float value, float weight) { return Element(value * factor * (weight + p.norm.offset)); });
  if (expert == 0 && has_piece) x.store(static_cast<Element*>(p.normed) + token * p.width, start, p.width);
#pragma unroll
  for (int i = 0; i < kPiece; ++i) logit = fmaf(x.values[i], weights.values[i], logit);
  logit = block_sum(has_piece ? logit : 0, of_warps[1]);
  if (threadIdx.x == 0) p.logits[blockIdx.x] = logit;
}

void launch_score(const ScoreParams& p) {
  uintptr_t offsets = p.width * sizeof(Element);
  for (const void* data : {p.x, p.weights, p.norm.weight}) offsets |= reinterpret_cast<uintptr_t>(data);
  const int threads = ceil_div(p.width, kPiece * kWarp) * kWarp;
  if (offsets % 16 || threads > kMostThreads || p.norm.centred || p.norm.bias || !p.norm.weight) throw Declined();
  launch<score>({p.tokens * p.experts, threads, 0, /*shares_sm=*/true}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ScoreParams* p) { return run_launcher(ds_ops::launch_score, *p); }
