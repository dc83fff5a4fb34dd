// What the binding hands to the kernels in delta/. ds_ops/mixer_options.py has the arithmetic and the layouts.
#pragma once

#include "params.h"

namespace ds_ops {

constexpr int kDeltaSize = 128;   // of a key and of a value
constexpr int kTaps = 4;          // of the convolution
constexpr int kChunkTokens = 64;  // whose updates one triangular system gives

struct DeltaStates {
  float* matrices;
  void* history;
};

struct DeltaParams : Queue {
  const void* projected;  // [tokens, width]
  void* out;              // [tokens, value_heads x kDeltaSize]
  int tokens, width, key_heads, value_heads;
  bool by_key_head;
  const void *filters, *decay_log, *decay_bias, *norm_weight;
  float eps;

  DeltaStates states;
  const DeltaStates* place;  // null, or in place of those. No kernel that may overlap with this one writes it
  int slots;

  int batch, sequence_tokens;                    // the second is that of a rectangle
  Table<int> lengths, bounds, routes, accepted;  // `DeltaRuns`, whose slots are the routes. Any may be null
  int length;                                    // of all, where `lengths` is null
  bool is_trial;
  int step_tokens;  // a sequence that brings more is left to the kernels for chunks
  void* scratch;
};

// What the kernels for chunks leave for each other, of one token. All elements have 16 bits.
struct alignas(16) KeyRecord {
  uint16_t q[kDeltaSize], k[kDeltaSize];  // of unit length
};

// Its rows end with the 16 columns that hold the diagonal.
struct alignas(32) ValueRecord {
  // How its update follows from what each token of its chunk finds amiss, as the sum of two rows.
  uint16_t solution[2][kChunkTokens];
  uint16_t weights[kChunkTokens];               // how its result follows from their updates
  float since_start, until_end, whole, unused;  // the chunk's decay up to this token, after it, and in all
};

// The scratch memory holds [key_heads, tokens] of the first, and then [value_heads, tokens] of the second.
inline int64_t delta_scratch_bytes(int64_t tokens, int key_heads, int value_heads) {
  return tokens * (key_heads * sizeof(KeyRecord) + value_heads * sizeof(ValueRecord));
}

}  // namespace ds_ops
