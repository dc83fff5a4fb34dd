// The loader warps of the decode kernel: they copy each segment's header and tiles, and run ahead across segments.
//
// The queries and the rotary's inputs come this way too: a math warp's own load would queue behind all the tiles in
// flight. Only masks and slopes, which differ from row to row, are left to those warps.
#pragma once

#include "attention/decode_schedule.cuh"

namespace ds_ops {

class Loader {
 public:
  __device__ Loader(const Params& p, Shared& shared, int stages) : p_(p), shared_(shared), stages_(stages) {}

  // For the time in which the kernel before this one ends. What it writes there is not final yet, so only L2 may
  // take it, which stays coherent.
  __device__ void prefetch(const Segment& segment) const {
    constexpr int kPrefetchedKeys = 2 * kKeys;
    const int first = max(segment.keys.end - kPrefetchedKeys, segment.keys.begin);
    const bool is_dense = segment.k.stride() == p_.head_size && segment.v.stride() == p_.head_size;
    if (index() == kRoleThreads - 1 && is_dense && first < segment.keys.end) {
      const int bytes = (segment.keys.end - first) * p_.head_size * sizeof(Element);
      ptx::prefetch_to_l2(segment.k[first], bytes);
      ptx::prefetch_to_l2(segment.v[first], bytes);
    }
    const int channel = own_chunk() * kChunkElements;
    if (channel >= p_.head_size) return;
    if (own_row() < segment.rows) ptx::prefetch_to_l2(segment.query_vector(p_, own_row()) + channel);
    if (own_row() < segment.new_tokens) {
      ptx::prefetch_to_l2(segment.new_k[own_row()] + channel);
      ptx::prefetch_to_l2(segment.new_v[own_row()] + channel);
    }
  }

  __device__ void load(const Segment& segment) {
    load_header(segment);
    shared_.header_ring.full[header_at_.stage].arrive_with_copies();
    header_at_.advance(2);

    int first = segment.keys.end - kKeys, stored_rows = kKeys - segment.new_tokens;
    while (true) {
      const KeyRange present = {segment.keys.begin - first, kKeys};
      copy_tile<kKeys, kRoleThreads>(shared_.k(tile_at_.stage), segment.k, first, p_.head_size, present, stored_rows);
      copy_tile<kKeys, kRoleThreads>(shared_.v(tile_at_.stage), segment.v, first, p_.head_size, present, stored_rows);
      shared_.tile_ring.full[tile_at_.stage].arrive_with_copies();
      tile_at_.advance(stages_);
      if (first <= segment.keys.begin) return;
      shared_.tile_ring.wait_until_empty(tile_at_);
      first -= kKeys, stored_rows = kKeys;
    }
  }

  // Comes before every segment but the first.
  __device__ void wait_for_room() {
    shared_.header_ring.wait_until_empty(header_at_);
    shared_.tile_ring.wait_until_empty(tile_at_);
  }

 private:
  __device__ static int index() { return threadIdx.x % kRoleThreads; }

  // The new keys and values go straight to the last rows of the segment's first tile.
  __device__ void load_header(const Segment& segment) {
    Header& header = shared_.headers[header_at_.stage];
#pragma unroll
    for (int base = 0; base < kRows; base += kRowsAtOnce) {
      const int row = base + own_row(), tile_row = kKeys - segment.new_tokens + row;
      copy_row(row < segment.rows, {header.q}, row, segment.query_vector(p_, row));
      if (base < kMostTokens) {
        copy_row(row < segment.new_tokens, shared_.k(tile_at_.stage), tile_row, segment.new_k[row]);
        copy_row(row < segment.new_tokens, shared_.v(tile_at_.stage), tile_row, segment.new_v[row]);
      }
      if (base + kRowsAtOnce >= max(segment.rows, segment.new_tokens)) break;
    }
    const Table<int64_t>& given = p_.rotary.positions;
    const int64_t* position = given.data + segment.sequence.batch * given.row + index() * given.column;
    ptx::copy_value_async(given.data && index() < p_.queries, header.positions + index(), position);
    ptx::copy_value_async(index() < p_.rotary.pairs, header.inv_freq + index(), p_.rotary.inv_freq + index());
  }

  __device__ void copy_row(bool wanted, Tile tile, int row, const Element* vector) const {
    const int channel = own_chunk() * kChunkElements;
    ptx::copy_async(wanted && channel < kHeadSize, tile.chunk(row, own_chunk()), vector + channel,
                    channel < p_.head_size);
  }

  const Params& p_;
  Shared& shared_;
  const int stages_;
  Cursor header_at_, tile_at_;
};

}  // namespace ds_ops
