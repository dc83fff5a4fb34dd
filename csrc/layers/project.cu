// A projection of up to 8 tokens, with the norm before it and the bias, activation, gate and residual after it.
// Its time is that of reading the weights, so all that matters is that their stream never stops.
//
// One block runs on each SM and takes an equal run of the outputs, a tile of 16 weight rows at a time. The warps take
// turns at a tile's chunks of 64 columns, each through a ring of its own, and sum their results at the tile's end. A
// gated tile holds 8 rows of the gate and the 8 rows that they scale.
//
// The weights do not depend on earlier kernels. So a block starts as soon as one of the kernel before the last has
// left its SM, and fills its rings in just the gap in which that last kernel fetches its tokens.
//
// Shared memory holds the sums, the rings, and the tokens. Those are staged whole, with the norm's vectors, where a
// norm needs whole rows or many tiles read them. Otherwise they stream in beside the weights, which need not wait.
#include <algorithm>

#include "layers/row.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kTileRows = 16, kMostTokens = 8;     // the shape of an mma
constexpr int kChunk = 64;                         // a cache line of each row
constexpr int kMostStages = 5, kFewestStages = 3;  // of a ring: more do not help, and fewer starve the memory
constexpr int kMostStreamedTiles = 4;              // a block reads streamed tokens again for each of its tiles
constexpr int kSharedUnit = 128;                   // the bytes by which an SM hands out shared memory

// A chunk of one row. A stage of a ring has those of a tile's weights, and then those of the tokens if they stream.
struct alignas(128) Line {
  uint4 pieces[kChunk / kPiece];
};

// Permuted against bank conflicts.
__device__ void* piece_at(Line* lines, int row, int piece) { return &lines[row].pieces[piece ^ row % 8]; }

using Sums = float[kWarps][kMostTokens][kTileRows];

struct Plan {
  int stages, stage_lines;

  // Of a staged row: whole chunks, and one piece more against bank conflicts.
  __host__ __device__ static int row_length(int inputs) { return ceil_div(inputs, kChunk) * kChunk + kPiece; }
  __host__ __device__ int ring_lines() const { return stages * stage_lines; }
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

// Copies a warp's chunks of the weights or of the tokens, tile after tile.
class Stream {
 public:
  __device__ Stream(const ProjectParams& p, const Run& run, int first_column)
      : p_(p), run_(run), first_column_(first_column), output_(run.begin), column_(first_column) {}

  __device__ void copy_weights(Line* stage) const {
#pragma unroll
    for (int row = lane() / 8, i = 0; i < kTileRows / 4; ++i, row += 4) {
      const bool is_scaled = p_.gated && i >= 2;
      const int output = output_ + row - (is_scaled ? 8 : 0);
      copy(output < run_.end, stage, row, p_.weight, output + (is_scaled ? p_.outputs : 0));
    }
  }

  __device__ void copy_tokens(Line* stage) const {
#pragma unroll
    for (int token = lane() / 8, i = 0; i < kMostTokens / 4; ++i, token += 4) {
      copy(output_ < run_.end && token < p_.tokens, stage + kTileRows, token, p_.x, token);
    }
  }

  // Always ends one group of copies, so that a warp can wait for a chunk by count.
  __device__ void advance() {
    ptx::end_group_of_copies();
    column_ += kWarps * kChunk;
    if (column_ >= p_.inputs) column_ = first_column_, output_ += run_.step;
  }

 private:
  __device__ void copy(bool wanted, Line* lines, int line, const void* matrix, int row) const {
    const int piece = lane() % 8, column = column_ + piece * kPiece;
    const bool inside = column < p_.inputs;
    const Element* source = static_cast<const Element*>(matrix) + int64_t(row) * p_.inputs + (inside ? column : 0);
    ptx::copy_async(wanted && column_ < p_.inputs, piece_at(lines, line, piece), source, inside);
  }

  const ProjectParams& p_;
  const Run& run_;
  const int first_column_;
  int output_, column_;
};

// The count is part of the instruction.
template <int kStages = kMostStages>
__device__ void wait_for_oldest_stage(int stages) {
  if constexpr (kStages > kFewestStages) {
    if (stages < kStages) return wait_for_oldest_stage<kStages - 1>(stages);
  }
  ptx::wait_for_groups_of_copies<kStages - 1>();
}

// Zeros fill the last chunk.
__device__ void copy_row(Element* to, const void* from, int inputs) {
  Crew<true>{kThreads, int(threadIdx.x)}.for_own_pieces(ceil_div(inputs, kChunk) * kChunk, [&](int start) {
    ptx::copy_async(true, to + start, static_cast<const Element*>(from) + (start < inputs ? start : 0), start < inputs);
  });
}

// Waits for the kernel before this one, and leaves the normalized tokens in shared memory.
__device__ void stage_tokens(const ProjectParams& p, Element* rows) {
  Norm norm = p.norm;
  const int length = Plan::row_length(p.inputs);
  Element* spare = rows + p.tokens * length;
  if (norm.weight) copy_row(spare, norm.weight, p.inputs), norm.weight = spare, spare += length;
  if (norm.bias) copy_row(spare, norm.bias, p.inputs), norm.bias = spare;
  ptx::wait_for_earlier_kernels();
  for (int token = 0; token < p.tokens; ++token) {
    copy_row(rows + token * length, static_cast<const Element*>(p.x) + token * p.inputs, p.inputs);
  }
  ptx::wait_for_copies();
  __syncthreads();
  if (!norm.exists) return;
  const int threads = kThreads >> (32 - __clz(p.tokens - 1)), token = threadIdx.x / threads;
  Element* const row = rows + token * length;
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

  __device__ void store(const Sums& sums) const {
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
template <bool kStreams>
__global__ void __launch_bounds__(kThreads, 3) project(const __grid_constant__ ProjectParams p, Plan plan) {
  __shared__ Sums tile_sums[2];
  extern __shared__ Line lines[];
  ptx::let_next_kernel_start();
  const int own_warp = warp(), first_column = own_warp * kChunk;
  const Run run(p);
  Line *const ring = lines + own_warp * plan.ring_lines(), *const ring_end = ring + plan.ring_lines();
  Element* const rows = reinterpret_cast<Element*>(lines + kWarps * plan.ring_lines());
  Stream stream(p, run, first_column), first_tokens = stream;
#pragma unroll 1
  for (Line* stage = ring; stage != ring_end; stage += plan.stage_lines) stream.copy_weights(stage), stream.advance();
  if constexpr (kStreams) {
    ptx::wait_for_earlier_kernels();
#pragma unroll 1
    for (Line* stage = ring; stage != ring_end; stage += plan.stage_lines) {
      first_tokens.copy_tokens(stage), first_tokens.advance();
    }
  } else {
    stage_tokens(p, rows);
  }

  const int token = min(lane() % 8, p.tokens - 1);
  const Element* const staged = rows + token * Plan::row_length(p.inputs) + lane() / 8 * kPiece;
  Line* stage = ring;
  for (int output = run.begin, tile = 0; output < run.end; output += run.step, ++tile) {
    const Result result(p, run, output);
    float sum[4] = {};
    for (int column = first_column; column < p.inputs; column += kWarps * kChunk) {
      uint32_t tokens[2][4], weights[4][4];
      for (int i = 0; i < 2 && !kStreams; ++i) ptx::load_matrices(tokens[i], staged + column + i * kChunk / 2);
      wait_for_oldest_stage(plan.stages);
      __syncwarp();
      for (int i = 0; i < 2 && kStreams; ++i) {
        ptx::load_matrices(tokens[i], piece_at(stage + kTileRows, token, 4 * i + lane() / 8));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) ptx::load_matrices(weights[i], piece_at(stage, lane() % 16, 2 * i + lane() / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        ptx::mma<Element>(sum, weights[i], tokens[i / 2][i % 2 * 2], tokens[i / 2][i % 2 * 2 + 1]);
      __syncwarp();
      if constexpr (kStreams) stream.copy_tokens(stage);
      stream.copy_weights(stage);
      stream.advance();
      stage += plan.stage_lines;
      if (stage == ring_end) stage = ring;
    }
    Sums& sums = tile_sums[tile % 2];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[own_warp][lane() % 4 * 2 + i % 2][lane() / 4 + i / 2 * 8] = sum[i];
    __syncthreads();
    result.store(sums);
  }
}

// With the deepest rings that leave half of the SM to the next kernel's block, or else with the deepest that fit.
//
// When a block that left no room ends, two blocks of the next kernel could take its place. Half of the SMs would then
// read all the weights, and later kernels would inherit the pairs. In a layer, what follows such a block is the output
// projection of attention or of the MLP. So those take just over half of an SM, and the others just under.
template <bool kStreams>
void launch_fitting(const ProjectParams& p, int blocks) {
  const int64_t rows = kStreams ? 0 : p.tokens + (p.norm.weight != nullptr) + (p.norm.bias != nullptr);
  const int whole = shared_room<project<kStreams>>(p.device);
  const int half = whole - device_attribute<cudaDevAttrMaxSharedMemoryPerMultiprocessor>(p.device) / 2;
  const bool is_output = !p.norm.exists && p.outputs < 2 * int64_t(p.inputs);  // by its looks: only speed depends on it
  const int share = kIsHopperOrLater ? half + (is_output ? kSharedUnit : -kSharedUnit) : 0;
  for (const int room : {share, whole}) {
    for (Plan plan{kMostStages, kTileRows + (kStreams ? p.tokens : 0)}; plan.stages >= kFewestStages; --plan.stages) {
      const int64_t bytes =
          kWarps * plan.ring_lines() * sizeof(Line) + rows * Plan::row_length(p.inputs) * sizeof(Element);
      if (bytes > room) continue;
      const Grid grid{blocks, kThreads, std::max(int(bytes), is_output ? share : 0), /*shares_sm=*/true};
      return launch<project<kStreams>>(grid, p, plan);
    }
  }
  throw Declined();
}

void launch_project(const ProjectParams& p) {
  uintptr_t offsets = p.inputs * sizeof(Element);
  for (const void* data : {p.x, p.weight, p.norm.weight, p.norm.bias}) offsets |= reinterpret_cast<uintptr_t>(data);
  if (offsets % 16 || p.tokens > kMostTokens) throw Declined();
  const int blocks = std::min(device_attribute<cudaDevAttrMultiProcessorCount>(p.device), p.outputs);
  const bool streams = !p.norm.exists && (p.outputs << p.gated) <= blocks * kMostStreamedTiles * kTileRows;
  streams ? launch_fitting<true>(p, blocks) : launch_fitting<false>(p, blocks);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ProjectParams* p) {
  return run_launcher(ds_ops::launch_project, *p);
}
