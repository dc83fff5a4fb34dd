// The rotary embedding, in more precision than its elements have, and rounded once.
#pragma once

#include "attention/sequence.cuh"

namespace ds_ops {

// The two channels that turn together.
__device__ inline int first_channel(const Rotary& rotary, int pair) { return rotary.interleaved ? 2 * pair : pair; }
__device__ inline int partner_distance(const Rotary& rotary) { return rotary.interleaved ? 1 : rotary.pairs; }

// One pair's turn at one position.
class Turn {
 public:
  Turn() = default;

  __device__ Turn(float position, float frequency, float scale) {
    const float angle = __fmul_rn(position, frequency);
    if constexpr (kIsFloat32) {
      double sine, cosine;
      sincos(double(angle), &sine, &cosine);
      sin_ = sine, cos_ = cosine;
    } else {
      // The fast instructions are accurate near zero only. 2 pi in two parts takes the whole turns off without loss.
      constexpr float kTwoPi = 2 * M_PI, kTwoPiRest = 2 * M_PI - double(kTwoPi);
      const float turns = rintf(angle * float(0.5 / M_PI));
      float sine, cosine;
      __sincosf(fmaf(-turns, kTwoPiRest, fmaf(-turns, kTwoPi, angle)), &sine, &cosine);
      sin_ = sine, cos_ = cosine;
    }
    cos_ *= scale;
    sin_ *= scale;
  }

  __device__ Element operator()(Element own, Element partner, bool own_is_first) const {
    return fma(Real(own), cos_, Real(partner) * (own_is_first ? -sin_ : sin_));
  }

 private:
  using Real = std::conditional_t<kIsFloat32, double, float>;

  Real cos_, sin_;
};

}  // namespace ds_ops
