// A block's products: some rows of one expert's matrix, times some of that expert's tokens.
//
// The weights are on the tensor cores' side of rows, 16 to a warp, so a few tokens cost few products. In the end the
// sums pass through the ring's memory, where a gate meets what it scales, and are stored in whole pieces.
#pragma once

#include "experts/stage.cuh"
#include "layers/row.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace ds_ops {

struct Work {
  bool is_output;  // the expert's second matrix
  int expert, row_tile, count;
  const int* list;  // of its pairs; null for a lone one
  int lone_pair;
  float lone_share;
};

template <typename Shape, typename S>
class Products {
 public:
  // `pairs` and `shares` are shared memory for those of the tokens.
  __device__ Products(const ExpertsParams& p, const Work& work, char* ring, int* pairs, float* shares)
      : p_(p),
        work_(work),
        m_(work.is_output ? p.output : p.input),
        rows_{work.row_tile, m_.rows, !work.is_output && !p.is_interleaved},
        ring_(ring),
        pairs_(pairs),
        shares_(shares),
        first_row_(warp() * kWarpRows) {}

  __device__ void run() {
    const WeightCopier<S> weights(m_, work_.expert, rows_);
    const int chunks = ceil_div(m_.inputs, S::kDepth);
#pragma unroll 1
    for (int chunk = 0; chunk < min(S::kCount - 1, chunks); ++chunk) weights.copy(stage(chunk), chunk);
    read_row_terms();
    list_pairs();
    const TokenCopier<S> tokens(work_.is_output ? p_.inner : p_.x, m_.inputs, pairs_, work_.count,
                                work_.is_output ? 1 : p_.routing.top_k);
    ptx::wait_for_earlier_kernels();
#pragma unroll 1
    for (int chunk = 0; chunk < S::kCount - 1; ++chunk) {
      if (chunk < chunks) tokens.copy(stage(chunk), chunk);
      ptx::end_group_of_copies();
    }
#pragma unroll 1
    for (int chunk = 0, at = 0, before = S::kCount - 1; chunk < chunks; ++chunk) {
      ptx::wait_for_groups_of_copies<S::kCount - 2>();
      if constexpr (Shape::kUsesWgmma) ptx::fence_async_proxy();
      __syncthreads();
      multiply(stage(at), [&] {
        if (const int next = chunk + S::kCount - 1; next < chunks) {
          weights.copy(stage(before), next), tokens.copy(stage(before), next);
        }
        ptx::end_group_of_copies();
      });
      before = at, at = at + 1 == S::kCount ? 0 : at + 1;
    }
    __syncthreads();
    lay_out_sums();
    __syncthreads();
    work_.is_output ? store_parts() : store_gated();
  }

 private:
  static constexpr int kSums = S::kTokens / 2, kSumPitch = S::kRows + 4;
  static_assert(S::kTokens * kSumPitch * sizeof(float) <= Shape::kRingBytes);

  __device__ char* stage(int number) const { return ring_ + number * S::kBytes; }
  __device__ float* sums_of(int token) const { return reinterpret_cast<float*>(ring_) + token * kSumPitch; }
  __device__ int own_row(int is_lower) const { return first_row_ + lane() / 4 + is_lower * 8; }

  __device__ void read_row_terms() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int64_t row = int64_t(work_.expert) * m_.rows + rows_.source(own_row(i));
      if (m_.bias) biases_[i] = static_cast<const Element*>(m_.bias)[row];
      if (kHasRowScales) row_scales_[i] = *reinterpret_cast<const float*>(m_.scales + row * m_.scale_row_bytes);
    }
  }

  __device__ void list_pairs() const {
    if (threadIdx.x < work_.count) {
      const int pair = pairs_[threadIdx.x] = work_.list ? __ldcg(work_.list + threadIdx.x) : work_.lone_pair;
      if (work_.is_output) shares_[threadIdx.x] = work_.list ? __ldcg(p_.shares + pair) : work_.lone_share;
    }
    __syncthreads();
  }

  // Calls `refill` once, where that costs least.
  template <typename Refill>
  __device__ void multiply(const char* stage, Refill refill) {
    if constexpr (!Shape::kUsesWgmma) refill();
#pragma unroll
    for (int input = 0; input < S::kDepth; input += kStretch) {
      Fragments<S> weights(stage, first_row_, input);
      float of_group[kSums] = {};
      float (&sums)[kSums] = kSumsGroups ? of_group : sums_;
      if constexpr (Shape::kUsesWgmma) {
        const ptx::SharedOperand tokens(stage, 0);
        ptx::pin(sums);
#pragma unroll
        for (auto& step : weights.steps) ptx::pin(step);
        ptx::begin_products();
#pragma unroll
        for (int step = 0; step < weights.kSteps; ++step) {
          const uint64_t own = tokens.descriptor(S::token_offset(0, input + step * kStep));
          ptx::wgmma_from_registers<Element>(sums, weights.steps[step], own, true);
        }
        ptx::commit_products();
        if (input == 0) refill();
        ptx::wait_for_products<0>();
        ptx::pin(sums);
#pragma unroll
        for (auto& step : weights.steps) ptx::pin(step);
      } else {
#pragma unroll
        for (int step = 0; step < weights.kSteps; step += 2) {
#pragma unroll
          for (int token = 0; token < S::kTokens; token += 8) {
            uint32_t tokens[4];
            ptx::load_matrices(tokens,
                               stage + S::token_offset(token + lane() % 8, input + step * kStep + lane() / 8 * 8));
            ptx::mma<Element>(sums + token / 2, weights.steps[step], tokens[0], tokens[1]);
            ptx::mma<Element>(sums + token / 2, weights.steps[step + 1], tokens[2], tokens[3]);
          }
        }
      }
      if (kSumsGroups) add_scaled(sums_, of_group, weights.decoders);
    }
  }

  __device__ void lay_out_sums() const {
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const int is_lower = i / 2 % 2;
      const float scale = kHasRowScales ? Decoder<Element>(row_scales_[is_lower]).scale()
                          : kIsMxfp4    ? Mxfp4Decoder::kInverseUnit
                                        : 1;
      sums_of(i / 4 * 8 + lane() % 4 * 2 + i % 2)[own_row(is_lower)] = fmaf(sums_[i], scale, float(biases_[is_lower]));
    }
  }

  __device__ static void load_eight(float* to, const float* from) {
    const float4 low = reinterpret_cast<const float4*>(from)[0], high = reinterpret_cast<const float4*>(from)[1];
    to[0] = low.x, to[1] = low.y, to[2] = low.z, to[3] = low.w;
    to[4] = high.x, to[5] = high.y, to[6] = high.z, to[7] = high.w;
  }

  // Stores compute(token, first of its eight outputs in the tile) for each piece of a tile of kOutputs.
  template <int kOutputs, typename Compute>
  __device__ void store(void* to, int width, Compute compute) const {
    const int own = threadIdx.x % (kOutputs / kPiece) * kPiece, output = work_.row_tile * kOutputs + own;
    if (output >= width) return;
    for (int token = threadIdx.x / (kOutputs / kPiece); token < work_.count; token += S::kThreads * kPiece / kOutputs) {
      compute(token, own).store(static_cast<Element*>(to) + int64_t(pairs_[token]) * width, output, width);
    }
  }

  __device__ void store_parts() const {
    store<S::kRows>(p_.parts, m_.rows, [&](int token, int own) {
      RowPiece<true> piece;
      load_eight(piece.values, sums_of(token) + own);
      for (float& value : piece.values) value *= shares_[token];
      return piece;
    });
  }

  __device__ void store_gated() const {
    store<S::kRows / 2>(p_.inner, m_.rows / 2, [&](int token, int own) {
      float both[2 * kPiece];
      load_eight(both, sums_of(token) + (p_.is_interleaved ? 2 * own : own));
      load_eight(both + kPiece, sums_of(token) + (p_.is_interleaved ? 2 * own + kPiece : own + S::kRows / 2));
      RowPiece<true> gate, scaled;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        gate.values[i] = p_.is_interleaved ? both[2 * i] : both[i];
        scaled.values[i] = p_.is_interleaved ? both[2 * i + 1] : both[kPiece + i];
      }
      if (p_.is_clamped) {
        gate.update(scaled, [limit = p_.limit, alpha = p_.alpha](float x, float y) {
          x = x > limit ? limit : x, y = fabsf(y) > limit ? copysignf(limit, y) : y;  // NaN stays
          return times_sigmoid(x, alpha * x) * (y + 1);
        });
      } else {
        with_constant(p_.activation, [&](Activation known) {
          gate.update(scaled, [=](float x, float y) { return activated(known, x) * y; });
        });
      }
      return gate;
    });
  }

  const ExpertsParams& p_;
  const Work& work_;
  const ExpertMatrices& m_;
  const Rows<S::kRows> rows_;
  char* const ring_;
  int* const pairs_;
  float* const shares_;
  const int first_row_;
  float sums_[kSums] = {}, row_scales_[2] = {};
  Element biases_[2] = {0.f, 0.f};
};

}  // namespace ds_ops
