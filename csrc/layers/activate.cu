// An activation and its gate by themselves: a thread takes 16 bytes of the result.
#include "layers/row.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

using Piece = RowPiece<false>;

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) activate(const __grid_constant__ ActivateParams p, int blocks_per_token) {
  ptx::let_next_kernel_start();
  const int64_t token = blockIdx.x / blocks_per_token;
  const int start = (blockIdx.x % blocks_per_token * kThreads + threadIdx.x) * kPiece;
  const Element* row = static_cast<const Element*>(p.x) + token * p.width * (p.gated ? 2 : 1);
  ptx::wait_for_earlier_kernels();
  if (start >= p.width) return;
  Piece piece = Piece::load(row, start, p.width);
  const Piece scaled = p.gated ? Piece::load(row + p.width, start, p.width) : piece;
  piece.update(scaled, [&](float x, float y) { return activated(p.activation, x) * (p.gated ? y : 1); });
  piece.store(static_cast<Element*>(p.out) + token * p.width, start, p.width);
}

void launch_activate(const ActivateParams& p) {
  const int blocks_per_token = ceil_div(p.width, kThreads * kPiece);
  launch<activate>({int64_t(p.tokens) * blocks_per_token, kThreads}, p, blocks_per_token);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ActivateParams* p) {
  return run_launcher(ds_ops::launch_activate, *p);
}
