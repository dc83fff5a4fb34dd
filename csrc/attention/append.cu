// The step before a prefill: rotates Q into `out`, where the prefill then works in place, and appends rotated K and
// plain V to the cache. For an FP8 cache it rounds them.
//
// In a ragged batch it serves the chunks alone, since the decode kernel does the same for the steps.
//
// A thread takes eight channels of one token through kHeadsAtOnce heads, and computes their sines once.
#include "attention/cache.cuh"
#include "attention/fp8.cuh"
#include "attention/rotary.cuh"
#include "ptx/sync.cuh"
#include "runtime/launch.cuh"

namespace ds_ops {

constexpr int kThreads = 256;
constexpr int kHeadsAtOnce = 4;

struct alignas(16) Octet {
  Element channels[8];
};

__device__ inline Octet& octet_at(void* address) { return *reinterpret_cast<Octet*>(address); }

// Eight channels, and the channel that each is paired with.
struct PairedOctet {
  Octet own, partners;
};

__device__ inline int pair_of(const Rotary& rotary, int channel) {
  return rotary.interleaved ? channel / 2 : channel < rotary.pairs ? channel : channel - rotary.pairs;
}

__device__ inline bool is_first(const Rotary& rotary, int channel) {
  return channel == first_channel(rotary, pair_of(rotary, channel));
}

__device__ inline int partner_of(const Rotary& rotary, int channel) {
  return channel + (is_first(rotary, channel) ? 1 : -1) * partner_distance(rotary);
}

// With kInOctets, an octet's partners are an octet too. That is the usual case, and takes half the instructions.
template <bool kInOctets>
__device__ PairedOctet load_paired(const Rotary& rotary, Element* vector, int first) {
  PairedOctet octet{octet_at(vector + first), {}};
  if (first >= 2 * rotary.pairs) return octet;
  if constexpr (kInOctets) {
    octet.partners = octet_at(vector + partner_of(rotary, first));
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (first + i < 2 * rotary.pairs) octet.partners.channels[i] = vector[partner_of(rotary, first + i)];
    }
  }
  return octet;
}

// The turns of channels first to first + 7 for one token.
template <bool kInOctets>
class OctetTurn {
 public:
  __device__ OctetTurn(const Rotary& rotary, const Sequence& sequence, int query, int first)
      : rotary_(rotary), first_(first), turned_(2 * rotary.pairs - first) {
    if (turned_ <= 0) return;
    float position = sequence.position(query);
    const float* inv_freq = rotary.inv_freq;
    if (rotary.positions.data) position = *entry(rotary.positions, sequence.batch, sequence.first_query + query);
    if (rotary.angles.data) position = 1, inv_freq = entry(rotary.angles, sequence.batch, query);
    float frequencies[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int pair = kInOctets ? pair_of(rotary, first) + i : pair_of(rotary, first + i);
      frequencies[i] = kInOctets || i < turned_ ? inv_freq[pair] : 0;
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) turns_[i] = Turn(position, frequencies[i], rotary.scale);
  }

  __device__ Octet operator()(const PairedOctet& octet) const {
    Octet result = octet.own;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int lead = kInOctets ? 0 : i;
      if (lead >= turned_) break;
      result.channels[i] =
          turns_[i](octet.own.channels[i], octet.partners.channels[i], is_first(rotary_, first_ + lead));
    }
    return result;
  }

 private:
  const Rotary& rotary_;
  const int first_, turned_;  // turned_ of the eight channels rotate
  Turn turns_[8];
};

// Groups of Q's heads come first, then K's, then V's.
struct HeadGroups {
  int of_q, of_k;

  __host__ __device__ explicit HeadGroups(const Params& p)
      : of_q(p.rotary.pairs ? ceil_div(p.heads, kHeadsAtOnce) : 0),
        of_k(p.new_k.data ? ceil_div(p.kv_heads, kHeadsAtOnce) : 0) {}

  __host__ __device__ int threads_per_token(const Params& p) const { return (of_q + 2 * of_k) * (p.head_size / 8); }
};

template <bool kInOctets>
__global__ void __launch_bounds__(kThreads) append(const __grid_constant__ Params p) {
  const HeadGroups groups(p);
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t token = thread / groups.threads_per_token(p);
  const int within_token = thread - token * groups.threads_per_token(p);
  int batch = token / p.queries, query = token % p.queries;
  const int group = within_token / (p.head_size / 8), channel = within_token % (p.head_size / 8) * 8;
  ptx::wait_for_earlier_kernels();
  if (kRagged ? token >= p.partition.counts->chunk_tokens : batch >= p.batch) return;

  Sequence sequence;
  if constexpr (kRagged) {
    const auto start_of = [](int tokens_before, int) { return tokens_before; };
    const Partition::Entry chunk = p.partition.chunks[find_chunk(p, token, start_of)];
    sequence = listed_sequence(chunk), batch = chunk.batch, query = token - chunk.tokens_before;
  } else {
    sequence = batched_sequence(p, batch, stored_keys(p, batch));
  }
  const int row = sequence.first_query + query;
  const bool is_q = group < groups.of_q, is_v = group >= groups.of_q + groups.of_k;
  const int slot = sequence.position(query), page = page_of(p, batch, slot, !is_q && !sequence.broken);
  if (!is_q && (sequence.broken || !is_page(p, page))) return;
  const Vectors& source = is_q ? p.q : is_v ? p.new_v : p.new_k;
  const Vectors target = is_q ? p.out : cached(p, is_v);
  const int first_head = (group - (is_q ? 0 : groups.of_q) - (is_v ? groups.of_k : 0)) * kHeadsAtOnce;
  const int heads = (is_q ? p.heads : p.kv_heads) - first_head;
  Rotary rotary = p.rotary;
  if (is_v) rotary.pairs = 0;
  if (kInOctets) rotary.interleaved = false;

  PairedOctet octets[kHeadsAtOnce];
#pragma unroll
  for (int i = 0; i < kHeadsAtOnce; ++i) {
    if (i < heads) octets[i] = load_paired<kInOctets>(rotary, HeadVectors(source, batch, first_head + i)[row], channel);
  }
  const OctetTurn<kInOctets> turn(rotary, sequence, query, channel);
#pragma unroll
  for (int i = 0; i < kHeadsAtOnce; ++i) {
    if (i >= heads) break;
    const Octet turned = turn(octets[i]);
    void* place = CachedHead(target, batch, first_head + i).at(p, page, slot) + channel;
    if (is_q) place = HeadVectors(target, batch, first_head + i)[row] + channel;
    if (kFp8Cache && !is_q) {
      const uint2 codes = to_codes(turned.channels, *cache_scale(p, is_v, first_head + i));
      *static_cast<uint2*>(place) = codes;
      if (kIsFloat32 || !p.scratch) continue;
      place = HeadVectors(expanded_tokens(p, is_v), batch, first_head + i)[row] + channel;
      *static_cast<uint4*>(place) = elements_of_codes(codes);
    } else {
      octet_at(place) = turned;
    }
  }
}

void launch_append(const Params& p) {
  const int64_t threads = int64_t(batch_rows(p)) * p.queries * HeadGroups(p).threads_per_token(p);
  const Grid grid{ceil_div<int64_t>(threads, kThreads), kThreads};
  p.rotary.interleaved || p.rotary.pairs % 8 ? launch<append<false>>(grid, p) : launch<append<true>>(grid, p);
}

}  // namespace ds_ops

DS_OPS_EXPORT const char* ds_ops_launch(const ds_ops::Params* p) { return run_launcher(ds_ops::launch_append, *p); }
