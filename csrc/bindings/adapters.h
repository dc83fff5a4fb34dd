// From a projection's adapters to the parameters of csrc/adapters. ds_ops/ops/adapters.py has checked their weights.
#pragma once

#include "adapter_params.h"
#include "bindings/layers.h"

namespace ds_ops::adapters {

inline void adapt(const Library& library, py::handle out, py::handle base, py::handle x_object, py::handle table_object,
                  const py::tuple& outputs, py::handle picks_object, py::handle inner_object, int activation,
                  bool gated) {
  const Tensor x(x_object), table(table_object), picks(picks_object), inner(inner_object);
  const bool has_shape = picks.axes() == 2 && picks.size(0) == x.size(0) && picks.size(1) == x.size(1);
  if (picks.data() && !(has_shape && picks.element_bytes() == sizeof(int) && picks.is_beside(x))) {
    throw py::value_error("the adapters' picks must be one int32 for each token, on the tokens' device");
  }
  AdaptParams p{};
  p.parts = outputs.size();
  for (int part = 0; part < p.parts; ++part) p.all_outputs += p.outputs[part] = outputs[part].cast<int>();
  p.x = x.data();
  p.base = layers::checked("a projection's result", base, {x.size(0), x.size(1), p.all_outputs}, x);
  p.out = Tensor(out).data();
  p.table = static_cast<const LowRank*>(table.data());
  p.picks = {static_cast<const int*>(picks.data()), picks.stride(0), picks.stride(1)};
  p.inner = static_cast<float*>(inner.data());
  p.tokens = x.size(0) * x.size(1), p.sequence_tokens = x.size(1), p.inputs = x.size(2);
  p.adapters = table.size(0) / p.parts;
  p.splits = inner.size(0), p.ranks = inner.size(3);
  p.activation = Activation(activation), p.gated = gated;
  library.launch(p, x);
}

}  // namespace ds_ops::adapters
