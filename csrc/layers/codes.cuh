// Turns the codes of quantised weights into 16-bit numbers, exactly. ds_ops/fallback/quantized.py has their layout.
// Scales are applied to float32 sums, so no weight is ever rounded.
#pragma once

#include "layer_params.h"
#include "ptx/math.cuh"
#include "runtime/variant.cuh"

namespace ds_ops {

constexpr int kRun = 32;  // the inputs that are decoded at a time. A row has whole runs
constexpr int kPack = !kQuantized ? 1 : kWeights == Weights::kInt4 ? 4 : 2;  // the weights in 16 bits
constexpr int kLineInputs = 64 * kPack;                                      // of 128 bytes of a row of weights
constexpr int kLineGroups = kGroup ? kLineInputs / kGroup : 0;
constexpr bool kHasRowScales = kQuantized && !kGroup;

// The length of a row of weights, in units of 16 bits.
inline int columns_of(int inputs) { return kQuantized ? ceil_div(inputs, kRun) * kRun / kPack : inputs; }

__device__ inline unsigned group_of(unsigned input) { return input * kLineGroups / kLineInputs; }

// `matrix` is a part's number, or 1 for what a gate scales.
__device__ inline const float* scale_at(const ProjectParams& p, int matrix, int output, int group) {
  const Scales& scales = p.scales[matrix];
  return scales.data + (output >> p.scale_row_bits) * scales.row + group * scales.group;
}

// Reads the codes that share a scale, two at a time.
template <typename T>
class Decoder {
 public:
  // Not in an initialiser, which the host compiler would see.
  __device__ explicit Decoder(float scale = 0) { word_ = __float_as_uint(scale); }

  __device__ float scale() const { return __uint_as_float(kWeights == Weights::kInt4 ? word_ & ~kZeroBits : word_); }

  // Of a word's int4 codes, pair 0 to 3. Of its bytes, pair 0 or 1.
  __device__ uint32_t pair(uint32_t codes, int number) const {
    if constexpr (kWeights == Weights::kInt4) {
      const uint32_t zeros = (word_ & kZeroBits) * kBoth + kCounting;
      return minus(ptx::and_or(codes >> 4 * number, 0xf * kBoth, kCounting), zeros);
    } else {
      const uint32_t extended = ptx::permute_bytes(codes, 0, number ? 0xb3a2 : 0x9180);  // each with its sign
      if constexpr (kWeights == Weights::kInt8) {  // the low seven bits, less 128 if the sign is set
        return minus(ptx::and_or(extended, 0x7f * kBoth, kCounting), ptx::and_or(extended, 0x80 * kBoth, kCounting));
      } else {  // FP8's fields become T's, and a power of two makes up for the bias of the exponent
        const uint32_t small = extended << (kMantissa - 3) & (0x8000 | 0x7f << (kMantissa - 3)) * kBoth;
        return bits_of(__hmul2(pair_of(small), pair_of((2 * kBias - 7 << kMantissa) * kBoth)));
      }
    }
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, half>;
  using Pair = std::conditional_t<kIsHalf, half2, nv_bfloat162>;
  static constexpr uint32_t kMantissa = kIsHalf ? 10 : 7, kBias = kIsHalf ? 15 : 127;
  static constexpr uint32_t kBoth = 0x10001, kZeroBits = 0xf;
  static constexpr uint32_t kCounting = (kBias + kMantissa << kMantissa) * kBoth;  // whose last bit is worth 1

  __device__ static Pair pair_of(uint32_t bits) {
    Pair pair;
    memcpy(&pair, &bits, sizeof bits);
    return pair;
  }

  __device__ static uint32_t bits_of(Pair pair) {
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
  }

  __device__ static uint32_t minus(uint32_t a, uint32_t b) { return bits_of(__hsub2(pair_of(a), pair_of(b))); }

  uint32_t word_;
};

// The weights of two tensor-core products of 16 inputs each. `lines` are a warp's 16 rows in shared memory, of 128
// bytes whose pieces of 16 are swizzled as TMA does it. A lane has row lane / 4, and the one eight further on.
template <typename T>
__device__ void load_run(uint32_t (*weights)[4], const void* lines, int run, const Decoder<T> (&decoders)[2]) {
  constexpr bool kIsInt4 = kWeights == Weights::kInt4;
  const unsigned row = lane() / 4, own = row * 128 + row * 16 + lane() % 4 / (kIsInt4 ? 1 : 2) * 4;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int is_lower = i % 2, pair = i / 2, piece = kIsInt4 ? run : 2 * run + pair / 2;
    const char* word = static_cast<const char*>(lines) + (own ^ piece * 16) + is_lower * 8 * 128;
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(kIsInt4 ? word : word + pair % 2 * 8);
    weights[i / 4][i % 4] = decoders[is_lower].pair(codes, kIsInt4 ? pair : lane() % 2);
  }
}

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
