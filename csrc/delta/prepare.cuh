// All of a chunk that does not depend on the matrix before it, so that all chunks can be taken at once.
//
// Token i's update is u_i = rate_i x (r_i - the sum over j < i of decay_ij x (k_i . k_j) x u_j), where r_i is its v
// less what the old matrix recalls for its k. A block inverts that triangular system, and leaves the rows of the
// inverse and of the decayed q_i . k_j in the records. Each warp takes 16 rows.
//
// Where keys are alike, a row of the inverse cancels almost to nothing. So it is computed and kept as the sum of two
// numbers in half precision.
#pragma once

#include "delta/chunk.cuh"

namespace ds_ops {

constexpr int kPreparersOnSm = 4;

struct alignas(128) PrepareMemory {
  char q[kChunkTokens * kRowBytes], k[kChunkTokens * kRowBytes];
  float system[kChunkTokens][kChunkTokens + 4];          // padded against bank conflicts
  float since_start[kChunkTokens], rates[kChunkTokens];  // the first as logarithms
};

// Two floats, as a pair in half precision and a pair of what that has rounded off.
struct SplitPair {
  uint32_t high, low;

  __device__ static SplitPair of(float first, float second) {
    const uint32_t high = ptx::pack<Element>(first, second);
    const auto rounded = ptx::bit_cast<Elements<2>>(high);
    return {high, ptx::pack<Element>(first - rounded[0], second - rounded[1])};
  }
};

// One warp. Past the chunk's end a token neither decays nor updates.
__device__ inline void prepare_gates(const DeltaParams& p, const Chunk& chunk, PrepareMemory& shared) {
  const Decay decay(p, chunk.head.head);
  float sums[2], total = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = half * kWarp + lane(), token = chunk.first + min(row, chunk.count - 1);
    const float logarithm = decay.logarithm(chunk.head.a(token)), rate = times_sigmoid(1, chunk.head.b(token));
    sums[half] = row < chunk.count ? logarithm : 0;
    shared.rates[row] = row < chunk.count ? rate : 0;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    shared.since_start[half * kWarp + lane()] = sums[half] = total + running_sum(sums[half]);
    total = __shfl_sync(kAllLanes, sums[half], kWarp - 1);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half * kWarp + lane() >= chunk.count) break;
    ValueRecord& record = value_records(p, chunk.head)[chunk.first + half * kWarp + lane()];
    *reinterpret_cast<float4*>(&record.since_start) = {expf(sums[half]), expf(total - sums[half]), expf(total), 0};
  }
}

// The warp's rows of the system and of the weights, up to the diagonal.
__device__ inline void prepare_products(const DeltaParams& p, const Chunk& chunk, PrepareMemory& shared,
                                        int first_row) {
#pragma unroll 1
  for (int first = 0; first <= first_row; first += 16) {
    Fragment<16> of_keys, of_queries;
    TensorCoreProducts::score(of_keys, Tile{shared.k}.from_row(first_row), Tile{shared.k}.from_row(first));
    TensorCoreProducts::score(of_queries, Tile{shared.q}.from_row(first_row), Tile{shared.k}.from_row(first));
#pragma unroll
    for (int i = 0; i < of_keys.kSize; i += 2) {
      const int row = first_row + fragment_row(i / 2 % 2), column = first + i / 4 * 8 + first_column();
      float system[2], weights[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float decay = __expf(shared.since_start[row] - shared.since_start[column + j]);
        system[j] = column + j < row ? shared.rates[row] * decay * of_keys.values[i + j] : 0;
        weights[j] = column + j <= row ? decay * of_queries.values[i + j] : 0;
      }
      *reinterpret_cast<float2*>(&shared.system[row][column]) = {system[0], system[1]};
      if (row >= chunk.count) continue;
      *reinterpret_cast<uint32_t*>(value_records(p, chunk.head)[chunk.first + row].weights + column) =
          ptx::pack<Element>(weights[0], weights[1]);
    }
  }
}

// Replaces the warp's 16 x 16 block on the diagonal by its inverse. A lane finds one column by forward substitution.
__device__ inline void invert_diagonal(PrepareMemory& shared, int first) {
  float column[16] = {};
  __syncwarp();
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    float sum = row == lane();
#pragma unroll
    for (int j = 0; j < row; j += 4) {
      const float4 terms = *reinterpret_cast<const float4*>(&shared.system[first + row][first + j]);
      sum -= terms.x * column[j] + terms.y * column[j + 1] + (terms.z * column[j + 2] + terms.w * column[j + 3]);
    }
    column[row] = sum;
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    if (lane() < 16) shared.system[first + row][first + lane()] = column[row];
  }
}

// sums += left x the system's 16 x 16 block at (row, column), to about twice the digits of half precision.
__device__ inline void multiply_block(Fragment<16>& sums, const Fragment<16>& left, const PrepareMemory& shared,
                                      int row, int column) {
  uint32_t high[4], low[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const SplitPair pair = SplitPair::of(left.values[2 * i], left.values[2 * i + 1]);
    high[i] = pair.high, low[i] = pair.low;
  }
#pragma unroll
  for (int base = 0; base < 16; base += 8) {
    const auto at = [&](int inner) { return shared.system[row + first_column() + inner][column + base + lane() / 4]; };
    const SplitPair upper = SplitPair::of(at(0), at(1)), lower = SplitPair::of(at(8), at(9));
    ptx::mma<Element>(sums.pair(0, base), low, upper.high, lower.high);
    ptx::mma<Element>(sums.pair(0, base), high, upper.low, lower.low);
    ptx::mma<Element>(sums.pair(0, base), high, upper.high, lower.high);
  }
}

// The warp's rows of the inverse X, block by block from the diagonal leftwards. As X times the system is the identity,
// a block of X is what the blocks to its right leave lacking, times the inverse of the diagonal's block.
__device__ inline void solve_rows(const DeltaParams& p, const Chunk& chunk, const PrepareMemory& shared,
                                  int first_row) {
  Fragment<16> lacking[kChunkWarps];
#pragma unroll
  for (int block = 0; block < kChunkWarps; ++block) {
    lacking[block].for_each([&](float& value, int half, int column) {
      value = 16 * block + first_column() + column == first_row + fragment_row(half);
    });
  }
#pragma unroll
  for (int block = kChunkWarps - 1; block >= 0; --block) {
    if (16 * block > first_row) continue;
    Fragment<16> own{};
    multiply_block(own, lacking[block], shared, 16 * block, 16 * block);
#pragma unroll
    for (int i = 0; i < own.kSize; i += 2) {
      const int row = first_row + fragment_row(i / 2 % 2), column = 16 * block + i / 4 * 8 + first_column();
      const auto pair =
          SplitPair::of(own.values[i] * shared.rates[column], own.values[i + 1] * shared.rates[column + 1]);
      if (row >= chunk.count) continue;
      ValueRecord& record = value_records(p, chunk.head)[chunk.first + row];
      *reinterpret_cast<uint32_t*>(record.solution[0] + column) = pair.high;
      *reinterpret_cast<uint32_t*>(record.solution[1] + column) = pair.low;
    }
    own.for_each([](float& value, int, int) { value = -value; });
#pragma unroll
    for (int left = 0; left < block; ++left) multiply_block(lacking[left], own, shared, 16 * block, 16 * left);
  }
}

__global__ void __launch_bounds__(kChunkThreads, kPreparersOnSm) prepare(const __grid_constant__ DeltaParams p) {
  using Copy = TileCopy<kChunkTokens, kChunkThreads>;
  extern __shared__ __align__(128) char memory[];
  PrepareMemory& shared = *reinterpret_cast<PrepareMemory*>(memory);
  // Later rows take more work. The blocks of an SM give them to different warps, and so to different schedulers.
  const int first_row = (warp() + blockIdx.x * kPreparersOnSm / gridDim.x) % kChunkWarps * 16;
  ptx::wait_for_earlier_kernels();
  for_own_chunks(p, [&](const Chunk& chunk) {
    KeyRecord* const keys = key_records(p, chunk.head) + chunk.first + Copy::first_row();
    const KeyRange present = {0, chunk.count};
    Copy::start(Tile{shared.k}, kDeltaSize, present, kChunkTokens, [&](int row) { return elements(keys[row].k); });
    Copy::start(Tile{shared.q}, kDeltaSize, present, kChunkTokens, [&](int row) { return elements(keys[row].q); });
    if (first_row == 0) prepare_gates(p, chunk, shared);
    ptx::wait_for_copies();
    __syncthreads();
    prepare_products(p, chunk, shared, first_row);
    invert_diagonal(shared, first_row);
    __syncthreads();
    solve_rows(p, chunk, shared, first_row);
    __syncthreads();
  });
}

}  // namespace ds_ops
