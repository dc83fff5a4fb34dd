// The one rule from q.k to a score: softcap, ALiBi, the additive terms, then the causal and window band.
// A hidden score is replaced by -inf, never added to, since the key behind it may hold NaN.
#pragma once

#include "attention/fragment.cuh"
#include "attention/sequence.cuh"

namespace ds_ops {

constexpr float kHidden = -INFINITY;
constexpr float kHidingTerm = -65504;  // HIDING_TERM in ds_ops/options.py

struct KeyRange {
  int begin, end;

  __device__ bool contains(int key) const { return begin <= key && key < end; }
  __device__ KeyRange from(int origin) const { return {begin - origin, end - origin}; }
};

// The keys that any query from the first position to the last may see.
__device__ inline KeyRange band(const Params& p, int keys, int first_position, int last_position) {
  return {max(first_position - p.before, 0), min(last_position + p.after + 1, keys)};
}

// In score units.
__device__ inline float alibi_slope(const Params& p, int batch, int head) {
  if constexpr (!kAlibi) return 0;
  return *entry(p.slopes, batch, head) * p.scoring.from_logit;
}

__device__ inline float shaped(const Params& p, float score, float slope, float distance) {
  if constexpr (kSoftcap) score = kIsFloat32 ? tanhf(score * p.scoring.to_tanh) : ptx::tanh(score * p.scoring.to_tanh);
  if constexpr (kAlibi) score = fmaf(-slope, fabsf(distance), score);
  return score;
}

// fminf drops a NaN: a hidden one becomes -inf, and a visible one +inf, which still makes its row NaN. Unlike a select,
// it works in place, and so needs no second set of registers.
__device__ inline float with_term(const Params& p, float score, float term) {
  return fminf(fmaf(term, p.scoring.from_logit, score), term == kHidden ? kHidden : INFINITY);
}

// One query's row of the mask and of the key bias.
class TermRow {
 public:
  TermRow() = default;
  __device__ TermRow(const Params& p, int batch, int head, int query)
      : mask_(offset(p.mask, batch, head, query)), key_bias_(offset(p.key_bias, batch, head, query)) {}

  // Their sum at a key, or kHidden. Reads nothing from `end` on.
  __device__ float at(const Params& p, int key, int end) const {
    return read<MaskElement>(p.mask, mask_, key, end) + read<KeyBiasElement>(p.key_bias, key_bias_, key, end);
  }

 private:
  __device__ static int64_t offset(const ScoreTerm& term, int batch, int head, int query) {
    return batch * term.batch + head * term.head + query * term.query;
  }

  template <typename T>
  __device__ static float read(const ScoreTerm& term, int64_t row, int key, int end) {
    if constexpr (std::is_void_v<T>) {
      return -0.f;
    } else {
      const T* address = static_cast<const T*>(term.data) + row + key * term.key;
      const bool exists = unsigned(key) < unsigned(max(min(end, term.keys), 0));
      if constexpr (std::is_same_v<T, bool>) {
        const uint8_t keep = exists ? *reinterpret_cast<const uint8_t*>(address) : 0;
        return keep ? 0.f : kHidden;
      } else {
        const float value = float(exists ? *address : T(kHidden));
        return value <= kHidingTerm ? kHidden : value;
      }
    }
  }

  int64_t mask_, key_bias_;
};

// Below, positions and ranges count from the tile's first key, and each has an entry for both of the lane's rows.

template <int kKeys>
__device__ void shape_scores(const Params& p, Fragment<kKeys>& scores, const float (&slopes)[2],
                             const int (&positions)[2]) {
  if constexpr (kSoftcap || kAlibi) {
    const float distances[2] = {float(positions[0] - first_column()), float(positions[1] - first_column())};
    scores.for_each(
        [&](float& score, int half, int column) { score = shaped(p, score, slopes[half], distances[half] - column); });
  }
}

// shape_scores() for a tile with new tokens that form a tree, from `first_new` on. A query sees those on its own
// branch, each as far behind as there are tokens between them on that branch.
template <int kKeys>
__device__ void shape_tree_scores(const Params& p, Fragment<kKeys>& scores, const float (&slopes)[2],
                                  const int (&positions)[2], const uint64_t (&ancestors)[2], int first_new) {
  scores.for_each([&](float& score, int half, int column) {
    const int key = first_column() + column, token = key - first_new;
    const uint64_t onwards = unsigned(token) < 64 ? ancestors[half] >> token : 0;
    const int distance = token < 0 ? positions[half] - key : __popcll(onwards) - 1;
    const bool is_seen = token < 0 || (onwards & 1 && distance <= p.before);
    score = is_seen ? shaped(p, score, slopes[half], distance) : kHidden;
  });
}

// Only a tile on an edge of the band pays for that edge.
template <int kKeys>
__device__ void hide_outside(Fragment<kKeys>& scores, const KeyRange (&ranges)[2]) {
  const KeyRange own[2] = {ranges[0].from(first_column()), ranges[1].from(first_column())};
  if (__any_sync(kAllLanes, min(ranges[0].end, ranges[1].end) < kKeys)) {
    scores.for_each([&](float& score, int half, int column) { score = column < own[half].end ? score : kHidden; });
  }
  if (__any_sync(kAllLanes, max(ranges[0].begin, ranges[1].begin) > 0)) {
    scores.for_each([&](float& score, int half, int column) { score = column >= own[half].begin ? score : kHidden; });
  }
}

}  // namespace ds_ops
