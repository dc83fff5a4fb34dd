// A gated delta net, token by token: the convolution, the update and the gated norm in one launch, all in float32.
//
// An item is one value head of one sequence, and the blocks take them in turn. A block holds the matrix in registers: a
// warp has 16 keys, and a lane four values of each. So the matrix is read once and written once, however many tokens
// the sequence brings.
//
// For a token, six warps convolve q, k and v into shared memory. Each warp then multiplies its keys of the old matrix
// by both k and q, so that one exchange of partial sums gives the update and the result.
#include <algorithm>

#include "delta/run.cuh"
#include "ptx/copy.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kWarpKeys = kDeltaSize / kWarps;
constexpr int kConvolvers = kHeadChannels / 2;  // the threads that take two channels each
constexpr int kBlocksOnSm = kIsFloat32 ? 1 : 2;
constexpr int kMostPrefetched = 128;  // of the items: for more, that only lengthens the queues

__device__ inline float dot(float4 a, float4 b) { return fmaf(a.x, b.x, fmaf(a.y, b.y, fmaf(a.z, b.z, a.w * b.w))); }
__device__ inline float4 times(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

__device__ inline float4 plus_times(float4 sum, float4 a, float b) {
  return {fmaf(a.x, b, sum.x), fmaf(a.y, b, sum.y), fmaf(a.z, b, sum.z), fmaf(a.w, b, sum.w)};
}

// A float32 model takes whole prompts this way. So that its roundings do not add up, each goes into the next change.
__device__ inline void move_on(float& value, float& lost, float kept, float forgotten, float added) {
  if constexpr (kIsFloat32) {
    const bool fades = kept < 0.5f;
    const float old = fades ? 0 : value, change = fmaf(fades ? kept : -forgotten, value, fmaf(kept, lost, added));
    value = old + change;
    lost = change - (value - old);
  } else {
    value = fmaf(value, kept, added);
  }
}

// What a thread reads of one token.
struct Token {
  Elements<2> channels;
  Element b, a;

  __device__ Token(const ValueHead& head, int token) : b(head.b(token)), a(head.a(token)) {
    const int channel = 2 * min(int(threadIdx.x), kConvolvers - 1);
    channels = Elements<2>::at(head.input(token, channel / kDeltaSize) + channel % kDeltaSize);
  }
};

struct StepMemory {
  float4 convolved[2][3][kWarp];  // q, k and v. Tokens take turns, which spares a barrier
  float4 partial_sums[2][kWarps][kWarp];
  Run runs[kWarp];  // of the block's next items
};

// For the time in which the kernel before this one ends. What it reads may not be final, so only L2 takes it.
__device__ inline void prefetch(const DeltaParams& p, const ValueHead& head, const Run& run) {
  if (run.is_broken || run.count > p.step_tokens) return;
  const int own_warp = threadIdx.x / kWarp;
  ptx::prefetch_to_l2(head.matrix(run.source) + own_warp * kWarpKeys * kDeltaSize,
                      kMatrixSize / kWarps * sizeof(float));
  if (own_warp <= ValueHead::kV) ptx::prefetch_to_l2(head.filters(own_warp), kDeltaSize * kTaps * sizeof(Element));
  if (own_warp == 3) ptx::prefetch_to_l2(head.history(run.source), kHeadChannels * kTaps * sizeof(Element));
  if (own_warp == 4) ptx::prefetch_to_l2(static_cast<const Element*>(p.decay_log) + head.head);
  if (own_warp == 5) ptx::prefetch_to_l2(static_cast<const Element*>(p.decay_bias) + head.head);
  if (own_warp == 6) ptx::prefetch_to_l2(p.norm_weight, kDeltaSize * sizeof(Element));
}

// All its first loads are independent, so it waits for the memory once. `turn` counts the block's tokens.
__device__ inline void take_tokens(const DeltaParams& p, const ValueHead& head, const Run& run, StepMemory& shared,
                                   int& turn) {
  const int own_warp = warp();
  const bool convolves = threadIdx.x < kConvolvers, stores = own_warp == kWarps - 1;
  const int channel = convolves ? 2 * threadIdx.x : 0;
  const auto filters = Elements<2 * kTaps>::at(head.filters(channel / kDeltaSize) + channel % kDeltaSize * kTaps);
  const Decay decay(p, head.head);
  Token next(head, run.first);
  Elements<2 * kTaps> history{};
  if (!run.is_new) history = Elements<2 * kTaps>::at(head.history(run.source) + channel * kTaps);
  const int own_quads = own_warp * kWarpKeys * kWarp + lane();
  float4 matrix[kWarpKeys] = {}, lost[kWarpKeys] = {};
  const float4* const source = reinterpret_cast<const float4*>(head.matrix(run.source)) + own_quads;
#pragma unroll
  for (int key = 0; key < kWarpKeys; ++key) ptx::load_if(!run.is_new, source + key * kWarp, matrix[key]);

#pragma unroll 1
  for (int token = run.first, end = run.first + run.count; token < end; ++token, ++turn) {
    const Token own = next;
    next = Token(head, min(token + 1, end - 1));
    const auto z = Elements<4>::at(head.input(token, ValueHead::kZ) + 4 * lane());
    const auto norm_weight = Elements<4>::at(static_cast<const Element*>(p.norm_weight) + 4 * lane());
    auto& [qs, ks, vs] = shared.convolved[turn % 2];
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kTaps; ++i) {
      history.values[i] =
          i % kTaps < kTaps - 1 ? history.values[(i + 1) % (2 * kTaps)] : own.channels.values[i / kTaps];
      sums[i / kTaps] = fmaf(history[i], filters[i], sums[i / kTaps]);
    }
    if (convolves) {
      reinterpret_cast<float2*>(shared.convolved[turn % 2])[threadIdx.x] = {times_sigmoid(sums[0], sums[0]),
                                                                            times_sigmoid(sums[1], sums[1])};
    }
    const float logarithm = decay.logarithm(own.a), kept = expf(logarithm), forgotten = -expm1f(logarithm);
    const float rate = times_sigmoid(1, own.b);
    __syncthreads();

    const float4 q = qs[lane()], k = ks[lane()];
    const float q_factor = kQueryScale * rsqrtf(warp_sum(dot(q, q)) + kLengthEps);
    const float k_factor = rsqrtf(warp_sum(dot(k, k)) + kLengthEps), overlap = warp_sum(dot(q, k));
    const float* const own_q = reinterpret_cast<const float*>(qs) + own_warp * kWarpKeys;
    const float* const own_k = reinterpret_cast<const float*>(ks) + own_warp * kWarpKeys;
    float4 by_k = {}, by_q = {};
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      by_k = plus_times(by_k, matrix[key], own_k[key]), by_q = plus_times(by_q, matrix[key], own_q[key]);
    }
    shared.partial_sums[0][own_warp][lane()] = by_k, shared.partial_sums[1][own_warp][lane()] = by_q;
    __syncthreads();

    const auto total = [&](int which) {
      float4 sum = {};
#pragma unroll
      for (int other = 0; other < kWarps; ++other) sum = plus_times(sum, shared.partial_sums[which][other][lane()], 1);
      return sum;
    };
    // It holds k's factor, so that k itself need not be scaled.
    const float4 update = times(plus_times(vs[lane()], total(0), -kept * k_factor), rate * k_factor);
    if (stores) {
      const float4 result = times(plus_times(times(total(1), kept), update, overlap), q_factor);
      const float4 normed = times(result, rsqrtf(warp_sum(dot(result, result)) / kDeltaSize + p.eps));
      const auto gated = [&](float value, int i) {
        return Element(times_sigmoid(value * norm_weight[i] * z[i], z[i]));
      };
      const Elements<4> out{{gated(normed.x, 0), gated(normed.y, 1), gated(normed.z, 2), gated(normed.w, 3)}};
      out.store(head.out(token) + 4 * lane());
    }
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      const float4 added = times(update, own_k[key]);
      move_on(matrix[key].x, lost[key].x, kept, forgotten, added.x);
      move_on(matrix[key].y, lost[key].y, kept, forgotten, added.y);
      move_on(matrix[key].z, lost[key].z, kept, forgotten, added.z);
      move_on(matrix[key].w, lost[key].w, kept, forgotten, added.w);
    }
  }

  if (p.is_trial) return;
  float4* const target = reinterpret_cast<float4*>(head.matrix(run.target)) + own_quads;
#pragma unroll
  for (int key = 0; key < kWarpKeys; ++key) __stcs(target + key * kWarp, matrix[key]);
  if (convolves) history.store(head.history(run.target) + channel * kTaps);
}

__global__ void __launch_bounds__(kThreads, kBlocksOnSm) delta_step(const __grid_constant__ DeltaParams p, int items) {
  __shared__ StepMemory shared;
  ptx::let_next_kernel_start();
  if (items <= kMostPrefetched && lane() == 0) {
    prefetch(p, {p, int(blockIdx.x % p.value_heads)}, run_of(p, blockIdx.x / p.value_heads));
  }
  ptx::wait_for_earlier_kernels();
#pragma unroll 1
  for (int item = blockIdx.x, number = 0, turn = 0; item < items; item += gridDim.x, number = (number + 1) % kWarp) {
    if (number == 0) {
      __syncthreads();
      if (threadIdx.x < kWarp)
        shared.runs[lane()] = run_of(p, min(item + lane() * gridDim.x, items - 1) / p.value_heads);
      __syncthreads();
    }
    const Run& run = shared.runs[number];
    const ValueHead head(p, item % p.value_heads);
    if (run.is_broken) {
      for (int i = threadIdx.x; i < run.count * kDeltaSize; i += kThreads) {
        head.out(run.first + i / kDeltaSize)[i % kDeltaSize] = NAN;
      }
    } else if (run.count > 0 && run.count <= p.step_tokens) {
      take_tokens(p, head, run, shared, turn);
    }
  }
}

void launch_step(const DeltaParams& p) {
  const int64_t items = int64_t(sequences(p)) * p.value_heads;
  check_work_count(items);
  const int at_once = kBlocksOnSm * device_attribute<cudaDevAttrMultiProcessorCount>(p.device);
  launch<delta_step>({std::min<int64_t>(items, at_once), kThreads, 0, /*shares_sm=*/true}, p, int(items));
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::DeltaParams* p) { return run_launcher(ds_ops::launch_step, *p); }
