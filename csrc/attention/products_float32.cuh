// A warp's two products in plain float32 arithmetic: tensor cores would round the operands to 11 bits.
// Sums are kept short, and then added up, to hold their rounding error down.
#pragma once

#include "attention/fp8.cuh"
#include "attention/tile.cuh"

namespace ds_ops {

struct Float32Products {
  // scores = q k^T
  template <int kKeys>
  __device__ static void score(Fragment<kKeys>& scores, Tile q, CacheTile k) {
    Fragment<kKeys> part;
    scores.clear();
    part.clear();
#pragma unroll 2
    for (int chunk = 0; chunk < kSliceChunks; ++chunk) {
      part.for_each([&](float& sum, int half, int column) {
        const float4 a = *reinterpret_cast<const float4*>(q.chunk(fragment_row(half), chunk));
        const float4 b = four_at(k.element(first_column() + column, 4 * chunk));
        sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
      });
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {  // what the addition rounds off begins the next part
        const float total = scores.values[i] + part.values[i];
        part.values[i] -= total - scores.values[i];
        scores.values[i] = total;
      }
    }
  }

  // out += weights v
  template <int kKeys>
  __device__ static void accumulate(Fragment<kSliceSize>& out, Fragment<kKeys>& weights, CacheTile v, int head_size) {
    constexpr int kChains = 4;
    float rows[2][kKeys];
    weights.for_each([&](float& weight, int half, int column) {
#pragma unroll
      for (int owner = 0; owner < 4; ++owner) rows[half][column + 2 * owner] = __shfl_sync(kAllLanes, weight, owner, 4);
    });
#pragma unroll
    for (int column = 0; column < kSliceSize; column += 8) {
      if (column >= head_size) break;  // the branch also keeps ptxas from loading so far ahead that it spills
      float2 parts[2][kChains] = {};
#pragma unroll
      for (int key = 0; key < kKeys; ++key) {
        constexpr int kLine = 128 / sizeof(Stored);
        float2 value = two_at(v.element(key, column % kLine + first_column()) + column / kLine * kLine);
        // A masked key's V may hold NaN, and 0 x NaN is NaN.
        if (kHasTerms && rows[0][key] + rows[1][key] == 0) value = {0, 0};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float2& part = parts[half][key * kChains / kKeys];
          part = {fmaf(rows[half][key], value.x, part.x), fmaf(rows[half][key], value.y, part.y)};
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto& [a, b, c, d] = parts[half];
        out.pair(half, column)[0] += (a.x + b.x) + (c.x + d.x);
        out.pair(half, column)[1] += (a.y + b.y) + (c.y + d.y);
      }
    }
  }

 private:
  __device__ static float4 four_at(const Stored* channels) {
    if constexpr (!kFp8Cache) return *reinterpret_cast<const float4*>(channels);
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(channels);
    const float2 low = floats_of_codes(codes, 0), high = floats_of_codes(codes, 1);
    return {low.x, low.y, high.x, high.y};
  }

  __device__ static float2 two_at(const Stored* channels) {
    if constexpr (!kFp8Cache) return *reinterpret_cast<const float2*>(channels);
    return floats_of_codes(*reinterpret_cast<const uint16_t*>(channels), 0);
  }
};

}  // namespace ds_ops
