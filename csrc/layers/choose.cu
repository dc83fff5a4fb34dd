// Chooses each sequence's next token, and moves the sequence on by it. A cluster takes a sequence.
//
// Nothing is sorted. A token's key is its distance below the best score, in 24 bits, and then its number, and top-k
// and top-p each find the last key to keep. The draw takes the kept token that is best after adding Gumbel noise.
#include <algorithm>

#include "layer_params.h"
#include "layers/team.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr uint8_t kSeen = 1, kEnds = 2;  // SEEN and ENDS in ds_ops/options.py
constexpr int kFieldBits = 24;           // of a key's distance, and of its token
constexpr uint32_t kFieldMask = (1 << kFieldBits) - 1;
constexpr float kFarthest = 32;  // a token this far below the best is never drawn, so those beyond share one distance
constexpr int kQuad = 4;         // tokens that share a load of scores and a call of the generator

// Ordered as the scores are, with NaN the best as in torch.argmax, and the earlier token among equals.
__device__ uint64_t candidate(float score, int token) {
  const uint32_t bits = __float_as_uint(score + 0.f);
  return uint64_t(bits ^ (bits >> 31 ? ~0u : 1u << 31)) << 32 | ~uint32_t(token);
}

__device__ int token_of(uint64_t candidate) { return ~uint32_t(candidate); }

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

class Chooser {
 public:
  __device__ Chooser(const ChooseParams& p, Team& team, int blocks, float4* scores)
      : p_(p),
        choice_(*reinterpret_cast<const Choice*>(p.choices.data + blockIdx.x / blocks * p.choices.row)),
        team_(team),
        row_(blockIdx.x / blocks),
        first_((blockIdx.x % blocks * kThreads + threadIdx.x) * kQuad),
        stride_(blocks * kThreads * kQuad),
        length_(p.lengths[row_]),
        scores_(scores + threadIdx.x),
        marks_(p.marks + int64_t(row_) * p.vocabulary) {}

  // Negative if the scores are no distribution.
  __device__ int choose() {
    const uint64_t best = team_.largest(score());
    if (!choice_.samples) return token_of(best);
    best_ = score_of(best);
    if (!isfinite(best_)) return -1;
    to_distance_ = kFieldMask / distance_range();
    if (choice_.top_k > 0) keep_top_k();
    if (choice_.top_p < 1) keep_top_p();
    return token_of(team_.largest(draw()));
  }

  __device__ void advance(int token) const {
    if (first_ != 0) return;
    const bool was_finished = p_.finished[row_];
    const int64_t next = was_finished ? int64_t(choice_.pad_token) : token;
    p_.log[(length_ + 1) % p_.log_length * p_.batch + row_] = next;
    p_.lengths[row_] = length_ + 1;
    p_.positions[row_] += 1;
    // A pad token need not be one that the model has.
    const int known = next >= 0 && next < p_.vocabulary ? next : 0;
    p_.tokens[row_] = known;
    p_.finished[row_] = was_finished || marks_[known] & kEnds;
    marks_[known] |= kSeen;
  }

 private:
  // Stores the scores for the later passes, and returns this thread's best.
  __device__ uint64_t score() const {
    const Element* logits = static_cast<const Element*>(p_.logits) + int64_t(row_) * p_.vocabulary;
    const bool samples = choice_.samples;
    const float penalty = choice_.penalty, inverse_temperature = samples ? 1 / float(choice_.temperature) : 1;
    const uint8_t forbidden = length_ + 1 < choice_.least_length ? kEnds : 0;
    uint64_t best = 0;
    constexpr int kQuadsAtOnce = 4;
    float4* stored = scores_;
    for (int base = first_; base < p_.vocabulary; base += kQuadsAtOnce * stride_) {
      Element raw[kQuadsAtOnce][kQuad];
      uint8_t marks[kQuadsAtOnce][kQuad];
#pragma unroll
      for (int i = 0; i < kQuadsAtOnce * kQuad; ++i) {
        const int token = min(base + i / kQuad * stride_ + i % kQuad, p_.vocabulary - 1);
        raw[i / kQuad][i % kQuad] = logits[token], marks[i / kQuad][i % kQuad] = marks_[token];
      }
#pragma unroll
      for (int quad = 0, start = base; quad < kQuadsAtOnce; ++quad, start += stride_, stored += kThreads) {
        float scores[kQuad];
#pragma unroll
        for (int i = 0; i < kQuad; ++i) {
          float score = raw[quad][i];
          if (marks[quad][i] & kSeen) score = score < 0 ? score * penalty : score / penalty;
          scores[i] =
              marks[quad][i] & forbidden || start + i >= p_.vocabulary ? -INFINITY : score * inverse_temperature;
          best = max(best, candidate(scores[i], start + i));
        }
        if (samples && start < p_.vocabulary) *stored = {scores[0], scores[1], scores[2], scores[3]};
      }
    }
    return best;
  }

  // visit(how far below the best each of four scores is, the first of their tokens)
  template <typename Visitor>
  __device__ void for_each_quad(Visitor visit) const {
    const float4* stored = scores_;
    for (int start = first_; start < p_.vocabulary; start += stride_, stored += kThreads) {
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
    last_key_ = team_.select(min(choice_.top_k, double(p_.vocabulary)), 2 * kFieldBits, kFieldBits, [&](auto add) {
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

  __device__ uint64_t draw() const {
    const float widest = fminf(-logf(choice_.min_p), kFarthest);
    const uint64_t seed = choice_.seed;
    const int stream = p_.streams ? p_.streams[row_] : row_;
    uint64_t best = 0;
    for_each_quad([&](const float (&gaps)[kQuad], int start) {
      bool kept[kQuad], any = false;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) any |= kept[i] = gaps[i] <= widest && key(gaps[i], start + i) <= last_key_;
      if (!any) return;
      const uint4 random = random_bits(seed, make_uint4(start, stream, length_, 0));
      const uint32_t bits[kQuad] = {random.x, random.y, random.z, random.w};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (kept[i]) best = max(best, candidate(gumbel(bits[i]) - gaps[i], start + i));
      }
    });
    return best;
  }

  const ChooseParams& p_;
  const Choice& choice_;
  Team& team_;
  const int row_, first_, stride_, length_;
  float4* const scores_;  // this thread's quads lie kThreads apart
  uint8_t* const marks_;
  float best_, to_distance_ = 0;
  uint64_t last_key_ = ~uint64_t(0);
};

// A block's scores lie in its shared memory if they fit, and else in `quads` of the scratch memory.
__global__ void __launch_bounds__(kThreads) choose(const __grid_constant__ ChooseParams p, int blocks, int quads) {
  extern __shared__ float4 scores[];
  __shared__ Team::Shared shared;
  Team team(shared, blocks);
  ptx::wait_for_earlier_kernels();
  Chooser chooser(p, team, blocks, quads ? static_cast<float4*>(p.scratch) + int64_t(blockIdx.x) * quads : scores);
  chooser.advance(chooser.choose());
}

void launch_choose(const ChooseParams& p) {
  if (p.vocabulary > kFieldMask) {
    throw std::runtime_error("the vocabulary has " + std::to_string(p.vocabulary) + " tokens, and the limit is " +
                             std::to_string(kFieldMask) + ": set DS_OPS_BACKEND=fallback");
  }
  static_assert(kScratchPadding % (kMostBlocks * kThreads * kQuad) == 0);
  const int blocks = kIsHopperOrLater && p.vocabulary > kThreads * kQuad * 2 ? kMostBlocks : 1;
  const int quads = ceil_div(p.vocabulary, blocks * kThreads * kQuad) * kThreads, bytes = quads * sizeof(float4);
  const bool fits = bytes <= shared_room<choose>(p.device);
  if (!fits && !p.scratch) throw Declined{};
  launch<choose>({int64_t(p.batch) * blocks, kThreads, fits ? bytes : 0, /*shares_sm=*/true, blocks}, p, blocks,
                 fits ? 0 : quads);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ChooseParams* p) {
  return run_launcher(ds_ops::launch_choose, *p);
}
