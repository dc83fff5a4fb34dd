// A mixture of experts, from the router's logits on: `route` lists each expert's pairs, `multiply` runs once for each
// of the experts' two matrices, and `gather` adds up a token's parts in the order of its picks.
//
// The lists are in no fixed order. A pair's sums are the same at any place of any tile, so results repeat all the same.
//
// A few tokens seldom share an expert. They need no lists: each block has one pair, and picks its expert by itself.
#include "experts/pick.cuh"
#include "experts/products.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

// For experts with few tokens, whose time is that of reading the weights. Small blocks spread evenly over the SMs, but
// a transposed matrix needs more rows to be read in whole lines.
template <bool kTransposed>
struct Narrow {
  static constexpr int kWarps = 2 << kTransposed, kBlocksOnSm = 6 >> kTransposed;
  static constexpr int kRingBytes = 33 << (10 + kTransposed), kMostLineBytes = 256;
  static constexpr int kFewestTokens = 8, kMostTokens = 16, kHeldLogits = 0;
  static constexpr bool kUsesWgmma = false;
};

// For a block that picks its own expert. One kernel with every size of `Picker` would slow a step by some percent.
template <bool kTransposed, int kHeld>
struct Lone : Narrow<kTransposed> {
  static constexpr int kMostTokens = Lone::kFewestTokens, kHeldLogits = kHeld;
};

// Two blocks share an SM, so that one multiplies while the other waits or stores.
struct Wide {
  static constexpr bool kUsesWgmma = __CUDA_ARCH_LIST__ == 900;
  static constexpr int kWarps = 8, kBlocksOnSm = 2, kRingBytes = (kUsesWgmma ? 108 : 78) << 10, kMostLineBytes = 128;
  static constexpr int kFewestTokens = kUsesWgmma ? 32 : 64, kMostTokens = kUsesWgmma && !kSumsGroups ? 128 : 64;
  static constexpr int kHeldLogits = 0;
};

constexpr int kNarrowMeanTokens = 6;  // of an expert
constexpr int kRingAlignment = 1024;
constexpr int kRouteThreads = 1024, kTokensOfOneRouter = 64, kGatherThreads = 128;

// A warp takes a token at a time. One block clears the counts by itself.
template <int kHeld>
__global__ void __launch_bounds__(kRouteThreads) route(const __grid_constant__ ExpertsParams p) {
  constexpr int kWarps = kRouteThreads / kWarp;
  ptx::let_next_kernel_start();
  ptx::wait_for_earlier_kernels();
  if (gridDim.x == 1 && threadIdx.x < p.routing.experts) p.counts[threadIdx.x] = 0;
  __syncthreads();
  for (int token = blockIdx.x * kWarps + warp(); token < p.tokens; token += gridDim.x * kWarps) {
    const Pick pick = Picker<kHeld>(p.routing, token).pick();
    if (const int pair = token * p.routing.top_k + lane(); lane() < p.routing.top_k) {
      p.shares[pair] = pick.share;
      p.lists[int64_t(pick.expert) * p.tokens + atomicAdd(p.counts + pick.expert, 1)] = pair;
    }
    __syncwarp();
  }
}

// Tiles of tokens are numbered through all experts. The count stays 0 for a number past the last.
template <int kTileTokens>
__device__ void find_tile(const ExpertsParams& p, int number, Work& work) {
  constexpr int kHeld = 4;
  for (int base = 0; base < p.routing.experts; base += kHeld * kWarp) {
    int counts[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int expert = base + i * kWarp + lane();
      counts[i] = expert < p.routing.experts ? __ldcg(p.counts + expert) : 0;
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      // Read once: an index inside the branch would put `counts` into local memory.
      const int count = counts[i], tiles = ceil_div(count, kTileTokens), end = running_sum(tiles);
      if (const unsigned past = __ballot_sync(kAllLanes, number < end)) {
        const int owner = __ffs(past) - 1, first = (number - __shfl_sync(kAllLanes, end - tiles, owner)) * kTileTokens;
        work.expert = base + i * kWarp + owner;
        work.count = min(__shfl_sync(kAllLanes, count, owner) - first, kTileTokens);
        work.list = p.lists + int64_t(work.expert) * p.tokens + first;
        return;
      }
      number -= __shfl_sync(kAllLanes, end, kWarp - 1);
    }
  }
}

// With the fewest products that hold the tokens.
template <typename Shape, bool kTransposed, int kTokens = Shape::kFewestTokens>
__device__ void run_fitting(const ExpertsParams& p, const Work& work, char* ring, int* pairs, float* shares) {
  if constexpr (kTokens < Shape::kMostTokens) {
    if (work.count > kTokens) {
      return run_fitting<Shape, kTransposed, kTokens + Shape::kFewestTokens>(p, work, ring, pairs, shares);
    }
  }
  Products<Shape, Stage<Shape, kTokens, kTransposed>>(p, work, ring, pairs, shares).run();
}

// The first launch lets the second start only once the picks are settled. So that one fetches its weights early.
template <typename Shape, bool kTransposed>
__global__ void __launch_bounds__(Shape::kWarps* kWarp, Shape::kBlocksOnSm)
    multiply(const __grid_constant__ ExpertsParams p, bool is_output, int row_tiles) {
  __shared__ int pairs[Shape::kMostTokens];
  __shared__ float shares[Shape::kMostTokens];
  extern __shared__ char memory[];
  if (!is_output) ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();
  const int number = blockIdx.x / row_tiles;
  Work work{is_output, 0, int(blockIdx.x % row_tiles)};
  if constexpr (Shape::kHeldLogits == 0) {  // it has no picker, and takes its pairs from the lists
    find_tile<Shape::kMostTokens>(p, number, work);
    if (!work.count) return;
  } else {
    const Pick picks = Picker<Shape::kHeldLogits>(p.routing, number / p.routing.top_k).pick();
    work.expert = __shfl_sync(kAllLanes, picks.expert, number % p.routing.top_k);
    work.lone_share = __shfl_sync(kAllLanes, picks.share, number % p.routing.top_k);
    work.lone_pair = number, work.count = 1;
  }
  run_fitting<Shape, kTransposed>(p, work, memory + (-ptx::shared_address(memory) & (kRingAlignment - 1)), pairs,
                                  shares);
}

__global__ void __launch_bounds__(kGatherThreads) gather(const __grid_constant__ ExpertsParams p) {
  using Piece = RowPiece<true>;
  ptx::let_next_kernel_start();
  const int width = p.output.rows, pieces = width / kPiece;
  const unsigned number = blockIdx.x * kGatherThreads + threadIdx.x, token = number / pieces;
  const int start = number % pieces * kPiece;
  const Element* const parts = static_cast<const Element*>(p.parts) + int64_t(token) * p.routing.top_k * width;
  Element* const out = static_cast<Element*>(p.out) + int64_t(token) * width;
  ptx::wait_for_earlier_kernels();
  if (token >= p.tokens) return;
  Piece sum = p.adds ? Piece::load(out, start, width) : Piece{};
  // Without a shared expert these read a part in vain: behind a branch, they would not overlap with the other loads.
  const auto *shared = static_cast<const Element*>(p.shared), *gates = static_cast<const Element*>(p.shared_gates);
  const uint4 shared_piece =
      __ldcg(reinterpret_cast<const uint4*>((shared ? shared + int64_t(token) * width : parts) + start));
  const Element gate = __ldcg(shared ? gates + token * p.shared_gate_stride : parts);
  constexpr int kAtOnce = 8;
  for (int first = 0; first < p.routing.top_k; first += kAtOnce) {
#pragma unroll
    for (int pick = first; pick < first + kAtOnce; ++pick) {  // with no branch, so that the loads overlap
      const bool exists = pick < p.routing.top_k;
      sum.update(Piece::load(parts + (exists ? pick : first) * width, start, width),
                 [=](float total, float part) { return exists ? total + part : total; });
    }
  }
  const float share = times_sigmoid(1, gate);
  sum.update(Piece::load(reinterpret_cast<const Element*>(&shared_piece), 0, kPiece),
             [=](float total, float part) { return shared ? fmaf(part, share, total) : total; });
  sum.store(out, start, width);
}

template <typename Shape, bool kTransposed>
void launch_tiles(const ExpertsParams& p, bool is_output) {
  const int pairs = p.tokens * p.routing.top_k;
  const int row_tiles = ceil_div((is_output ? p.output : p.input).rows, Shape::kWarps * kWarpRows);
  const int most_tiles = p.lists ? std::min(pairs, p.routing.experts + pairs / Shape::kMostTokens) : pairs;
  const Grid grid{int64_t(most_tiles) * row_tiles, Shape::kWarps * kWarp, Shape::kRingBytes + kRingAlignment,
                  /*shares_sm=*/true};
  launch<multiply<Shape, kTransposed>>(grid, p, is_output, row_tiles);
}

template <bool kTransposed = false>
void launch_products(const ExpertsParams& p, bool is_output) {
  if constexpr (!kQuantized && !kTransposed) {
    if ((is_output ? p.output : p.input).transposed) return launch_products<true>(p, is_output);
  }
  if (!p.lists) {
    with_held(p.routing,
              [&](auto held) { launch_tiles<Lone<kTransposed, decltype(held)::value>, kTransposed>(p, is_output); });
  } else if (p.tokens * p.routing.top_k <= kNarrowMeanTokens * p.routing.experts) {
    launch_tiles<Narrow<kTransposed>, kTransposed>(p, is_output);
  } else {
    launch_tiles<Wide, kTransposed>(p, is_output);
  }
}

void launch_mix(const ExpertsParams& p) {
  const int64_t pairs = int64_t(p.tokens) * p.routing.top_k;
  check_work_count(pairs * std::max(p.input.inputs, p.output.inputs) / kPiece);
  if (p.lists) {
    const int blocks = p.tokens <= kTokensOfOneRouter ? 1 : ceil_div(p.tokens, kRouteThreads / kWarp);
    if (blocks > 1) check(cudaMemsetAsync(p.counts, 0, p.routing.experts * sizeof(int), cudaStream_t(p.stream)));
    const Grid grid{blocks, kRouteThreads, 0, /*shares_sm=*/true};
    with_held(p.routing, [&](auto held) { launch<route<decltype(held)::value>>(grid, p); });
  }
  for (const bool is_output : {false, true}) launch_products(p, is_output);
  const int64_t pieces = int64_t(p.tokens) * p.output.rows / kPiece;
  launch<gather>({ceil_div<int64_t>(pieces, kGatherThreads), kGatherThreads, 0, /*shares_sm=*/true}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ExpertsParams* p) { return run_launcher(ds_ops::launch_mix, *p); }
