// From a mixture of experts to the parameters of csrc/experts. ds_ops/ops/experts.py has checked how its weights lie.
#pragma once

#include "bindings/quantized.h"
#include "expert_params.h"

namespace ds_ops::experts {

// Where each field lies in the named tuples of ds_ops/expert_options.py, as in fields.h.
struct RoutingField {
  enum { kTopK, kIsSigmoid, kRenormalizes, kScale, kChoiceBias, kGroups, kKeptGroups, kLogitScale, kExpertScales };
};

struct GatedPartField {
  enum { kResult, kGate };
};

struct ClampedGateField {
  enum { kLimit, kAlpha };
};

struct ExpertMatricesField {
  enum { kWeight, kBias };
};

struct ExpertsField {
  enum { kNumber, kInput, kOutput, kActivation, kIsInterleaved };
};

// Of [B, S, any width], which may be some columns of a dense tensor.
inline int64_t token_stride(const char* name, const Tensor& t) {
  const bool is_even = t.size(0) == 1 || t.size(1) == 1 || t.stride(0) == t.size(1) * t.stride(1);
  if (is_even && t.stride(2) <= 1) return t.stride(t.size(1) > 1);
  throw py::value_error(std::string(name) + " must have dense rows at equal distances: call contiguous()");
}

inline bool score(const Library& library, py::handle logits, py::handle normed, py::handle x_object,
                  py::handle router_object, py::handle norm) {
  const Tensor x(x_object), router(router_object);
  ScoreParams p{};
  p.x = x.data();
  p.tokens = x.size(0) * x.size(1), p.width = x.size(2), p.experts = router.size(0);
  p.norm = layers::read_norm(norm, x);
  p.has_float_weights = router.element_bytes() == sizeof(float) && router.is_beside(x);
  p.weights =
      layers::checked("a router's weight", router_object, {p.experts, p.width}, p.has_float_weights ? router : x);
  p.normed = Tensor(normed).data();
  p.logits = static_cast<float*>(Tensor(logits).data());
  const bool has_dense_norm = Tensor(norm.cast<py::tuple>()[NormField::kWeight]).stride(0) == 1;
  return has_dense_norm && router.stride(1) == 1 && router.stride(0) == p.width && library.launch(p, x);
}

inline Routing read_routing(const py::tuple& routing, py::handle logits_object, int experts, const Tensor& x) {
  const Tensor logits(logits_object), bias(routing[RoutingField::kChoiceBias]);
  const bool is_float = logits.element_bytes() == sizeof(float) && logits.is_beside(x);
  const bool has_bias = bias.axes() == 1 && bias.size(0) == experts && bias.element_bytes() == sizeof(float);
  if (bias.data() && !(has_bias && bias.is_beside(x) && bias.stride(0) <= 1)) {
    throw py::value_error("a router's bias must hold one float32 for each expert, on its input's device");
  }
  return {layers::checked("a router's result", logits_object, {x.size(0), x.size(1), experts}, is_float ? logits : x),
          token_stride("a router's result", logits),
          is_float,
          experts,
          routing[RoutingField::kTopK].cast<int>(),
          routing[RoutingField::kIsSigmoid].cast<bool>(),
          routing[RoutingField::kRenormalizes].cast<bool>(),
          routing[RoutingField::kScale].cast<float>(),
          static_cast<const float*>(bias.data()),
          routing[RoutingField::kGroups].cast<int>(),
          routing[RoutingField::kKeptGroups].cast<int>(),
          routing[RoutingField::kLogitScale].cast<float>(),
          layers::checked("the experts' scales", routing[RoutingField::kExpertScales], {experts}, x)};
}

inline void read_codes(const py::tuple& weight, int experts, const Tensor& x, ExpertMatrices& m) {
  const Tensor codes(weight[QuantizedWeightField::kCodes]), scales(weight[QuantizedWeightField::kScales]);
  const auto format = weight[QuantizedWeightField::kFormat].cast<std::string_view>();
  const int group = weight[QuantizedWeightField::kGroup].cast<int>();
  const int scale_rows = weight[QuantizedWeightField::kScaleRows].cast<int>(), scale_bytes = format == "mxfp4" ? 1 : 4;
  const int64_t rows = int64_t(experts) * m.rows;
  m.line_bytes = layers::units_of(m.inputs, 32) * (format.back() == '4' ? 16 : 32);
  const bool is_dense = codes.stride(1) == 1 && codes.stride(0) == m.line_bytes;
  layers::check_matrix("codes", codes, rows, m.line_bytes, 1,
                       is_dense && reinterpret_cast<uintptr_t>(codes.data()) % 16 == 0, x);
  layers::check_matrix("scales", scales, layers::units_of(rows, scale_rows),
                       group ? layers::units_of(m.inputs, group) : 1, scale_bytes,
                       reinterpret_cast<uintptr_t>(scales.data()) % 4 == 0, x);
  m.weights = static_cast<const char*>(codes.data()), m.expert_bytes = int64_t(m.rows) * m.line_bytes;
  m.scales = static_cast<const char*>(scales.data());
  m.scale_row_bytes = scales.stride(0) * scale_bytes, m.scale_group_bytes = scales.stride(1) * scale_bytes;
  m.scale_row_bits = __builtin_ctz(scale_rows);
}

inline ExpertMatrices read_matrices(const py::tuple& matrices, int experts, int rows, int inputs, const Tensor& x) {
  ExpertMatrices m{};
  m.rows = rows, m.inputs = inputs;
  m.bias = layers::checked("the experts' bias", matrices[ExpertMatricesField::kBias], {experts, rows}, x);
  const py::handle weight = matrices[ExpertMatricesField::kWeight];
  if (weight.is_tuple()) {
    read_codes(weight, experts, x, m);
  } else {
    const Tensor plain(weight);
    m.weights = static_cast<const char*>(layers::checked("the experts' weight", weight, {experts, rows, inputs}, x));
    m.transposed = plain.stride(2) != 1;
    m.expert_bytes = plain.stride(0) * x.element_bytes();
    m.line_bytes = plain.stride(m.transposed ? 2 : 1) * x.element_bytes();
  }
  if (int64_t(m.transposed ? inputs : rows) * m.line_bytes > INT32_MAX) {
    throw py::value_error("the kernels take up to 2 GB for one matrix of one expert: set DS_OPS_BACKEND=fallback");
  }
  return m;
}

inline void mix(const Library& library, py::handle out, bool adds, py::handle x_object, py::handle logits,
                const py::tuple& routing, const py::tuple& experts, py::handle activation, py::handle shared,
                py::handle scratch_object, py::handle lists_object) {
  const Tensor x(x_object), scratch(scratch_object), lists(lists_object);
  const int number = experts[ExpertsField::kNumber].cast<int>(), width = x.size(2);
  if (reinterpret_cast<uintptr_t>(x.data()) % 16 || reinterpret_cast<uintptr_t>(Tensor(out).data()) % 16) {
    throw py::value_error("the experts' input and result must be aligned to 16 bytes: clone them");
  }
  ExpertsParams p{};
  p.x = x.data();
  p.out = layers::checked("the residual", out, {x.size(0), x.size(1), width}, x);
  p.adds = adds;
  p.tokens = x.size(0) * x.size(1);
  if (!shared.is_none()) {
    const auto part = shared.cast<py::tuple>();
    p.shared =
        layers::checked("a shared expert's result", part[GatedPartField::kResult], {x.size(0), x.size(1), width}, x);
    p.shared_gates = layers::checked("its gate", part[GatedPartField::kGate], {x.size(0), x.size(1), 1}, x);
    p.shared_gate_stride = token_stride("a shared expert's gate", Tensor(part[GatedPartField::kGate]));
  }
  p.routing = read_routing(routing, logits, number, x);
  const int64_t pairs = int64_t(p.tokens) * p.routing.top_k, inner_width = scratch.size(0) / pairs - width;
  p.inner = scratch.data();
  p.parts = static_cast<char*>(p.inner) + pairs * inner_width * x.element_bytes();
  p.input = read_matrices(experts[ExpertsField::kInput], number, 2 * inner_width, width, x);
  p.output = read_matrices(experts[ExpertsField::kOutput], number, width, inner_width, x);
  p.is_interleaved = experts[ExpertsField::kIsInterleaved].cast<bool>();
  if ((p.is_clamped = activation.is_tuple())) {
    const auto gate = activation.cast<py::tuple>();
    p.limit = gate[ClampedGateField::kLimit].cast<float>(), p.alpha = gate[ClampedGateField::kAlpha].cast<float>();
  } else {
    p.activation = Activation(activation.cast<int>());
  }
  if (lists.data()) {
    p.shares = static_cast<float*>(lists.data());
    p.counts = static_cast<int*>(lists.data()) + pairs, p.lists = p.counts + number;
  }
  library.launch(p, x);
}

}  // namespace ds_ops::experts
