// Head vectors in shared memory, for the kernels that load with cp.async.
#pragma once

#include "attention/mask.cuh"
#include "ptx/copy.cuh"

namespace ds_ops {

constexpr int kChunkElements = 16 / sizeof(Element);
constexpr int kChunks = kHeadSize / kChunkElements;
constexpr int kRowBytes = ceil_div(kChunks, 8) * 128;

// Rows of 16-byte chunks. Within each 128 bytes the chunks are permuted by the row number, so that the same chunk of
// eight adjacent rows falls in eight different banks.
struct Tile {
  char* start;

  __device__ Element* chunk(int row, int index) const {
    return reinterpret_cast<Element*>(start + row * kRowBytes + (index & ~7) * 16 + ((index ^ row) & 7) * 16);
  }

  // `row` is a multiple of 8.
  __device__ Tile from_row(int row) const { return {start + row * kRowBytes}; }
};

struct TileRow {
  Tile tile;
  int row;

  __device__ Element* operator+(int channel) const {
    return tile.chunk(row, unsigned(channel) / kChunkElements) + unsigned(channel) % kChunkElements;
  }
};

// Starts copying tokens first, first + 1, ... into a tile. Rows outside `present` become zeros, so that no stray NaN
// meets a zero weight. Rows from `rows` on are left alone.
template <int kRows, int kThreads>
__device__ void copy_tile(Tile tile, const HeadVectors& source, int first, int head_size, KeyRange present,
                          int rows = kRows) {
  constexpr int kRowsAtOnce = kThreads / 8;
  static_assert(kRows % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);
  const int own_row = threadIdx.x % kThreads / 8, own_chunk = threadIdx.x % 8;
#pragma unroll
  for (int base = 0; base < kRows; base += kRowsAtOnce) {
    const int row = base + own_row;
    const Element* vector = source[first + row] + own_chunk * kChunkElements;
#pragma unroll
    for (int group = 0; group < kChunks; group += 8) {
      const int chunk = group + own_chunk;
      const bool is_channel = (group + 8) * kChunkElements <= kHeadSize - 8 || chunk * kChunkElements < head_size;
      if (chunk < kChunks && row < rows) {
        ptx::copy_async(tile.from_row(base).chunk(own_row, own_chunk) + group * kChunkElements,
                        vector + group * kChunkElements, is_channel && present.contains(row));
      }
    }
  }
}

}  // namespace ds_ops
