// A projection of up to 8 tokens, with the norm before it and the bias, activation, gate and residual after it.
// Its time is that of reading the weights, so all that matters is that their stream never stops.
//
// One block runs on each SM and takes its share of the outputs, a tile at a time. The warps take turns at a tile's
// chunks of inputs, each through a ring of its own. They meet to sum their results after a round: as many tiles as give
// each thread one output. A gated tile is half gate, and half the outputs that those scale.
//
// The weights are read where the model has them: in up to four matrices [outputs, inputs], of which each block reads
// one, or in one that is transposed. That may have few tiles, and then the blocks of a cluster share a tile's chunks.
// With a few more tiles than SMs, some SMs run two blocks.
//
// The weights do not depend on earlier kernels. So from Hopper on, a block starts as soon as one of the kernel before
// the last has left its SM, and fills its rings in just the gap in which that last kernel fetches its tokens.
//
// Quantised weights pass the rings as codes, with their groups' scales, and are decoded in registers.
//
// Shared memory holds the sums, the rings, and the tokens. Those are staged whole, with the norm's vectors, where a
// norm needs whole rows or many tiles read them. Otherwise they stream in beside the weights, which need not wait.
// Without a norm, either form serves where the other lacks the room.
#include <algorithm>

#include "layers/project_stream.cuh"
#include "ptx/cluster.cuh"
#include "ptx/mma.cuh"

namespace ds_ops {

constexpr int kMostStages = 5, kFewestStages = 3;  // more do not help, and fewer starve the memory
constexpr int kEarlyStages = 2;                    // in flight at first: the running kernel would queue behind more
constexpr int kMostStreamedTiles = 4;              // a block reads streamed tokens again for each of its tiles
constexpr int kMostSplits = 4;                     // blocks to a tile: more would not fill the GPU any better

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
  Crew<true>{kThreads, int(threadIdx.x)}.for_own_pieces(ceil_div(inputs, kLineInputs) * kLineInputs, [&](int start) {
    ptx::copy_async(true, to + start, static_cast<const Element*>(from) + (start < inputs ? start : 0), start < inputs);
  });
}

// The threads that share a staged token are 2 to this power.
__device__ int crew_bits(int tokens) { return __clz(tokens - 1) - __clz(kThreads - 1); }

// An RMS norm's factor can wait for the sums, which spares the tokens a pass. float16 lacks the range for that.
__device__ bool defers_factor(const ProjectParams& p) {
  const Norm& norm = p.norm;
  return std::is_same_v<Element, nv_bfloat16> && norm.exists && !norm.centred && !norm.bias && !p.normed;
}

// Of the token that each warp has staged.
__device__ float* warp_squares() {
  __shared__ float squares[kWarps];
  return squares;
}

__device__ void apply_norm_weight(const Crew<true>& crew, const Norm& norm, Element* row, int width) {
  float squares = 0;
  crew.for_own_pieces(width, [&](int start) {
    auto piece = RowPiece<true>::load(row, start, width);
    for (const float value : piece.values) squares = fmaf(value, value, squares);
    finish_norm(norm, 0, 1, piece, start, width);
    piece.store(row, start, width);
  });
  squares = warp_sum(squares);
  if (lane() == 0) warp_squares()[threadIdx.x / kWarp] = squares;
}

__device__ float deferred_factor(const ProjectParams& p, int token) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kWarps; ++i) squares += i * kWarp >> crew_bits(p.tokens) == token ? warp_squares()[i] : 0;
  return rsqrtf(__fdividef(squares, p.inputs) + p.norm.eps);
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
  const int threads = 1 << crew_bits(p.tokens), token = threadIdx.x >> crew_bits(p.tokens);
  const Crew<true> crew{threads, int(threadIdx.x) & (threads - 1)};
  Element* const row = rows + token * length;
  const int width = token < p.tokens ? p.inputs : 0;
  defers_factor(p) ? apply_norm_weight(crew, norm, row, width) : crew.normalize(norm, row, width);
  __syncthreads();
  if (!p.normed || blockIdx.x || token >= p.tokens) return;
  Element* const normed = static_cast<Element*>(p.normed) + token * p.inputs;
  crew.for_own_pieces(p.inputs, [&](int start) {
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

// One output of one token, in round after round. It asks for its inputs early, since loads queue behind the weights.
template <bool kTransposed, bool kStreams>
class Result {
  using Shape = Tile<kTransposed>;

 public:
  __device__ Result(const ProjectParams& p, const Run<kTransposed>& run, int round_tiles) : p_(p), run_(run) {
    const int tile = slot() / p.tokens;
    token_ = slot() - tile * p.tokens;
    lead_ = tile < round_tiles && row() < run.width ? tile * run.step + row() : kNoOutput;
    out_ = static_cast<Element*>(p.out) + int64_t(token_) * p.outputs + run.part.first_output;
  }

  // This much does not depend on earlier kernels.
  __device__ void begin(int first_output) {
    output_ = first_output + lead_;
    exists_ = lead_ != kNoOutput && output_ < run_.end;
    if (exists_ && run_.part.bias) bias_ = static_cast<const Element*>(run_.part.bias)[output_];
    if (exists_ && run_.part.scaled_bias) scaled_bias_ = static_cast<const Element*>(run_.part.scaled_bias)[output_];
    if (kHasRowScales && exists_) {
      scale_ = Decoder<Element>(*scale_at(p_, run_.number, output_, 0));
      scaled_scale_ = Decoder<Element>(*scale_at(p_, p_.gated, output_ * p_.gated, 0));
    }
  }

  __device__ void load_residual() {
    if (exists_ && p_.adds) residual_ = out_[output_];
  }

  // All threads call it.
  __device__ void store(const typename Shape::Sums& sums) const {
    float value = 0, scaled = 0;
    if (exists_) {
#pragma unroll
      for (int i = 0; i < kWarps; ++i)
        value += sums[i][slot()][row()], scaled += sums[i][slot()][row() ^ Shape::kOutputs / 2];
    }
    const float factor = !kStreams && defers_factor(p_) ? deferred_factor(p_, token_) : 1;
    value *= kHasRowScales ? factor * scale_.scale() : factor;
    scaled = fmaf(scaled, kHasRowScales ? factor * scaled_scale_.scale() : factor, scaled_bias_);
    if (kTransposed && run_.splits > 1) {
      value = split_sums().add_up(value, run_.split, run_.splits, p_.tokens * Shape::kOutputs);
    }
    if (!exists_ || run_.split) return;
    out_[output_] = fmaf(activated(p_.activation, value + float(bias_)), p_.gated ? scaled : 1, float(residual_));
  }

 private:
  static constexpr int kNoOutput = -1;

  __device__ static int slot() { return threadIdx.x / Shape::kOutputs; }
  __device__ static int row() { return threadIdx.x % Shape::kOutputs; }

  const ProjectParams& p_;
  const Run<kTransposed>& run_;
  int token_, lead_, output_;  // the lead counts from a round's first output
  bool exists_;
  Element* out_;
  Element bias_ = 0.f, scaled_bias_ = 0.f, residual_ = 0.f;
  Decoder<Element> scale_, scaled_scale_;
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

// Adds a stage's products to the sums, once the stage has arrived. The tokens are in it, or else at `staged`.
template <bool kTransposed, bool kStreams>
__device__ void multiply_plain(float (*sum)[4], Line* stage, int stages, const Element* staged, int token) {
  using Shape = Tile<kTransposed>;
  constexpr int kHeight = Shape::kOutputs / kMmaRows, kDepth = Shape::kChunk / kMmaDepth;  // in mmas
  uint32_t tokens[kDepth / 2][4], weights[kDepth * kHeight][4];
  for (int i = 0; i < kDepth / 2 && !kStreams; ++i) {
    ptx::load_matrices(tokens[i], staged + 2 * i * kMmaDepth);
  }
  wait_for_oldest_stage(stages);
  __syncwarp();
  for (int i = 0; i < kDepth / 2 && kStreams; ++i) {
    ptx::load_matrices(tokens[i], piece_at(stage + kTokenLine, token * kLinePieces + lane() / 8, 4 * i));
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
}

template <bool kStreams>
__device__ void multiply_codes(float (&sum)[4], Line* stage, int stages, const Element* staged, int token, int tokens) {
  constexpr int kGroupRuns = (kGroup ? kGroup : kLineInputs) / kRun;
  wait_for_oldest_stage(stages);
  __syncwarp();
  const Runs<kLineInputs / kRun> codes(stage, 0);
#pragma unroll
  for (int first = 0; first < kLineInputs / kRun; first += kGroupRuns) {
    Decoder<Element> decoders[2];
    if (kGroup) load_scales(decoders, reinterpret_cast<float*>(stage + kWeightLines) + first / kGroupRuns * kMmaRows);
    float of_group[4] = {};
#pragma unroll
    for (int run = first; run < first + kGroupRuns; ++run) {
      Line* const streamed = stage + kTokenLine + run / 2 * tokens;
      uint32_t pairs[4], weights[2][4];
      ptx::load_matrices(
          pairs, kStreams ? piece_at(streamed, token * kLinePieces + lane() / 8, run % 2 * 4) : staged + run * kRun);
      codes.decode(weights, run, decoders);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        ptx::mma<Element>(kGroup ? of_group : sum, weights[i], pairs[2 * i], pairs[2 * i + 1]);
    }
    if (kGroup) add_scaled(sum, of_group, decoders);
  }
}

// The bounds give a thread 80 registers, or 96 with groups: so a block fits beside one of the decode kernel.
template <bool kTransposed, bool kStreams>
__global__ void __launch_bounds__(kGroup ? 320 : kThreads, kGroup ? 2 : 3)
    project(const __grid_constant__ ProjectParams p, const __grid_constant__ Plan plan) {
  using Shape = Tile<kTransposed>;
  constexpr int kHeight = Shape::kOutputs / kMmaRows;
  __shared__ typename Shape::Sums sums;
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
    if (kIsHopperOrLater && stage + plan.stage_lines != ring_end) ptx::wait_for_groups_of_copies<kEarlyStages - 1>();
  }
  Result<kTransposed, kStreams> result(p, run, plan.round_tiles);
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
  for (int output = run.begin, tile = 0;;) {
    if (tile == 0) result.load_residual();
    float sum[kHeight][4] = {};
    for (int column = first_column; column < p.inputs; column += run.column_step()) {
      if constexpr (kQuantized) {
        multiply_codes<kStreams>(sum[0], stage, plan.stages, staged + column, token, p.tokens);
      } else {
        multiply_plain<kTransposed, kStreams>(sum, stage, plan.stages, staged + column, token);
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
#pragma unroll
    for (int i = 0; i < 4 * kHeight; ++i) {
      const int own_token = lane() % 4 * 2 + i % 2;
      if (own_token < p.tokens) sums[own_warp][tile * p.tokens + own_token][lane() / 4 + i / 2 * 8] = sum[i / 4][i % 4];
    }
    if ((output += run.step) < run.end && ++tile < plan.round_tiles) continue;
    __syncthreads();
    result.store(sums);
    if (output >= run.end) return;
    result.begin(output), tile = 0;
    __syncthreads();
  }
}

// With the deepest rings that leave half of the SM to the next kernel's block, or else with the deepest that fit.
// False if none do.
template <bool kTransposed, bool kStreams>
bool launch_fitting(const ProjectParams& p, const PartBlocks& blocks, int splits) {
  constexpr auto kKernel = project<kTransposed, kStreams>;
  const int64_t rows = kStreams ? 0 : p.tokens + (p.norm.weight != nullptr) + (p.norm.bias != nullptr);
  const int whole = shared_room<kKernel>(p.device), share = kIsHopperOrLater ? half_room(p, whole) : 0;
  for (const int room : {share, whole}) {
    for (Plan plan{blocks, splits, Tile<kTransposed>::kSlots / p.tokens, kMostStages,
                   kTokenLine + (kStreams ? kPack * p.tokens : 0)};
         plan.stages >= kFewestStages; --plan.stages) {
      const int64_t bytes =
          kWarps * plan.ring_lines() * sizeof(Line) + rows * Plan::row_length(p.inputs) * sizeof(Element);
      if (bytes > room) continue;
      const Grid grid{blocks.total() * splits, kThreads, std::max(int(bytes), p.is_output ? share : 0),
                      /*shares_sm=*/true, splits};
      launch<kKernel>(grid, p, plan);
      return true;
    }
  }
  return false;
}

// As many blocks to a transposed tile as have SMs, and a chunk for each warp.
template <bool kTransposed>
int split_count(const ProjectParams& p, int tiles, int multiprocessors) {
  const int useful = std::min(ceil_div(p.inputs, kWarps * Tile<true>::kChunk), multiprocessors / tiles);
  if (!kTransposed || p.gated) return 1;
  return std::clamp(useful, 1, largest_cluster<project<kTransposed, false>>(p.device, kThreads, kMostSplits));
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
  const int splits = split_count<kTransposed>(p, tiles, multiprocessors);
  const auto stream = [&] { return !p.norm.exists && launch_fitting<kTransposed, true>(p, blocks, splits); };
  const auto stage = [&] { return launch_fitting<kTransposed, false>(p, blocks, splits); };
  const bool prefers_streaming = tiles <= blocks.total() * kMostStreamedTiles;
  if (!(prefers_streaming ? stream() || stage() : stage() || stream())) throw Declined();
}

void launch_project(const ProjectParams& p) {
  decline_unless_aligned(p);
  if (p.tokens > kMostTokens) throw Declined();
  if constexpr (!kQuantized) {
    if (p.transposed) return launch_tiles<true>(p);
  }
  launch_tiles<false>(p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ProjectParams* p) {
  return run_launcher(ds_ops::launch_project, *p);
}
