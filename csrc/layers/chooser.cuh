// Chooses a token from a row of logits. A cluster takes a row, and keeps its scores in shared memory if they fit.
//
// Nothing is sorted. A token's key is its distance below the best score, in 24 bits, and then its number, and top-k
// and top-p each find the last key to keep. The draw takes the kept token that is best after adding Gumbel noise.
#pragma once

#include <algorithm>

#include "choice_params.h"
#include "layers/team.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kFieldBits = 24;  // of a key's distance, and of its token
constexpr uint32_t kFieldMask = (1 << kFieldBits) - 1;
constexpr float kFarthest = 32;  // a token this far below the best is never drawn, so those beyond share one distance
constexpr int kQuad = 4;         // tokens that share a load of scores and a call of the generator

constexpr int kBlocksOnSm = 2;  // so that a large batch hides its barriers

// Ordered as the scores are, with NaN the best as in torch.argmax, and the earlier token among equals.
__device__ uint64_t candidate(float score, int token) {
  const uint32_t bits = __float_as_uint(score + 0.f);
  return uint64_t(bits ^ (bits >> 31 ? ~0u : 1u << 31)) << 32 | ~uint32_t(token);
}

__device__ int output_of(uint64_t candidate) { return ~uint32_t(candidate); }

__device__ float score_of(uint64_t candidate) {
  const uint32_t bits = candidate >> 32;
  return __uint_as_float(bits ^ (bits >> 31 ? 1u << 31 : ~0u));
}

// Philox 4x32 in 10 rounds (Salmon et al., 2011).
__device__ uint4 random_bits(uint64_t seed, uint4 counter) {
  uint32_t low = seed, high = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9, high += 0xBB67AE85) {
    const uint64_t first = uint64_t(0xD2511F53) * counter.x, second = uint64_t(0xCD9E8D57) * counter.z;
    counter = {uint32_t(second >> 32) ^ counter.y ^ low, uint32_t(second), uint32_t(first >> 32) ^ counter.w ^ high,
               uint32_t(first)};
  }
  return counter;
}

// log1pf keeps the rare large values exact, on which an unlikely token's chance rests.
__device__ float gumbel(uint32_t bits) { return -__logf(-log1pf(-fminf((bits + 0.5f) * 0x1p-32f, 1 - 0x1p-24f))); }

struct Row {
  const Element* logits;
  int outputs;
  const int* vocabulary;  // the token of each, if they are only some
  int sequence, length;
  const int* branch = nullptr;  // drafted tokens that count as seen
  int branch_length = 0;
};

// Every thread of the cluster calls each method. It works on the numbers of the outputs, which without `kIsPart` are
// the tokens.
template <bool kIsPart>
class Chooser {
 public:
  __device__ Chooser(const ProgressParams& progress, const Row& row, Team& team, int blocks, float4* scores)
      : progress_(progress),
        row_(row),
        choice_(progress.choice(row.sequence)),
        team_(team),
        first_((blockIdx.x % blocks * kThreads + threadIdx.x) * kQuad),
        stride_(blocks * kThreads * kQuad),
        scores_(scores + threadIdx.x),
        marks_(progress.marks + int64_t(row.sequence) * (kIsPart ? progress.vocabulary : row.outputs)) {}

  __device__ bool is_leader() const { return first_ == 0; }

  // Negative if the scores are no distribution. Greedy search takes NaN for the best, unless it `refuses_nan`.
  __device__ int choose(bool refuses_nan = false) {
    const uint64_t best = team_.largest(score(choice_.samples));
    if (!choice_.samples) return refuses_nan && isnan(score_of(best)) ? -1 : token_at(output_of(best));
    return narrow(best) ? token_at(output_of(team_.largest(draw()))) : -1;
  }

  // offer(place, token, chance) for the `count` tokens that come closest to being chosen, the chosen one first.
  template <typename Offer>
  __device__ void rank(int count, Offer offer) {
    uint64_t best = team_.largest(score(true));
    if (choice_.samples && narrow(best)) best = team_.largest(add_noise());
    best_ = score_of(best);
    float own = 0;
    for_each_quad([&](const float (&gaps)[kQuad], int) {
#pragma unroll
      for (const float gap : gaps) own += gap >= 0 ? __expf(-gap) : 0;
    });
    const float total = fmaxf(team_.sum(own * 0x1p32f) * 0x1p-32f, 1);
    for (int place = 0; place < count; ++place) {
      if (place) best = team_.largest(best_below(best));
      offer(place, token_at(output_of(best)), fmaxf(__expf(score_of(best) - best_) / total, 0));
    }
  }

 private:
  __device__ int token_at(unsigned output) const {
    output = min(output, row_.outputs - 1);
    return kIsPart ? row_.vocabulary[output] : output;
  }

  __device__ bool is_in_branch(int output) const {
#pragma unroll 1
    for (int depth = 0; depth < row_.branch_length; ++depth) {
      if (row_.branch[depth] == token_at(output)) return true;
    }
    return false;
  }

  // Returns this thread's best, and may store the scores for the later passes.
  __device__ uint64_t score(bool stores) const {
    const float penalty = choice_.penalty, inverse_temperature = choice_.samples ? 1 / float(choice_.temperature) : 1;
    const uint8_t forbidden = row_.length + 1 < choice_.least_length ? kEnds : 0;
    uint64_t best = 0;
    constexpr int kQuadsAtOnce = 4;
    float4* stored = scores_;
    for (int base = first_; base < row_.outputs; base += kQuadsAtOnce * stride_) {
      Element raw[kQuadsAtOnce * kQuad];
      uint8_t marks[kQuadsAtOnce * kQuad];
#pragma unroll
      for (int i = 0; i < kQuadsAtOnce * kQuad; ++i) {
        const int output = min(base + i / kQuad * stride_ + i % kQuad, row_.outputs - 1);
        raw[i] = row_.logits[output], marks[i] = marks_[kIsPart ? row_.vocabulary[output] : output];
      }
#pragma unroll
      for (int quad = 0, start = base; quad < kQuadsAtOnce; ++quad, start += stride_, stored += kThreads) {
        float scores[kQuad];
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          const uint8_t mark = marks[quad * kQuad + i];
          float score = raw[quad * kQuad + i];
          if (mark & kSeen || is_in_branch(start + i)) score = score < 0 ? score * penalty : score / penalty;
          scores[i] = mark & forbidden || start + i >= row_.outputs ? -INFINITY : score * inverse_temperature;
          best = max(best, candidate(scores[i], start + i));
        }
        if (stores && start < row_.outputs) *stored = {scores[0], scores[1], scores[2], scores[3]};
      }
    }
    return best;
  }

  // Finds the tokens that a draw keeps. False if the scores are no distribution.
  __device__ bool narrow(uint64_t best) {
    best_ = score_of(best);
    if (!isfinite(best_)) return false;
    to_distance_ = kFieldMask / distance_range();
    if (choice_.top_k > 0) keep_top_k();
    if (choice_.top_p < 1) keep_top_p();
    widest_ = fminf(-logf(choice_.min_p), kFarthest);
    seed_ = choice_.seed, stream_ = progress_.streams ? progress_.streams[row_.sequence] : row_.sequence;
    return true;
  }

  // visit(how far below the best each of four scores is, the first of their tokens)
  template <typename Visitor>
  __device__ void for_each_quad(Visitor visit) const {
    const float4* stored = scores_;
#pragma unroll 1
    for (int start = first_; start < row_.outputs; start += stride_, stored += kThreads) {
      const float4 scores = *stored;
      visit({best_ - scores.x, best_ - scores.y, best_ - scores.z, best_ - scores.w}, start);
    }
  }

  // visit(gap, key), for the tokens that are still kept
  template <typename Visitor>
  __device__ void for_each_kept(Visitor visit) const {
    for_each_quad([&](const float (&gaps)[kQuad], int start) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (const uint64_t own = key(gaps[i], start + i); own <= last_key_) visit(gaps[i], own);
      }
    });
  }

  // Among equal scores the later token comes first, as in transformers' top-p on a GPU.
  __device__ uint64_t key(float gap, int token) const {
    return uint64_t(min(__float2uint_rz(gap * to_distance_), kFieldMask)) << kFieldBits | (kFieldMask - token);
  }

  // A high temperature draws the scores together, and the distances must still tell them apart.
  __device__ float distance_range() {
    if (choice_.temperature <= 1) return kFarthest;
    float widest = 0;
    for_each_kept([&](float gap, uint64_t) { widest = isfinite(gap) ? fmaxf(widest, gap) : widest; });
    return fminf(fmaxf(__uint_as_float(team_.largest(__float_as_uint(widest))), 1e-30f), kFarthest);
  }

  // It keeps all that tie with the k-th.
  __device__ void keep_top_k() {
    last_key_ = team_.select(min(choice_.top_k, double(row_.outputs)), 2 * kFieldBits, kFieldBits, [&](auto add) {
      for_each_kept([&](float, uint64_t key) { add(key, [] { return 1u; }); });
    });
  }

  // Probabilities count in units of 2^-31.
  __device__ void keep_top_p() {
    float own = 0;
    for_each_kept([&](float gap, uint64_t) { own += __expf(-gap); });
    const float to_units = 0x1p63f / team_.sum(own * 0x1p32f);
    const uint32_t target = max(choice_.top_p * 0x1p31, 1.);
    const uint64_t last = team_.select(target, 2 * kFieldBits, 0, [&](auto add) {
      for_each_kept(
          [&](float gap, uint64_t key) { add(key, [&] { return __float2uint_rn(__expf(-gap) * to_units); }); });
    });
    last_key_ = min(last_key_, last);
  }

  __device__ bool is_kept(float gap, int output) const { return gap <= widest_ && key(gap, output) <= last_key_; }

  // A token's noise is the same whichever others have logits.
  __device__ uint4 noise_bits(int start) const {
    const auto of_quad = [&](int token) {
      return random_bits(seed_, make_uint4(token / kQuad * kQuad, stream_, row_.length, 0));
    };
    if (!kIsPart) return of_quad(start);
    const auto of_output = [&](int output) {
      const unsigned token = token_at(output);
      const uint4 bits = of_quad(token);
      return token & 2 ? (token & 1 ? bits.w : bits.z) : (token & 1 ? bits.y : bits.x);
    };
    return {of_output(start), of_output(start + 1), of_output(start + 2), of_output(start + 3)};
  }

  __device__ uint64_t draw() const {
    uint64_t best = 0;
    for_each_quad([&](const float (&gaps)[kQuad], int start) {
      bool kept[kQuad], any = false;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) any |= kept[i] = is_kept(gaps[i], start + i);
      if (!any) return;
      const uint4 random = noise_bits(start);
      const uint32_t bits[kQuad] = {random.x, random.y, random.z, random.w};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (kept[i]) best = max(best, candidate(gumbel(bits[i]) - gaps[i], start + i));
      }
    });
    return best;
  }

  // Replaces the scores by what a draw compares, with the tokens that it drops below all others. Returns the best.
  __device__ uint64_t add_noise() const {
    uint64_t best = 0;
    float4* stored = scores_;
    for_each_quad([&](const float (&gaps)[kQuad], int start) {
      const uint4 random = noise_bits(start);
      const uint32_t bits[kQuad] = {random.x, random.y, random.z, random.w};
      float noisy[kQuad];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        noisy[i] = gumbel(bits[i]) - gaps[i] - (is_kept(gaps[i], start + i) ? 0 : 2 * kFarthest);
        best = max(best, candidate(noisy[i], start + i));
      }
      *stored = {noisy[0], noisy[1], noisy[2], noisy[3]}, stored += kThreads;
    });
    return best;
  }

  __device__ uint64_t best_below(uint64_t bound) const {
    uint64_t best = 0;
    const float4* stored = scores_;
#pragma unroll 1
    for (int start = first_; start < row_.outputs; start += stride_, stored += kThreads) {
      const float scores[kQuad] = {stored->x, stored->y, stored->z, stored->w};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (const uint64_t own = candidate(scores[i], start + i); own < bound) best = max(best, own);
      }
    }
    return best;
  }

  const ProgressParams& progress_;
  const Row row_;
  const Choice& choice_;
  Team& team_;
  const int first_, stride_;
  float4* const scores_;  // this thread's quads lie kThreads apart
  const uint8_t* const marks_;
  float best_, widest_, to_distance_ = 0;
  uint64_t seed_, last_key_ = ~uint64_t(0);
  int stream_;
};

// `quads` is 0, or a block's share of the scratch memory.
__device__ inline float4* own_scores(const ChooseParams& p, int quads) {
  extern __shared__ float4 scores[];
  return quads ? static_cast<float4*>(p.scratch) + int64_t(blockIdx.x) * quads : scores;
}

// The kernel takes the parameters, the blocks of a cluster and `quads`.
template <auto kKernel, typename Parameters>
void launch_for_rows(const Parameters& p, int64_t rows) {
  if (p.outputs > kFieldMask) {
    fail("the vocabulary has %d tokens, and the limit is %u: set DS_OPS_BACKEND=fallback", p.outputs, kFieldMask);
  }
  static_assert(kScratchPadding % (kMostBlocks * kThreads * kQuad) == 0);
  const int blocks = p.outputs > kThreads * kQuad * 2 ? largest_cluster<kKernel>(p.device, kThreads, kMostBlocks) : 1;
  const int quads = ceil_div(p.outputs, blocks * kThreads * kQuad) * kThreads, bytes = quads * sizeof(float4);
  const bool fits = bytes <= shared_room<kKernel>(p.device);
  if (!fits && !p.scratch) throw Declined{};
  launch<kKernel>({rows * blocks, kThreads, fits ? bytes : 0, /*shares_sm=*/true, blocks}, p, blocks, fits ? 0 : quads);
}

}  // namespace ds_ops
