// What the producer and the consumers of the Hopper prefill agree on: tile sizes and shared memory.
#pragma once

#include <cuda.h>

#include "runtime/pipeline.cuh"
#include "runtime/variant.cuh"

namespace ds_ops {

// Consumer warpgroups, of 64 queries each. At small head sizes, and with a softcap's tanh, the softmax takes as long
// as the products, and a third group keeps the tensor cores busy.
constexpr int kGroups = kHeadSize <= (kSoftcap ? 128 : kHasTerms || kAlibi ? 64 : 80) ? 3 : 2;

// Keys a step: as many as a consumer's registers and two stages of shared memory allow.
constexpr int keys_per_step() {
  if (kGroups == 3) return kHeadSize <= 64 ? 128 : kSoftcap ? 64 : 96;
  return kHeadSize <= 128 ? 128 : kHeadSize <= 192 ? 96 : kHasTerms ? 64 : 80;
}

constexpr int kKeys = keys_per_step();
constexpr int kStages = kHeadSize <= 64 ? 4 : kKeys == 64 && kGroups == 3 ? 3 : 2;
constexpr int kQueryStages = kHeadSize <= 128 ? 2 : 1;
constexpr int kProducerRegisters = kGroups == 3 ? 32 : kKeys == 80 ? 24 : 40;
constexpr int kConsumerRegisters = (512 - kProducerRegisters) / kGroups / 8 * 8;

constexpr int kGroupThreads = 4 * kWarp;
constexpr int kExpanders = 3;  // the warps of hopper_expander.cuh
constexpr int kRows = 64 * kGroups;
constexpr int kPanelChannels = 64;  // the 128 bytes that TMA swizzles
constexpr int kPanels = ceil_div(kHeadSize, kPanelChannels);

template <int kTokens>
struct alignas(1024) Panels {
  static constexpr int kPanelBytes = kTokens * kPanelChannels * sizeof(Element);
  Element panels[kPanels][kTokens][kPanelChannels];
};

// One tile of keys for one block of queries. The producer decides what comes, and the consumers only follow.
struct alignas(16) Step {
  enum Flags { kStartsBlock = 1, kAddsTerms = 2, kOnEdge = 4, kStop = 8, kIsExpanded = 16 };
  int flags;
  int position;  // of the block's first row, counted from the tile's first key
  int keys;      // the sequence's end, counted likewise
  float slope;
};

struct alignas(16) BlockOutput {
  Element* first_row;
  int skipped_rows;  // the rows that lie before the sequence's first query
  int broken;
};

// A block's output is written during the next block's first step, when the producer may be kStages steps further on.
constexpr int kOutputs = 8;
static_assert(kOutputs >= kStages + 2);

struct Shared {
  Panels<kRows> q[kQueryStages];
  Panels<kKeys> k[kStages], v[kStages];
  Step steps[kStages];
  BlockOutput outputs[kOutputs];
  float sinks[kOutputs];  // of each output's head
  alignas(8) float terms[kStages][kKeys];
  Ring<kQueryStages> q_ring;
  Ring<kStages> k_ring;  // guards steps and terms too
  Ring<kStages> v_ring;
  ptx::Mbarrier v_landed;  // for a V tile that the producer cleans before it hands it on

  // Of an FP8 cache: the producer hands its tiles to the expanders, and a step and an output each have a scale.
  ptx::Mbarrier k_coded[kStages], v_coded[kStages];
  float key_scales[kStages], value_scales[kOutputs];

  __device__ ptx::Mbarrier& k_loaded(int stage) { return kFp8Cache ? k_coded[stage] : k_ring.full[stage]; }
  __device__ ptx::Mbarrier& v_loaded(int stage) { return kFp8Cache ? v_coded[stage] : v_ring.full[stage]; }
};

struct Plan {
  CUtensorMap q, k, v;
  CUtensorMap expanded[2];  // of expanded_tokens()
  int blocks;               // of queries, for each head; a ragged batch counts its own on the device
  int all_heads;            // batch rows x H
  int section_heads;        // how many heads are worked on together
  int box_keys;             // the keys of one load, which lie in one page
  unsigned* tickets;        // hands out the blocks after each SM's first
};

}  // namespace ds_ops
