// Moves the nodes of each sequence's accepted branch to adjacent slots, in the K and V caches of all layers. A block
// takes one sequence of one cache.
#include "attention/cache.cuh"
#include "layer_params.h"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) move(const __grid_constant__ MoveParams p) {
  ptx::wait_for_earlier_kernels();
  const int batch = blockIdx.x % p.batch, root = p.slots[batch], chunks = p.head_size * sizeof(Stored) / sizeof(uint4);
  // A thread has the same bytes of every token, so it reads a slot before it writes there.
  for (int depth = 1; depth < p.depths; ++depth) {
    const int node = p.path.data[batch * p.path.row + depth * p.path.column];
    for (int i = threadIdx.x; i < p.kv_heads * chunks && node > depth; i += kThreads) {
      const CachedHead head(p.places[blockIdx.x / p.batch], batch, i / chunks);
      reinterpret_cast<uint4*>(head.at(root + depth))[i % chunks] =
          reinterpret_cast<const uint4*>(head.at(root + node))[i % chunks];
    }
  }
}

void launch_move(const MoveParams& p) { launch<move>({int64_t(p.caches) * p.batch, kThreads}, p); }

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::MoveParams* p) { return run_launcher(ds_ops::launch_move, *p); }
