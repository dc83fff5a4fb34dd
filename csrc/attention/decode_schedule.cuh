// Divides a decode step among the blocks, on the device, since only the device knows the lengths.
//
// An item is one KV head of one sequence, with up to kRows of its query rows. The key tiles of all items are laid end
// to end, and each block takes an equal run of them. So a ragged batch is as balanced as an even one, and a large
// cache costs nothing extra. The part of an item that falls to one block is a segment.
#pragma once

#include "attention/mask.cuh"

namespace ds_ops {

#ifndef TUNE_MERGE_TILES
#define TUNE_MERGE_TILES 3
#endif
#ifndef TUNE_IDLE
#define TUNE_IDLE 8
#endif
// Merging an item's segments takes about as long as this many tiles.
constexpr int kMergeTiles = TUNE_MERGE_TILES;
// One block merges this many segments in one round of loads.
constexpr int kMergeWidth = 16;

struct QueryRow {
  int head, query;
};

struct Segment {
  Sequence sequence;
  int kv_head;
  int first_row;     // among the KV head's query rows, which are ordered by token, then by head
  int rows;
  KeyRange keys;     // it has a tile even when this is empty
  int new_tokens;    // how many of the last of those keys this call appends
  int first_block;   // the item's segments fall to this block and the next ones
  int parts;         // how many segments the item has
  bool starts_late;  // the item is not the first in first_block's run

  __device__ QueryRow query_row(const Params& p, int row) const {
    const int query = p.queries == 1 ? 0 : unsigned(first_row + row) / p.group;
    return {(kv_head - query) * p.group + first_row + row, query};
  }
};

// Every warp builds its own copy, and all lanes call every method together.
template <int kRows, int kKeys>
class DecodeSchedule {
 public:
  __host__ __device__ static int row_groups(const Params& p) { return ceil_div(p.group * p.queries, kRows); }

  __device__ explicit DecodeSchedule(const Params& p) : p_(p), items_(p.kv_heads * row_groups(p)) {}

  // Reads the lengths, and finds this block's run.
  __device__ void start() {
    const Params& p = p_;
    load_lengths(0);
    int total = lane() < p.batch ? tiles(stored_) : 0, longest = total;
#pragma unroll 4
    for (int batch = kWarp + lane(); batch < p.batch; batch += kWarp) {
      const int count = tiles(stored_keys(p, batch));
      total += count;
      longest = max(longest, count);
    }
    total = __reduce_add_sync(kAllLanes, total) * items_;
    run_ = run_length(total, __reduce_max_sync(kAllLanes, longest));
    next_ = blockIdx.x * run_;
    end_ = min(next_ + run_, total);
    if (has_next()) find_first_sequence();
  }

  // Whether start() would read the same lengths now. A warp remembers no more than one to a lane.
  __device__ bool is_current() const {
    if (p_.batch > kWarp) return false;
    return __all_sync(kAllLanes, lane() >= p_.batch || stored_keys(p_, lane()) == stored_);
  }

  __device__ bool has_next() const { return next_ < end_; }

  __device__ Segment next() {
    if (batch_ == loaded_from_ + kWarp) load_lengths(batch_);
    const int stored = __shfl_sync(kAllLanes, stored_, batch_ - loaded_from_);
    const unsigned count = tiles(stored), offset = next_ - sequence_start_, groups = row_groups(p_);
    const unsigned item = offset / count, tile = offset - item * count, item_start = next_ - tile;
    const int taken = min(int(count - tile), end_ - next_);

    Segment segment;
    segment.sequence = batched_sequence(p_, batch_, stored);
    segment.kv_head = groups == 1 ? item : item / groups;
    segment.first_row = (item - segment.kv_head * groups) * kRows;
    segment.rows = min(p_.group * p_.queries - segment.first_row, kRows);
    const KeyRange all = keys_of(segment.sequence);
    segment.keys.end = all.end - tile * kKeys;
    segment.keys.begin = max(segment.keys.end - taken * kKeys, all.begin);
    segment.new_tokens = tile == 0 && !segment.sequence.broken ? appended_tokens(p_) : 0;
    segment.first_block = item_start / unsigned(run_);
    segment.parts = (item_start + count - 1) / unsigned(run_) - segment.first_block + 1;
    segment.starts_late = item_start != segment.first_block * run_;

    next_ += taken;
    if (next_ == sequence_start_ + count * items_) {
      sequence_start_ = next_;
      ++batch_;
    }
    return segment;
  }

 private:
  // An equal share, made longer where that spares a merge, or its second round, for less than the merge would cost.
  __device__ static int run_length(unsigned total, unsigned longest) {
    const unsigned share = ceil_div(total, gridDim.x);
    const unsigned whole_items = ceil_div(share, longest) * longest;
    if (whole_items <= share + share / TUNE_IDLE + kMergeTiles) return whole_items;
    const unsigned one_round = ceil_div<unsigned>(longest, kMergeWidth);
    return one_round <= share + kMergeTiles ? max(share, one_round) : share;
  }

  __device__ KeyRange keys_of(const Sequence& sequence) const {
    return band(p_, sequence.keys, sequence.position(0), sequence.position(sequence.queries - 1));
  }

  __device__ int tiles(int stored) const {
    const KeyRange keys = keys_of(batched_sequence(p_, 0, stored));
    return max(ceil_div(keys.end - keys.begin, kKeys), 1);
  }

  __device__ void load_lengths(int first) {
    loaded_from_ = first;
    stored_ = first + lane() < p_.batch ? stored_keys(p_, first + lane()) : 0;
  }

  __device__ void find_first_sequence() {
    for (int passed = 0;; load_lengths(loaded_from_ + kWarp)) {
      const int own = tiles(stored_) * items_;
      int end = own;
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, end, distance);
        if (lane() >= distance) end += earlier;
      }
      end += passed;
      if (const unsigned reaching = __ballot_sync(kAllLanes, end > next_)) {
        const int found = __ffs(reaching) - 1;
        batch_ = loaded_from_ + found;
        sequence_start_ = __shfl_sync(kAllLanes, end - own, found);
        return;
      }
      passed = __shfl_sync(kAllLanes, end, kWarp - 1);
    }
  }

  const Params& p_;
  const int items_;             // of one sequence
  int run_, next_, end_;        // in tiles
  int batch_, sequence_start_;  // the sequence that holds tile next_, and its first tile
  int loaded_from_, stored_;    // lane i holds the length of sequence loaded_from_ + i
};

}  // namespace ds_ops
