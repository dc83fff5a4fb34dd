// The first kernel of a ragged call: checks each sequence's bounds and length, and lists it as a step or as a chunk.
// The kernels that follow read those lists (`Partition` in params.h), and never the bounds.
//
// One block does it all, a thread to a sequence. Every token falls to exactly one entry, whatever the bounds hold: a
// sequence starts at the largest sound bound before it, and the tokens past the last form one more, which is broken.
#include "attention/sequence.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kThreads = 256;

// The values of all earlier threads, joined to `total`, which then takes in the whole block's. Zero is neutral.
template <typename Join>
__device__ int join_earlier(int value, int& total, Join join) {
  __shared__ int of_warps[kThreads / kWarp];
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value = join(value, earlier);
  }
  if (lane() == kWarp - 1) of_warps[threadIdx.x / kWarp] = value;
  const int in_warp = __shfl_up_sync(kAllLanes, value, 1);
  int earlier = lane() ? in_warp : 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kThreads / kWarp; ++i) {
    if (i == threadIdx.x / kWarp) earlier = join(earlier, total);
    total = join(total, of_warps[i]);
  }
  __syncthreads();
  return earlier;
}

__global__ void __launch_bounds__(kThreads) partition(const __grid_constant__ Params p) {
  const auto larger = [](int a, int b) { return max(a, b); };
  const auto plus = [](int a, int b) { return a + b; };
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();

  Partition::Counts counts = {0, 0, 0};
  for (int base = 0, covered = 0; base <= p.batch; base += kThreads) {
    const int index = base + threadIdx.x, batch = min(index, p.batch - 1);
    const int given_first = *entry(p.cu_queries, batch, 0), stored = stored_keys(p, batch);
    const int given_end = index < p.batch ? *entry(p.cu_queries, batch + 1, 0) : p.queries;
    const int sound_end = 0 <= given_end && given_end <= p.queries ? given_end : 0;
    const int first = join_earlier(sound_end, covered, larger), queries = max(sound_end - first, 0);
    const int appended = p.new_k.data ? queries : 0;
    const bool broken = index >= p.batch || given_first != first || stored < 0 || stored > p.capacity - appended;

    const bool is_chunk = queries > p.partition.step_tokens, is_step = queries > 0 && !is_chunk;
    const int step = join_earlier(is_step, counts.steps, plus), chunk = join_earlier(is_chunk, counts.chunks, plus);
    const int tokens_before = join_earlier(is_chunk ? queries : 0, counts.chunk_tokens, plus);
    const Partition::Entry own = {batch, first, queries, broken ? -1 : stored + appended, tokens_before};
    if (is_step) p.partition.steps[step] = own;
    if (is_chunk) p.partition.chunks[chunk] = own;
  }
  if (threadIdx.x == 0) *p.partition.counts = counts;
}

void launch_partition(const Params& p) { launch<partition>({1, kThreads}, p); }

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) { return run_launcher(ds_ops::launch_partition, *p); }
