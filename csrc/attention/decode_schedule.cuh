// Divides a decode step among the teams, on the device, since only the device knows the lengths.
//
// An item is one KV head of one sequence, with up to kRows of its query rows. The key tiles of all items are laid end
// to end, and each team takes an equal run of them. So a ragged batch is as balanced as an even one, and a large
// cache costs nothing extra. The part of an item that falls to one team is a segment.
//
// An item's tiles count back from its last key, so the first of them holds all the new tokens.
//
// Of a ragged batch only the steps count, and a sequence's number here is its place in their list. Each has as many
// items as the longest step would: a group's rows fill one tile, or else a step is one token.
#pragma once

#include "attention/decode_plan.cuh"
#include "runtime/warp.cuh"

namespace ds_ops {

// Merging an item's segments takes about as long as this many tiles.
constexpr int kMergeTiles = 3;
// Even the shortest item takes as long as this many. Counted as one, a graph's dummy rows would hold up their teams.
constexpr int kFewestTiles = kTeams > 1 ? 4 : 2;
// One team merges this many segments in one round of loads.
constexpr int kMergeWidth = kSlices > 1 ? 6 : 16;

// A short call's time goes to chains of instructions, and an integer division is a long one. For a small dividend the
// half keeps the float quotient further from a whole number than its error.
constexpr int kSmallDividends = 1 << 20;  // DECODE_ROW_LIMIT in ds_ops/ops/attention_kernels.py

__device__ inline int small_quotient(int dividend, int divisor) {
  return __float2int_rz((dividend + 0.5f) * ptx::reciprocal(divisor));
}

__device__ inline int quotient(unsigned dividend, unsigned divisor) { return dividend / divisor; }

struct QueryRow {
  int head, query;  // the head counts within its group
};

struct Segment {
  Sequence sequence;
  int first_head;       // of the KV head's group
  int first_row, rows;  // among the group's query rows, which are ordered by token, then by head
  KeyRange keys;        // it has a tile even when this is empty
  int new_tokens;       // how many of the last of those keys this call appends
  HeadVectors q, out;   // of the first head
  HeadVectors new_k, new_v;
  CachedHead k, v;

  int first_team;    // the item's segments fall to this team and the next ones
  int parts;         // how many segments the item has
  bool starts_late;  // the item is not the first in first_team's run

  __device__ QueryRow query_row(const Params& p, int row) const {
    const int query = small_quotient(first_row + row, p.group);
    return {first_row + row - query * p.group, query};
  }

  __device__ Element* query_vector(const Params& p, int row) const {
    const QueryRow at = query_row(p, row);
    return q[at.query] + at.head * p.q.head;
  }

  // Each token's key, and then its value.
  __device__ Element* new_vector(int number) const { return number % 2 ? new_v[number / 2] : new_k[number / 2]; }

  __device__ Element* out_vector(const Params& p, int row) const {
    const QueryRow at = query_row(p, row);
    return out[at.query] + at.head * p.out.head;
  }
};

// Every warp keeps its own copy, and the whole block calls start() and is_outdated() together.
class Schedule {
 public:
  __host__ __device__ static int most_tokens(const Params& p) { return kRagged ? p.partition.step_tokens : p.queries; }
  __host__ __device__ static int row_groups(const Params& p) { return ceil_div(p.group * most_tokens(p), kRows); }

  __device__ Schedule(const Params& p, Sequences& shared)
      : p_(p), shared_(shared), items_(p.kv_heads * row_groups(p)) {}

  // Reads the lengths, and finds this team's run. There must be a sequence.
  __device__ void start() {
    if constexpr (kRagged) steps_ = p_.partition.counts->steps;
    for_own_sequences([&](int batch) {
      if constexpr (kRagged) {
        shared_.steps[batch] = p_.partition.steps[batch];
      } else {
        shared_.lengths[batch] = stored_keys(p_, batch);
      }
    });
    __syncthreads();
    int total = 0, longest = 0;
    if constexpr (kSlices > 1) fewest_tiles_ = kFewestTiles;
#pragma unroll 1
    for (int batch = lane(); batch < sequences(); batch += kWarp) {
      const int count = tiles(sequence(batch));
      total += count;
      longest = max(longest, count);
    }
    total = __reduce_add_sync(kAllLanes, total) * items_;
    longest = __reduce_max_sync(kAllLanes, longest);
    const bool are_equal = total == longest * items_ * sequences();
    run_ = run_length(total, longest, are_equal);
    if (kSlices > 1 && are_equal && run_ < longest) total = align_runs(longest, total);
    next_ = own_team() * run_;
    end_ = min(next_ + run_, total);
    batch_ = sequence_start_ = 0;
    if (has_next() && sequences() > 1) find_first_sequence();
  }

  // Whether a length has changed since start(). For batches of up to kRememberedLengths that are not ragged.
  __device__ bool is_outdated() const {
    bool differs = false;
    for_own_sequences([&](int batch) { differs |= shared_.lengths[batch] != stored_keys(p_, batch); });
    return __syncthreads_or(differs);
  }

  __device__ bool has_next() const { return next_ < end_; }

  __device__ Segment next() {
    Segment segment;
    segment.sequence = sequence(batch_);
    const int batch = segment.sequence.batch, first_query = segment.sequence.first_query;
    const int count = tiles(segment.sequence), item = quotient(next_ - sequence_start_, count);
    const int item_start = sequence_start_ + item * count, tile = next_ - item_start;
    const int taken = min(count - tile, end_ - next_), kv_head = small_quotient(item, row_groups(p_));

    segment.first_head = kv_head * p_.group;
    segment.first_row = (item - kv_head * row_groups(p_)) * kRows;
    segment.rows = min(p_.group * segment.sequence.queries - segment.first_row, kRows);
    const KeyRange all = keys_of(segment.sequence);
    segment.keys.end = all.end - tile * kKeys;
    segment.keys.begin = max(segment.keys.end - taken * kKeys, all.begin);
    segment.new_tokens = tile == 0 && !segment.sequence.broken && p_.new_k.data ? segment.sequence.queries : 0;
    segment.q = HeadVectors(p_.q, batch, segment.first_head).from(first_query);
    segment.out = HeadVectors(p_.out, batch, segment.first_head).from(first_query);
    segment.k = {cached_keys(p_), batch, kv_head};
    segment.v = {cached_values(p_), batch, kv_head};
    segment.new_k = HeadVectors(p_.new_k, batch, kv_head).from(first_query);
    segment.new_v = HeadVectors(p_.new_v, batch, kv_head).from(first_query);
    segment.first_team = quotient(item_start, run_);
    segment.parts = quotient(item_start + count - 1, run_) - segment.first_team + 1;
    segment.starts_late = item_start != segment.first_team * run_;

    next_ += taken;
    if (next_ == sequence_start_ + count * items_) {
      sequence_start_ = next_;
      ++batch_;
    }
    return segment;
  }

 private:
  // An equal share, made longer where that spares a merge, or its second round, for less than the merge would cost.
  // An eighth of the teams may idle for that, since the rest still draw all that the memory gives. Only items that
  // are equal can all end where runs do.
  __device__ static int run_length(int total, int longest, bool are_equal) {
    const int share = quotient(total + kTeams * gridDim.x - 1, kTeams * gridDim.x);
    const int whole_items = quotient(share + longest - 1, longest) * longest;
    if (are_equal && whole_items <= share + share / 8 + kMergeTiles) return whole_items;
    const int one_round = ceil_div<unsigned>(longest, kMergeWidth);
    return one_round <= share + kMergeTiles ? max(share, one_round) : share;
  }

  // A wide head's partial results are large. So equal items are cut into a few equal parts, one for each team, as long
  // as that leaves no more than a quarter of the teams idle. Returns the tiles, with those that fill the items up.
  __device__ int align_runs(int longest, int total) {
    const int count = items_ * sequences(), parts = quotient(gridDim.x, count);
    if (parts < 2 || parts > kMergeWidth || 4 * parts * count < 3 * gridDim.x) return total;
    run_ = quotient(longest + parts - 1, parts);
    fewest_tiles_ = quotient(longest + run_ - 1, run_) * run_;
    return fewest_tiles_ * count;
  }

  __device__ int sequences() const { return kRagged ? steps_ : p_.batch; }

  // Those that this thread puts in shared memory.
  template <typename Visitor>
  __device__ void for_own_sequences(Visitor visit) const {
#pragma unroll 1
    for (int batch = threadIdx.x; batch < min(sequences(), kRememberedLengths); batch += kThreads) {
      visit(batch);
      if (kRememberedLengths == kThreads) break;  // a loop would cost the largest variants a spill
    }
  }

  __device__ Sequence sequence(int batch) const {
    if constexpr (kRagged)
      return listed_sequence(batch < kRememberedLengths ? shared_.steps[batch] : p_.partition.steps[batch]);
    return batched_sequence(p_, batch, batch < kRememberedLengths ? shared_.lengths[batch] : stored_keys(p_, batch));
  }

  __device__ KeyRange keys_of(const Sequence& sequence) const {
    return band(p_, sequence.keys, sequence.position(0), sequence.position(sequence.queries - 1));
  }

  __device__ int tiles(const Sequence& sequence) const {
    const KeyRange keys = keys_of(sequence);
    return max(int(ceil_div<unsigned>(max(keys.end - keys.begin, 1), kKeys)),
               kSlices > 1 ? fewest_tiles_ : kFewestTiles);
  }

  __device__ void find_first_sequence() {
    for (int base = 0, passed = 0;; base += kWarp) {
      const int own = base + lane() < sequences() ? tiles(sequence(base + lane())) * items_ : 0;
      const int end = running_sum(own) + passed;
      if (const unsigned reaching = __ballot_sync(kAllLanes, end > next_)) {
        const int found = __ffs(reaching) - 1;
        batch_ = base + found;
        sequence_start_ = __shfl_sync(kAllLanes, end - own, found);
        return;
      }
      passed = __shfl_sync(kAllLanes, end, kWarp - 1);
    }
  }

  const Params& p_;
  Sequences& shared_;
  const int items_;             // of one sequence
  int steps_;                   // of a ragged batch
  int fewest_tiles_;            // of a wide head's item
  int run_, next_, end_;        // in tiles
  int batch_, sequence_start_;  // the sequence that holds tile next_, and its first tile
};

}  // namespace ds_ops
