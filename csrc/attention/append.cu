// The step before a prefill: rotates Q into `out`, where the prefill then works in place, and appends rotated K and
// plain V to the cache.
//
// A thread takes eight channels of one token through kHeadsAtOnce heads, and computes their sines once.
#include "attention/rotary.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kThreads = 256;
constexpr int kHeadsAtOnce = 4;

// Groups of Q's heads come first, then K's, then V's.
struct HeadGroups {
  int of_q, of_k;

  __host__ __device__ explicit HeadGroups(const Params& p)
      : of_q(p.rotary.pairs ? ceil_div(p.heads, kHeadsAtOnce) : 0),
        of_k(p.new_k.data ? ceil_div(p.kv_heads, kHeadsAtOnce) : 0) {}

  __host__ __device__ int threads_per_token(const Params& p) const { return (of_q + 2 * of_k) * (p.head_size / 8); }
};

__global__ void __launch_bounds__(kThreads) append(const __grid_constant__ Params p) {
  const HeadGroups groups(p);
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t token = thread / groups.threads_per_token(p);
  const int within_token = thread - token * groups.threads_per_token(p);
  const int batch = token / p.queries, query = token % p.queries;
  const int group = within_token / (p.head_size / 8), channel = within_token % (p.head_size / 8) * 8;
  ptx::wait_for_earlier_kernels();
  if (batch >= p.batch) return;

  const Sequence sequence = batched_sequence(p, batch, stored_keys(p, batch));
  const bool is_q = group < groups.of_q, is_v = group >= groups.of_q + groups.of_k;
  if (sequence.broken && !is_q) return;
  const Vectors& source = is_q ? p.q : is_v ? p.new_v : p.new_k;
  const Vectors& target = is_q ? p.out : is_v ? p.v : p.k;
  const int first_head = (group - (is_q ? 0 : groups.of_q) - (is_v ? groups.of_k : 0)) * kHeadsAtOnce;
  const int heads = (is_q ? p.heads : p.kv_heads) - first_head;
  Rotary rotary = p.rotary;
  if (is_v) rotary.pairs = 0;

  PairedOctet octets[kHeadsAtOnce];
#pragma unroll
  for (int i = 0; i < kHeadsAtOnce; ++i) {
    if (i < heads) octets[i] = load_paired(rotary, HeadVectors(source, batch, first_head + i)[query], channel);
  }
  const OctetTurn turn(rotary, sequence, query, channel);
  const int slot = is_q ? query : sequence.position(query);
#pragma unroll
  for (int i = 0; i < kHeadsAtOnce; ++i) {
    if (i < heads) octet_at(HeadVectors(target, batch, first_head + i)[slot] + channel) = turn(octets[i]);
  }
}

void launch_append(const Params& p) {
  const int64_t threads = int64_t(p.batch) * p.queries * HeadGroups(p).threads_per_token(p);
  launch<append>({ceil_div<int64_t>(threads, kThreads), kThreads}, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) { return run_launcher(ds_ops::launch_append, *p); }
