// Head vectors in shared memory, for the kernels that load with cp.async.
#pragma once

#include "attention/cache.cuh"
#include "attention/mask.cuh"

namespace ds_ops {

// Rows of 16-byte chunks. Within each 128 bytes the chunks are permuted by the row number, so that the same chunk of
// eight adjacent rows falls in eight different banks.
template <typename T, int kWidth = kHeadSize>
struct TileOf {
  static constexpr int kChunkElements = 16 / sizeof(T);
  static constexpr int kChunks = kWidth / kChunkElements;
  static constexpr int kRowBytes = ceil_div(kChunks, 8) * 128;

  char* start;

  __device__ T* chunk(int row, int index) const {
    return reinterpret_cast<T*>(start + row * kRowBytes + (index & ~7) * 16 + ((index ^ row) & 7) * 16);
  }

  __device__ T* element(int row, unsigned channel) const {
    return reinterpret_cast<T*>(start + row * kRowBytes + (channel * int(sizeof(T)) ^ (row & 7) * 16));
  }

  // `row` is a multiple of 8.
  __device__ TileOf from_row(int row) const { return {start + row * kRowBytes}; }

  // The channels of a slice, which the products then take for the first.
  __device__ TileOf slice(int number) const { return {start + number * kSliceSize * sizeof(T)}; }
};

using Tile = TileOf<Element>;
using CacheTile = TileOf<Stored>;

constexpr int kSliceChunks = Tile::kChunks / kSlices;
constexpr int kChunkElements = Tile::kChunkElements, kChunks = Tile::kChunks, kRowBytes = Tile::kRowBytes;

// How kThreads copy a tile of kRows: eight to a row, so that a thread's rows lie kRowsAtOnce apart.
template <int kRows, int kThreads>
struct TileCopy {
  static constexpr int kRowsAtOnce = kThreads / 8;
  static_assert(kRows % kRowsAtOnce == 0 || kRows < kRowsAtOnce);

  __device__ static int first_row() { return threadIdx.x % kThreads / 8; }

  // Starts copying the vectors that `vector_of(row - first_row())` gives. Rows outside `present` become zeros, so that
  // no stray NaN meets a zero weight. Rows from `rows` on are left alone.
  template <typename T, int kWidth, typename Source>
  __device__ static void start(TileOf<T, kWidth> tile, int head_size, KeyRange present, int rows, Source vector_of) {
    constexpr int kChunkElements = TileOf<T, kWidth>::kChunkElements, kChunks = TileOf<T, kWidth>::kChunks;
    constexpr int kSureChannels = kLatent || kWidth != kHeadSize ? kWidth : kSlices > 1 ? 256 : kWidth - 8;
    const int own_chunk = threadIdx.x % 8;
#pragma unroll
    for (int base = 0; base < kRows; base += kRowsAtOnce) {
      const int row = base + first_row();
      T* const target = tile.chunk(first_row() + base % 8, own_chunk) + base / 8 * 8 * tile.kRowBytes / sizeof(T);
      const T* vector = vector_of(base) + own_chunk * kChunkElements;
#pragma unroll
      for (int group = 0; group < kChunks; group += 8) {
        const int chunk = group + own_chunk, channel = group * kChunkElements;
        const bool is_channel = (group + 8) * kChunkElements <= kSureChannels || chunk * kChunkElements < head_size;
        ptx::copy_async(chunk < kChunks && row < rows, target + channel, vector + channel,
                        is_channel && present.contains(row));
      }
    }
  }
};

// All bits set is NaN in every dtype.
struct alignas(16) NanVector {
  uint32_t words[kRowBytes / 4] = {};

  constexpr NanVector() {
    for (uint32_t& word : words) word = ~0u;
  }
};

// What is read in place of a page that the cache lacks, so that the fault shows in the result.
__device__ const NanVector kNanVector;

// Tokens first, first + 1, ... of a sequence, on their way from the cache to a tile. In a paged cache, eight threads
// that share their rows each find one of these, and tell the others. Whole warps must take part.
template <int kRows, int kThreads>
class CachedTokens {
 public:
  // `page_of(token, is_present)` is asked in a paged cache alone.
  template <typename Finder>
  __device__ CachedTokens(int first, KeyRange present, Finder page_of) : present_(present) {
    const int row = Copy::first_row() + (kPaged ? threadIdx.x % 8 * Copy::kRowsAtOnce : 0);
    token_ = first + row;
    page_ = kPaged ? page_of(token_, row < kRows && present.contains(row)) : 0;
  }

  template <typename AnyTile>
  __device__ void copy(const Params& p, const CachedHead& head, AnyTile tile, int rows = kRows) const {
    const Stored* own = head.at(p, page_, token_);
    if (!is_page(p, page_)) own = reinterpret_cast<const Stored*>(&kNanVector);
    Copy::start(tile, p.head_size, present_, rows, [&](int base) {
      if constexpr (!kPaged) return own + base * head.stride();
      const uint64_t address = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), base / Copy::kRowsAtOnce, 8);
      return reinterpret_cast<const Stored*>(address);
    });
  }

 private:
  using Copy = TileCopy<kRows, kThreads>;
  static_assert(kRows <= 8 * Copy::kRowsAtOnce);

  KeyRange present_;
  int token_, page_;
};

}  // namespace ds_ops
