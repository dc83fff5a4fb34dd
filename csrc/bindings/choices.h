// From tensors and options to the parameters of the kernels that choose tokens.
#pragma once

#include "bindings/fields.h"
#include "bindings/library.h"
#include "choice_params.h"

namespace ds_ops::choices {

template <typename T>
void point(T*& pointer, py::handle tensor) {
  pointer = static_cast<T*>(Tensor(tensor).data());
}

inline ProgressParams read_progress(const py::tuple& progress) {
  const Tensor choices(progress[ProgressField::kChoice]), marks(progress[ProgressField::kMarks]);
  ProgressParams p{{static_cast<const double*>(choices.data()), choices.axes() == 2 ? choices.stride(0) : 0, 1}};
  point(p.tokens, progress[ProgressField::kTokens]);
  point(p.positions, progress[ProgressField::kPositions]);
  point(p.lengths, progress[ProgressField::kLengths]);
  point(p.finished, progress[ProgressField::kFinished]);
  point(p.marks, progress[ProgressField::kMarks]);
  point(p.log, progress[ProgressField::kLog]);
  point(p.streams, progress[ProgressField::kStreams]);
  p.batch = marks.size(0);
  p.vocabulary = marks.size(1);
  p.log_length = Tensor(progress[ProgressField::kLog]).size(0);
  return p;
}

inline TreeParams read_tree(const py::tuple& tree) {
  TreeParams p{};
  point(p.tokens, tree[TreeField::kTokens]);
  point(p.positions, tree[TreeField::kPositions]);
  point(p.slots, tree[TreeField::kSlots]);
  point(p.ancestors, tree[TreeField::kAncestors]);
  point(p.chances, tree[TreeField::kChances]);
  point(p.offers, tree[TreeField::kOffers]);
  point(p.offer_chances, tree[TreeField::kOfferChances]);
  point(p.history, tree[TreeField::kHistory]);
  point(p.final_lengths, tree[TreeField::kFinalLengths]);
  point(p.path, tree[TreeField::kPath]);
  point(p.rounds, tree[TreeField::kRounds]);
  point(p.log, tree[TreeField::kLog]);
  p.nodes = Tensor(tree[TreeField::kAncestors]).size(1);
  p.history_length = Tensor(tree[TreeField::kHistory]).size(1);
  p.depths = Tensor(tree[TreeField::kPath]).size(1);
  p.log_length = Tensor(tree[TreeField::kLog]).size(0);
  return p;
}

inline ChooseParams read_logits(const Tensor& logits, py::handle scratch, py::handle vocabulary,
                                const py::tuple& progress) {
  ChooseParams p{};
  p.logits = logits.data();
  point(p.vocabulary, vocabulary);
  p.outputs = logits.size(logits.axes() - 1);
  point(p.scratch, scratch);
  p.progress = read_progress(progress);
  p.progress.batch = logits.size(0);
  return p;
}

inline bool choose(const Library& library, py::handle logits_object, py::handle scratch, py::handle vocabulary,
                   const py::tuple& progress) {
  const Tensor logits(logits_object);
  ChooseParams p = read_logits(logits, scratch, vocabulary, progress);
  return library.launch(p, logits);
}

inline bool offer(const Library& library, py::handle logits_object, py::handle scratch, py::handle vocabulary,
                  const py::tuple& progress, const py::tuple& tree, int first_node, int count) {
  const Tensor logits(logits_object);
  OfferParams p{read_logits(logits, scratch, vocabulary, progress), read_tree(tree), first_node, int(logits.size(1)),
                count};
  return library.launch(p, logits);
}

inline void tree(const Library& library, int stage, const py::tuple& progress, const py::tuple& tree, int size,
                 int longest_match, int trunk, int added, int offer_count) {
  TreeStageParams p{{},    TreeStage(stage), read_progress(progress), read_tree(tree), size, longest_match, trunk,
                    added, offer_count};
  library.launch(p, Tensor(tree[TreeField::kTokens]));
}

}  // namespace ds_ops::choices
