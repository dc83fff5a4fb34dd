// Turns the codes of quantised weights into 16-bit numbers, exactly. ds_ops/fallback/quantized.py has their layout.
// Scales are applied to float32 sums, so no weight is ever rounded.
#pragma once

#include "layer_params.h"
#include "ptx/mma.cuh"
#include "runtime/variant.cuh"

namespace ds_ops {

constexpr int kRun = 32;  // the inputs that are decoded at a time. A row has whole runs
constexpr int kPack = !kQuantized ? 1 : kWeights == Weights::kInt4 ? 4 : 2;     // the weights in 16 bits
constexpr int kLineInputs = 64 * kPack;                                         // of 128 bytes of a row of weights
constexpr int kLineGroups = kLineInputs / (kGroup ? kGroup : kLineInputs + 1);  // 0 where a row has one scale
constexpr bool kHasRowScales = kQuantized && !kGroup;

// The length of a row of weights, in units of 16 bits.
inline int columns_of(int inputs) { return kQuantized ? ceil_div(inputs, kRun) * kRun / kPack : inputs; }

__device__ inline unsigned group_of(unsigned input) { return input * kLineGroups / kLineInputs; }

__device__ inline const float* scale_at(const ProjectParams& p, const Scales& scales, int output, int group) {
  return scales.data + ((output >> p.scale_row_bits) * scales.row + group * scales.group);
}

// `matrix` is a part's number, or 1 for what a gate scales.
__device__ inline const float* scale_at(const ProjectParams& p, int matrix, int output, int group) {
  return scale_at(p, p.scales[matrix], output, group);
}

// Reads the codes that share a scale, two at a time.
template <typename T>
class Decoder {
 public:
  // Not in an initialiser, which the host compiler would see.
  __device__ explicit Decoder(float scale = 0) { word_ = __float_as_uint(scale); }

  // What a decoded number is multiplied by.
  __device__ float scale() const {
    return __uint_as_float(kWeights == Weights::kInt4 ? word_ & ~kZeroBits : word_) * kInverseUnit;
  }

  // Of a word's int4 codes, pair 0 to 3. Of its bytes, pair 0 or 1.
  //
  // Up to eight bits by themselves are that multiple of T's least number. So one FMA makes an integer code a normal
  // number and takes its zero point off, wherever in those bits it lies.
  __device__ uint32_t pair(uint32_t codes, int number) const {
    if constexpr (kWeights == Weights::kInt4) {
      const uint32_t zeros = fma((word_ & kZeroBits) * kBoth, kSign | power(kBias), 0);
      return fma(codes >> number / 2 * 8 & (0xf * kBoth << number % 2 * 4), power(kBias - number % 2 * 4), zeros);
    } else if constexpr (kWeights == Weights::kInt8) {
      const uint32_t raised = ptx::permute_bytes(codes, 0, number ? 0x4342 : 0x4140) ^ 0x80 * kBoth;
      return fma(raised, power(kBias), kSign | power(8 - kMantissa));
    } else if constexpr (kIsHalf) {
      return ptx::halves_of_fp8(codes >> 16 * number);
    } else {  // FP8's fields become T's, and a power of two makes up for the bias of the exponent
      const uint32_t extended = ptx::permute_bytes(codes, 0, number ? 0xb3a2 : 0x9180);  // each with its sign
      return fma(extended << 4 & (kSign | 0x7f0 * kBoth), power(kBias - 7), kSign);
    }
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, half>;
  using Pair = std::conditional_t<kIsHalf, half2, nv_bfloat162>;
  static constexpr int kMantissa = kIsHalf ? 10 : 7, kBias = kIsHalf ? 15 : 127;
  static constexpr uint32_t kBoth = 0x10001, kSign = 0x8000 * kBoth, kZeroBits = 0xf;
  static constexpr float kInverseUnit = kWeights == Weights::kFp8 ? 1 : 1 << (kMantissa - 1);

  __device__ static constexpr uint32_t power(int exponent) { return (kBias + exponent << kMantissa) * kBoth; }

  __device__ static uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
    return ptx::bit_cast<uint32_t>(__hfma2(ptx::bit_cast<Pair>(a), ptx::bit_cast<Pair>(b), ptx::bit_cast<Pair>(c)));
  }

  uint32_t word_;
};

// Some runs of a warp's 16 rows in shared memory. `lines` are 128 bytes of each, whose pieces of 16 are swizzled as TMA
// does it. A lane has row lane / 4, and the one eight further on.
template <int kRuns>
class Runs {
 public:
  Runs() = default;
  __device__ Runs(const void* lines, int first) : lines_(static_cast<const char*>(lines)), first_(first) {
#pragma unroll
    for (int run = 0; run < kRuns && kIsInt4; run += 2) {
      ptx::load_matrices(words_[run / 2], lines_ + lane() % 16 * 128 + ((first + run + lane() / 16) ^ lane() % 8) * 16);
    }
  }

  // The weights of two tensor-core products of 16 inputs each.
  template <typename T>
  __device__ void decode(uint32_t (*weights)[4], int run, const Decoder<T> (&decoders)[2]) const {
    const unsigned row = lane() / 4, own = row * 128 + row * 16 + lane() % 4 / 2 * 4;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int is_lower = i % 2, pair = i / 2, piece = 2 * (first_ + run) + pair / 2;
      const char* bytes = lines_ + (own ^ piece * 16) + is_lower * 8 * 128 + pair % 2 * 8;
      const uint32_t codes =
          kIsInt4 ? words_[run / 2][run % 2 * 2 + is_lower] : *reinterpret_cast<const uint32_t*>(bytes);
      weights[i / 4][i % 4] = decoders[is_lower].pair(codes, kIsInt4 ? pair : lane() % 2);
    }
  }

 private:
  static constexpr bool kIsInt4 = kWeights == Weights::kInt4;

  const char* lines_;
  int first_;
  uint32_t words_[ceil_div(kRuns, 2)][4];  // a lane's int4 codes of a run and a row are one word
};

// A stage holds the scales of 16 rows in the order in which a lane reads its two at once. This is the row at a place.
__device__ inline int row_of_scale(int place) { return place / 16 * 16 + place % 16 / 2 + place % 2 * 8; }

template <typename T>
__device__ void load_scales(Decoder<T> (&decoders)[2], const float* of_rows) {
  const float2 scales = reinterpret_cast<const float2*>(of_rows)[lane() / 4];
  decoders[0] = Decoder<T>(scales.x), decoders[1] = Decoder<T>(scales.y);
}

// sums += scales x terms, for products whose rows are the weights'.
template <int N, typename T>
__device__ void add_scaled(float (&sums)[N], const float (&terms)[N], const Decoder<T> (&decoders)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = fmaf(terms[i], decoders[i / 2 % 2].scale(), sums[i]);
}

}  // namespace ds_ops
