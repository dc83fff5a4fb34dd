// What the binding hands to the kernels in adapters/.
#pragma once

#include "layer_params.h"

namespace ds_ops {

// ds_ops.adapter_options.LowRank, as ds_ops/ops/adapters.py writes it to the device.
struct alignas(16) LowRank {
  const void *down, *up;  // [rank, inputs] and [outputs, rank]
  int64_t rank;           // 0 where the adapter leaves this part alone
  double scale;
};

struct AdaptParams : Queue {
  const void* x;         // [tokens, inputs]
  const void* base;      // [tokens, the outputs of all parts]
  void* out;             // the same, or with a gate half as wide
  const LowRank* table;  // [adapters, parts]
  Table<int> picks;      // [B, S]; null means the first adapter for all
  float* inner;          // [splits, tokens, parts, ranks]: x times `down`, over each split of the inputs
  int tokens, sequence_tokens, inputs, adapters, parts, ranks, splits;
  int outputs[kMostWeightParts], all_outputs;
  Activation activation;
  bool gated;
};

}  // namespace ds_ops
