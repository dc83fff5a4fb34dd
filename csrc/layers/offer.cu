// Finds the tokens that may follow some nodes of each sequence's tree. A cluster takes a node, and chooses as a
// sequence would that had got there.
#include "layers/chooser.cuh"

namespace ds_ops {

template <bool kIsPart, bool kRanks>
__global__ void __launch_bounds__(kThreads, kIsPart || kRanks ? 1 : kBlocksOnSm)
    offer(const __grid_constant__ OfferParams p, int blocks, int quads) {
  __shared__ Team::Shared shared;
  __shared__ int branch[kMostNodes];
  Team team(shared, blocks);
  ptx::wait_for_earlier_kernels();
  ptx::let_next_kernel_start();
  const ProgressParams& progress = p.progress;
  const TreeParams& tree = p.tree;
  const int number = blockIdx.x / blocks, sequence = number / p.node_count;
  const int node = sequence * tree.nodes + p.first_node + number % p.node_count;
  const uint64_t ancestors = tree.ancestors[node];
  const int depth = __popcll(ancestors) - 1;
  const bool is_penalised = progress.choice(sequence).penalty != 1;
  if (is_penalised) {
    if (threadIdx.x < kMostNodes && ancestors >> threadIdx.x & 1) {
      branch[__popcll(ancestors >> threadIdx.x) - 1] = tree.tokens[sequence * (tree.nodes + 1) + 1 + threadIdx.x];
    }
    __syncthreads();
  }
  const Row row{static_cast<const Element*>(p.logits) + int64_t(number) * p.outputs,
                p.outputs,
                p.vocabulary,
                sequence,
                progress.lengths[sequence] + depth,
                branch,
                is_penalised ? depth : 0};
  Chooser<kIsPart> chooser(progress, row, team, blocks, own_scores(p, quads));
  const auto write = [&](int place, int token, float chance) {
    if (!chooser.is_leader()) return;
    tree.offers[node * kMostOffers + place] =
        progress.finished[sequence] ? progress.known(progress.choice(sequence).pad_token) : token;
    tree.offer_chances[node * kMostOffers + place] = tree.chances[node] * chance;
  };
  kRanks ? chooser.rank(p.offer_count, write) : write(0, chooser.choose(p.node_count > 1), 1);
}

template <bool kRanks>
void launch_ranking(const OfferParams& p) {
  const int64_t rows = int64_t(p.progress.batch) * p.node_count;
  p.vocabulary ? launch_for_rows<offer<true, kRanks>>(p, rows) : launch_for_rows<offer<false, kRanks>>(p, rows);
}

void launch_offer(const OfferParams& p) { p.offer_count > 1 ? launch_ranking<true>(p) : launch_ranking<false>(p); }

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::OfferParams* p) { return run_launcher(ds_ops::launch_offer, *p); }
