// Prefill for Hopper: TMA, wgmma, and warps with one role each.
//
// One block stays on each SM. Its producer warp (hopper_producer.cuh) turns the work into a stream of steps, each a
// tile of keys for kRows queries of one head. Its consumer warpgroups take 64 of those queries each. In a step a
// consumer starts Q K^T for this tile and P V for the one before, then turns this tile's scores into the next P.
// The stream does not pause between blocks of queries: a block's last P V runs beside the next block's first Q K^T.
//
// Shared memory and its three rings are in hopper_plan.cuh. The consumers also take turns at the tensor cores,
// through a named barrier each, so that one's softmax falls beside another's products.
#include <algorithm>
#include <numeric>

#include "attention/hopper_expander.cuh"
#include "attention/hopper_producer.cuh"
#include "attention/sinks.cuh"
#include "attention/softmax.cuh"
#include "ptx/wgmma.cuh"
#include "runtime/counters.cuh"
#include "runtime/tensor_map.cuh"

namespace ds_ops {

class Consumer {
 public:
  __device__ Consumer(const Params& p, Shared& shared, int warp)
      : p_(p), shared_(shared), group_(warp / 4), first_row_(16 * warp) {}

  __device__ void run() {
    Step step = next_step();
    if (step.flags & Step::kStop) return;
    if (group_ == kGroups - 1) pass_turn();
    out_.clear();
    shared_.q_ring.wait_until_full(q_at_);
    wait_for_turn();
    start_scores();
    pass_turn();
    ptx::wait_for_products<0>();
    shape(step);
    weigh();

    step = next_step();
    while (!(step.flags & Step::kStop)) {
      const bool starts_block = step.flags & Step::kStartsBlock;
      if (starts_block) {
        release(shared_.q_ring, q_at_);
        shared_.q_ring.wait_until_full(q_at_);
      }
      wait_for_turn();
      start_scores();
      start_values();
      pass_turn();

      ptx::wait_for_products<1>();
      shape(step);
      step = next_step();  // while P V runs
      finish_values();
      if (starts_block) {
        store_block();
        out_.clear();
        softmax_ = {};
      }
      if (starts_block || !softmax_.try_weigh(scores_, p_.scoring.to_log2, weights_)) {
        weigh();
        if (!starts_block) softmax_.correct(out_);
      }
    }

    if (group_ == 0) wait_for_turn();  // leaves no barrier half arrived
    start_values();
    finish_values();
    store_block();
  }

 private:
  static constexpr int kFirstTurnBarrier = 1;

  __device__ void wait_for_turn() const { ptx::sync(kFirstTurnBarrier + group_, 2 * kGroupThreads); }
  __device__ void pass_turn() const {
    ptx::arrive(kFirstTurnBarrier + (group_ == kGroups - 1 ? 0 : group_ + 1), 2 * kGroupThreads);
  }

  template <int kRingStages>
  __device__ static void release(Ring<kRingStages>& ring, Cursor& at) {
    __syncwarp();
    if (lane() == 0) ring.empty[at.stage].arrive();
    at.advance(kRingStages);
  }

  // Every thread has read the step, so every thread arrives. The other rings are read by the tensor cores alone.
  __device__ void release_keys() {
    shared_.k_ring.empty[k_at_.stage].arrive();
    k_at_.advance(kStages);
  }

  __device__ Step next_step() {
    shared_.k_ring.wait_until_full(k_at_);
    return shared_.steps[k_at_.stage];
  }

  __device__ void start_scores() {
    const ptx::SharedOperand q(shared_.q[q_at_.stage].panels[0][64 * group_], 0), k(&shared_.k[k_at_.stage], 0);
    ptx::pin(scores_.values);
    ptx::begin_products();
#pragma unroll
    for (int channel = 0; channel < kHeadSize; channel += 16) {
      const int panel = channel / kPanelChannels, within = channel % kPanelChannels * sizeof(Element);
      ptx::wgmma<Element>(scores_.values, q.descriptor(panel * Panels<kRows>::kPanelBytes + within),
                          k.descriptor(panel * Panels<kKeys>::kPanelBytes + within), channel > 0);
    }
    ptx::commit_products();
  }

  __device__ void start_values() {
    shared_.v_ring.wait_until_full(v_at_);
    const ptx::SharedOperand v(&shared_.v[v_at_.stage], Panels<kKeys>::kPanelBytes);
    ptx::pin(out_.values);
    ptx::pin(weights_);
    ptx::begin_products();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      ptx::wgmma_transposed<Element>(out_.values, weights_ + key / 4,
                                     v.descriptor(key * kPanelChannels * sizeof(Element)));
    }
    ptx::commit_products();
  }

  __device__ void finish_values() {
    ptx::wait_for_products<0>();
    ptx::pin(out_.values);
    ptx::pin(weights_);
    release(shared_.v_ring, v_at_);
  }

  __device__ void shape(const Step& step) {
    ptx::pin(scores_.values);
    const float key_scale = kFp8Cache ? shared_.key_scales[k_at_.stage] : 1;
    if constexpr (!kHasTerms) release_keys();
    if constexpr (kFp8Cache) scores_.for_each([&](float& score, int, int) { score *= key_scale; });
    const int positions[2] = {step.position + first_row_ + fragment_row(0),
                              step.position + first_row_ + fragment_row(1)};
    shape_scores(p_, scores_, {step.slope, step.slope}, positions);
    if constexpr (kHasTerms) {
      if (step.flags & Step::kAddsTerms) {
        const float* terms = shared_.terms[k_at_.stage] + first_column();
        scores_.for_each([&](float& score, int, int column) { score = with_term(p_, score, terms[column]); });
      }
      release_keys();
    }
    if (step.flags & Step::kOnEdge) {
      hide_outside(scores_,
                   {band(p_, step.keys, positions[0], positions[0]), band(p_, step.keys, positions[1], positions[1])});
    }
  }

  __device__ void weigh() {
    softmax_.weigh(scores_, p_.scoring.to_log2);
    scores_.pack(weights_);
  }

  __device__ void store_block() {
    const float scale = kFp8Cache ? shared_.value_scales[blocks_stored_ % kOutputs] : 1;
    const float sink = shared_.sinks[blocks_stored_ % kOutputs];
    const BlockOutput output = shared_.outputs[blocks_stored_++ % kOutputs];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + fragment_row(half);
      const float of_sink = sink_weight(sink, softmax_.reference[half]);
      store_row(output.first_row + row * p_.out.token, row >= output.skipped_rows, out_, half,
                normaliser(quad_sum(softmax_.lane_sum[half]), output.broken, of_sink) * scale, p_.head_size);
    }
  }

  const Params& p_;
  Shared& shared_;
  const int group_, first_row_;
  Cursor q_at_, k_at_, v_at_;
  unsigned blocks_stored_ = 0;
  OnlineSoftmax<15> softmax_;  // float16 holds weights up to 2^15
  Fragment<kKeys> scores_;
  uint32_t weights_[kKeys / 4];  // the scores of the step before, packed
  Fragment<kHeadSize> out_;
};

__global__ void __launch_bounds__((1 + kGroups) * kGroupThreads, 1)
    prefill_hopper(const __grid_constant__ Params p, const __grid_constant__ Plan plan) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  ptx::let_next_kernel_start();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(plan.q);
    ptx::prefetch_tensor_map(plan.k);
    ptx::prefetch_tensor_map(plan.v);
    shared.q_ring.init(1, 4 * kGroups);
    shared.k_ring.init(kFp8Cache ? kExpanders : 1, kGroups * kGroupThreads);
    shared.v_ring.init(kFp8Cache ? kExpanders : 1, 4 * kGroups);
    shared.v_landed.init(1);
    for (int i = 0; i < kStages && kFp8Cache; ++i) shared.k_coded[i].init(1), shared.v_coded[i].init(kWarp);
    ptx::fence_async_proxy();
  }
  __syncthreads();

  const int own_warp = warp();
  if (own_warp < 4) {
    ptx::give_up_registers<kProducerRegisters>();
    ptx::wait_for_earlier_kernels();
    if (own_warp == 0) Producer(p, plan, shared).run();
    if (kFp8Cache && own_warp) expand_tiles(shared, own_warp - 1);
  } else {
    ptx::take_registers<kConsumerRegisters>();
    ptx::wait_for_earlier_kernels();
    Consumer(p, shared, own_warp - 4).run();
  }
}

template <typename T>
CUtensorMap tensor_map(const Params& p, const Vectors& vectors, int tokens, int heads, int rows, int box_tokens) {
  // An axis of size 1 has stride 0 here, and TMA wants a positive one.
  const auto bytes = [](int64_t stride) { return std::max<cuuint64_t>(stride * sizeof(T), 16); };
  const cuuint64_t sizes[4] = {p.head_size * sizeof(T) / 2, cuuint64_t(tokens), cuuint64_t(heads), cuuint64_t(rows)};
  const cuuint64_t strides[3] = {bytes(vectors.token), bytes(vectors.head), bytes(vectors.batch)};
  return encode_tensor_map<4>(vectors.data, sizes, strides, {kPanelChannels, cuuint32_t(box_tokens), 1, 1},
                              CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

// The heads whose K and V fit a third of L2, which is in two halves that may each hold a copy. Sections are made
// equal, since a small last one would start its long blocks too late.
int section_heads(const Params& p) {
  const int64_t room = 16 << 20;
  const int64_t fitting = std::max<int64_t>(room / (2 * sizeof(Stored) * p.capacity * p.head_size), 1);
  const int64_t kv_heads = int64_t(batch_rows(p)) * p.kv_heads;
  return ceil_div(kv_heads, ceil_div(kv_heads, fitting)) * p.group;
}

void launch_prefill(const Params& p) {
  const int64_t blocks = int64_t(batch_rows(p)) * p.heads * query_blocks<kRows>(p);
  check_work_count(blocks);
  const int pages = kPaged ? p.pages.count : kRagged ? p.batch : batch_rows(p);
  const int page_size = kPaged ? p.pages.size : p.capacity;
  const int box_keys = kPaged ? std::gcd(page_size, kKeys) : kKeys;
  const auto expanded = [&](bool values) {
    if (!kFp8Cache || !p.scratch) return CUtensorMap{};
    return tensor_map<Element>(p, expanded_tokens(p, values), p.queries, p.kv_heads, batch_rows(p), kKeys);
  };
  const Plan plan = {tensor_map<Element>(p, p.q, p.queries, p.heads, batch_rows(p), kRows),
                     tensor_map<Stored>(p, p.k, page_size, p.kv_heads, pages, box_keys),
                     tensor_map<Stored>(p, p.v, page_size, p.kv_heads, pages, box_keys),
                     {expanded(false), expanded(true)},
                     query_blocks<kRows>(p),
                     batch_rows(p) * p.heads,
                     section_heads(p),
                     box_keys,
                     CounterPool::counters_for(p)};
  const int64_t multiprocessors = device_attribute<cudaDevAttrMultiProcessorCount>(p.device);
  launch<prefill_hopper>({std::min(blocks, multiprocessors), (1 + kGroups) * kGroupThreads, sizeof(Shared)}, p, plan);
}

static_assert(sizeof(Shared) <= 227 * 1024);

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) { return run_launcher(ds_ops::launch_prefill, *p); }
