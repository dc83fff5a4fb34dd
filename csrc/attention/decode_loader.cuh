// The loader warps of the decode kernel: they copy each segment's header and tiles, and run ahead across segments.
//
// The queries and the rotary's inputs come this way too: a math warp's own load would queue behind all the tiles in
// flight. Only masks, slopes, sinks and the norms' weights are left to those warps.
#pragma once

#include "attention/decode_schedule.cuh"
#include "attention/fp8.cuh"
#include "attention/sinks.cuh"

namespace ds_ops {

class Loader {
 public:
  __device__ Loader(const Params& p, Shared& shared, int stages) : p_(p), shared_(shared), stages_(stages) {}

  // For the time in which the kernel before this one ends. What it writes there is not final yet, so only L2 may
  // take it, which stays coherent.
  __device__ void prefetch(const Segment& segment) const {
    constexpr int kPrefetchedKeys = 2 * kKeys;
    const int first = max(segment.keys.end - kPrefetchedKeys, segment.keys.begin);
    if (kPaged && first < segment.keys.end) {
      const int own = page_index(p_, segment.keys.end - 1) - index() * (kRememberedPages / kRoleThreads);
      ptx::prefetch_to_l2(entry(p_.pages.table, segment.sequence.batch, max(own, 0)));
    }
    const int value_size = kLatent ? kRotarySize : p_.head_size;
    if (segment.k.stride() == p_.head_size && segment.v.stride() == value_size) {
      // Each page's part is one piece of memory, and goes to a thread of its own. A warp's threads take turns.
      const int from_end = kRoleThreads - 1 - index(), turn = from_end % kWarp * kRoleWarps + from_end / kWarp;
      const int start = kPaged ? (page_index(p_, first) + turn) * p_.pages.size : turn ? segment.keys.end : 0;
      const KeyRange keys = {max(start, first),
                             kPaged ? min(start + p_.pages.size, segment.keys.end) : segment.keys.end};
      const int page = page_of(p_, segment.sequence.batch, keys.begin, keys.begin < keys.end);
      if (keys.begin < keys.end && is_page(p_, page)) {
        const int bytes = (keys.end - keys.begin) * sizeof(Stored);
        ptx::prefetch_to_l2(segment.k.at(p_, page, keys.begin), bytes * p_.head_size);
        ptx::prefetch_to_l2(segment.v.at(p_, page, keys.begin), bytes * value_size);
      }
    }
    const int channel = own_chunk() * kChunkElements;
    if (channel >= p_.head_size) return;
    if (const void* weights = p_.head_norms.weights[own_row() % 2]) {  // no kernel writes these
      ptx::prefetch_to_l1(static_cast<const Element*>(weights) + channel);
    }
    if (own_row() < segment.rows) ptx::prefetch_to_l2(segment.query_vector(p_, own_row()) + channel);
    if (own_row() < segment.new_tokens) {
      ptx::prefetch_to_l2(segment.new_k[own_row()] + channel);
      ptx::prefetch_to_l2(segment.new_v[own_row()] + channel);
    }
  }

  __device__ void load(const Segment& segment) {
    int first = segment.keys.end - kKeys, stored_rows = kKeys - segment.new_tokens;
    remember_pages(segment, first);  // before the header's copies, which it would wait for
    load_header(segment);
    shared_.header_ring.full[header_at_.stage].arrive_with_copies();
    header_at_.advance(2);

    while (true) {
      const KeyRange present = {segment.keys.begin - first, kKeys};
      const CachedTokens<kKeys, kRoleThreads> tokens(first, present, [&](int token, bool is_present) {
        return shared_.pages[is_present ? page_index(p_, token) - known_pages_.begin : 0];
      });
      tokens.copy(p_, segment.k, shared_.k(tile_at_.stage), stored_rows);
      tokens.copy(p_, segment.v, shared_.v(tile_at_.stage), stored_rows);
      shared_.tile_ring.full[tile_at_.stage].arrive_with_copies();
      tile_at_.advance(stages_);
      if (first <= segment.keys.begin) return;
      first -= kKeys, stored_rows = kKeys;
      remember_pages(segment, first);
      shared_.tile_ring.wait_until_empty(tile_at_);
    }
  }

  // Comes before every segment but the first.
  __device__ void wait_for_room() {
    shared_.header_ring.wait_until_empty(header_at_);
    shared_.tile_ring.wait_until_empty(tile_at_);
  }

 private:
  // A read of the table waits for all the tiles in flight, so one read serves many tiles, and the sequence's next
  // heads.
  __device__ void remember_pages(const Segment& segment, int first) {
    if constexpr (!kPaged) return;
    const int batch = segment.sequence.batch, first_key = max(first, segment.keys.begin), end_key = first + kKeys;
    const int last = page_index(p_, end_key - 1);
    if (first_key >= end_key ||
        (batch == known_batch_ && known_pages_.contains(page_index(p_, first_key)) && known_pages_.contains(last))) {
      return;
    }
    known_batch_ = batch, known_pages_ = {max(last + 1 - kRememberedPages, 0), last + 1};
    meet_role(true);
    int pages[ceil_div(kRememberedPages, kRoleThreads)] = {};
#pragma unroll
    for (int base = 0; base < kRememberedPages; base += kRoleThreads) {
      const int own = known_pages_.begin + base + index();
      ptx::load_if(own <= last, entry(p_.pages.table, batch, own), pages[base / kRoleThreads]);
    }
#pragma unroll
    for (int base = 0; base < kRememberedPages; base += kRoleThreads) {
      shared_.pages[base + index()] = pages[base / kRoleThreads];
    }
    meet_role(true);
  }

  __device__ static int index() { return threadIdx.x % kRoleThreads; }

  // The new keys and values go straight to the last rows of the segment's first tile, unless they must be rounded.
  __device__ void load_header(const Segment& segment) {
    Header& header = shared_.headers[header_at_.stage];
#pragma unroll
    for (int base = 0; base < kRows || base < kMostTokens; base += kRowsAtOnce) {
      const int row = base + own_row(), tile_row = kKeys - segment.new_tokens + row;
      if (base < kRows) copy_row(row < segment.rows, {header.q}, row, segment.query_vector(p_, row));
      if (!kFp8Cache && !kLatent && base < kMostTokens) {
        copy_row(row < segment.new_tokens, {shared_.k(tile_at_.stage).start}, tile_row, segment.new_k[row]);
        copy_row(row < segment.new_tokens, {shared_.v(tile_at_.stage).start}, tile_row, segment.new_v[row]);
      }
      if (base + kRowsAtOnce >= max(segment.rows, segment.new_tokens)) break;
    }
    if constexpr (kLatent) {
      const int row = index() / RotaryTile::kChunks, chunk = index() % RotaryTile::kChunks;
      const QueryRow at = segment.query_row(p_, row);
      const HeadVectors rotary_q(p_.rotary_q, segment.sequence.batch, at.head);
      ptx::copy_async(row < segment.rows, header.rotary_q().chunk(row, chunk),
                      rotary_q[segment.sequence.first_query + at.query] + chunk * kChunkElements, true);
    }
    if constexpr (kFp8Cache) {
      copy_row(own_new_vector() < 2 * segment.new_tokens, header.unrounded(), own_row(),
               segment.new_vector(own_new_vector()));
      ptx::copy_value_async(index() < 2, shared_.cache_scales[header_at_.stage] + index(),
                            cache_scale(p_, index() % 2, small_quotient(segment.first_head, p_.group)));
    }
    if (p_.sinks.data && index() < p_.group) ptx::prefetch_to_l1(sink_address(p_, segment.first_head + index()));
    const Sequence& sequence = segment.sequence;
    ptx::copy_value_async(p_.rotary.positions.data && index() < sequence.queries, header.positions + index(),
                          entry(p_.rotary.positions, sequence.batch, sequence.first_query + index()));
    if constexpr (kPaged) {
      ptx::copy_value_async(index() < segment.new_tokens, shared_.new_pages[header_at_.stage] + index(),
                            table_entry(p_, sequence.batch, sequence.position(index())));
    }
#pragma unroll
    for (int base = 0; base < kHeadSize / 2; base += kRoleThreads) {
      const int pair = base + index();
      ptx::copy_value_async(pair < p_.rotary.pairs, header.inv_freq + pair, p_.rotary.inv_freq + pair);
    }
  }

  __device__ void copy_row(bool wanted, Tile tile, int row, const Element* vector) const {
#pragma unroll
    for (int i = 0; i < kLaneChunks; ++i) {
      const int chunk = own_chunk() + i * kRowLanes, channel = chunk * kChunkElements;
      ptx::copy_async(wanted && channel < kHeadSize, tile.chunk(row, chunk), vector + channel, channel < p_.head_size);
    }
  }

  const Params& p_;
  Shared& shared_;
  const int stages_;
  Cursor header_at_, tile_at_;
  int known_batch_ = -1;
  KeyRange known_pages_ = {};  // the entries of its table that `shared_.pages` holds
};

}  // namespace ds_ops
