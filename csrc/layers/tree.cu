// Plants, grows and accepts a round's tree of tokens, as ds_ops/ops/trees.py describes. A block takes a sequence. It is
// one warp, except where it searches the sequence's history.
#include "choice_params.h"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"
#include "runtime/warp.cuh"

namespace ds_ops {

constexpr int kSearchThreads = 1024;

__device__ uint64_t largest_in_warp(uint64_t value) {
  return across_warp(value, [](uint64_t a, uint64_t b) { return max(a, b); });
}

// The block's own sequence. It is made once the earlier kernels have ended.
struct Own {
  __device__ explicit Own(const TreeStageParams& p)
      : row(blockIdx.x),
        length(p.progress.lengths[row]),
        is_finished(p.progress.finished[row]),
        pad_token(p.progress.choice(row).pad_token),
        tokens(p.tree.tokens + row * (p.tree.nodes + 1) + 1),
        positions(p.tree.positions + row * (p.tree.nodes + 1) + 1),
        ancestors(reinterpret_cast<uint64_t*>(p.tree.ancestors) + row * p.tree.nodes),
        chances(p.tree.chances + row * p.tree.nodes),
        offers(p.tree.offers + row * p.tree.nodes * kMostOffers),
        offer_chances(p.tree.offer_chances + row * p.tree.nodes * kMostOffers),
        history(p.tree.history + int64_t(row) * p.tree.history_length) {}

  const int row, length;
  const bool is_finished;
  const int64_t pad_token;
  int64_t *const tokens, *const positions;  // from the root on
  uint64_t* const ancestors;
  float* const chances;
  const int* const offers;
  float* const offer_chances;
  int* const history;
};

__device__ void follow_earlier_kernels() {
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();
}

// The slot at which the longest, and among those the latest, earlier run of the last tokens ends.
__device__ int search(const Own& own, int longest_match) {
  __shared__ uint64_t of_warps[kSearchThreads / kWarp];
  uint64_t best = 0;
  for (int end = own.length - 1 - threadIdx.x; end >= 0 && best >> 32 < longest_match; end -= kSearchThreads) {
    int run = 0;
    while (run < min(longest_match, end + 1) && own.history[end - run] == own.history[own.length - run]) ++run;
    best = max(best, uint64_t(run) << 32 | end);
  }
  best = largest_in_warp(best);
  if (lane() == 0) of_warps[threadIdx.x / kWarp] = best;
  __syncthreads();
  return uint32_t(largest_in_warp(of_warps[lane()]));
}

__global__ void __launch_bounds__(kSearchThreads) plant(const __grid_constant__ TreeStageParams p) {
  follow_earlier_kernels();
  const Own own(p);
  const int match = p.size > 1 ? search(own, p.longest_match) : 0;
  const bool is_dummy = p.tree.final_lengths[own.row] < 0;
  for (int node = int(threadIdx.x) - 1; node < p.tree.nodes; node += blockDim.x) {
    p.tree.slots[(node + 1) * p.progress.batch + own.row] = is_dummy ? -1 : own.length + node;
    if (node >= p.size) continue;
    // Where the run reaches the present, it repeats.
    const int slot = node > 0 ? match + 1 + (node - 1) % (own.length - match) : own.length + node;
    own.tokens[node] = node > 0 && own.is_finished ? p.progress.known(own.pad_token) : own.history[slot];
    own.positions[node] = p.progress.positions[own.row] + node;
    if (node >= 0) own.ancestors[node] = (uint64_t(2) << node) - 1, own.chances[node] = 1;
  }
}

__global__ void __launch_bounds__(kWarp) grow(const __grid_constant__ TreeStageParams p) {
  __shared__ float chances[kMostNodes * kMostOffers];  // negative once taken
  __shared__ int taken[kMostNodes];
  follow_earlier_kernels();
  const Own own(p);
  const int offers = p.size * kMostOffers;
  for (int i = lane(); i < offers; i += kWarp) chances[i] = i % kMostOffers < p.offer_count ? own.offer_chances[i] : -1;
  // A lane reads and writes only the chances that it has loaded.
  for (int count = 0, offer = p.trunk * kMostOffers; count < p.added; ++count) {
    if (count) {
      uint64_t best = 0;
      for (int i = lane(); i < offers; i += kWarp) {
        if (chances[i] >= 0) best = max(best, uint64_t(__float_as_uint(chances[i])) << 32 | ~uint32_t(i));
      }
      best = largest_in_warp(best);
      offer = best ? ~uint32_t(best) : offer;
    }
    if (offer % kWarp == lane()) {
      own.chances[p.size + count] = fmaxf(chances[offer], 0);
      own.offer_chances[offer] = chances[offer] = -1, taken[count] = offer;
    }
  }
  __syncwarp();
  for (int count = lane(); count < p.added; count += kWarp) {
    const int node = p.size + count, parent = taken[count] / kMostOffers;
    own.tokens[node] = max(own.offers[taken[count]], 0);
    own.positions[node] = own.positions[parent] + 1;
    own.ancestors[node] = own.ancestors[parent] | uint64_t(1) << node;
  }
}

// The last node of the longest branch that the target agrees with, which gains no more than `room` tokens.
__device__ int deepest_right(const TreeStageParams& p, const Own& own, int room) {
  uint64_t wrong = 0, best = 0;
  for (int base = 0; base < p.size; base += kWarp) {
    bool is_wrong = false;
    const int node = base + lane();
    const uint64_t ancestors = node < p.size ? own.ancestors[node] : 0;
    if (0 < node && node < p.size) {
      const int parent = 63 - __clzll(ancestors ^ uint64_t(1) << node), follower = own.offers[parent * kMostOffers];
      // The choices after an end token were made as if it were none.
      is_wrong = own.tokens[node] != follower || __popcll(ancestors) > room ||
                 (!own.is_finished && p.progress.marks_of(own.row)[follower] & kEnds);
    }
    wrong |= uint64_t(__ballot_sync(kAllLanes, is_wrong)) << base;
    if (!(ancestors & wrong)) best = max(best, uint64_t(__popcll(ancestors)) << 32 | ~uint32_t(node));
  }
  return ~uint32_t(largest_in_warp(best));
}

__global__ void __launch_bounds__(kWarp) accept(const __grid_constant__ TreeStageParams p) {
  follow_earlier_kernels();
  const ProgressParams& progress = p.progress;
  const TreeParams& tree = p.tree;
  const Own own(p);
  const int round = tree.rounds[own.row], room = tree.final_lengths[own.row] - own.length;
  const int last = deepest_right(p, own, room);
  const uint64_t branch = own.ancestors[last];
  const bool is_void = room > 0 && p.size > 1 && own.offers[last * kMostOffers] < 0;
  const int gain = room > 0 && !is_void ? __popcll(branch) : 0;
  int64_t* const path = tree.path + own.row * tree.depths;
  int64_t* const log = tree.log + (round % tree.log_length * progress.batch + own.row) * (1 + tree.depths);
  __syncwarp();
  for (int depth = gain + lane(); depth < tree.depths; depth += kWarp) path[depth] = gain ? last : 0;
  for (int node = lane(); node <= last && gain; node += kWarp) {
    if (!(branch >> node & 1)) continue;
    const int depth = __popcll(own.ancestors[node]) - 1, follower = own.offers[node * kMostOffers];
    const int token = progress.known(follower);
    uint8_t& mark = progress.marks_of(own.row)[token];
    path[depth] = node;
    log[1 + depth] = own.is_finished ? own.pad_token : follower;
    own.history[own.length + 1 + depth] = token;
    if (node == last) progress.tokens[own.row] = token, progress.finished[own.row] = own.is_finished || mark & kEnds;
    mark |= kSeen;
  }
  if (lane() == 0) {
    log[0] = is_void ? -1 : gain;
    tree.rounds[own.row] = round + 1;
    progress.lengths[own.row] = own.length + gain;
    progress.positions[own.row] += gain;
  }
}

void launch_stage(const TreeStageParams& p) {
  const int batch = p.progress.batch;
  if (p.stage == TreeStage::kPlant)
    launch<plant>({batch, p.size > 1 ? kSearchThreads : kWarp, 0, /*shares_sm=*/true}, p);
  if (p.stage == TreeStage::kGrow) launch<grow>({batch, kWarp, 0, /*shares_sm=*/true}, p);
  if (p.stage == TreeStage::kAccept) launch<accept>({batch, kWarp, 0, /*shares_sm=*/true}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::TreeStageParams* p) {
  return run_launcher(ds_ops::launch_stage, *p);
}
