// Joins the segments of a decode item within the launch that computed them.
//
// Each block writes its partial result to scratch memory and counts itself in. The last to arrive merges them all, in
// the order of their keys: no block waits for another, and the bits do not depend on who came last. An item with many
// segments merges in two rounds, so that no single block has to read them all.
#pragma once

#include "attention/decode_schedule.cuh"
#include "attention/softmax.cuh"
#include "ptx/sync.cuh"

namespace ds_ops {

constexpr int kQuads = kHeadSize / 4;  // a Partial holds four channels

// Of a block's run only the first and the last segment can be part of an item, and there are two rounds.
constexpr int kSlotsPerBlock = 4;

template <int kRows>
struct PartialSlot {
  float4 out[kRows * kQuads];
  float2 totals[kRows];  // reference and sum
};

// Where one segment's rows go. A cell is a row's quad: row * kQuads + quad.
template <int kRows, int kThreads, int kBarrier>
class SegmentMerge {
 public:
  __device__ SegmentMerge(const Params& p, const Segment& segment, int rows)
      : p_(p), segment_(segment), cells_(rows * kQuads), part_(blockIdx.x - segment.first_block) {}

  // Takes this block's result for a cell.
  __device__ void put(int cell, const Partial& partial) const {
    deliver(segment_.parts == 1, slot(0, part_), cell, partial);
  }

  // Called by all kThreads threads once every cell is put.
  __device__ void finish(unsigned* counters) const {
    const int parts = segment_.parts;
    if (parts == 1) return;
    const int width = parts <= kMergeWidth * 3 / 2 ? parts : int(ceilf(sqrtf(parts)));
    int first = width == parts ? 0 : part_ / width * width, count = min(width, parts - first), step = 1;
#pragma unroll 1
    for (int round = 0; round < 2; ++round) {
      ptx::sync(kBarrier, kThreads);
      const bool is_last = threadIdx.x == 0 && ptx::arrives_last(counters + slot(round, first), count);
      if (!ptx::sync_any(kBarrier, kThreads, is_last)) return;
      const bool is_final = round == 1 || width == parts;
      merge(round, first, step, count, is_final);
      if (is_final) return;
      first = 0, count = ceil_div(parts, width), step = width;
    }
  }

 private:
  using Slot = PartialSlot<kRows>;

  // A thread has kMergeWidth loads in flight: many segments of one cell for few rows, many cells for many rows.
  static constexpr int kCellsAtOnce = kRows / 16 * kRows / 16 > 8 ? 8 : kRows / 16 * kRows / 16;
  static constexpr int kPartsAtOnce = kMergeWidth / kCellsAtOnce;

  __device__ int slot(int round, int part) const {
    return (segment_.first_block + part) * kSlotsPerBlock + 2 * round + (part == 0 && segment_.starts_late);
  }

  __device__ void merge(int round, int first, int step, int count, bool is_final) const {
    for (int base = threadIdx.x; base < cells_; base += kCellsAtOnce * kThreads) {
      Partial merged[kCellsAtOnce];
      for (int done = 0; done < count; done += kPartsAtOnce) {
        Partial loaded[kCellsAtOnce][kPartsAtOnce];
#pragma unroll
        for (int i = 0; i < kPartsAtOnce; ++i) {
          const Slot& source = static_cast<const Slot*>(p_.scratch)[slot(round, first + (done + i) * step)];
#pragma unroll
          for (int j = 0; j < kCellsAtOnce; ++j) {
            const int cell = base + j * kThreads;
            if (done + i < count && cell < cells_) {
              const float2 totals = __ldcg(source.totals + cell / kQuads);
              loaded[j][i] = {__ldcg(source.out + cell), totals.x, totals.y};
            }
          }
        }
#pragma unroll
        for (int j = 0; j < kCellsAtOnce; ++j) merged[j].absorb(loaded[j]);
      }
#pragma unroll
      for (int j = 0; j < kCellsAtOnce; ++j) {
        if (base + j * kThreads < cells_) deliver(is_final, slot(1, first), base + j * kThreads, merged[j]);
      }
    }
  }

  __device__ void deliver(bool is_final, int slot_index, int cell, const Partial& partial) const {
    const int row = cell / kQuads, channel = cell % kQuads * 4;
    if (!is_final) {
      Slot& target = static_cast<Slot*>(p_.scratch)[slot_index];
      __stcg(target.out + cell, partial.out);
      if (channel == 0) __stcg(target.totals + row, {partial.reference, partial.sum});
    } else if (channel < p_.head_size) {
      const QueryRow at = segment_.query_row(p_, row);
      const float factor = normaliser(partial.sum, segment_.sequence.broken);
      *reinterpret_cast<uint2*>(HeadVectors(p_.out, segment_.sequence.batch, at.head)[at.query] + channel) = {
          ptx::pack<Element>(partial.out.x * factor, partial.out.y * factor),
          ptx::pack<Element>(partial.out.z * factor, partial.out.w * factor)};
    }
  }

  const Params& p_;
  const Segment& segment_;
  const int cells_, part_;
};

}  // namespace ds_ops
