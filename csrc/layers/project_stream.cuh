// How project.cu shares its weights out among blocks and warps, and how a warp copies them into its ring.
#pragma once

#include "layers/codes.cuh"
#include "layers/row.cuh"
#include "layers/weight_parts.cuh"
#include "ptx/copy.cuh"

namespace ds_ops {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kMmaRows = 16, kMmaDepth = 16, kMostTokens = 8;        // the shape of an mma
constexpr int kLinePieces = 8, kLine = kLinePieces * kPiece;         // a cache line
constexpr int kWeightLines = 16;                                     // of a stage
constexpr int kTokenLine = kWeightLines + ceil_div(kLineGroups, 2);  // of a stage: the first after the scales

// A stage holds kChunk inputs of kOutputs outputs. Transposed, a tile is as wide as one access of the memory.
template <bool kTransposed>
struct Tile {
  static constexpr int kOutputs = kTransposed ? 2 * kMmaRows : kMmaRows;
  static constexpr int kChunk = kWeightLines * kLineInputs / kOutputs;
  static constexpr int kRowPieces = (kTransposed ? kOutputs : kLine) / kPiece;  // that are adjacent in memory
  static constexpr int kSlots = kThreads / kOutputs;  // of a round: a slot has a tile's sums for one token
  using Sums = float[kWarps][kSlots][kOutputs];
};

// A stage of a ring has the lines of a tile's weights, then any scales of their groups, and then kPack lines for each
// token if they stream.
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
  int round_tiles;
  int stages, stage_lines;

  // Of a staged row: whole lines, and one piece more against bank conflicts.
  __host__ __device__ static int row_length(int inputs) { return ceil_div(inputs, kLineInputs) * kLineInputs + kPiece; }
  __host__ __device__ int ring_lines() const { return stages * stage_lines; }
};

// A block's outputs, within its part. Transposed tiles are dealt out in turn, so that all blocks read one stretch of
// memory together.
template <bool kTransposed>
struct Run {
  WeightPart part;
  int number = 0;  // the part's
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
      part = own.part, number = own.number, splits = 1, split = 0;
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
      const int own = kTransposed ? own_piece() * kPiece : own_row(2 * i);
      const bool is_scaled = own >= run.width;
      const int output = is_scaled ? own - run.width : own;
      const auto* weight = static_cast<const Element*>(is_scaled ? run.part.scaled_weight : run.part.weight);
      sources_[i] = ptx::opaque(weight + offset_of(output, own_column()));
      ends_[i] = ptx::opaque(run.end - output);
    }
    if constexpr (kGroup) {
      const int row = row_of_scale(lane() % kMmaRows), is_scaled = row >= run.width;
      const Scales& scales = p.scales[run.number + is_scaled];
      scales_ = {ptx::opaque(scales.data), ptx::opaque(scales.row), scales.group};
      scale_row_ = ptx::opaque(row - is_scaled * run.width);
    }
  }

  __device__ void copy_weights(Line* stage) const {
    const int64_t offset = offset_of(output_, column_);
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int source = kTransposed ? 0 : i / 2, rows = (kTransposed ? i : i % 2) * kWarp / Shape::kRowPieces;
      const bool wanted = output_ + (kTransposed ? 0 : rows) < ends_[source] && column_ < p_.inputs;
      const bool exists = column_ + own_column() + (kTransposed ? rows : 0) < p_.inputs;
      // The address of a transposed row that does not exist would lie far outside the matrix.
      const int64_t own = kTransposed && !exists ? -offset_of(0, own_column()) : offset + int64_t(rows) * p_.stride;
      ptx::copy_async(wanted, piece_at(stage, lane(), i * kWarp), sources_[source] + own, exists);
    }
    if constexpr (kGroup) copy_scales(reinterpret_cast<float*>(stage + kWeightLines));
  }

  __device__ void copy_tokens(Line* stage) const {
    constexpr int kPieces = kPack * kLinePieces, kTokensAtOnce = kWarp / kPieces;
    const int piece = lane() % kPieces, own_token = lane() / kPieces, column = column_ + piece * kPiece;
    const bool wanted = has_more() && column_ < p_.inputs && piece * kPiece < Shape::kChunk;
    Line* const lines = stage + kTokenLine + piece / kLinePieces * p_.tokens;
#pragma unroll
    for (int first = 0; first < kMostTokens; first += kTokensAtOnce) {
      if (kQuantized && first >= p_.tokens) break;
      const int token = first + own_token;
      void* const place = piece_at(lines, own_token * kLinePieces + piece % kLinePieces, first * kLinePieces);
      ptx::copy_async(wanted && token < p_.tokens, place,
                      static_cast<const Element*>(p_.x) + (token * p_.inputs + column), column < p_.inputs);
    }
  }

  __device__ bool has_more() const { return output_ < run_.end; }

  __device__ void advance() {
    column_ += run_.column_step();
    if (column_ >= p_.inputs) column_ = first_column_, output_ += run_.step;
  }

 private:
  static constexpr int kCopies = kWeightLines * kLinePieces / kWarp;  // of a lane, for one stage
  static constexpr int kSources = kTransposed ? 1 : 2;                // each half of a tile may be another matrix's

  // Where a lane's copy number i lies among the stage's rows, and in its row.
  __device__ static int own_row(int i) { return (i * kWarp + lane()) / Shape::kRowPieces; }
  __device__ static int own_piece() { return lane() % Shape::kRowPieces; }
  __device__ static int own_column() { return kTransposed ? own_row(0) : own_piece() * kPiece * kPack; }

  __device__ int64_t offset_of(int output, int column) const {
    return int64_t(kTransposed ? column : output) * p_.stride + (kTransposed ? output : int(unsigned(column) / kPack));
  }

  // A group past the last takes the last one's scale, since its tokens are zeros and its sums must be too.
  __device__ void copy_scales(float* scales) const {
    const int output = output_ + scale_row_;
#pragma unroll
    for (int first = 0; first < kLineGroups; first += kWarp / kMmaRows) {
      const int group = min(group_of(column_) + first + lane() / kMmaRows, group_of(p_.inputs - 1));
      ptx::copy_value_async(output < run_.end, scales + first * kMmaRows + lane(),
                            scale_at(p_, scales_, output, group));
    }
  }

  const ProjectParams& p_;
  const Run<kTransposed>& run_;
  const int first_column_;
  int output_, column_;
  // The rest stays in registers: working it out for each stage would take half as long as decoding.
  const Element* sources_[kSources];  // in the first chunk of the part's first tile
  int ends_[kSources];                // the tile from which on their rows lie past the run's end
  int scale_row_;
  Scales scales_;
};

}  // namespace ds_ops
