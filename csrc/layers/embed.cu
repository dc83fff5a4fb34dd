// Looks tokens up in a table: a block takes a token. An id that the table lacks gives NaN, where torch's lookup would
// end the process.
#include <algorithm>

#include "layers/row.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

using Piece = RowPiece<false>;

constexpr int kMostThreads = 512;

__global__ void __launch_bounds__(kMostThreads) embed(const __grid_constant__ EmbedParams p) {
  // In this order, since a pass begins here, and the kernel before it may be one that writes weights.
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();
  const uint64_t id = p.ids.data[blockIdx.x / p.tokens * p.ids.row + blockIdx.x % p.tokens * p.ids.column];
  const bool is_known = id + p.offset < p.rows;
  const Element* row = static_cast<const Element*>(p.table) + (is_known ? id + p.offset : 0) * p.width;
  Element* out = static_cast<Element*>(p.out) + int64_t(blockIdx.x) * p.width;
  Crew<false>{int(blockDim.x), int(threadIdx.x)}.for_own_pieces(p.width, [&](int start) {
    Piece piece = Piece::load(row, start, p.width);
    const Piece held = p.adds ? Piece::load(out, start, p.width) : piece;
    piece.update(held, [&](float x, float y) { return !is_known ? NAN : p.adds ? x + y : x; });
    piece.store(out, start, p.width);
  });
}

void launch_embed(const EmbedParams& p) {
  const int threads = std::min(ceil_div(p.width, kPiece * kWarp) * kWarp, kMostThreads);
  launch<embed>({int64_t(p.batch) * p.tokens, threads}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::EmbedParams* p) { return run_launcher(ds_ops::launch_embed, *p); }
