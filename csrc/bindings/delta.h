// From a gated delta net to the parameters of csrc/delta. ds_ops/ops/delta.py has checked its shape and alignment.
#pragma once

#include "bindings/attention.h"
#include "delta_params.h"

namespace ds_ops::delta {

// Where each field lies in the named tuples of ds_ops/mixer_options.py, as in fields.h.
struct DeltaShapeField {
  enum { kKeyHeads, kValueHeads, kKeySize, kValueSize, kTaps };
};

struct DeltaNetField {
  enum { kShape, kFilters, kDecayLog, kDecayBias, kNorm, kByKeyHead };
};

struct DeltaStatesField {
  enum { kMatrices, kHistory };
};

struct DeltaRunsField {
  enum { kLengths, kCuSeqlens, kSlots, kIsTrial, kAccepted, kPlace };
};

inline int64_t scratch_bytes(const Library&, int64_t tokens, const py::tuple& shape) {
  return delta_scratch_bytes(tokens, shape[DeltaShapeField::kKeyHeads].cast<int>(),
                             shape[DeltaShapeField::kValueHeads].cast<int>());
}

inline void read_net(const py::tuple& net, const Tensor& x, DeltaParams& p) {
  const auto shape = net[DeltaNetField::kShape].cast<py::tuple>(), norm = net[DeltaNetField::kNorm].cast<py::tuple>();
  p.key_heads = shape[DeltaShapeField::kKeyHeads].cast<int>();
  p.value_heads = shape[DeltaShapeField::kValueHeads].cast<int>();
  p.by_key_head = net[DeltaNetField::kByKeyHead].cast<bool>();
  const int channels = (2 * p.key_heads + p.value_heads) * kDeltaSize;
  p.width = channels + p.value_heads * (kDeltaSize + 2);
  p.filters = layers::checked("a convolution's weight", net[DeltaNetField::kFilters], {channels, kTaps}, x);
  p.decay_log = layers::checked("A_log", net[DeltaNetField::kDecayLog], {p.value_heads}, x);
  p.decay_bias = layers::checked("dt_bias", net[DeltaNetField::kDecayBias], {p.value_heads}, x);
  p.norm_weight = layers::checked("a norm's weight", norm[NormField::kWeight], {kDeltaSize}, x);
  p.eps = norm[NormField::kEps].cast<float>();
}

inline void read_runs(const py::tuple& runs, const Tensor& x, DeltaParams& p) {
  const Tensor bounds(runs[DeltaRunsField::kCuSeqlens]);
  p.batch = bounds.data() ? bounds.size(0) - 1 : x.size(0);
  p.tokens = x.size(0) * x.size(1), p.sequence_tokens = x.size(1);
  if (const py::handle lengths = runs[DeltaRunsField::kLengths]; lengths.is_int()) {
    p.length = lengths.cast<int>();
  } else {
    p.lengths = attention::table<int>(Tensor(lengths));
  }
  p.bounds = attention::table<int>(bounds);
  p.routes = attention::table<int>(Tensor(runs[DeltaRunsField::kSlots]));
  p.accepted = attention::table<int>(Tensor(runs[DeltaRunsField::kAccepted]));
  p.is_trial = runs[DeltaRunsField::kIsTrial].cast<bool>();
  p.place = static_cast<const DeltaStates*>(Tensor(runs[DeltaRunsField::kPlace]).data());
}

inline void check_states(const Tensor& matrices, const Tensor& history, const Tensor& x, int heads) {
  const auto is_dense = [&](const Tensor& t, int rows, int columns) {
    const bool has_shape = t.axes() == 4 && t.size(1) == heads && t.size(2) == rows && t.size(3) == columns;
    const bool has_slots = t.size(0) == matrices.size(0) && (t.size(0) < 2 || t.stride(0) == heads * rows * columns);
    return has_shape && has_slots && t.stride(1) == rows * columns && t.stride(2) == columns && t.stride(3) == 1;
  };
  const bool has_kinds = matrices.element_bytes() == sizeof(float) && matrices.is_beside(x) && history.has_kind_of(x);
  if (has_kinds && is_dense(matrices, kDeltaSize, kDeltaSize) && is_dense(history, 3 * kDeltaSize, kTaps)) return;
  throw py::value_error("a delta net's states are not dense, or not of its shape, dtype and device: allocate others");
}

inline void delta(const Library& library, py::handle out, py::handle projected, const py::tuple& net,
                  const py::tuple& states, const py::tuple& runs, int step_tokens, py::handle scratch) {
  const Tensor x(projected), matrices(states[DeltaStatesField::kMatrices]);
  DeltaParams p{};
  read_net(net, x, p);
  read_runs(runs, x, p);
  p.projected = layers::checked("a delta net's projection", projected, {x.size(0), x.size(1), p.width}, x);
  p.out = Tensor(out).data();
  check_states(matrices, Tensor(states[DeltaStatesField::kHistory]), x, p.value_heads);
  p.states = {static_cast<float*>(matrices.data()), Tensor(states[DeltaStatesField::kHistory]).data()};
  p.slots = p.place ? p.batch : matrices.size(0);
  p.step_tokens = step_tokens;
  p.scratch = Tensor(scratch).data();
  library.launch(p, x);
}

}  // namespace ds_ops::delta
