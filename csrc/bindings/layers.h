// From tensors and options to the parameters of the kernels in csrc/layers.
#pragma once

#include "bindings/library.h"
#include "layer_params.h"

namespace ds_ops::layers {

inline Norm read_norm(py::handle object) {
  enum Field { kCentred, kWeight, kBias, kEps, kOffset };
  if (object.is_none()) return {};
  const auto norm = object.cast<py::tuple>();
  return {true,
          norm[kCentred].cast<bool>(),
          Tensor(norm[kWeight]).data(),
          Tensor(norm[kBias]).data(),
          norm[kEps].cast<float>(),
          norm[kOffset].cast<float>()};
}

// x is [B, S, width] or [B, S, H, width].
inline void normalize(const Library& library, py::handle out, bool adds, py::handle x_object, py::handle norm) {
  const Tensor x(x_object);
  const bool has_heads = x.axes() == 4;
  NormalizeParams p{};
  p.x = {x.data(), x.stride(0), has_heads ? x.stride(2) : 0, x.stride(1)};
  p.out = Tensor(out).data();
  p.adds = adds;
  p.batch = x.size(0);
  p.tokens = x.size(1);
  p.heads = has_heads ? x.size(2) : 1;
  p.width = x.size(x.axes() - 1);
  p.norm = read_norm(norm);
  library.launch(p, x);
}

inline void activate(const Library& library, py::handle out_object, py::handle x, int activation, bool gated) {
  const Tensor out(out_object);
  ActivateParams p{};
  p.x = Tensor(x).data();
  p.out = out.data();
  p.tokens = out.size(0) * out.size(1);
  p.width = out.size(2);
  p.activation = Activation(activation);
  p.gated = gated;
  library.launch(p, out);
}

inline bool project(const Library& library, py::handle out_object, bool adds, py::handle x_object, py::handle norm,
                    py::handle weight, py::handle bias, int activation, bool gated) {
  const Tensor x(x_object), out(out_object);
  ProjectParams p{};
  p.x = x.data();
  p.weight = Tensor(weight).data();
  p.bias = Tensor(bias).data();
  p.out = out.data();
  p.adds = adds;
  p.tokens = x.size(0) * x.size(1);
  p.inputs = x.size(2);
  p.outputs = out.size(2);
  p.norm = read_norm(norm);
  p.activation = Activation(activation);
  p.gated = gated;
  return library.launch(p, x);
}

inline void choose(const Library& library, py::handle logits_object, py::handle scratch, const py::tuple& progress) {
  enum Field { kChoice, kTokens, kPositions, kLengths, kFinished, kMarks, kLog };
  const Tensor logits(logits_object), log(progress[kLog]);
  ChooseParams p{};
  p.logits = logits.data();
  p.scratch = Tensor(scratch).data();
  p.choice = static_cast<const Choice*>(Tensor(progress[kChoice]).data());
  p.tokens = static_cast<int64_t*>(Tensor(progress[kTokens]).data());
  p.positions = static_cast<int64_t*>(Tensor(progress[kPositions]).data());
  p.lengths = static_cast<int*>(Tensor(progress[kLengths]).data());
  p.finished = static_cast<bool*>(Tensor(progress[kFinished]).data());
  p.marks = static_cast<uint8_t*>(Tensor(progress[kMarks]).data());
  p.log = static_cast<int64_t*>(log.data());
  p.batch = logits.size(0);
  p.vocabulary = logits.size(1);
  p.log_length = log.size(0);
  library.launch(p, logits);
}

}  // namespace ds_ops::layers
