// What the binding hands to the kernels in experts/. A pair is a token with one of its picks: number token x top_k +
// pick.
#pragma once

#include "layer_params.h"

namespace ds_ops {

// ds_ops.expert_options.Routing, with the logits.
struct Routing {
  const void* logits;    // [tokens, experts]
  int64_t logit_stride;  // from one token to the next
  bool has_float_logits;
  int experts, top_k;
  bool is_sigmoid, renormalizes;
  float scale;
  const float* choice_bias;  // may be null
  int groups, kept_groups;
  float logit_scale;
  const void* expert_scales;  // may be null
};

struct ScoreParams : Queue {
  const void* x;  // [tokens, width]
  Norm norm;
  const void* weights;  // [experts, width]
  bool has_float_weights;
  void* normed;
  float* logits;
  int tokens, width, experts;
};

// One matrix of each expert.
struct ExpertMatrices {
  const char* weights;
  int64_t expert_bytes;
  int line_bytes;  // from one row to the next, or where they are transposed from one input to the next
  bool transposed;
  int rows, inputs;
  const char* scales;                          // of the rows of all experts
  int64_t scale_row_bytes, scale_group_bytes;  // strides
  int scale_row_bits;                          // 2 to this power of adjacent rows share a scale
  const void* bias;                            // [experts, rows], or null
};

struct ExpertsParams : Queue {
  const void* x;  // [tokens, width]
  void* inner;    // [pairs, input.rows / 2]
  void* parts;    // [pairs, width]: what each pair adds to its token
  void* out;      // [tokens, width]
  bool adds;
  const void *shared, *shared_gates;  // null, or a `GatedPart`
  int64_t shared_gate_stride;
  int tokens;
  Routing routing;
  ExpertMatrices input, output;
  bool is_interleaved;  // the rows of the gate and of what it scales take turns
  Activation activation;
  bool is_clamped;  // ds_ops.expert_options.ClampedGate, in place of that
  float limit, alpha;
  // Null for so few tokens that each pair is computed by itself.
  int* counts;    // [experts]: of each one's pairs
  int* lists;     // [experts, tokens]: those pairs, in any order
  float* shares;  // [pairs]: the weight of each
};

}  // namespace ds_ops
