// A warp's two products in half precision, on mma.sync.
#pragma once

#include "attention/tile.cuh"
#include "ptx/mma.cuh"

namespace ds_ops {

// Chunk `chunk + odd`, written so that the lane's part of the address is one of four and the rest a constant.
template <typename T, int kWidth>
__device__ T* operand(TileOf<T, kWidth> tile, int row, int chunk, int odd) {
  return tile.chunk(row, chunk % 8 + odd) + chunk / 8 * 8 * tile.kChunkElements;
}

// A masked key's V may hold NaN, and 0 x NaN is NaN. A lane has the same two keys in a register of weights as in a
// register of V: this gives the bits of V to keep, those of the keys that any row gives a weight.
__device__ inline uint32_t weighted_keys(uint32_t weights) {
#pragma unroll
  for (int distance = 4; distance < kWarp && kHasTerms; distance *= 2)
    weights |= __shfl_xor_sync(kAllLanes, weights, distance);
  return kHasTerms ? (weights & 0xffff ? 0xffff : 0) | (weights >> 16 ? 0xffff0000 : 0) : ~0u;
}

// Each product also takes several tiles of 16 rows at once, which share the loads of K or V from shared memory.
struct TensorCoreProducts {
  // scores = q k^T
  template <int kKeys>
  __device__ static void score(Fragment<kKeys>& scores, Tile q, Tile k) {
    scores.clear();
    add_scores<kSliceChunks>(&scores, q, k, 0);
  }

  // The same for kCount chunks from `first` on, added to the scores.
  template <int kCount, int kTiles = 1, int kKeys, typename AnyTile>
  __device__ static void add_scores(Fragment<kKeys>* scores, AnyTile q, AnyTile k, int first) {
#pragma unroll
    for (int chunk = 0; chunk < kCount; chunk += 2) {
      uint32_t a[kTiles][4], b[4];
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        ptx::load_matrices(a[tile], operand(q.from_row(16 * tile), lane() % 16, chunk, first + lane() / 16));
      }
#pragma unroll
      for (int key = 0; key < kKeys; key += 16) {
        ptx::load_matrices(b, operand(k.from_row(key), lane() % 8 + lane() / 16 * 8, chunk, first + lane() / 8 % 2));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::mma<Element>(scores[tile].pair(0, key), a[tile], b[0], b[1]);
          ptx::mma<Element>(scores[tile].pair(0, key + 8), a[tile], b[2], b[3]);
        }
      }
    }
  }

  // out += weights v
  template <int kKeys>
  __device__ static void accumulate(Fragment<kSliceSize>& out, Fragment<kKeys>& weights, Tile v, int /* head_size */) {
    accumulate_tiles({&out}, &weights, v);
  }

  template <int kTiles, int kKeys>
  __device__ static void accumulate_tiles(Fragment<kSliceSize>* const (&out)[kTiles], Fragment<kKeys>* weights,
                                          Tile v) {
    static_assert(kTiles == 1 || !kHasTerms, "the keys that are kept are those of one tile");
    uint32_t a[kTiles][kKeys / 4];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) weights[tile].pack(a[tile]);
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const uint32_t* own = a[0] + key / 4;
      const uint32_t low = weighted_keys(own[0] | own[1]), high = weighted_keys(own[2] | own[3]);
#pragma unroll
      for (int chunk = 0; chunk < kSliceChunks; chunk += 2) {
        uint32_t b[4];
        ptx::load_matrices_transposed(b, operand(v.from_row(key), lane() % 16, chunk, lane() / 16));
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          ptx::mma<Element>(out[tile]->pair(0, chunk * 8), a[tile] + key / 4, b[0] & low, b[1] & high);
          ptx::mma<Element>(out[tile]->pair(0, chunk * 8 + 8), a[tile] + key / 4, b[2] & low, b[3] & high);
        }
      }
    }
  }
};

}  // namespace ds_ops
