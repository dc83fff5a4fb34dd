// The softmax stage alone, for SoftmaxOp: `q` holds the scores [B, H, S, T], and `out` gets the weights.
//
// A block takes one row and passes over it three times, for the maximum, the sum and the weights. The later passes
// come from the cache.
#include "attention/mask.cuh"
#include "attention/sinks.cuh"
#include "attention/softmax.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"
#include "runtime/warp.cuh"

namespace ds_ops {

constexpr int kThreads = 128;

template <typename Combine>
__device__ float reduce_block(float value, float (&by_warp)[kThreads / kWarp], Combine combine) {
  value = across_warp(value, combine);
  if (lane() == 0) by_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = by_warp[0];
#pragma unroll
  for (int i = 1; i < kThreads / kWarp; ++i) value = combine(value, by_warp[i]);
  return value;
}

__global__ void __launch_bounds__(kThreads) softmax(const __grid_constant__ Params p) {
  __shared__ float maxima[kThreads / kWarp], sums[kThreads / kWarp];
  const int query = blockIdx.x % p.queries, head = blockIdx.x / p.queries % p.heads;
  const int batch = blockIdx.x / p.queries / p.heads;
  ptx::wait_for_earlier_kernels();

  const int position = batched_sequence(p, batch, p.capacity).position(query);
  const KeyRange keys = band(p, p.capacity, position, position);
  const float slope = alibi_slope(p, batch, head);
  const TermRow terms(p, batch, head, query);
  const Element* row = HeadVectors(p.q, batch, head)[query];
  const auto score = [&](int key) {
    if (!keys.contains(key)) return kHidden;
    return with_term(p, shaped(p, float(row[key]), slope, position - key), terms.at(p, key, keys.end));
  };

  float top = kHidden, sum = 0;
  for (int key = keys.begin + threadIdx.x; key < keys.end; key += kThreads) top = fmaxf(top, score(key));
  top = finite_reference(reduce_block(top, maxima, [](float a, float b) { return fmaxf(a, b); }));
  const auto weight = [&](int key) { return ptx::exp2((score(key) - top) * p.scoring.to_log2); };
  for (int key = keys.begin + threadIdx.x; key < keys.end; key += kThreads) sum += weight(key);
  const float of_sink = ptx::exp2(fmaf(sink_of(p, head), p.scoring.from_logit, -top) * p.scoring.to_log2);
  const float factor = normaliser(reduce_block(sum, sums, [](float a, float b) { return a + b; }), false, of_sink);

  Element* out = HeadVectors(p.out, batch, head)[query];
  for (int key = threadIdx.x; key < p.capacity; key += kThreads) out[key] = weight(key) * factor;
}

void launch_softmax(const Params& p) { launch<softmax>({int64_t(p.batch) * p.heads * p.queries, kThreads}, p); }

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) { return run_launcher(ds_ops::launch_softmax, *p); }
