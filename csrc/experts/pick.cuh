// A warp picks a token's experts from its logits. Among equals the lower number wins, and NaN still gives distinct
// ones.
#pragma once

#include "expert_params.h"
#include "runtime/warp.cuh"

namespace ds_ops {

constexpr int kMostExperts = 512;

struct Pick {
  int expert;
  float share;
};

// A lane holds experts lane, lane + 32, and so on.
template <int kHeld>
class Picker {
 public:
  __device__ Picker(const Routing& routing, int token) : routing_(routing) {
    const int64_t first = token * routing.logit_stride;
    float biases[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int expert = min(own(i), routing.experts - 1);
      scores_[i] = routing.has_float_logits
                       ? __ldcg(static_cast<const float*>(routing.logits) + first + expert)
                       : float(__ldcg(static_cast<const Element*>(routing.logits) + first + expert));
      biases[i] = routing.choice_bias ? __ldcg(routing.choice_bias + expert) : 0;
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (routing.is_sigmoid) scores_[i] = 1 / (1 + expf(-scores_[i] * routing.logit_scale));
      keys_[i] = own(i) < routing.experts ? key_of(scores_[i] + biases[i]) : kGone;
    }
    if (routing.kept_groups < routing.groups) drop_groups();
  }

  // Lane j gets pick j.
  __device__ Pick pick() {
    int expert = 0;
    for (int number = 0; number < routing_.top_k; ++number) {
      const int best = take_best(keys_).expert;
      if (number == lane()) expert = best;
    }
    float share = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const float score = __shfl_sync(kAllLanes, scores_[i], expert % kWarp);
      if (i == expert / kWarp) share = score;
    }
    float total = 0;
    if (!routing_.is_sigmoid) {
      const float largest = __shfl_sync(kAllLanes, share, 0);
      share = __expf((share - largest) * routing_.logit_scale);
#pragma unroll
      for (int i = 0; i < kHeld; ++i)
        total += own(i) < routing_.experts ? __expf((scores_[i] - largest) * routing_.logit_scale) : 0;
    }
    if (routing_.renormalizes) total = lane() < routing_.top_k ? share : 0;
    if (routing_.renormalizes || !routing_.is_sigmoid) {
      share /= warp_sum(total) + 1e-20f;
    }
    if (routing_.expert_scales) share *= float(static_cast<const Element*>(routing_.expert_scales)[expert]);
    return {expert, share * routing_.scale};
  }

 private:
  static constexpr unsigned kGone = 0, kSign = 1u << 31;

  struct Best {
    int expert;
    unsigned key;
  };

  __device__ static int own(int i) { return i * kWarp + lane(); }

  // Keys are in the order of their numbers.
  __device__ static unsigned key_of(float value) {
    const unsigned bits = __float_as_uint(value);
    return max(bits & kSign ? ~bits : bits | kSign, kGone + 1);
  }

  __device__ static float value_of(unsigned key) { return __uint_as_float(key & kSign ? key ^ kSign : ~key); }

  __device__ static Best take_best(unsigned (&keys)[kHeld]) {
    Best best{own(0), keys[0]};
#pragma unroll
    for (int i = 1; i < kHeld; ++i) {
      if (keys[i] > best.key) best = {own(i), keys[i]};
    }
    const unsigned key = __reduce_max_sync(kAllLanes, best.key);
    const int expert = __reduce_min_sync(kAllLanes, best.key == key ? best.expert : kMostExperts);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) keys[i] = own(i) == expert ? kGone : keys[i];
    return {expert, key};
  }

  // Lane g ranks group g, by its best, or with a sigmoid by the sum of its two best.
  __device__ void drop_groups() {
    const int size = routing_.experts / routing_.groups;
    unsigned own_key = kGone;
    for (int group = 0; group < routing_.groups; ++group) {
      unsigned members[kHeld];
#pragma unroll
      for (int i = 0; i < kHeld; ++i) members[i] = unsigned(own(i) - group * size) < size ? keys_[i] : kGone;
      const float first = value_of(take_best(members).key), second = value_of(take_best(members).key);
      if (group == lane()) own_key = key_of(routing_.is_sigmoid ? first + second : first);
    }
    int rank = 0;
    for (int group = 0; group < routing_.groups; ++group) {
      const unsigned key = __shfl_sync(kAllLanes, own_key, group);
      rank += key > own_key || (key == own_key && group < lane());
    }
    const unsigned kept = __ballot_sync(kAllLanes, rank < routing_.kept_groups);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) keys_[i] = kept >> own(i) / size % kWarp & 1 ? keys_[i] : kGone;
  }

  const Routing& routing_;
  float scores_[kHeld];
  unsigned keys_[kHeld];
};

// Calls use(the fewest logits to a lane that hold them all, as a constant).
template <int kHeld = 4, typename User>
void with_held(const Routing& routing, User use) {
  if constexpr (kHeld * kWarp < kMostExperts) {
    if (routing.experts > kHeld * kWarp) return with_held<2 * kHeld>(routing, use);
  }
  use(std::integral_constant<int, kHeld>());
}

}  // namespace ds_ops
