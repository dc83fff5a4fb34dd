// A projection of up to 8 tokens, with the norm before it and the bias, activation, gate and residual after it.
// Its time is that of reading the weights, so all that matters is that their stream never stops.
//
// One block runs on each SM and takes its share of the outputs, a tile at a time. The warps take turns at a tile's
// chunks of inputs, each through a ring of its own, and sum their results at the tile's end. A gated tile is half gate,
// and half the outputs that those scale. The weights are read where the model has them: in up to three matrices
// [outputs, inputs], or in one that is transposed.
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
constexpr int kMmaRows = 16, kMmaDepth = 16, kMostTokens = 8;  // the shape of an mma
constexpr int kLinePieces = 8, kLine = kLinePieces * kPiece;   // a cache line
constexpr int kWeightLines = 16;                               // of a stage
constexpr int kMostStages = 5, kFewestStages = 3;              // more do not help, and fewer starve the memory
constexpr int kMostStreamedTiles = 4;  // a block reads streamed tokens again for each of its tiles
constexpr int kSharedUnit = 128;       // the bytes by which an SM hands out shared memory

#ifndef TROWS
#define TROWS 32
#endif
// A stage holds kChunk inputs of kOutputs outputs. Transposed, a tile is as wide as one access of the memory.
template <bool kTransposed>
struct Tile {
  static constexpr int kOutputs = kTransposed ? TROWS : kMmaRows;
  static constexpr int kChunk = kWeightLines * kLine / kOutputs;
  static constexpr int kRowPieces = (kTransposed ? kOutputs : kChunk) / kPiece;  // that are adjacent in memory
  using Sums = float[kWarps][kMostTokens][kOutputs];
};

// A stage of a ring has the lines of a tile's weights, and then one for each token if they stream.
struct alignas(128) Line {
  uint4 pieces[kLinePieces];
};

// Permuted against bank conflicts.
__device__ void* piece_at(Line* lines, unsigned index) {
  const unsigned line = index / kLinePieces;
  return &lines[line].pieces[index % kLinePieces ^ line % 8];
}

struct Plan {
  int stages, stage_lines;

  // Of a staged row: whole lines, and one piece more against bank conflicts.
  __host__ __device__ static int row_length(int inputs) { return ceil_div(inputs, kLine) * kLine + kPiece; }
  __host__ __device__ int ring_lines() const { return stages * stage_lines; }
};

// A block's outputs. Transposed tiles are dealt out in turn, so that all blocks read one stretch of memory together.
template <bool kTransposed>
struct Run {
  int begin, end;
  int width, step;  // the outputs of a tile, and the distance to the next

  __device__ explicit Run(const ProjectParams& p) : width(Tile<kTransposed>::kOutputs >> p.gated) {
    const int block = blockIdx.x;
    if constexpr (kTransposed) {
      begin = block * width, end = p.outputs, step = gridDim.x * width;
    } else {
      const int share = p.outputs / gridDim.x, longer = p.outputs % gridDim.x;
      begin = block * share + min(block, longer), end = begin + share + (block < longer), step = width;
    }
  }
};

// The part that holds a row of the joined weights. Selects, because an index would put the parameters on the stack.
__device__ WeightPart part_of(const ProjectParams& p, int row) {
  WeightPart part = p.parts[0];
#pragma unroll
  for (int i = 1; i < kMostWeightParts; ++i) {
    if (row >= p.parts[i].first_row) part = p.parts[i];
  }
  return part;
}

// Copies a warp's chunks of the weights or of the tokens, tile after tile.
template <bool kTransposed>
class Stream {
  using Shape = Tile<kTransposed>;

 public:
  __device__ Stream(const ProjectParams& p, const Run<kTransposed>& run, int first_column)
      : p_(p), run_(run), first_column_(first_column), output_(run.begin), column_(first_column) {
    find_sources();
  }

  __device__ void copy_weights(Line* stage) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int column = column_ + own_column(i);
      const bool inside = column < p_.inputs;
      const int64_t step = kTransposed ? p_.outputs << p_.gated : 1;
      const Element* source = sources_[kTransposed ? 0 : i];
      ptx::copy_async(source && column_ < p_.inputs, piece_at(stage, i * kWarp + lane()),
                      source + (inside ? column * step : 0), inside);
    }
  }

  __device__ void copy_tokens(Line* stage) const {
    const int offset = lane() % kLinePieces * kPiece, column = column_ + offset;
    const bool wanted = output_ < run_.end && column_ < p_.inputs && offset < Shape::kChunk,
               inside = column < p_.inputs;
#pragma unroll
    for (int i = 0; i < kMostTokens * kLinePieces / kWarp; ++i) {
      const int index = i * kWarp + lane(), token = index / kLinePieces;
      const Element* source = static_cast<const Element*>(p_.x) + token * p_.inputs + (inside ? column : 0);
      ptx::copy_async(wanted && token < p_.tokens, piece_at(stage + kWeightLines, index), source, inside);
    }
  }

  // Always ends one group of copies, so that a warp can wait for a chunk by count.
  __device__ void advance() {
    ptx::end_group_of_copies();
    column_ += kWarps * Shape::kChunk;
    if (column_ >= p_.inputs) column_ = first_column_, output_ += run_.step, find_sources();
  }

 private:
  static constexpr int kCopies = kWeightLines * kLinePieces / kWarp;  // of a lane, for one stage
  static constexpr int kSources = kTransposed ? 1 : kCopies;

  // Where a lane's copy number i begins within the chunk, and within the tile.
  __device__ static int own_column(int i) { return kTransposed ? own_row(i) : own_piece() * kPiece; }
  __device__ static int own_output(int i) { return kTransposed ? own_piece() * kPiece : own_row(i); }
  __device__ static int own_row(int i) { return (i * kWarp + lane()) / Shape::kRowPieces; }
  __device__ static int own_piece() { return lane() % Shape::kRowPieces; }

  __device__ void find_sources() {
#pragma unroll
    for (int i = 0; i < kSources; ++i) {
      const bool is_scaled = own_output(i) >= run_.width;
      const int output = output_ + own_output(i) - (is_scaled ? run_.width : 0);
      const int row = output + (is_scaled ? p_.outputs : 0);
      const WeightPart part = kTransposed ? p_.parts[0] : part_of(p_, row);
      const int64_t offset = kTransposed ? row : int64_t(row - part.first_row) * p_.inputs;
      sources_[i] = output < run_.end ? static_cast<const Element*>(part.weight) + offset : nullptr;
    }
  }

  const ProjectParams& p_;
  const Run<kTransposed>& run_;
  const int first_column_;
  int output_, column_;
  const Element* sources_[kSources];  // the weights of the first input; null past the block's last output
};

// The count is part of the instruction.
template <int kStages = kMostStages>
__device__ void wait_for_oldest_stage(int stages) {
  if constexpr (kStages > kFewestStages) {
    if (stages < kStages) return wait_for_oldest_stage<kStages - 1>(stages);
  }
  ptx::wait_for_groups_of_copies<kStages - 1>();
}

// Zeros fill the last line.
__device__ void copy_row(Element* to, const void* from, int inputs) {
  Crew<true>{kThreads, int(threadIdx.x)}.for_own_pieces(ceil_div(inputs, kLine) * kLine, [&](int start) {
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
template <bool kTransposed>
class Result {
  using Shape = Tile<kTransposed>;

 public:
  __device__ Result(const ProjectParams& p, const Run<kTransposed>& run, int first_output)
      : p_(p), row_(threadIdx.x % Shape::kOutputs), token_(threadIdx.x / Shape::kOutputs) {
    const int output = first_output + row_;
    exists_ = row_ < run.width && output < run.end && token_ < p.tokens;
    out_ = static_cast<Element*>(p.out) + int64_t(token_) * p.outputs + output;
    if (exists_) bias_ = bias_of(output);
    if (exists_ && p.gated) scaled_bias_ = bias_of(p.outputs + output);
    if (exists_ && p.adds) residual_ = *out_;
  }

  __device__ void store(const typename Shape::Sums& sums) const {
    if (!exists_) return;
    float value = bias_, scaled = scaled_bias_;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      value += sums[i][token_][row_], scaled += sums[i][token_][row_ ^ Shape::kOutputs / 2];
    }
    *out_ = fmaf(activated(p_.activation, value), p_.gated ? scaled : 1, float(residual_));
  }

 private:
  __device__ Element bias_of(int row) const {
    const WeightPart part = part_of(p_, row);
    return part.bias ? static_cast<const Element*>(part.bias)[row - part.first_row] : Element(0.f);
  }

  const ProjectParams& p_;
  const int row_, token_;
  bool exists_;
  Element* out_;
  Element bias_ = 0.f, scaled_bias_ = 0.f, residual_ = 0.f;
};

// The weights of one mma, from a stage.
template <bool kTransposed>
__device__ void load_weights(uint32_t (&weights)[4], Line* stage, int output, int column) {
  constexpr int kRowPieces = Tile<kTransposed>::kRowPieces;
  if constexpr (kTransposed) {
    const int row = column + lane() / 16 * 8 + lane() % 8;
    ptx::load_matrices_transposed(weights, piece_at(stage, row * kRowPieces + output / kPiece + lane() / 8 % 2));
  } else {
    ptx::load_matrices(weights, piece_at(stage, (output + lane() % 16) * kRowPieces + column / kPiece + lane() / 16));
  }
}

// Three blocks' worth of registers: so one fits beside a block of the decode kernel.
template <bool kTransposed, bool kStreams>
__global__ void __launch_bounds__(kThreads, 3) project(const __grid_constant__ ProjectParams p, Plan plan) {
  using Shape = Tile<kTransposed>;
  constexpr int kChunk = Shape::kChunk, kHeight = Shape::kOutputs / kMmaRows, kDepth = kChunk / kMmaDepth;  // in mmas
  __shared__ typename Shape::Sums tile_sums[2];
  extern __shared__ Line lines[];
  ptx::let_next_kernel_start();
  const int own_warp = warp(), first_column = own_warp * kChunk;
  const Run<kTransposed> run(p);
  Line *const ring = lines + own_warp * plan.ring_lines(), *const ring_end = ring + plan.ring_lines();
  Element* const rows = reinterpret_cast<Element*>(lines + kWarps * plan.ring_lines());
  Stream<kTransposed> stream(p, run, first_column), first_tokens = stream;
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
    const Result<kTransposed> result(p, run, output);
    float sum[kHeight][4] = {};
    for (int column = first_column; column < p.inputs; column += kWarps * kChunk) {
      uint32_t tokens[kDepth / 2][4], weights[kDepth * kHeight][4];
      for (int i = 0; i < kDepth / 2 && !kStreams; ++i) {
        ptx::load_matrices(tokens[i], staged + column + 2 * i * kMmaDepth);
      }
      wait_for_oldest_stage(plan.stages);
      __syncwarp();
      for (int i = 0; i < kDepth / 2 && kStreams; ++i) {
        ptx::load_matrices(tokens[i], piece_at(stage + kWeightLines, token * kLinePieces + 4 * i + lane() / 8));
      }
#pragma unroll
      for (int i = 0; i < kDepth * kHeight; ++i) {
        load_weights<kTransposed>(weights[i], stage, i % kHeight * kMmaRows, i / kHeight * kMmaDepth);
      }
#pragma unroll
      for (int i = 0; i < kDepth * kHeight; ++i) {
        const uint32_t* pair = tokens[i / kHeight / 2] + i / kHeight % 2 * 2;
        ptx::mma<Element>(sum[i % kHeight], weights[i], pair[0], pair[1]);
      }
      __syncwarp();
      if constexpr (kStreams) stream.copy_tokens(stage);
      stream.copy_weights(stage);
      stream.advance();
      stage += plan.stage_lines;
      if (stage == ring_end) stage = ring;
    }
    auto& sums = tile_sums[tile % 2];
#pragma unroll
    for (int i = 0; i < 4 * kHeight; ++i) {
      sums[own_warp][lane() % 4 * 2 + i % 2][lane() / 4 + i / 2 * 8] = sum[i / 4][i % 4];
    }
    __syncthreads();
    result.store(sums);
  }
}

// With the deepest rings that leave half of the SM to the next kernel's block, or else with the deepest that fit.
//
// When a block that left no room ends, two blocks of the next kernel could take its place. Half of the SMs would then
// read all the weights, and later kernels would inherit the pairs. In a layer, what follows such a block is the output
// projection of attention or of the MLP. So those take just over half of an SM, and the others just under.
template <bool kTransposed, bool kStreams>
void launch_fitting(const ProjectParams& p, int blocks) {
  constexpr auto kKernel = project<kTransposed, kStreams>;
  const int64_t rows = kStreams ? 0 : p.tokens + (p.norm.weight != nullptr) + (p.norm.bias != nullptr);
  const int whole = shared_room<kKernel>(p.device);
  const int half = whole - device_attribute<cudaDevAttrMaxSharedMemoryPerMultiprocessor>(p.device) / 2;
  const int share = kIsHopperOrLater ? half + (p.is_output ? kSharedUnit : -kSharedUnit) : 0;
  for (const int room : {share, whole}) {
    for (Plan plan{kMostStages, kWeightLines + (kStreams ? p.tokens : 0)}; plan.stages >= kFewestStages;
         --plan.stages) {
      const int64_t bytes =
          kWarps * plan.ring_lines() * sizeof(Line) + rows * Plan::row_length(p.inputs) * sizeof(Element);
      if (bytes > room) continue;
      const Grid grid{blocks, kThreads, std::max(int(bytes), p.is_output ? share : 0), /*shares_sm=*/true};
      return launch<kKernel>(grid, p, plan);
    }
  }
  throw Declined();
}

template <bool kTransposed>
void launch_tiles(const ProjectParams& p) {
  const int tiles = ceil_div(p.outputs, Tile<kTransposed>::kOutputs >> p.gated);
  const int blocks =
      std::min(device_attribute<cudaDevAttrMultiProcessorCount>(p.device), kTransposed ? tiles : p.outputs);
  const bool streams = !p.norm.exists && tiles <= blocks * kMostStreamedTiles;
  streams ? launch_fitting<kTransposed, true>(p, blocks) : launch_fitting<kTransposed, false>(p, blocks);
}

void launch_project(const ProjectParams& p) {
  uintptr_t offsets = (p.inputs | (p.transposed ? p.outputs : 0)) * sizeof(Element);
  for (const void* data : {p.x, p.norm.weight, p.norm.bias}) offsets |= reinterpret_cast<uintptr_t>(data);
  for (const WeightPart& part : p.parts) offsets |= reinterpret_cast<uintptr_t>(part.weight);
  if (offsets % 16 || p.tokens > kMostTokens) throw Declined();
  p.transposed ? launch_tiles<true>(p) : launch_tiles<false>(p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ProjectParams* p) {
  return run_launcher(ds_ops::launch_project, *p);
}
