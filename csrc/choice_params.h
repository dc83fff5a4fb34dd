// What the binding hands to the kernels that choose tokens, and that build and check trees of them. Tensors are dense.
#pragma once

#include "params.h"

namespace ds_ops {

constexpr uint8_t kSeen = 1, kEnds = 2;  // SEEN and ENDS in ds_ops/options.py
constexpr int kMostNodes = 64;           // MAX_TREE_TOKENS there
constexpr int kMostOffers = 8;           // MAX_OFFERS there

// ds_ops.options.Choice, as float64 in device memory, so that one graph serves any settings.
struct Choice {
  double samples, penalty, temperature, top_k, top_p, min_p, least_length, pad_token, seed;
};

constexpr int kScratchPadding = 1 << 14;  // SCRATCH_PADDING in ds_ops/ops/choice_kernels.py

// ds_ops.options.Progress
struct ProgressParams {
  Table<double> choices;  // a Choice in each row
  int64_t *tokens, *positions;
  int* lengths;
  bool* finished;
  uint8_t* marks;
  int64_t* log;
  const int* streams;  // null for the rows' own numbers
  int batch, vocabulary, log_length;

#ifdef __CUDACC__
  __device__ const Choice& choice(int row) const {
    return *reinterpret_cast<const Choice*>(choices.data + row * choices.row);
  }
  __device__ uint8_t* marks_of(int row) const { return marks + int64_t(row) * vocabulary; }
  // A pad token need not be one that the model has.
  __device__ int known(int64_t token) const { return token >= 0 && token < vocabulary ? token : 0; }
#endif
};

// ds_ops.options.Tree
struct TreeParams {
  int64_t *tokens, *positions;
  int* slots;
  int64_t* ancestors;
  float* chances;
  int* offers;
  float* offer_chances;
  int* history;
  const int* final_lengths;
  int64_t* path;
  int* rounds;
  int64_t* log;
  int nodes, history_length, depths, log_length;
};

struct ChooseParams : Queue {
  const void* logits;     // [rows, outputs]
  const int* vocabulary;  // null, or the token of each output
  int outputs;
  void* scratch;  // float32 [rows, outputs rounded up to kScratchPadding]; if null, a launch that needs it declines
  ProgressParams progress;
};

// A row of logits for each of some adjacent nodes of each tree.
struct OfferParams : ChooseParams {
  TreeParams tree;
  int first_node, node_count, offer_count;
};

// In the order of TREE_STAGES in ds_ops/ops/choice_kernels.py.
enum class TreeStage { kPlant, kGrow, kAccept };

struct TreeStageParams : Queue {
  TreeStage stage;
  ProgressParams progress;
  TreeParams tree;
  int size;                       // the nodes that a tree has after planting, and before the other stages
  int longest_match;              // of planting
  int trunk, added, offer_count;  // of growing
};

}  // namespace ds_ops
