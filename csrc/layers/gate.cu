// Multiplies the heads of an attention's result by the sigmoid of their gates, in place.
#include "layers/row.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) gate(const __grid_constant__ GateParams p, int64_t pieces) {
  using Piece = RowPiece<true>;
  ptx::let_next_kernel_start();
  const int64_t number = int64_t(blockIdx.x) * kThreads + threadIdx.x, row = number / (p.width / kPiece);
  const int start = number % (p.width / kPiece) * kPiece, head = row % p.heads, token = row / p.heads % p.tokens;
  const int64_t batch = row / p.heads / p.tokens;
  const Element* const gates =
      static_cast<const Element*>(p.gates.data) + batch * p.gates.batch + token * p.gates.token + head * p.gates.head;
  Element* const x = static_cast<Element*>(p.x) + row * p.width;
  ptx::wait_for_earlier_kernels();
  if (number >= pieces) return;
  Piece piece = Piece::load(x, start, p.width);
  piece.update(Piece::load(gates, start, p.width), times_sigmoid);
  piece.store(x, start, p.width);
}

void launch_gate(const GateParams& p) {
  if (p.width % kPiece) throw Declined();
  const int64_t pieces = int64_t(p.batch) * p.tokens * p.heads * (p.width / kPiece);
  launch<gate>({ceil_div<int64_t>(pieces, kThreads), kThreads, 0, /*shares_sm=*/true}, p, pieces);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::GateParams* p) { return run_launcher(ds_ops::launch_gate, *p); }
