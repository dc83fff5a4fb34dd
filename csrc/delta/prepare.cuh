// All of a chunk that does not depend on the matrix before it, so that all chunks can be taken at once.
//
// Token i's update is u_i = rate_i x (r_i - the sum over j < i of decay_ij x (k_i . k_j) x u_j), where r_i is its v
// less what the old matrix recalls for its k. A block inverts that triangular system, and leaves the rows of the
// inverse and of the decayed q_i . k_j in the records. It leaves v in `out`.
#pragma once

#include "delta/chunk.cuh"

namespace ds_ops {

constexpr int kThreadTokens = 8;  // of the convolution
constexpr int kPreparersOnSm = 3;

struct alignas(128) PrepareMemory {
  char q[kChunkTokens * kRowBytes], k[kChunkTokens * kRowBytes];
  float system[kChunkTokens][kChunkTokens + 4];          // padded against bank conflicts
  float since_start[kChunkTokens], rates[kChunkTokens];  // the first as logarithms
};

// Eight channels of kThreadTokens from `first_row` on: take(row, their SiLUs). Past the chunk's end the inputs are
// zeros.
template <typename Taker>
__device__ void convolve(const Chunk& chunk, int part, int first_row, Taker take) {
  const int channel = threadIdx.x % kRowLanes * 8;
  Elements<8> window[kTaps - 1 + kThreadTokens] = {};
#pragma unroll
  for (int i = 0; i < kTaps - 1 + kThreadTokens; ++i) {
    const int row = first_row + i - (kTaps - 1);
    if (chunk.start + row >= 0 && row < chunk.count) {
      window[i] = Elements<8>::at(chunk.head.input(chunk.first + row, part) + channel);
    }
  }
  if (chunk.start + first_row == 0 && !chunk.run.is_new) {
    const auto history =
        Elements<8 * kTaps>::at(chunk.head.history(chunk.run.source) + (part * kDeltaSize + channel) * kTaps);
#pragma unroll
    for (int i = 0; i < 8 * (kTaps - 1); ++i) window[i / 8].values[i % 8] = history.values[i % 8 * kTaps + 1 + i / 8];
  }
  const auto filters = Elements<8 * kTaps>::at(chunk.head.filters(part) + channel * kTaps);
#pragma unroll
  for (int token = 0; token < kThreadTokens; ++token) {
    RowPiece<true> piece{};
#pragma unroll
    for (int i = 0; i < 8 * kTaps; ++i) {
      piece.values[i / kTaps] = fmaf(window[token + i % kTaps][i / kTaps], filters[i], piece.values[i / kTaps]);
    }
    piece.update(piece, [](float x, float) { return times_sigmoid(x, x); });
    take(first_row + token, piece);
  }
}

// One warp. Past the chunk's end a token neither decays nor updates.
__device__ inline void prepare_gates(const DeltaParams& p, const Chunk& chunk, PrepareMemory& shared) {
  const Decay decay(p, chunk.head.head);
  float sums[2], total = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * kWarp + lane(), token = chunk.first + min(row, chunk.count - 1);
    sums[half] = total + running_sum(row < chunk.count ? decay.logarithm(chunk.head.a(token)) : 0);
    total = __shfl_sync(kAllLanes, sums[half], kWarp - 1);
    shared.since_start[row] = sums[half];
    shared.rates[row] = row < chunk.count ? times_sigmoid(1, chunk.head.b(token)) : 0;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half * kWarp + lane() >= chunk.count) break;
    ValueRecord& record = value_records(p, chunk.head)[chunk.first + half * kWarp + lane()];
    *reinterpret_cast<float4*>(&record.since_start) = {expf(sums[half]), expf(total - sums[half]), expf(total), 0};
  }
}

__device__ inline void prepare_queries_and_keys(const DeltaParams& p, const Chunk& chunk, PrepareMemory& shared) {
  const int piece_number = threadIdx.x % kRowLanes;
  KeyRecord* const records = key_records(p, chunk.head) + chunk.first;
#pragma unroll 1
  for (int part = ValueHead::kQ; part <= ValueHead::kK; ++part) {
    const Tile tile{part == ValueHead::kQ ? shared.q : shared.k};
    convolve(chunk, part, threadIdx.x / kRowLanes * kThreadTokens, [&](int row, RowPiece<true> piece) {
      float squares = 0;
#pragma unroll
      for (const float value : piece.values) squares = fmaf(value, value, squares);
      const float factor = rsqrtf(row_sum(squares) + kLengthEps);
      piece.update(piece, [&](float x, float) { return x * factor; });
      piece.store(tile.chunk(row, piece_number), 0, 8);
      if (chunk.head.leads_group() && row < chunk.count) {
        piece.store(elements(records[row].q) + part * kDeltaSize, 8 * piece_number, kDeltaSize);
      }
    });
  }
}

// Each warp takes 16 tokens' rows of the system, and of the weights.
__device__ inline void prepare_products(const DeltaParams& p, const Chunk& chunk, PrepareMemory& shared) {
  const int first_row = 16 * warp();
  Fragment<kChunkTokens> of_keys, of_queries;
  TensorCoreProducts::score(of_keys, Tile{shared.k}.from_row(first_row), Tile{shared.k});
  TensorCoreProducts::score(of_queries, Tile{shared.q}.from_row(first_row), Tile{shared.k});
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row(half);
    const float since_start = shared.since_start[row], rate = shared.rates[row];
    uint16_t* const weights = value_records(p, chunk.head)[chunk.first + row].weights;
#pragma unroll
    for (int base = 0; base < kChunkTokens; base += 8) {
      const int column = base + first_column();
      float system[2], weight[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float decay = __expf(since_start - shared.since_start[column + i]);
        system[i] = column + i < row ? rate * decay * of_keys.pair(half, base)[i] : 0;
        weight[i] = column + i <= row ? decay * of_queries.pair(half, base)[i] : 0;
      }
      *reinterpret_cast<float2*>(&shared.system[row][column]) = {system[0], system[1]};
      if (row < chunk.count) *reinterpret_cast<uint32_t*>(weights + column) = ptx::pack<Element>(weight[0], weight[1]);
    }
  }
}

// A thread solves for one column, by forward substitution in float32.
__device__ inline void invert(const DeltaParams& p, const Chunk& chunk, const PrepareMemory& shared) {
  ValueRecord* const records = value_records(p, chunk.head) + chunk.first;
  const float rate = shared.rates[threadIdx.x];
  float column[kChunkTokens] = {};
#pragma unroll
  for (int row = 0; row < kChunkTokens; ++row) {
    float sums[2] = {row == threadIdx.x ? rate : 0, 0};
#pragma unroll
    for (int j = 0; j < row; j += 4) {
      const float4 terms = *reinterpret_cast<const float4*>(&shared.system[row][j]);
      sums[0] = fmaf(-terms.z, column[j + 2], fmaf(-terms.x, column[j], sums[0]));
      sums[1] = fmaf(-terms.w, column[j + 3], fmaf(-terms.y, column[j + 1], sums[1]));
    }
    column[row] = sums[0] + sums[1];
    if (row < chunk.count) elements(records[row].solution)[threadIdx.x] = column[row];
  }
}

__global__ void __launch_bounds__(kChunkThreads, kPreparersOnSm) prepare(const __grid_constant__ DeltaParams p) {
  extern __shared__ __align__(128) char memory[];
  PrepareMemory& shared = *reinterpret_cast<PrepareMemory*>(memory);
  ptx::wait_for_earlier_kernels();
  for_own_chunks(p, [&](const Chunk& chunk) {
    if (warp() == 0) prepare_gates(p, chunk, shared);
    prepare_queries_and_keys(p, chunk, shared);
    __syncthreads();
    prepare_products(p, chunk, shared);
    __syncthreads();
    if (threadIdx.x < kChunkTokens) {
      invert(p, chunk, shared);
    } else {  // the other half of the block takes v meanwhile
#pragma unroll 1
      for (int first_row = (threadIdx.x - kChunkTokens) / kRowLanes * kThreadTokens; first_row < chunk.count;
           first_row += kChunkTokens / 2) {
        convolve(chunk, ValueHead::kV, first_row, [&](int row, const RowPiece<true>& piece) {
          if (row < chunk.count)
            piece.store(chunk.head.out(chunk.first + row), threadIdx.x % kRowLanes * 8, kDeltaSize);
        });
      }
    }
    __syncthreads();
  });
}

}  // namespace ds_ops
