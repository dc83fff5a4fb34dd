// A stage of a block's ring: some inputs of its tokens, of its rows of an expert's weights, and those rows' scales.
//
// The tokens lie in panels of 64 inputs, swizzled as wgmma wants them. The weights always pass through registers, so
// their lines are merely padded.
#pragma once

#include <algorithm>

#include "expert_params.h"
#include "layers/codes.cuh"
#include "ptx/copy.cuh"

namespace ds_ops {

constexpr bool kIsMxfp4 = kWeights == Weights::kMxfp4;
constexpr int kBits = !kQuantized ? 16 : kWeights == Weights::kInt4 || kIsMxfp4 ? 4 : 8;
constexpr bool kSumsGroups = kGroup && !kIsMxfp4;  // a group's products are summed first, and then scaled
constexpr int kPanel = 64, kStep = 16;             // inputs: of a panel, and of one product
constexpr int kStretch =
    kSumsGroups && kGroup < kPanel ? kGroup : kPanel;  // the inputs whose weights are in registers at a time
constexpr int kWarpRows = 16, kSomeGroup = kGroup ? kGroup : 1;
using Scale = std::conditional_t<kIsMxfp4, uint8_t, float>;

// Which rows of a matrix a block has. Of a gate and what it scales it has the same outputs.
template <int kRows>
struct Rows {
  int tile, all;
  bool has_halves;

  // One past the end stands for a row that exists, at the same place among eight.
  __device__ int source(int row) const {
    const int size = kRows >> has_halves, end = all >> has_halves, own = tile * size + (row & (size - 1));
    return (own < end ? own : own % 8) + (row >= size ? end : 0);
  }
};

// Shape has a block's kWarps, and the kRingBytes and kMostLineBytes that it may take.
template <typename Shape, int kTokens_, bool kTransposed_>
struct Stage {
  static constexpr bool kTransposed = kTransposed_;
  static constexpr int kTokens = kTokens_, kThreads = Shape::kWarps * kWarp, kRows = Shape::kWarps * kWarpRows;

  static constexpr int line_bytes(int depth) { return kTransposed ? kRows * 2 : depth * kBits / 8; }
  static constexpr int weight_bytes(int depth) { return (kTransposed ? depth : kRows) * (line_bytes(depth) + 16); }
  static constexpr int groups(int depth) { return kGroup ? depth / kSomeGroup : 0; }
  static constexpr int bytes(int depth) {
    return ceil_div<int>(kTokens * depth * 2 + weight_bytes(depth) + groups(depth) * kRows * sizeof(Scale), 1024) *
           1024;
  }
  static constexpr int depth() {
    int depth = Shape::kMostLineBytes * 8 / kBits;
    while (depth > std::max(kPanel, kGroup) && 3 * bytes(depth) > Shape::kRingBytes) depth /= 2;
    return depth;
  }

  static constexpr int kDepth = depth(), kBytes = bytes(kDepth), kCount = Shape::kRingBytes / kBytes;
  static constexpr int kLineBytes = line_bytes(kDepth), kPitch = kLineBytes + 16, kGroups = groups(kDepth);
  static constexpr int kWeightsAt = kTokens * kDepth * 2, kScalesAt = kWeightsAt + weight_bytes(kDepth);
  static_assert(kCount >= 2 && kDepth % std::max(kPanel, kGroup) == 0);

  // Of the 16 bytes at an input that is a multiple of 8.
  __device__ static int token_offset(int token, int input) {
    return (input / kPanel * kTokens + token) * 128 + (input / 8 % 8 ^ token % 8) * 16;
  }
};

// A thread's share of the copies of weights and scales. Zeros stand for the inputs past the last.
template <typename S>
class WeightCopier {
 public:
  __device__ WeightCopier(const ExpertMatrices& matrices, int expert, const Rows<S::kRows>& rows)
      : m_(matrices), weights_(matrices.weights + expert * matrices.expert_bytes) {
#pragma unroll
    for (int i = 0; i < (S::kTransposed ? 1 : kCopies); ++i) {
      offsets_[i] = S::kTransposed ? rows.source(piece() * 8) * 2 : rows.source(line(i)) * m_.line_bytes;
    }
    const int64_t row = int64_t(expert) * m_.rows + rows.source(threadIdx.x % kScaleWords * 4 / sizeof(Scale));
    scales_ = m_.scales + (row >> m_.scale_row_bits) * m_.scale_row_bytes;
  }

  __device__ void copy(char* stage, int chunk) const {
    const int byte = chunk * S::kLineBytes + piece() * 16;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int input = chunk * S::kDepth + line(i);
      const bool exists = S::kTransposed ? input < m_.inputs : byte * 8 < m_.inputs * kBits;
      const unsigned offset = S::kTransposed ? offsets_[0] + input * m_.line_bytes : offsets_[i] + byte;
      ptx::copy_async(true, stage + S::kWeightsAt + line(i) * S::kPitch + piece() * 16,
                      weights_ + (exists ? offset : 0), exists);
    }
#pragma unroll
    for (int first = 0; first < S::kGroups * kScaleWords; first += S::kThreads) {
      const int word = first + threadIdx.x;
      const int group = min(chunk * S::kGroups + word / kScaleWords, (m_.inputs - 1) / kSomeGroup);
      ptx::copy_value_async(word < S::kGroups * kScaleWords, reinterpret_cast<int*>(stage + S::kScalesAt) + word,
                            reinterpret_cast<const int*>(scales_ + group * m_.scale_group_bytes));
    }
  }

 private:
  static constexpr int kPieces = S::kLineBytes / 16, kLinesAtOnce = S::kThreads / kPieces;
  static constexpr int kCopies = (S::kTransposed ? S::kDepth : S::kRows) / kLinesAtOnce;
  static constexpr int kScaleWords = S::kRows * sizeof(Scale) / 4;

  __device__ static int piece() { return threadIdx.x % kPieces; }
  __device__ static int line(int i) { return threadIdx.x / kPieces + i * kLinesAtOnce; }

  const ExpertMatrices& m_;
  const char *weights_, *scales_;
  unsigned offsets_[kCopies];
};

// The same for the tokens. The places of absent ones keep what they hold, which reaches no other token's sums.
template <typename S>
class TokenCopier {
 public:
  // The tokens are rows `pairs / divisor` of x.
  __device__ TokenCopier(const void* x, int inputs, const int* pairs, int count, int divisor)
      : x_(static_cast<const uint4*>(x)), inputs_(inputs), count_(count) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) offsets_[i] = token(i) < count ? pairs[token(i)] / divisor * (inputs / 8u) : 0;
  }

  __device__ void copy(char* stage, int chunk) const {
#pragma unroll
    for (int panel = 0; panel < S::kDepth / kPanel; ++panel) {
      const int own = panel * kPanel + threadIdx.x % 8 * 8, input = chunk * S::kDepth + own;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        ptx::copy_async(token(i) < count_, stage + S::token_offset(token(i), own),
                        x_ + (input < inputs_ ? offsets_[i] + input / 8 : 0), input < inputs_);
      }
    }
  }

 private:
  static constexpr int kAtOnce = S::kThreads / 8, kCopies = ceil_div(S::kTokens, kAtOnce);

  __device__ static int token(int i) { return threadIdx.x / 8 + i * kAtOnce; }

  const uint4* x_;
  int inputs_, count_;
  unsigned offsets_[kCopies];
};

// MXFP4: e2m1 codes in the layout of int4, and a power of two for each run. The weights come out exact, but for a
// factor that kInverseUnit takes off.
class Mxfp4Decoder {
 public:
  static constexpr bool kIsHalf = std::is_same_v<Element, half>;
  static constexpr float kInverseUnit = kIsHalf ? 1 : 0x1p64f;  // so that one factor holds the scale and 2^126 too

  __device__ explicit Mxfp4Decoder(unsigned scale) {
    const float value = __uint_as_float(scale << 23);
    factor_ = kIsHalf ? ptx::pack<half>(value, value) : min(scale + 126 - 64, 255u) * (kBoth << 7);
  }

  // A code's sign goes to the top, and its other bits to where the exponent meets the mantissa.
  __device__ uint32_t pair(uint32_t word, int number) const {
    const int at = number % 2 * 4;
    const uint32_t codes = word >> number / 2 * 8 & 0xf * kBoth << at;
    if constexpr (kIsHalf) {
      return times(times((codes << (9 - at) | codes << (12 - at)) & 0x8e00 * kBoth, (15 + 14 << 10) * kBoth), factor_);
    } else {
      return times(codes * ((1 << 6 | 1 << 12) >> at) & 0x81c0 * kBoth, factor_);
    }
  }

 private:
  using Pair = std::conditional_t<kIsHalf, half2, nv_bfloat162>;
  static constexpr uint32_t kBoth = 0x10001;

  __device__ static uint32_t times(uint32_t a, uint32_t b) {
    return ptx::bit_cast<uint32_t>(__hmul2(ptx::bit_cast<Pair>(a), ptx::bit_cast<Pair>(b)));
  }

  uint32_t factor_;
};

// A warp's 16 rows for one stretch of inputs, as the tensor cores take them.
template <typename S>
struct Fragments {
  static constexpr int kSteps = kStretch / kStep;
  uint32_t steps[kSteps][4];
  Decoder<Element> decoders[2];  // of a lane's two rows

  __device__ Fragments(const char* stage, int first_row, int first_input) {
    const char* const weights = stage + S::kWeightsAt;
    if constexpr (kQuantized) {
      decode(weights, reinterpret_cast<const Scale*>(stage + S::kScalesAt), first_row + lane() / 4, first_input);
    } else {
      load(weights, first_row, first_input);
    }
  }

 private:
  __device__ void load(const char* weights, int first_row, int first_input) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int input = first_input + step * kStep + lane() / 16 * 8;
      if constexpr (S::kTransposed) {
        const int row = first_row + lane() / 8 % 2 * 8;
        ptx::load_matrices_transposed(steps[step], weights + (input + lane() % 8) * S::kPitch + row * 2);
      } else {
        ptx::load_matrices(steps[step], weights + (first_row + lane() % 16) * S::kPitch + input * 2);
      }
    }
  }

  __device__ void decode(const char* weights, const Scale* scales, int upper_row, int first_input) {
#pragma unroll
    for (int is_lower = 0; is_lower < 2; ++is_lower) {
      const int row = upper_row + is_lower * 8;
      const auto* words = reinterpret_cast<const uint32_t*>(weights + row * S::kPitch + first_input * kBits / 8);
      if (kSumsGroups) decoders[is_lower] = Decoder<Element>(scales[first_input / kSomeGroup * S::kRows + row]);
#pragma unroll
      for (int pair = 0; pair < 2 * kSteps; ++pair) {  // a lane has one among each eight inputs
        uint32_t& to = steps[pair / 2][pair % 2 * 2 + is_lower];
        const uint32_t word = kBits == 4 ? words[pair / 4 * 4 + lane() % 4] : words[pair * 2 + lane() % 4 / 2];
        if constexpr (kIsMxfp4) {
          to = Mxfp4Decoder(scales[(first_input / kRun + pair / 4) * S::kRows + row]).pair(word, pair % 4);
        } else {
          to = decoders[is_lower].pair(word, kBits == 4 ? pair % 4 : lane() % 2);
        }
      }
    }
  }
};

}  // namespace ds_ops
