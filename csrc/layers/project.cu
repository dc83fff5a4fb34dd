// A projection of up to 8 tokens, with the norm before it and the bias, activation, gate and residual after it.
// Its time is that of reading the weights, so all that matters is that their stream never stops.
//
// One block runs on each SM and takes its share of the outputs, a tile at a time. The warps take turns at a tile's
// chunks of inputs, each through a ring of its own, and sum their results at the tile's end. A gated tile is half gate,
// and half the outputs that those scale. The weights are read where the model has them: in up to three matrices
// [outputs, inputs], of which each block reads one, or in one that is transposed. That may have few tiles, and
// then the blocks of a cluster share a tile's chunks. With a few more tiles than SMs, some SMs run two blocks.
//
// The weights do not depend on earlier kernels. So a block starts as soon as one of the kernel before the last has
// left its SM, and fills its rings in just the gap in which that last kernel fetches its tokens.
//
// Shared memory holds the sums, the rings, and the tokens. Those are staged whole, with the norm's vectors, where a
// norm needs whole rows or many tiles read them. Otherwise they stream in beside the weights, which need not wait.
#include <algorithm>

#include "layers/row.cuh"
#include "layers/weight_parts.cuh"
#include "ptx/cluster.cuh"
#include "ptx/copy.cuh"
#include "ptx/mma.cuh"

namespace ds_ops {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kMmaRows = 16, kMmaDepth = 16, kMostTokens = 8;  // the shape of an mma
constexpr int kLinePieces = 8, kLine = kLinePieces * kPiece;   // a cache line
constexpr int kWeightLines = 16;                               // of a stage
constexpr int kMostStages = 5, kFewestStages = 3;              // more do not help, and fewer starve the memory
constexpr int kMostStreamedTiles = 4;  // a block reads streamed tokens again for each of its tiles
constexpr int kMostSplits = 4;         // blocks to a tile: more would not fill the GPU any better
constexpr int kSharedUnit = 128;       // the bytes by which an SM hands out shared memory

// A stage holds kChunk inputs of kOutputs outputs. Transposed, a tile is as wide as one access of the memory.
template <bool kTransposed>
struct Tile {
  static constexpr int kOutputs = kTransposed ? 2 * kMmaRows : kMmaRows;
  static constexpr int kChunk = kWeightLines * kLine / kOutputs;
  static constexpr int kRowPieces = (kTransposed ? kOutputs : kChunk) / kPiece;  // that are adjacent in memory
  using Sums = float[kWarps][kMostTokens][kOutputs];
};

// A stage of a ring has the lines of a tile's weights, and then one for each token if they stream.
struct alignas(128) Line {
  uint4 pieces[kLinePieces];
};

// The piece whose number is the sum of a lane's own and a constant, which have no bit in common. Pieces are permuted
// against bank conflicts, in a way that costs the constant one instruction.
__device__ void* piece_at(Line* lines, unsigned own, unsigned constant) {
  const auto permuted = [](unsigned piece) {
    return (piece ^ piece / kLinePieces % kLinePieces) * unsigned(sizeof(uint4));
  };
  return reinterpret_cast<char*>(lines) + (permuted(own) ^ permuted(constant));
}

struct Plan {
  PartBlocks blocks;
  int splits;  // the blocks that share a tile
  int stages, stage_lines;

  // Of a staged row: whole lines, and one piece more against bank conflicts.
  __host__ __device__ static int row_length(int inputs) { return ceil_div(inputs, kLine) * kLine + kPiece; }
  __host__ __device__ int ring_lines() const { return stages * stage_lines; }
};

// A block's outputs, within its part. Transposed tiles are dealt out in turn, so that all blocks read one stretch of
// memory together.
template <bool kTransposed>
struct Run {
  WeightPart part;
  int begin, end;
  int width, step;  // the outputs of a tile, and the distance to the next
  int split, splits;

  __device__ Run(const ProjectParams& p, const Plan& plan) : width(Tile<kTransposed>::kOutputs >> p.gated) {
    if constexpr (kTransposed) {
      part = p.parts[0], splits = plan.splits, split = blockIdx.x % splits;
      begin = blockIdx.x / splits * width, end = p.outputs, step = gridDim.x / splits * width;
    } else {
      const OwnPart own = plan.blocks.find(p, blockIdx.x);
      const int share = own.part.outputs / own.blocks, longer = own.part.outputs % own.blocks;
      part = own.part, splits = 1, split = 0;
      begin = own.index * share + min(own.index, longer), end = begin + share + (own.index < longer), step = width;
    }
  }

  __device__ int first_column(int warp) const { return (split * kWarps + warp) * Tile<kTransposed>::kChunk; }
  __device__ int column_step() const { return splits * kWarps * Tile<kTransposed>::kChunk; }
};

// Copies a warp's chunks of the weights or of the tokens, tile after tile.
template <bool kTransposed>
class Stream {
  using Shape = Tile<kTransposed>;

 public:
  __device__ Stream(const ProjectParams& p, const Run<kTransposed>& run, int first_column)
      : p_(p), run_(run), first_column_(first_column), output_(run.begin), column_(first_column) {
#pragma unroll
    for (int i = 0; i < kSources; ++i) {
      const int own = kTransposed ? own_piece() * kPiece : own_row(i);
      const bool is_scaled = own >= run.width;
      outputs_[i] = is_scaled ? own - run.width : own;
      const auto* weight = static_cast<const Element*>(is_scaled ? run.part.scaled_weight : run.part.weight);
      sources_[i] = weight + offset_of(outputs_[i], 0);
    }
  }

  __device__ void copy_weights(Line* stage) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int column = column_ + (kTransposed ? own_row(i) : own_piece() * kPiece), source = i % kSources;
      const bool inside = column < p_.inputs;
      ptx::copy_async(outputs_[source] < run_.end - output_ && column_ < p_.inputs, piece_at(stage, lane(), i * kWarp),
                      sources_[source] + offset_of(output_, inside ? column : 0), inside);
    }
  }

  __device__ void copy_tokens(Line* stage) const {
    const int offset = lane() % kLinePieces * kPiece, column = column_ + offset;
    const bool wanted = has_more() && column_ < p_.inputs && offset < Shape::kChunk, inside = column < p_.inputs;
#pragma unroll
    for (int i = 0; i < kMostTokens * kLinePieces / kWarp; ++i) {
      const int token = (i * kWarp + lane()) / kLinePieces;
      const Element* source = static_cast<const Element*>(p_.x) + token * p_.inputs + (inside ? column : 0);
      ptx::copy_async(wanted && token < p_.tokens, piece_at(stage + kWeightLines, lane(), i * kWarp), source, inside);
    }
  }

  __device__ bool has_more() const { return output_ < run_.end; }

  __device__ void advance() {
    column_ += run_.column_step();
    if (column_ >= p_.inputs) column_ = first_column_, output_ += run_.step;
  }

 private:
  static constexpr int kCopies = kWeightLines * kLinePieces / kWarp;  // of a lane, for one stage
  static constexpr int kSources = kTransposed ? 1 : kCopies;          // the outputs of a tile that those begin at

  // Where a lane's copy number i lies among the stage's rows, and in its row.
  __device__ static int own_row(int i) { return (i * kWarp + lane()) / Shape::kRowPieces; }
  __device__ static int own_piece() { return lane() % Shape::kRowPieces; }

  __device__ int64_t offset_of(int output, int column) const {
    return int64_t(kTransposed ? column : output) * p_.stride + (kTransposed ? output : column);
  }

  const ProjectParams& p_;
  const Run<kTransposed>& run_;
  const int first_column_;
  int output_, column_;
  int outputs_[kSources];
  const Element* sources_[kSources];  // their weights in the part's first tile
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
  Crew<true>{threads, int(threadIdx.x) % threads}.normalize(norm, row, token < p.tokens ? p.inputs : 0);
  __syncthreads();
  if (!p.normed || blockIdx.x || token >= p.tokens) return;
  Element* const normed = static_cast<Element*>(p.normed) + token * p.inputs;
  Crew<true>{threads, int(threadIdx.x) % threads}.for_own_pieces(p.inputs, [&](int start) {
    *reinterpret_cast<uint4*>(normed + start) = *reinterpret_cast<const uint4*>(row + start);
  });
}

// How the blocks that share a tile hand their sums to the first of them. All their threads call each method once.
class SplitSums {
 public:
  __device__ void open(int splits, int senders) {
    if (threadIdx.x == 0) arrived_.init(1), arrived_.arrive_with_bytes((splits - 1) * senders * sizeof(float));
    ptx::publish_barriers_to_cluster();
  }

  // The total, in the first block. Only the first `senders` threads have a value.
  __device__ float add_up(float value, int split, int splits, int senders) {
    if (threadIdx.x >= senders) return value;
    if (split) {
      ptx::send_to_block(0, &values_[split - 1][threadIdx.x], value, arrived_);
    } else {
      arrived_.wait(0);
      for (int i = 1; i < splits; ++i) value += values_[i - 1][threadIdx.x];
    }
    return value;
  }

 private:
  ptx::Mbarrier arrived_;
  float values_[kMostSplits - 1][kThreads];
};

__device__ SplitSums& split_sums() {
  __shared__ SplitSums sums;
  return sums;
}

// One output of one token, in tile after tile. It asks for its inputs early, since loads queue behind the weights.
template <bool kTransposed>
class Result {
  using Shape = Tile<kTransposed>;

 public:
  __device__ Result(const ProjectParams& p, const Run<kTransposed>& run)
      : p_(p), run_(run), row_(threadIdx.x % Shape::kOutputs), token_(threadIdx.x / Shape::kOutputs) {
    out_ = static_cast<Element*>(p.out) + int64_t(token_) * p.outputs + run.part.first_output;
  }

  // This much does not depend on earlier kernels.
  __device__ void begin(int first_output) {
    output_ = first_output + row_;
    exists_ = row_ < run_.width && output_ < run_.end && token_ < p_.tokens;
    if (exists_ && run_.part.bias) bias_ = static_cast<const Element*>(run_.part.bias)[output_];
    if (exists_ && run_.part.scaled_bias) scaled_bias_ = static_cast<const Element*>(run_.part.scaled_bias)[output_];
  }

  __device__ void load_residual() {
    if (exists_ && p_.adds) residual_ = out_[output_];
  }

  // All threads call it.
  __device__ void store(const typename Shape::Sums& sums) const {
    float value = 0, scaled = scaled_bias_;
    if (exists_) {
#pragma unroll
      for (int i = 0; i < kWarps; ++i)
        value += sums[i][token_][row_], scaled += sums[i][token_][row_ ^ Shape::kOutputs / 2];
    }
    if (kTransposed && run_.splits > 1) {
      value = split_sums().add_up(value, run_.split, run_.splits, p_.tokens * Shape::kOutputs);
    }
    if (!exists_ || run_.split) return;
    out_[output_] = fmaf(activated(p_.activation, value + float(bias_)), p_.gated ? scaled : 1, float(residual_));
  }

 private:
  const ProjectParams& p_;
  const Run<kTransposed>& run_;
  const int row_, token_;
  int output_;
  bool exists_;
  Element* out_;
  Element bias_ = 0.f, scaled_bias_ = 0.f, residual_ = 0.f;
};

// The weights of one mma, from a stage.
template <bool kTransposed>
__device__ void load_weights(uint32_t (&weights)[4], Line* stage, int output, int column) {
  constexpr int kRowPieces = Tile<kTransposed>::kRowPieces;
  if constexpr (kTransposed) {
    const int own = (lane() / 16 * 8 + lane() % 8) * kRowPieces + lane() / 8 % 2;
    ptx::load_matrices_transposed(weights, piece_at(stage, own, column * kRowPieces + output / kPiece));
  } else {
    ptx::load_matrices(weights,
                       piece_at(stage, lane() % 16 * kRowPieces + lane() / 16, output * kRowPieces + column / kPiece));
  }
}

// Three blocks' worth of registers: so one fits beside a block of the decode kernel.
template <bool kTransposed, bool kStreams>
__global__ void __launch_bounds__(kThreads, 3)
    project(const __grid_constant__ ProjectParams p, const __grid_constant__ Plan plan) {
  using Shape = Tile<kTransposed>;
  constexpr int kHeight = Shape::kOutputs / kMmaRows, kDepth = Shape::kChunk / kMmaDepth;  // in mmas
  __shared__ typename Shape::Sums tile_sums[kTransposed ? 1 : 2];  // a second spares a barrier, where it is small
  extern __shared__ Line lines[];
  ptx::let_next_kernel_start();
  const Run<kTransposed> run(p, plan);
  const int own_warp = warp(), first_column = run.first_column(own_warp);
  Line *const ring = lines + own_warp * plan.ring_lines(), *const ring_end = ring + plan.ring_lines();
  Element* const rows = reinterpret_cast<Element*>(lines + kWarps * plan.ring_lines());
  Stream<kTransposed> stream(p, run, first_column), first_tokens = stream;
#pragma unroll 1
  for (Line* stage = ring; stage != ring_end; stage += plan.stage_lines) {
    stream.copy_weights(stage), stream.advance();
    ptx::end_group_of_copies();  // one for each stage, also an empty one, so that a warp can wait for a chunk by count
  }
  Result<kTransposed> result(p, run);
  result.begin(run.begin);
  if (kTransposed && run.splits > 1) split_sums().open(run.splits, p.tokens * Shape::kOutputs);
  if constexpr (kStreams) {
    ptx::wait_for_earlier_kernels();
#pragma unroll 1
    for (Line* stage = ring; stage != ring_end; stage += plan.stage_lines) {
      first_tokens.copy_tokens(stage), first_tokens.advance();
      ptx::end_group_of_copies();
    }
  } else {
    stage_tokens(p, rows);
  }

  const int token = min(lane() % 8, p.tokens - 1);
  const Element* const staged = rows + token * Plan::row_length(p.inputs) + lane() / 8 * kPiece;
  Line* stage = ring;
  for (int output = run.begin, tile = 0;; ++tile) {
    result.load_residual();
    float sum[kHeight][4] = {};
    for (int column = first_column; column < p.inputs; column += run.column_step()) {
      uint32_t tokens[kDepth / 2][4], weights[kDepth * kHeight][4];
      for (int i = 0; i < kDepth / 2 && !kStreams; ++i) {
        ptx::load_matrices(tokens[i], staged + column + 2 * i * kMmaDepth);
      }
      wait_for_oldest_stage(plan.stages);
      __syncwarp();
      for (int i = 0; i < kDepth / 2 && kStreams; ++i) {
        ptx::load_matrices(tokens[i], piece_at(stage + kWeightLines, token * kLinePieces + lane() / 8, 4 * i));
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
      if (stream.has_more()) {  // a small projection's time is that of its last lap's instructions
        if constexpr (kStreams) stream.copy_tokens(stage);
        stream.copy_weights(stage);
        stream.advance();
      }
      ptx::end_group_of_copies();
      stage += plan.stage_lines;
      if (stage == ring_end) stage = ring;
    }
    auto& sums = tile_sums[kTransposed ? 0 : tile % 2];
#pragma unroll
    for (int i = 0; i < 4 * kHeight; ++i) {
      sums[own_warp][lane() % 4 * 2 + i % 2][lane() / 4 + i / 2 * 8] = sum[i / 4][i % 4];
    }
    __syncthreads();
    result.store(sums);
    if ((output += run.step) >= run.end) return;
    result.begin(output);
    if constexpr (kTransposed) __syncthreads();
  }
}

// With the deepest rings that leave half of the SM to the next kernel's block, or else with the deepest that fit.
//
// When a block that left no room ends, two blocks of the next kernel could take its place. Half of the SMs would then
// read all the weights, and later kernels would inherit the pairs. In a layer, what follows such a block is the output
// projection of attention or of the MLP. So those take just over half of an SM, and the others just under.
template <bool kTransposed, bool kStreams>
void launch_fitting(const ProjectParams& p, const PartBlocks& blocks, int splits) {
  constexpr auto kKernel = project<kTransposed, kStreams>;
  const int64_t rows = kStreams ? 0 : p.tokens + (p.norm.weight != nullptr) + (p.norm.bias != nullptr);
  const int whole = shared_room<kKernel>(p.device);
  const int half = whole - device_attribute<cudaDevAttrMaxSharedMemoryPerMultiprocessor>(p.device) / 2;
  const int share = kIsHopperOrLater ? half + (p.is_output ? kSharedUnit : -kSharedUnit) : 0;
  for (const int room : {share, whole}) {
    for (Plan plan{blocks, splits, kMostStages, kWeightLines + (kStreams ? p.tokens : 0)}; plan.stages >= kFewestStages;
         --plan.stages) {
      const int64_t bytes =
          kWarps * plan.ring_lines() * sizeof(Line) + rows * Plan::row_length(p.inputs) * sizeof(Element);
      if (bytes > room) continue;
      const Grid grid{blocks.total() * splits, kThreads, std::max(int(bytes), p.is_output ? share : 0),
                      /*shares_sm=*/true, splits};
      return launch<kKernel>(grid, p, plan);
    }
  }
  throw Declined();
}

// As many blocks to a transposed tile as have SMs, and a chunk for each warp.
int split_count(const ProjectParams& p, int tiles, int multiprocessors) {
  const int useful = std::min(ceil_div(p.inputs, kWarps * Tile<true>::kChunk), multiprocessors / tiles);
  return kIsHopperOrLater && !p.gated ? std::clamp(useful, 1, kMostSplits) : 1;
}

template <bool kTransposed>
void launch_tiles(const ProjectParams& p) {
  const int multiprocessors = device_attribute<cudaDevAttrMultiProcessorCount>(p.device);
  const int tiles = ceil_div(p.outputs, Tile<kTransposed>::kOutputs >> p.gated);
  const PartBlocks blocks(p, [&](int outputs) {
    // Two blocks of an input projection fit an SM. Side by side they end sooner than a few blocks' second tiles would.
    if (kTransposed && !p.is_output && tiles <= 2 * multiprocessors) return tiles;
    const int share = int64_t(multiprocessors) * outputs / p.outputs;
    return std::clamp(share, 1, kTransposed ? tiles : outputs);
  });
  const int splits = kTransposed ? split_count(p, tiles, multiprocessors) : 1;
  const bool streams = !p.norm.exists && tiles <= blocks.total() * kMostStreamedTiles;
  streams ? launch_fitting<kTransposed, true>(p, blocks, splits)
          : launch_fitting<kTransposed, false>(p, blocks, splits);
}

void launch_project(const ProjectParams& p) {
  decline_unless_aligned(p);
  if (p.tokens > kMostTokens) throw Declined();
  p.transposed ? launch_tiles<true>(p) : launch_tiles<false>(p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ProjectParams* p) {
  return run_launcher(ds_ops::launch_project, *p);
}
