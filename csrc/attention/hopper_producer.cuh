// The producer warp of the Hopper prefill: takes blocks of queries, and feeds the consumers their tiles with TMA.
#pragma once

#include "attention/cache.cuh"
#include "attention/fp8.cuh"
#include "attention/hopper_plan.cuh"
#include "attention/mask.cuh"
#include "attention/sinks.cuh"
#include "ptx/tma.cuh"

namespace ds_ops {

class Producer {
 public:
  __device__ Producer(const Params& p, const Plan& plan, Shared& shared) : p_(p), plan_(plan), shared_(shared) {}

  __device__ void run() {
    const unsigned total = blocks() * plan_.all_heads;
    for (unsigned index = blockIdx.x; index < total;) {
      feed_block(index);
      // As late as possible, so that the longest blocks left go to the SMs that are free first. There is one draw for
      // each block, so the last one wraps the counter to zero.
      if (lane() == 0) index = gridDim.x + atomicInc(plan_.tickets, total - 1);
      index = __shfl_sync(kAllLanes, index, 0);
    }
    load_owed_values();
    shared_.k_ring.wait_until_empty(k_at_);
    if (lane() == 0) {
      shared_.steps[k_at_.stage].flags = Step::kStop;
      shared_.k_loaded(k_at_.stage).arrive();
    }
  }

 private:
  struct Place {
    int token, head, batch;
    bool is_expanded = false;  // it counts in expanded_tokens(), and not in the cache
  };

  __device__ int blocks() const { return kRagged ? chunk_blocks<kRows>(p_) : plan_.blocks; }

  // Heads are taken a section at a time, so that their K and V stay in L2. Within a section the blocks run from the
  // last queries to the first, which under a causal mask is from the longest to the shortest.
  __device__ void feed_block(unsigned index) {
    const unsigned first_head = index / (plan_.section_heads * blocks()) * plan_.section_heads;
    const unsigned heads = min(plan_.section_heads, plan_.all_heads - first_head);
    index -= first_head * blocks();
    const unsigned batch_head = first_head + index % heads;
    const int batch_row = batch_head / p_.heads, head = batch_head % p_.heads;
    const QueryBlock block = query_block<kRows>(p_, batch_row, index / heads);
    const Sequence& sequence = block.sequence;
    if (block.first + kRows <= 0) return;

    const int position = sequence.position(block.first);
    const KeyRange keys = band(p_, sequence.keys, sequence.position(max(block.first, 0)), position + kRows - 1);
    const KeyRange seen_by_all = band(p_, sequence.keys, position + kRows - 1, position);
    const float slope = alibi_slope(p_, sequence.batch, head);
    const int kv_head = unsigned(head) / p_.group, cache_row = kRagged ? sequence.batch : batch_row;
    const float key_scale = kFp8Cache ? *cache_scale(p_, false, kv_head) : 1;
    if (lane() == 0) {
      if (kFp8Cache) shared_.value_scales[blocks_fed_ % kOutputs] = *cache_scale(p_, true, kv_head);
      shared_.sinks[blocks_fed_ % kOutputs] = sink_of(p_, head);
      shared_.outputs[blocks_fed_++ % kOutputs] = {
          HeadVectors(p_.out, sequence.batch, head)[sequence.first_query + block.first], -block.first, sequence.broken};
    }

    // From the last tile down. A block that sees no key still gets one step, which gives its zeros.
    int starts_block = Step::kStartsBlock;
    const int lowest = kPaged ? keys.begin - unsigned(keys.begin) % plan_.box_keys : keys.begin;
    for (int first = lowest + max(keys.end - lowest - 1, 0) / kKeys * kKeys; first >= lowest; first -= kKeys) {
      Place place = {sequence.first_key + first, kv_head, cache_row};
      // In a paged cache, each of the first lanes loads a box of the tile.
      const int own_key = first + lane() * plan_.box_keys;
      const bool has_box = kPaged && own_key < min(first + kKeys, sequence.keys);
      if constexpr (kPaged) place = {row_in_page(p_, own_key), kv_head, page_of(p_, cache_row, own_key, has_box)};
      shared_.k_ring.wait_until_empty(k_at_);
      const TermSummary terms =
          kHasTerms ? stage_terms(TermRow(p_, sequence.batch, head, 0), first, sequence.keys) : TermSummary{};
      if (!terms.shows_any && !(starts_block && first == lowest)) continue;

      // TMA reads zeros from a page that the cache lacks.
      const bool lacks_page = kPaged && __any_sync(kAllLanes, has_box && !is_page(p_, place.batch));
      if (!is_page(p_, place.batch)) place.batch = kNoPage;
      if (const int query = first - sequence.position(0); kFp8Cache && p_.scratch && query >= 0 && !sequence.broken) {
        place = {sequence.first_query + query, kv_head, batch_row, true};
      }
      if (lane() == 0) {
        if (lacks_page) shared_.outputs[(blocks_fed_ - 1) % kOutputs].broken = true;
        const bool on_edge = first < seen_by_all.begin || first + kKeys > seen_by_all.end;
        const int flags = starts_block | (terms.changes_any ? Step::kAddsTerms : 0) | (on_edge ? Step::kOnEdge : 0) |
                          (place.is_expanded ? Step::kIsExpanded : 0);
        shared_.steps[k_at_.stage] = {flags, position - first, sequence.keys - first, slope};
        if (kFp8Cache) shared_.key_scales[k_at_.stage] = key_scale;
      }
      load_keys(shared_.k[k_at_.stage], false, shared_.k_loaded(k_at_.stage), place);
      k_at_.advance(kStages);
      if (starts_block) load_queries({sequence.first_query + block.first, head, batch_row});
      starts_block = 0;

      load_owed_values();
      owed_ = place;
      // Past the tensor's end TMA gives zeros. Before it lie unused slots or another sequence.
      const bool has_strays =
          first + kKeys > sequence.keys && (place.is_expanded || sequence.first_key + sequence.keys < p_.capacity);
      owed_first_ = kPaged ? keys.begin - first : 0;
      owed_keys_ = has_strays || owed_first_ > 0 || terms.hides_any ? min(sequence.keys - first, kKeys) : kClean;
    }
  }

  struct TermSummary {
    bool shows_any = true, hides_any = false, changes_any = false;
  };

  // Writes the tile's additive terms, which here are the same for every query, beside its K.
  __device__ TermSummary stage_terms(const TermRow& row, int first, int end) {
    float terms[ceil_div(kKeys, kWarp)];
#pragma unroll
    for (int base = 0; base < kKeys; base += kWarp) terms[base / kWarp] = row.at(p_, first + base + lane(), end);
    bool shows = false, hides = false, changes = false;
#pragma unroll
    for (int base = 0; base < kKeys; base += kWarp) {
      if (base + lane() >= kKeys) continue;
      const float term = shared_.terms[k_at_.stage][base + lane()] = terms[base / kWarp];
      const bool exists = first + base + lane() < end;
      shows |= term != kHidden;
      hides |= exists && term == kHidden;
      changes |= exists && term != 0;
    }
    __syncwarp();
    return {bool(__any_sync(kAllLanes, shows)), bool(__any_sync(kAllLanes, hides)),
            bool(__any_sync(kAllLanes, changes))};
  }

  __device__ void load_queries(const Place& place) {
    shared_.q_ring.wait_until_empty(q_at_);
    if (lane() == 0) load<Element>(shared_.q[q_at_.stage], plan_.q, shared_.q_ring.full[q_at_.stage], place);
    q_at_.advance(kQueryStages);
  }

  // V follows one step behind K, as its use does.
  __device__ void load_owed_values() {
    if (owed_keys_ == kNothing) return;
    shared_.v_ring.wait_until_empty(v_at_);
    ptx::Mbarrier& full = shared_.v_loaded(v_at_.stage);
    load_keys(shared_.v[v_at_.stage], true, owed_keys_ == kClean ? full : shared_.v_landed, owed_);
    if (owed_keys_ != kClean) {
      shared_.v_landed.wait(landed_lap_);
      landed_lap_ ^= 1;
      clear_hidden_values();
      if (lane() == 0) full.arrive();
    }
    if (kFp8Cache && lane()) full.arrive();  // each lane for the rows that it has cleared
    v_at_.advance(kStages);
  }

  // A hidden key's V may hold NaN, and 0 x NaN is NaN.
  __device__ void clear_hidden_values() {
#pragma unroll 1
    for (int key = lane(); key < kKeys; key += kWarp) {
      if (owed_first_ <= key && key < owed_keys_ && !(kHasTerms && shared_.terms[v_at_.stage][key] == kHidden))
        continue;
#pragma unroll 1
      for (int chunk = 0; chunk < 8 * kPanels; ++chunk) {
        reinterpret_cast<uint4*>(shared_.v[v_at_.stage].panels[chunk / 8][key])[(chunk + key) % 8] = {0, 0, 0, 0};
      }
    }
    ptx::fence_async_proxy();
    __syncwarp();
  }

  // The panels of what a box becomes. A box of codes lands in the first of its two.
  template <typename T>
  static constexpr int kBoxPanels = sizeof(Element) / sizeof(T);

  template <typename T, int kTokens>
  __device__ static void expect(const Panels<kTokens>& tile, ptx::Mbarrier& barrier) {
    barrier.arrive_with_bytes(ceil_div(kPanels, kBoxPanels<T>) * tile.kPanelBytes);
  }

  template <typename T, int kTokens>
  __device__ static void load(Panels<kTokens>& tile, const CUtensorMap& map, ptx::Mbarrier& barrier, const Place& at) {
    expect<T>(tile, barrier);
    load_boxes<T>(tile, 0, map, barrier, at);
  }

  template <typename T, int kTokens>
  __device__ static void load_boxes(Panels<kTokens>& tile, int row, const CUtensorMap& map, ptx::Mbarrier& barrier,
                                    const Place& at) {
#pragma unroll
    for (int panel = 0; panel < kPanels; panel += kBoxPanels<T>) {
      ptx::load_box(tile.panels[panel][row], map, barrier, panel / kBoxPanels<T> * kPanelChannels, at.token, at.head,
                    at.batch);
    }
  }

  __device__ void load_keys(Panels<kKeys>& tile, bool values, ptx::Mbarrier& barrier, const Place& at) const {
    const CUtensorMap& map = values ? plan_.v : plan_.k;
    if (kFp8Cache && at.is_expanded) {
      if (lane() == 0) load<Element>(tile, plan_.expanded[values], barrier, at);
    } else if constexpr (kPaged) {
      if (lane() == 0) expect<Stored>(tile, barrier);
      __syncwarp();
      if (const int row = lane() * plan_.box_keys; row < kKeys) load_boxes<Stored>(tile, row, map, barrier, at);
    } else if (lane() == 0) {
      load<Stored>(tile, map, barrier, at);
    }
  }

  static constexpr int kNothing = -2, kClean = -1;

  const Params& p_;
  const Plan& plan_;
  Shared& shared_;
  Cursor q_at_, k_at_, v_at_;
  int landed_lap_ = 0;
  unsigned blocks_fed_ = 0;
  Place owed_ = {};
  int owed_keys_ = kNothing;  // for a tile that needs cleaning, how many of its keys belong to the sequence
  int owed_first_ = 0;        // and how many lie before the window, so that the tile starts at a box
};

}  // namespace ds_ops
