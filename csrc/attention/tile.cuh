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

  __device__ Element* element(int row, unsigned channel) const {
    return reinterpret_cast<Element*>(start + row * kRowBytes + (channel * int(sizeof(Element)) ^ (row & 7) * 16));
  }

  // `row` is a multiple of 8.
  __device__ Tile from_row(int row) const { return {start + row * kRowBytes}; }
};

// Starts copying tokens first, first + 1, ... into a tile. Rows outside `present` become zeros, so that no stray NaN
// meets a zero weight. Rows from `rows` on are left alone.
template <int kRows, int kThreads>
__device__ void copy_tile(Tile tile, const HeadVectors& source, int first, int head_size, KeyRange present,
                          int rows = kRows) {
  constexpr int kRowsAtOnce = kThreads / 8;
  static_assert(kRows % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);
  const int own_row = threadIdx.x % kThreads / 8, own_chunk = threadIdx.x % 8;
  const Element* vector = source[first + own_row] + own_chunk * kChunkElements;
  Element* const target = tile.chunk(own_row, own_chunk);
#pragma unroll
  for (int base = 0; base < kRows; base += kRowsAtOnce, vector += kRowsAtOnce * source.stride()) {
    const int row = base + own_row;
#pragma unroll
    for (int group = 0; group < kChunks; group += 8) {
      const int chunk = group + own_chunk, channel = group * kChunkElements;
      const bool is_channel = (group + 8) * kChunkElements <= kHeadSize - 8 || chunk * kChunkElements < head_size;
      ptx::copy_async(chunk < kChunks && row < rows, target + base * kRowBytes / sizeof(Element) + channel,
                      vector + channel, is_channel && present.contains(row));
    }
  }
}

}  // namespace ds_ops
