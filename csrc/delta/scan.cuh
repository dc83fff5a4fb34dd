// Takes a sequence's chunks in order, and replaces each token's v in `out` by its result before the norm.
//
// A block has half of one head's values. Each math warp holds 16 of them as the rows of the transposed matrix, in
// float32 accumulators. Every product has those rows on its left, so the warps never meet. Two loader warps fill a ring
// of chunks.
#pragma once

#include "delta/chunk.cuh"
#include "runtime/pipeline.cuh"

namespace ds_ops {

constexpr int kBlockValues = 16 * kChunkWarps, kLoaders = 2 * kWarp, kMostStages = 3;

using SquareTile = TileOf<Element, kChunkTokens>;
static_assert(kBlockValues == kChunkTokens);

struct alignas(128) ScanStage {
  char q[kChunkTokens * kRowBytes], k[kChunkTokens * kRowBytes];
  char v[kChunkTokens * SquareTile::kRowBytes], solution[2][sizeof v], weights[sizeof v];
  float4 decays[kChunkTokens];  // the end of a `ValueRecord`
};

// One block's share of one sequence.
struct ScanItem {
  Run run;
  ValueHead head;
  int first_value;
};

// Rows past the sequence's end become zeros.
__device__ inline void load_chunk(const DeltaParams& p, const ScanItem& item, int start, ScanStage& stage) {
  using Copy = TileCopy<kChunkTokens, kLoaders>;
  const int first = item.run.first + start, own = first + Copy::first_row();
  const KeyRange present = {0, item.run.count - start};
  KeyRecord* const keys = key_records(p, item.head) + own;
  ValueRecord* const values = value_records(p, item.head) + own;
  const auto copy = [&](auto tile, auto vector_of) { Copy::start(tile, kDeltaSize, present, kChunkTokens, vector_of); };
  copy(Tile{stage.k}, [&](int row) { return elements(keys[row].k); });
  copy(Tile{stage.q}, [&](int row) { return elements(keys[row].q); });
  copy(SquareTile{stage.v}, [&](int row) { return item.head.out(own + row) + item.first_value; });
  const int piece = threadIdx.x % SquareTile::kChunks;
#pragma unroll
  for (int base = 0; base < kChunkTokens; base += Copy::kRowsAtOnce) {
    const int row = base + Copy::first_row();
    const auto copy_piece = [&](char* tile, const uint16_t* from) {
      ptx::copy_async(piece / 2 <= base / 16, SquareTile{tile}.chunk(row, piece), from + 8 * piece,
                      present.contains(row));
    };
    copy_piece(stage.solution[0], values[base].solution[0]);
    copy_piece(stage.solution[1], values[base].solution[1]);
    copy_piece(stage.weights, values[base].weights);
  }
  const int row = threadIdx.x % kLoaders;
  ptx::copy_async(true, stage.decays + row, &value_records(p, item.head)[first + row].since_start,
                  present.contains(row));
}

class ScanWarp {
 public:
  __device__ explicit ScanWarp(const ScanItem& item) : item_(item), first_value_(item.first_value + 16 * warp()) {
    const float* const source = item.head.matrix(item.run.source) + own_start();
    matrix_.for_each([&](float& value, int half, int key) {
      value = item.run.is_new ? 0 : __ldcg(source + key * kDeltaSize + 8 * half);
    });
  }

  __device__ void store_matrix() {
    float* const target = item_.head.matrix(item_.run.target) + own_start();
    matrix_.for_each([&](float& value, int half, int key) { target[key * kDeltaSize + 8 * half] = value; });
  }

  __device__ void advance(ScanStage& stage, int start) {
    const float4* const decays = stage.decays + first_column();
    Fragment<kChunkTokens> amiss, result, updates;
    uint32_t old[kDeltaSize / 4], packed[kChunkTokens / 4];
    matrix_.pack(old);
    amiss.clear(), result.clear(), updates.clear();
    multiply<kDeltaSize>(amiss, old, Tile{stage.k});
    multiply<kDeltaSize>(result, old, Tile{stage.q});
#pragma unroll
    for (int token = 0; token < kChunkTokens; token += 16) {
      uint32_t v[4];
      ptx::load_matrices_transposed(v, SquareTile{stage.v}.chunk(token + operand_row(), 2 * warp() + lane() / 8 % 2));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float kept = decays[token + i / 4 * 8 + i % 2].x, own = ptx::bit_cast<Elements<2>>(v[i / 2])[i % 2];
        amiss.values[token / 2 + i] = fmaf(-kept, amiss.values[token / 2 + i], own);
        result.values[token / 2 + i] *= kept;
      }
    }
    amiss.pack(packed);
    __syncwarp();  // keeps ptxas from loading so far ahead that it spills
    multiply<kChunkTokens>(updates, packed, SquareTile{stage.solution[1]});
    multiply<kChunkTokens>(updates, packed, SquareTile{stage.solution[0]});
    updates.pack(packed);
    multiply<kChunkTokens>(result, packed, SquareTile{stage.weights});

    const float whole = stage.decays[0].z;
    matrix_.for_each([&](float& value, int, int) { value *= whole; });
    updates.for_each([&](float& value, int, int token) { value *= decays[token].y; });
    TensorCoreProducts::accumulate(matrix_, updates, Tile{stage.k}, kDeltaSize);
    store_result(result, start);
  }

 private:
  __device__ static int operand_row() { return lane() % 8 + lane() / 16 * 8; }
  __device__ int own_start() const { return first_column() * kDeltaSize + first_value_ + fragment_row(0); }

  // sums += left tile^T. Of a square tile only the blocks up to the diagonal count.
  template <int kInner, typename AnyTile>
  __device__ static void multiply(Fragment<kChunkTokens>& sums, const uint32_t* left, AnyTile tile) {
#pragma unroll
    for (int inner = 0; inner < kInner; inner += 16) {
#pragma unroll
      for (int token = kInner == kChunkTokens ? inner : 0; token < kChunkTokens; token += 16) {
        uint32_t right[4];
        ptx::load_matrices(right, operand(tile.from_row(token), operand_row(), inner / 8, lane() / 8 % 2));
        ptx::mma<Element>(sums.pair(0, token), left + inner / 4, right[0], right[1]);
        ptx::mma<Element>(sums.pair(0, token + 8), left + inner / 4, right[2], right[3]);
      }
    }
  }

  // It lacks kQueryScale, by which float16 would lose small results.
  __device__ void store_result(const Fragment<kChunkTokens>& result, int start) const {
    uint32_t packed[kChunkTokens / 4];
    result.pack(packed);
    const bool odd = lane() % 2;
#pragma unroll
    for (int base = 0; base < kChunkTokens; base += 8) {
      // Transposed, a quad has one token. Neighbours trade a pair, so that each has four adjacent values.
      const uint32_t low = ptx::transposed(packed[base / 4]), high = ptx::transposed(packed[base / 4 + 1]);
      const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
      const int token = start + base + fragment_row(0);
      Element* const place = item_.head.out(item_.run.first + token) + first_value_ + first_column() + (odd ? 6 : 0);
      ptx::store_if(token < item_.run.count, place, odd ? traded : low, odd ? high : traded);
    }
  }

  const ScanItem& item_;
  const int first_value_;
  Fragment<kDeltaSize> matrix_;
};

__global__ void __launch_bounds__(kChunkThreads + kLoaders, 1) scan(const __grid_constant__ DeltaParams p, int stages) {
  constexpr int kHalves = kDeltaSize / kBlockValues;
  extern __shared__ __align__(128) char memory[];
  __shared__ Ring<kMostStages> ring;
  ScanStage* const ring_stages = reinterpret_cast<ScanStage*>(memory);
  if (threadIdx.x == 0) ring.init(kLoaders, kChunkThreads);
  __syncthreads();
  ptx::wait_for_earlier_kernels();
  Cursor at;
  const auto items_of = [&](const Run&) { return kHalves * p.value_heads; };
  for_own_items(p, items_of, [&](const Run& run, int number) {
    const ScanItem item{run, {p, number / kHalves}, number % kHalves * kBlockValues};
    if (warp() >= kChunkWarps) {
#pragma unroll 1
      for (int start = 0; start < run.count; start += kChunkTokens, at.advance(stages)) {
        ring.wait_until_empty(at);
        load_chunk(p, item, start, ring_stages[at.stage]);
        ring.full[at.stage].arrive_with_copies();
      }
    } else {
      ScanWarp own(item);
#pragma unroll 1
      for (int start = 0; start < run.count; start += kChunkTokens, at.advance(stages)) {
        ring.wait_until_full(at);
        own.advance(ring_stages[at.stage], start);
        ring.empty[at.stage].arrive();
      }
      own.store_matrix();
    }
  });
  ptx::wait_for_copies();
}

}  // namespace ds_ops
