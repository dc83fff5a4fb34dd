// Joins the segments of a decode item within the launch that computed them.
//
// Each team writes its partial result to scratch memory and counts itself in. The last to arrive merges them all, in
// the order of their keys: no team waits for another, and the bits do not depend on who came last. An item with many
// segments merges in two rounds, so that no single team has to read them all.
#pragma once

#include "attention/decode_schedule.cuh"
#include "attention/softmax.cuh"

namespace ds_ops {

constexpr int kQuads = kHeadSize / 4;  // a Partial holds four channels

// Of a team's run only the first and the last segment can be part of an item, and there are two rounds.
constexpr int kSlotsPerTeam = 4;

struct PartialSlot {
  float4 out[kRows * kQuads];
  float2 totals[kRows];  // reference and sum
};

// The teams whose results one of them will merge.
struct Meeting {
  int counter;  // negative where there is nothing to merge
  int teams;

  // One thread counts its team in, after a barrier behind the team's writes.
  __device__ bool is_last(unsigned* counters) const {
    return counter >= 0 && ptx::arrives_last(counters + counter, teams);
  }
};

// Where one segment's rows go. A cell is a row's quad: row * kQuads + quad.
class SegmentMerge {
 public:
  __device__ SegmentMerge(const Params& p, const Segment& segment)
      : p_(p), segment_(segment), cells_(segment.rows * kQuads), part_(own_team() - segment.first_team) {
    width_ = segment.parts <= kMergeWidth ? kMergeWidth : int(ceilf(segment.parts * rsqrtf(segment.parts)));
    group_ = small_quotient(part_, width_);
    count_ = min(width_, segment.parts - group_ * width_);
  }

  // Takes this team's result for a cell.
  __device__ void put(int cell, const Partial& partial) const {
    deliver(segment_.parts == 1, slots() + slot(0, part_), cell, partial);
  }

  // The same for a warp's slice of one of a lane's rows. The first channel of `totals` is a factor for all of them.
  __device__ void put_slice(Fragment<kSliceSize>& slice, int half, const Partial& totals) const {
    const int row = fragment_row(half), first = own_slice() * kSliceSize;
    const float factor = totals.out.x;
    if (segment_.parts == 1) {
      return store_row(segment_.out_vector(p_, row) + first, row < segment_.rows, slice, half,
                       factor * normaliser(totals.sum, segment_.sequence.broken), p_.head_size - first);
    }
    if (row >= segment_.rows) return;
    PartialSlot& target = slots()[slot(0, part_)];
    float* const own = reinterpret_cast<float*>(target.out + row * kQuads) + first + first_column();
#pragma unroll
    for (int column = 0; column < kSliceSize; column += 8) {
      const float* const pair = slice.pair(half, column);
      __stcg(reinterpret_cast<float2*>(own + column), float2{pair[0] * factor, pair[1] * factor});
    }
    if (first + first_column() == 0) __stcg(target.totals + row, float2{totals.reference, totals.sum});
  }

  __device__ Meeting meeting() const { return {segment_.parts > 1 ? slot(0, group_ * width_) : -1, count_}; }

  // Called by the whole team that came last to meeting().
  __device__ void finish(unsigned* counters) const {
    int first = group_ * width_, count = count_;
#pragma unroll 1
    for (int round = 0;; ++round) {
      const bool is_final = round == 1 || segment_.parts <= width_;
      merge(round, first, count, is_final);
      if (is_final) return;
      first = 0, count = small_quotient(segment_.parts + width_ - 1, width_);
      meet_team();
      const bool is_last = team_member() == 0 && Meeting{slot(1, 0), count}.is_last(counters);
      if (!ptx::sync_any(team_barrier(), kTeamThreads, is_last)) return;
    }
  }

 private:
  // A thread has many loads in flight: of many segments for few rows, and of several cells for many rows.
  static constexpr int kCellsAtOnce = kRows == 16 && kSlices == 1 ? 1 : 4;
  static constexpr int kPartsAtOnce = kRows == 16 ? kMergeWidth : 6;

  __device__ PartialSlot* slots() const { return static_cast<PartialSlot*>(p_.scratch); }

  __device__ int slot(int round, int part) const {
    return (segment_.first_team + part) * kSlotsPerTeam + 2 * round + (part == 0 && segment_.starts_late);
  }

  __device__ void merge(int round, int first, int count, bool is_final) const {
#pragma unroll 1
    for (unsigned base = team_member(); base < cells_; base += kCellsAtOnce * kTeamThreads) {
      Partial merged[kCellsAtOnce];
#pragma unroll
      for (Partial& partial : merged) partial = Partial::of_no_keys();
#pragma unroll 1
      for (int done = 0; done < count; done += kPartsAtOnce) {
        const PartialSlot *head = slots() + slot(round, first + done), *tail = slots() + slot(round, first + done + 1);
        Partial loaded[kCellsAtOnce][kPartsAtOnce];
#pragma unroll
        for (int j = 0; j < kCellsAtOnce; ++j) {
          const unsigned cell = base + j * kTeamThreads;
#pragma unroll
          for (int i = 0; i < kPartsAtOnce; ++i) {
            const PartialSlot* source = i == 0 ? head : tail + (i - 1) * kSlotsPerTeam;
            const bool exists = done + i < count && (j == 0 || cell < cells_);
            Partial& partial = loaded[j][i];
            partial = Partial::of_no_keys();
            ptx::load_if(exists, source->totals + cell / kQuads, partial.reference, partial.sum);
            ptx::load_if(exists, source->out + cell, partial.out);
          }
        }
#pragma unroll
        for (int j = 0; j < kCellsAtOnce; ++j) merged[j].absorb(loaded[j]);
      }
#pragma unroll
      for (int j = 0; j < kCellsAtOnce; ++j) {
        const unsigned cell = base + j * kTeamThreads;
        if (cell < cells_) deliver(is_final, slots() + slot(1, group_), cell, merged[j]);
      }
    }
  }

  __device__ void deliver(bool is_final, PartialSlot* target, unsigned cell, const Partial& partial) const {
    const int row = cell / kQuads, channel = cell % kQuads * 4;
    if (is_final) {
      const float factor = normaliser(partial.sum, segment_.sequence.broken);
      ptx::store_if(channel < p_.head_size, segment_.out_vector(p_, row) + channel,
                    ptx::pack<Element>(partial.out.x * factor, partial.out.y * factor),
                    ptx::pack<Element>(partial.out.z * factor, partial.out.w * factor));
    } else {
      __stcg(target->out + cell, partial.out);
      ptx::store_if(channel == 0, target->totals + row, __float_as_uint(partial.reference),
                    __float_as_uint(partial.sum));
    }
  }

  const Params& p_;
  const Segment& segment_;
  const unsigned cells_;
  const int part_;
  int width_, group_, count_;  // in the first round: the size of the groups, this segment's, and its size
};

// The whole team calls this when its run is done.
__device__ inline void merge_ends(const Params& p, Shared& shared, const Segment& first, const Segment& last,
                                  bool are_two, unsigned* counters) {
  if (last.parts == 1 && first.parts == 1) return;
  // Two loaders count the ends in, side by side. They have had the time to work out where.
  const SegmentMerge of_last(p, last), of_first(p, first);
  const int end = team_member() - kRoleThreads;
  const Meeting meeting = end == 0 ? of_last.meeting() : of_first.meeting();
  meet_team();
  if (end == 0 || end == 1) shared.merges[end] = (end == 0 || are_two) && meeting.is_last(counters);
  meet_team();
  if (shared.merges[0]) of_last.finish(counters);
  if (shared.merges[1]) of_first.finish(counters);
}

}  // namespace ds_ops
