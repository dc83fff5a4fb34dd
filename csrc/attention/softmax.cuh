// The one online softmax: a running reference and sum for each row, in float32 and base 2.
#pragma once

#include "attention/fragment.cuh"

namespace ds_ops {

// What to subtract from a row's exponents. A row that has seen no key must not compute -inf + inf.
__device__ inline float finite_reference(float reference) { return reference == -INFINITY ? 0 : reference; }

// What a row's weighted values are multiplied by in the end: zeros for a row with no key, NaN for a broken sequence.
__device__ inline float normaliser(float sum, bool broken, float of_sink = -0.f) {
  const float inverse = kIsFloat32 ? 1 / (sum + of_sink) : ptx::reciprocal(sum + of_sink);
  return broken ? NAN : sum == 0 ? 0 : inverse;
}

__device__ inline float quad_sum(float value) {
  value += __shfl_xor_sync(kAllLanes, value, 1);
  return value + __shfl_xor_sync(kAllLanes, value, 2);
}

// A row's reference follows its maximum only once that is ahead by more than kSlack, so weights reach 2^kSlack. They
// are floating-point numbers, so this costs no precision.
template <int kSlack = 0>
struct OnlineSoftmax {
  // In float32, the many small weights that follow a large one would each be rounded away, and the result would show
  // it.
  using Sum = std::conditional_t<kIsFloat32, double, float>;

  float reference[2] = {-INFINITY, -INFINITY};
  Sum lane_sum[2] = {0, 0};  // this lane's share of the row's sum
  float correction[2];       // what the last weigh() asks of everything accumulated before it

  // Turns a tile's scores into weights.
  template <int kKeys>
  __device__ void weigh(Fragment<kKeys>& scores, float to_log2) {
    float top[2][2] = {}, shifts[2];  // two chains a row keep the pipeline full
    scores.for_each([&](float& score, int half, int column) {
      top[half][column % 2] = column < 8 ? score : fmaxf(top[half][column % 2], score);
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float maximum = fmaxf(top[half][0], top[half][1]);
      maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 1));
      maximum = __fmul_rn(fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, 2)), to_log2);
      const bool moves = maximum > reference[half] + kSlack;
      correction[half] = moves ? ptx::exp2(reference[half] - maximum) : 1;
      reference[half] = moves ? maximum : reference[half];
      shifts[half] = finite_reference(reference[half]);
    }
    const float2 sums = exponentiate(scores, to_log2, shifts);
    lane_sum[0] = fma(lane_sum[0], Sum(correction[0]), Sum(sums.x));
    lane_sum[1] = fma(lane_sum[1], Sum(correction[1]), Sum(sums.y));
  }

  // What weigh() gives where no reference has to move, to the bit, without the cost of finding the maxima: small sums
  // prove that the weights are small. Returns false, and leaves the tile to weigh(), unless all the warp's sums are.
  template <int kKeys>
  __device__ bool try_weigh(Fragment<kKeys> scores, float to_log2, uint32_t (&weights)[kKeys / 4]) {
    const float2 sums = exponentiate(scores, to_log2, reference);
    scores.pack(weights);
    if (!__all_sync(kAllLanes, sums.x + sums.y <= (1 << kSlack) / 2)) return false;
    lane_sum[0] += sums.x;
    lane_sum[1] += sums.y;
    return true;
  }

  __device__ void correct(Fragment<kSliceSize>& out) const {
    if (__any_sync(kAllLanes, correction[0] != 1 || correction[1] != 1)) {
      out.for_each([&](float& value, int half, int) { value *= correction[half]; });
    }
  }

 private:
  // Returns the lane's sums for its two rows.
  template <int kKeys>
  __device__ static float2 exponentiate(Fragment<kKeys>& scores, float to_log2, const float (&shifts)[2]) {
    float sums[2][2] = {};
    scores.for_each([&](float& score, int half, int column) {
      score = ptx::exp2(fmaf(score, to_log2, -shifts[half]));
      sums[half][column % 2] = column < 8 ? score : sums[half][column % 2] + score;
    });
    return {sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]};
  }
};

// Four channels of one row, attended over some of its keys and not yet normalised.
struct Partial {
  float4 out;
  float reference, sum;

  __device__ static Partial of_no_keys() { return {{0, 0, 0, 0}, -INFINITY, 0}; }

  // In the order given, so that the bits repeat.
  template <int kCount>
  __device__ void absorb(const Partial (&others)[kCount]) {
    float top = reference;
#pragma unroll
    for (const Partial& other : others) top = fmaxf(top, other.reference);
    const float shift = finite_reference(top), own = ptx::exp2(reference - shift);
    *this = {{out.x * own, out.y * own, out.z * own, out.w * own}, top, sum * own};
#pragma unroll
    for (const Partial& other : others) {
      const float weight = ptx::exp2(other.reference - shift);
      out = {fmaf(other.out.x, weight, out.x), fmaf(other.out.y, weight, out.y), fmaf(other.out.z, weight, out.z),
             fmaf(other.out.w, weight, out.w)};
      sum = fmaf(other.sum, weight, sum);
    }
  }
};

static_assert(std::is_trivially_default_constructible_v<Partial>,
              "nvcc 13.0 ignores default member initialisers past the first row of a two-dimensional array");

}  // namespace ds_ops
