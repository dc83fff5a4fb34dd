// One warp attends with 16 query rows, kKeys keys at a time. Decode and the portable prefill both run on this.
#pragma once

#include "attention/products_float32.cuh"
#include "attention/products_fp8.cuh"
#include "attention/products_mma.cuh"
#include "attention/slices.cuh"
#include "attention/softmax.cuh"

namespace ds_ops {

constexpr bool kHasFp8Products = kFp8Cache && !kIsFloat32;  // which leave `out` in fours

template <int kKeys, int kSlack = 0>
class WarpAttention {
 public:
  Fragment<kSliceSize> out;
  OnlineSoftmax<kSlack> softmax;

  // A wide head needs `partial_scores` for each tile of 16 rows.
  __device__ WarpAttention(void* partial_scores = nullptr)
      : partial_scores_(static_cast<PartialScores<kKeys>*>(partial_scores)) {
    out.clear();
  }

  // Says which query one of the lane's two rows is. A row that does not exist sees no key.
  __device__ void set_row(const Params& p, int half, const Sequence& sequence, int head, int query, bool exists) {
    positions_[half] = sequence.position(query);
    ranges_[half] = exists ? band(p, sequence.keys, positions_[half], positions_[half]) : KeyRange{0, 0};
    if constexpr (kTree) {
      first_new_ = sequence.position(0);
      ancestors_[half] = exists ? *entry(p.ancestors, sequence.batch, query) : 0;
      positions_[half] = first_new_ + __popcll(ancestors_[half]) - 1;
      ranges_[half].begin = exists ? band(p, sequence.keys, positions_[half], positions_[half]).begin : 0;
    }
    slopes_[half] = exists ? alibi_slope(p, sequence.batch, head) : 0;
    terms_[half] = TermRow(p, sequence.batch, head, query);
  }

  // On an FP8 cache, before the first tile. The caller applies the values' scale.
  __device__ void take_queries(Tile q, float key_scale) {
    score_factors_[0] = score_factors_[1] = key_scale;
    if constexpr (kHasFp8Products) products_.take_queries(q, score_factors_);
  }

  // Apart from attend(), so that a tile's terms can be on their way while the warp waits for its keys.
  __device__ Fragment<kKeys> terms_from(const Params& p, int first_key) const {
    Fragment<kKeys> terms{};
    if constexpr (kHasTerms) {
      terms.for_each([&](float& term, int half, int column) {
        term = terms_[half].at(p, first_key + first_column() + column, ranges_[half].end);
      });
    }
    return terms;
  }

  __device__ void attend(const Params& p, Tile q, CacheTile k, CacheTile v, int first_key,
                         const Fragment<kKeys>& terms) {
    Fragment<kKeys> scores;
    score(scores, q, k);
    weigh(p, scores, first_key, terms);
    accumulate(p, scores, v);
  }

  // A latent is both key and value. Each slice also takes a part of the rotary channels.
  template <typename RotaryTile>
  __device__ void attend_latents(const Params& p, Tile q, RotaryTile rotary_q, CacheTile latents,
                                 RotaryTile rotary_keys, int first_key, const Fragment<kKeys>& terms) {
    constexpr int kOwnChunks = RotaryTile::kChunks / kSlices;
    Fragment<kKeys> scores;
    score(scores, q, latents);
    TensorCoreProducts::add_scores<kOwnChunks>(&scores, rotary_q, rotary_keys, own_slice() * kOwnChunks);
    weigh(p, scores, first_key, terms);
    accumulate(p, scores, latents);
  }

  // The three steps of attend().
  __device__ void score(Fragment<kKeys>& scores, Tile q, CacheTile k) {
    products_.score(scores, q.slice(own_slice()), k.slice(own_slice()));
  }

  __device__ void weigh(const Params& p, Fragment<kKeys>& scores, int first_key, const Fragment<kKeys>& terms) {
    if constexpr (kSlices > 1) partial_scores_[own_row_tile()].add_up(scores);
    if (kFp8Cache) scores.for_each([&](float& score, int half, int) { score *= score_factors_[half]; });
    const int positions[2] = {positions_[0] - first_key, positions_[1] - first_key};
    if (kTree && first_key + kKeys > first_new_) {
      shape_tree_scores(p, scores, slopes_, positions, ancestors_, first_new_ - first_key);
    } else {
      shape_scores(p, scores, slopes_, positions);
    }
    if constexpr (kHasTerms) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) scores.values[i] = with_term(p, scores.values[i], terms.values[i]);
    }
    hide_outside(scores, {ranges_[0].from(first_key), ranges_[1].from(first_key)});
    softmax.weigh(scores, p.scoring.to_log2);
    softmax.correct(out);
  }

  __device__ void accumulate(const Params& p, Fragment<kKeys>& weights, CacheTile v) {
    Products::accumulate(out, weights, v.slice(own_slice()), p.head_size - own_slice() * kSliceSize);
  }

 private:
  using Products = std::conditional_t<kIsFloat32, Float32Products,
                                      std::conditional_t<kFp8Cache, Fp8Products<kKeys>, TensorCoreProducts>>;

  PartialScores<kKeys>* const partial_scores_;
  Products products_;
  float score_factors_[2];
  int positions_[2];
  KeyRange ranges_[2];
  float slopes_[2];
  TermRow terms_[2];
  uint64_t ancestors_[2];
  int first_new_;
};

}  // namespace ds_ops
