// Chooses each sequence's next token, and moves the sequence on by it. A cluster takes a sequence.
#include "layers/chooser.cuh"

namespace ds_ops {

__device__ void advance(const ProgressParams& p, int row, int length, int token) {
  const bool was_finished = p.finished[row];
  const int64_t next = was_finished ? int64_t(p.choice(row).pad_token) : token;
  p.log[(length + 1) % p.log_length * p.batch + row] = next;
  p.lengths[row] = length + 1;
  p.positions[row] += 1;
  p.tokens[row] = p.known(next);
  uint8_t& mark = p.marks_of(row)[p.known(next)];
  p.finished[row] = was_finished || mark & kEnds;
  mark |= kSeen;
}

template <bool kIsPart>
__global__ void __launch_bounds__(kThreads, kIsPart ? 1 : kBlocksOnSm)
    choose(const __grid_constant__ ChooseParams p, int blocks, int quads) {
  __shared__ Team::Shared shared;
  Team team(shared, blocks);
  ptx::wait_for_earlier_kernels();
  const int sequence = blockIdx.x / blocks;
  const Row row{static_cast<const Element*>(p.logits) + int64_t(sequence) * p.outputs, p.outputs, p.vocabulary,
                sequence, p.progress.lengths[sequence]};
  Chooser<kIsPart> chooser(p.progress, row, team, blocks, own_scores(p, quads));
  const int token = chooser.choose();
  if (chooser.is_leader()) advance(p.progress, sequence, row.length, token);
}

void launch_choose(const ChooseParams& p) {
  p.vocabulary ? launch_for_rows<choose<true>>(p, p.progress.batch)
               : launch_for_rows<choose<false>>(p, p.progress.batch);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::ChooseParams* p) {
  return run_launcher(ds_ops::launch_choose, *p);
}
