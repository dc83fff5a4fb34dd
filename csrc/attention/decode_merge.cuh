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

constexpr int kThreads = 256;
constexpr int kQuads = kHeadSize / 4;  // a Partial holds four channels

// Of a block's run only the first and the last segment can be part of an item, and there are two rounds.
constexpr int kSlotsPerBlock = 4;

template <int kRows>
struct PartialSlot {
  float4 out[kRows * kQuads];
  float2 totals[kRows];  // reference and sum
};

// Where one segment's rows go. A cell is a row's quad: row * kQuads + quad.
template <int kRows>
class SegmentMerge {
 public:
  __device__ SegmentMerge(const Params& p, const Segment& segment)
      : p_(p), segment_(segment), cells_(segment.rows * kQuads), part_(blockIdx.x - segment.first_block) {
    const int parts = segment.parts;
    width_ = parts <= kMergeWidth * 3 / 2 ? parts : int(ceilf(sqrtf(parts)));
    first_ = width_ == parts ? 0 : part_ / width_ * width_;
  }

  // Takes this block's result for a cell.
  __device__ void put(int cell, const Partial& partial) const {
    deliver(segment_.parts == 1, slot(0, part_), cell, partial);
  }

  // One thread counts the block in, after a barrier behind every put(). True if the block has to finish().
  __device__ bool arrives_last(unsigned* counters) const {
    return segment_.parts > 1 && ptx::arrives_last(counters + slot(0, first_), min(width_, segment_.parts - first_));
  }

  // Called by the whole block.
  __device__ void finish(unsigned* counters) const {
    const int parts = segment_.parts;
    int first = first_, count = min(width_, parts - first), step = 1;
#pragma unroll 1
    for (int round = 0;; ++round) {
      const bool is_final = round == 1 || width_ == parts;
      merge(round, first, step, count, is_final);
      if (is_final) return;
      first = 0, count = ceil_div(parts, width_), step = width_;
      __syncthreads();
      if (!__syncthreads_or(threadIdx.x == 0 && ptx::arrives_last(counters + slot(1, 0), count))) return;
    }
  }

 private:
  using Slot = PartialSlot<kRows>;

  // A thread has kMergeWidth loads in flight: many segments of one cell for few rows, several cells for many rows.
  static constexpr int kCellsAtOnce = kRows == 16 ? 1 : 2;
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
  int width_, first_;  // how many segments meet in the first round, and the first of those that this one meets
};

}  // namespace ds_ops
