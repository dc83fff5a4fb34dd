// A gated delta net, token by token: the convolution, the update and the gated norm in one launch, all in float32.
//
// A block takes one value head of one sequence, and holds its matrix in registers: a warp has 16 keys, and a lane four
// values of each. So the matrix is read once and written once, however many tokens the sequence brings.
//
// For a token, six warps convolve q, k and v into shared memory. Each warp then multiplies its keys of the old matrix
// by both k and q, so that one exchange of partial sums gives the update and the result.
#include "delta/run.cuh"
#include "ptx/copy.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kWarps = 8, kThreads = kWarps * kWarp, kWarpKeys = kDeltaSize / kWarps;
constexpr int kConvolvers = kHeadChannels / 2;  // the threads that take two channels each
constexpr int kEarlyBlocks = 256;               // about as many as can start while the kernel before this one runs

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

__global__ void __launch_bounds__(kThreads, kIsFloat32 ? 1 : 2) delta_step(const __grid_constant__ DeltaParams p) {
  __shared__ float4 convolved[2][3][kWarp];  // q, k and v. Tokens take turns, which spares a barrier
  __shared__ float4 partial_sums[2][kWarps][kWarp];
  ptx::let_next_kernel_start();
  const int sequence = blockIdx.x / p.value_heads, own_warp = warp();
  const ValueHead head(p, blockIdx.x % p.value_heads);
  if (blockIdx.x < kEarlyBlocks && lane() == 0) {  // what it reads may not be final, so only L2 takes it
    if (const Run run = run_of(p, sequence); !run.is_broken && run.count <= p.step_tokens) {
      ptx::prefetch_to_l2(head.matrix(run.source) + own_warp * kWarpKeys * kDeltaSize, kMatrixSize / kWarps * 4);
      if (own_warp == 0) ptx::prefetch_to_l2(head.history(run.source), kHeadChannels * kTaps * sizeof(Element));
    }
  }
  const bool convolves = threadIdx.x < kConvolvers, stores = own_warp == kWarps - 1;
  const int channel = convolves ? 2 * threadIdx.x : 0;
  const auto filters = Elements<2 * kTaps>::at(head.filters(channel / kDeltaSize) + channel % kDeltaSize * kTaps);
  const auto norm_weight = Elements<4>::at(static_cast<const Element*>(p.norm_weight) + 4 * lane());
  const Decay decay(p, head.head);
  ptx::wait_for_earlier_kernels();

  const Run run = run_of(p, sequence);
  if (run.is_broken) {
    for (int i = threadIdx.x; i < run.count * kDeltaSize; i += kThreads) {
      head.out(run.first + i / kDeltaSize)[i % kDeltaSize] = NAN;
    }
  }
  if (run.is_broken || run.count <= 0 || run.count > p.step_tokens) return;

  Token next(head, run.first);
  Elements<2 * kTaps> history{};
  if (!run.is_new) history = Elements<2 * kTaps>::at(head.history(run.source) + channel * kTaps);
  const int own_quads = own_warp * kWarpKeys * kWarp + lane();
  float4 matrix[kWarpKeys] = {}, lost[kWarpKeys] = {};
  const float4* const source = reinterpret_cast<const float4*>(head.matrix(run.source)) + own_quads;
#pragma unroll
  for (int key = 0; key < kWarpKeys; ++key) ptx::load_if(!run.is_new, source + key * kWarp, matrix[key]);

#pragma unroll 1
  for (int token = run.first, end = run.first + run.count; token < end; ++token) {
    const Token own = next;
    next = Token(head, min(token + 1, end - 1));
    const auto z = Elements<4>::at(head.input(token, ValueHead::kZ) + 4 * lane());
    auto& [qs, ks, vs] = convolved[token % 2];
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kTaps; ++i) {
      history.values[i] =
          i % kTaps < kTaps - 1 ? history.values[(i + 1) % (2 * kTaps)] : own.channels.values[i / kTaps];
      sums[i / kTaps] = fmaf(history[i], filters[i], sums[i / kTaps]);
    }
    if (convolves) {
      reinterpret_cast<float2*>(convolved[token % 2])[threadIdx.x] = {times_sigmoid(sums[0], sums[0]),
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
    partial_sums[0][own_warp][lane()] = by_k, partial_sums[1][own_warp][lane()] = by_q;
    __syncthreads();

    const auto total = [&](int which) {
      float4 sum = {};
#pragma unroll
      for (int other = 0; other < kWarps; ++other) sum = plus_times(sum, partial_sums[which][other][lane()], 1);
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

void launch_step(const DeltaParams& p) {
  launch<delta_step>({int64_t(sequences(p)) * p.value_heads, kThreads, 0, /*shares_sm=*/true}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::DeltaParams* p) { return run_launcher(ds_ops::launch_step, *p); }
