// A projection of up to 8 tokens, with the norm before it and the bias, activation, gate and residual after it.
// Its time is that of reading the weights, so all that matters is that their stream never stops.
//
// One block runs on each SM and takes an equal run of the outputs, a tile of 16 weight rows at a time. The warps take
// turns at a tile's chunks of 64 columns, each through a ring of its own, and sum their results at the tile's end. A
// gated tile holds 8 rows of the gate and the 8 rows that they scale.
//
// The weights do not depend on earlier kernels. So a block starts as soon as one of the kernel before the last has
// left its SM, and fills its rings in just the gap in which that last kernel fetches its tokens. Shared memory holds
// the rings, the sums, the tokens, and the norm's vectors.
#include <algorithm>

#include "layers/row.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kTileRows = 16, kMostTokens = 8;  // the shape of an mma
constexpr int kChunk = 64;                      // a cache line of each row
// 16 KB each: as many as leave room for the next kernel's block on Hopper, and for the tokens on the smallest parts.
constexpr int kStages = kIsHopperOrLater ? 5 : 4;

struct alignas(128) Stage {
  uint4 pieces[kTileRows][kChunk / kPiece];

  // Permuted against bank conflicts.
  __device__ void* at(int row, int piece) { return &pieces[row][piece ^ row % 8]; }
};

// The rows of x follow it, then the norm's weight and bias.
struct Shared {
  Stage rings[kWarps][kStages];
  float sums[2][kWarps][kMostTokens][kTileRows];

  // Whole chunks, and one piece more against bank conflicts.
  __host__ __device__ static int row_length(int inputs) { return ceil_div(inputs, kChunk) * kChunk + kPiece; }
  __device__ Element* row(int index, int inputs) {
    return reinterpret_cast<Element*>(this + 1) + index * row_length(inputs);
  }
};

// A block's outputs.
struct Run {
  int begin, end;
  int step;  // the outputs of a tile

  __device__ explicit Run(const ProjectParams& p) : step(p.gated ? kTileRows / 2 : kTileRows) {
    const int share = p.outputs / gridDim.x, longer = p.outputs % gridDim.x, block = blockIdx.x;
    begin = block * share + min(block, longer);
    end = begin + share + (block < longer);
  }
};

// Copies a warp's chunks, tile after tile.
class WeightStream {
 public:
  __device__ WeightStream(const ProjectParams& p, const Run& run, int first_column)
      : p_(p), run_(run), first_column_(first_column), output_(run.begin), column_(first_column) {}

  // Always adds one group of copies, so that a warp can wait for a chunk by count.
  __device__ void copy_next(Stage& stage) {
    const int piece = lane() % 8, column = column_ + piece * kPiece;
    const bool inside = column < p_.inputs;
#pragma unroll
    for (int row = lane() / 8, i = 0; i < kTileRows / 4; ++i, row += 4) {
      const bool is_scaled = p_.gated && i >= 2;
      const int output = output_ + row - (is_scaled ? 8 : 0);
      const Element* source = weight_row(output + (is_scaled ? p_.outputs : 0)) + (inside ? column : 0);
      ptx::copy_async(output < run_.end && column_ < p_.inputs, stage.at(row, piece), source, inside);
    }
    ptx::end_group_of_copies();
    column_ += kWarps * kChunk;
    if (column_ >= p_.inputs) column_ = first_column_, output_ += run_.step;
  }

 private:
  __device__ const Element* weight_row(int row) const {
    return static_cast<const Element*>(p_.weight) + int64_t(row) * p_.inputs;
  }

  const ProjectParams& p_;
  const Run& run_;
  const int first_column_;
  int output_, column_;
};

// Zeros fill the last chunk.
__device__ void copy_row(Element* to, const void* from, int inputs) {
  Crew<true>{kThreads, int(threadIdx.x)}.for_own_pieces(ceil_div(inputs, kChunk) * kChunk, [&](int start) {
    ptx::copy_async(true, to + start, static_cast<const Element*>(from) + (start < inputs ? start : 0), start < inputs);
  });
}

// Waits for the kernel before this one, and leaves the normalized tokens in shared memory.
__device__ void stage_tokens(const ProjectParams& p, Shared& shared) {
  Norm norm = p.norm;
  Element* spare = shared.row(p.tokens, p.inputs);
  if (norm.weight) copy_row(spare, norm.weight, p.inputs), norm.weight = spare, spare += Shared::row_length(p.inputs);
  if (norm.bias) copy_row(spare, norm.bias, p.inputs), norm.bias = spare;
  ptx::wait_for_earlier_kernels();
  for (int token = 0; token < p.tokens; ++token) {
    copy_row(shared.row(token, p.inputs), static_cast<const Element*>(p.x) + token * p.inputs, p.inputs);
  }
  ptx::wait_for_copies();
  __syncthreads();
  if (!norm.exists) return;
  const int threads = kThreads >> (32 - __clz(p.tokens - 1)), token = threadIdx.x / threads;
  Element* const row = shared.row(token, p.inputs);
  Crew<true>{threads, int(threadIdx.x) % threads}.normalize(norm, row, row, false, token < p.tokens ? p.inputs : 0);
  __syncthreads();
}

// One output of one token. It asks for its inputs at the tile's start, since loads queue behind the weights.
class Result {
 public:
  __device__ Result(const ProjectParams& p, const Run& run, int first_output)
      : p_(p), row_(threadIdx.x % kTileRows), token_(threadIdx.x / kTileRows) {
    const int output = first_output + row_;
    const Element* bias = static_cast<const Element*>(p.bias);
    exists_ = row_ < run.step && output < run.end && token_ < p.tokens;
    out_ = static_cast<Element*>(p.out) + int64_t(token_) * p.outputs + output;
    if (exists_ && bias) bias_ = bias[output];
    if (exists_ && bias && p.gated) scaled_bias_ = bias[p.outputs + output];
    if (exists_ && p.adds) residual_ = *out_;
  }

  __device__ void store(const float (&sums)[kWarps][kMostTokens][kTileRows]) const {
    if (!exists_) return;
    float value = bias_, scaled = scaled_bias_;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) value += sums[i][token_][row_], scaled += sums[i][token_][row_ ^ 8];
    *out_ = fmaf(activated(p_.activation, value), p_.gated ? scaled : 1, float(residual_));
  }

 private:
  const ProjectParams& p_;
  const int row_, token_;
  bool exists_;
  Element* out_;
  Element bias_ = 0.f, scaled_bias_ = 0.f, residual_ = 0.f;
};

// Three blocks' worth of registers: so one fits beside a block of the decode kernel.
__global__ void __launch_bounds__(kThreads, 3) project(const __grid_constant__ ProjectParams p) {
  extern __shared__ __align__(128) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  ptx::let_next_kernel_start();
  const int own_warp = warp(), first_column = own_warp * kChunk;
  const Run run(p);
  WeightStream stream(p, run, first_column);
  Stage* const ring = shared.rings[own_warp];
#pragma unroll 1
  for (int stage = 0; stage < kStages; ++stage) stream.copy_next(ring[stage]);
  stage_tokens(p, shared);

  const Element* const x = shared.row(min(lane() % 8, p.tokens - 1), p.inputs) + lane() / 8 * kPiece;
  int stage = 0;
  for (int output = run.begin, tile = 0; output < run.end; output += run.step, ++tile) {
    const Result result(p, run, output);
    float sum[4] = {};
    for (int column = first_column; column < p.inputs; column += kWarps * kChunk) {
      uint32_t tokens[2][4], weights[4][4];
      ptx::load_matrices(tokens[0], x + column);
      ptx::load_matrices(tokens[1], x + column + kChunk / 2);
      ptx::wait_for_groups_of_copies<kStages - 1>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::load_matrices(weights[i], ring[stage].at(lane() % 16, 2 * i + lane() / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::mma<Element>(sum, weights[i], tokens[i / 2][i % 2 * 2], tokens[i / 2][i % 2 * 2 + 1]);
      __syncwarp();
      stream.copy_next(ring[stage]);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    auto& sums = shared.sums[tile % 2];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[own_warp][lane() % 4 * 2 + i % 2][lane() / 4 + i / 2 * 8] = sum[i];
    __syncthreads();
    result.store(sums);
  }
}

int shared_bytes(const ProjectParams& p) {
  const int64_t rows = p.tokens + (p.norm.weight != nullptr) + (p.norm.bias != nullptr);
  return std::min<int64_t>(sizeof(Shared) + rows * Shared::row_length(p.inputs) * sizeof(Element), INT_MAX);
}

bool takes(const ProjectParams& p) {
  uintptr_t offsets = p.inputs * sizeof(Element);
  for (const void* data : {p.x, p.weight, p.norm.weight, p.norm.bias}) offsets |= reinterpret_cast<uintptr_t>(data);
  return offsets % 16 == 0 && p.tokens <= kMostTokens && shared_bytes(p) <= shared_room<project>(p.device);
}

void launch_project(const ProjectParams& p) {
  if (!takes(p)) throw Declined();
  const int blocks = std::min(device_attribute<cudaDevAttrMultiProcessorCount>(p.device), p.outputs);
  launch<project>({blocks, kThreads, shared_bytes(p), /*shares_sm=*/true}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ProjectParams* p) {
  return run_launcher(ds_ops::launch_project, *p);
}
