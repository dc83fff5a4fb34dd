// What the binding hands to the kernels in layers/. Tensors are dense unless strides are given.
#pragma once

#include "params.h"

namespace ds_ops {

// ds_ops.options.Norm
struct Norm {
  bool exists, centred;
  const void *weight, *bias;  // either may be null
  float eps, offset;
};

// In the order of ACTIVATIONS in ds_ops/ops/layer_kernels.py.
enum class Activation { kNone, kRelu, kSilu, kGelu, kGeluTanh };

struct NormJob {
  Vectors x;  // with any alignment
  void* out;
  int heads;  // 0 where there is no second tensor
  Norm norm;
};

struct NormalizeParams : Queue {
  NormJob jobs[2];
  bool adds;              // to what `out` holds
  const void* sum_scale;  // null, or one element that multiplies that sum
  int batch, tokens, width;
};

struct ActivateParams : Queue {
  const void* x;  // [tokens, width], or with `gated` [tokens, 2 * width]
  void* out;
  int tokens, width;
  Activation activation;
  bool gated;
};

struct GateParams : Queue {
  void* x;  // [batch, tokens, heads, width]
  Vectors gates;
  int batch, tokens, heads, width;
};

constexpr int kMostWeightParts = 4;

// The weights of some adjacent outputs. A gated projection has one part, with the weights of the gate.
struct WeightPart {
  const void *weight, *bias;                // a bias may be null
  const void *scaled_weight, *scaled_bias;  // of what the gate scales
  int first_output, outputs;
};

// Of one quantised matrix.
struct Scales {
  const float* data;
  int row, group;  // strides
};

struct ProjectParams : Queue {
  const void* x;  // [tokens, inputs]
  WeightPart parts[kMostWeightParts];
  int part_count;
  int stride;       // the elements from one row of any weights to the next; of codes, the units of 16 bits
  bool transposed;  // there is one part, and its rows are inputs, not outputs
  void* out;
  bool adds;
  int tokens, inputs, outputs;
  Norm norm;
  void* normed;  // if not null, it gets the norm of x
  Activation activation;
  bool gated, is_output;
  Scales scales[kMostWeightParts];  // of each part, or of a gate and of what it scales
  int scale_row_bits;               // 2 to this power of adjacent outputs share a scale
  const float* token_scales;        // if not null, x holds FP8 codes, in rows as long as the weights'
  const char* following;            // what is read next: only a hint
  int64_t following_bytes;
};

struct RoundParams : Queue {
  const void* x;  // [tokens, width]
  Norm norm;
  uint8_t* codes;  // [tokens, stride], filled up with zeros
  float* scales;   // [tokens]
  int tokens, width, stride;
};

struct EmbedParams : Queue {
  Table<int64_t> ids;  // [B, S]
  const void* table;   // [rows, width]
  void* out;
  bool adds;
  int batch, tokens, width;
  int64_t rows, offset;  // an id's row is id + offset
};

struct MoveParams : Queue {
  const Vectors* places;  // of each layer's K and V, in device memory
  const int* slots;       // [B]: those of the trees' roots
  Table<int64_t> path;    // [B, depths]
  int depths, caches, batch, kv_heads, head_size;
};

}  // namespace ds_ops
