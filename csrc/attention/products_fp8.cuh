// A warp's two products on an FP8 cache. They run in float16 whatever the model's dtype, since a pair of codes becomes
// float16 in one instruction, and their sums are true float32.
//
// ldmatrix gives a lane four adjacent channels of every 16, where mma expects two pairs that lie eight apart. The
// queries are read in the same order, and the result is left in it.
#pragma once

#include "attention/fp8.cuh"
#include "attention/products_mma.cuh"

namespace ds_ops {

template <int kKeys>
class Fp8Products {
 public:
  // A row of bfloat16 queries is brought into float16's range by a power of two. Its scores' factor makes up for that.
  __device__ void take_queries(Tile q, float (&score_factors)[2]) {
#pragma unroll
    for (int half = 0; half < 2 && kConverts; ++half) {
      nv_bfloat162 peaks = pair_of(0);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        const uint2 four = channels_of(q, half, block);
        peaks = __hmax2(peaks, __hmax2(__habs2(pair_of(four.x)), __habs2(pair_of(four.y))));
      }
      float peak = fmaxf(__low2float(peaks), __high2float(peaks));
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2));
      const float unit =
          __uint_as_float(__float_as_uint(fminf(fmaxf(peak, 0x1p-100f), 0x1p127f)) & kExponent) * 0x1p-14f;
      query_factors_[half] = __float2bfloat162_rn(ptx::reciprocal(unit)), score_factors[half] *= unit;
    }
#pragma unroll
    for (int block = 0; block < kBlocks && kHoldsQueries; ++block) load_queries(held_[block], q, block);
  }

  // scores = q k^T
  __device__ void score(Fragment<kKeys>& scores, Tile q, CacheTile k) const {
    scores.clear();
#pragma unroll
    for (int first = 0; first < kBlocks; first += 2) {
      uint32_t loaded[2][4], codes[4];
#pragma unroll
      for (int i = 0; i < 2 && first + i < kBlocks && !kHoldsQueries; ++i) load_queries(loaded[i], q, first + i);
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        ptx::load_matrices(codes, operand(k.from_row(key), lane() % 16, first, lane() / 16));
#pragma unroll
        for (int i = 0; i < 4 && first + i / 2 < kBlocks; ++i) {
          ptx::mma<half>(scores.pair(0, key + i % 2 * 8), kHoldsQueries ? held_[first + i / 2] : loaded[i / 2],
                         ptx::halves_of_fp8(codes[i]), ptx::halves_of_fp8(codes[i] >> 16));
        }
      }
    }
  }

  // out += weights v
  __device__ static void accumulate(Fragment<kHeadSize>& out, Fragment<kKeys>& weights, CacheTile v, int) {
    uint32_t a[kKeys / 4];
    weights.template pack<half>(a);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const uint32_t* own = a + key / 4;
      const uint32_t low = weighted_keys(own[0] | own[1]), high = weighted_keys(own[2] | own[3]);
#pragma unroll
      for (int first = 0; first < kBlocks; first += 2) {
        uint32_t codes[4];  // each has two channels of one key, and then of the next
        ptx::load_matrices_transposed(codes, operand(v.from_row(key), lane() % 16, first, lane() / 16));
#pragma unroll
        for (int i = 0; i < 2 && first + i < kBlocks; ++i) {
          const uint32_t b0 = ptx::permute_bytes(codes[2 * i] & low, 0, kByChannel);
          const uint32_t b1 = ptx::permute_bytes(codes[2 * i + 1] & high, 0, kByChannel);
          ptx::mma<half>(out.pair(0, (first + i) * 16), own, ptx::halves_of_fp8(b0), ptx::halves_of_fp8(b1));
          ptx::mma<half>(out.pair(0, (first + i) * 16 + 8), own, ptx::halves_of_fp8(b0 >> 16),
                         ptx::halves_of_fp8(b1 >> 16));
        }
      }
    }
  }

 private:
  static constexpr int kBlocks = kHeadSize / 16;
  static constexpr bool kConverts = std::is_same_v<Element, nv_bfloat16>;
  static constexpr bool kHoldsQueries = kHeadSize <= 128 && kKeys <= 64;  // where there are registers to spare
  static constexpr uint32_t kExponent = 0x7f800000, kByChannel = 0x3120;

  __device__ static uint2 channels_of(Tile q, int half, int block) {
    return *reinterpret_cast<const uint2*>(q.element(fragment_row(half), block * 16 + lane() % 4 * 4));
  }

  __device__ void load_queries(uint32_t (&a)[4], Tile q, int block) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint2 four = channels_of(q, row, block);
      a[row] = in_float16(four.x, query_factors_[row]), a[row + 2] = in_float16(four.y, query_factors_[row]);
    }
  }

  __device__ static nv_bfloat162 pair_of(uint32_t bits) { return ptx::bit_cast<nv_bfloat162>(bits); }

  __device__ static uint32_t in_float16(uint32_t bits, nv_bfloat162 factor) {
    if constexpr (!kConverts) return bits;
    const float2 values = __bfloat1622float2(__hmul2(pair_of(bits), factor));
    return ptx::pack<half>(values.x, values.y);
  }

  nv_bfloat162 query_factors_[2];
  uint32_t held_[kBlocks][4];
};

}  // namespace ds_ops
