// A norm by itself: a block takes a row.
#include <algorithm>

#include "layers/row.cuh"
#include "ptx/copy.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kMostThreads = 512;

__global__ void __launch_bounds__(kMostThreads) normalize(const __grid_constant__ NormalizeParams p) {
  ptx::let_next_kernel_start();
  const int head = blockIdx.x % p.heads, token = blockIdx.x / p.heads % p.tokens;
  const int batch = blockIdx.x / p.heads / p.tokens;
  const Element* row = static_cast<const Element*>(p.x.data) + batch * p.x.batch + token * p.x.token + head * p.x.head;
  const Crew<false> crew{int(blockDim.x), int(threadIdx.x)};
  if (blockIdx.x == 0 && p.norm.weight) {  // or a step would wait for it after the sums
    crew.for_own_pieces(p.width,
                        [&](int start) { ptx::prefetch_to_l2(static_cast<const Element*>(p.norm.weight) + start); });
  }
  ptx::wait_for_earlier_kernels();
  crew.normalize(p.norm, row, static_cast<Element*>(p.out) + int64_t(blockIdx.x) * p.width, p.adds, p.width);
}

void launch_normalize(const NormalizeParams& p) {
  const int threads = std::min(ceil_div(p.width, kPiece * kWarp) * kWarp, kMostThreads);
  launch<normalize>({int64_t(p.batch) * p.tokens * p.heads, threads}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::NormalizeParams* p) {
  return run_launcher(ds_ops::launch_normalize, *p);
}
