// From tensors and options to the parameters of the kernels in csrc/layers.
#pragma once

#include <string>
#include <utility>

#include "bindings/fields.h"
#include "bindings/library.h"
#include "layer_params.h"

namespace ds_ops::layers {

// A model's weights may have been edited in any way. Here the check costs a few nanoseconds.
inline void* checked(const char* name, py::handle object, std::initializer_list<int64_t> shape, const Tensor& x) {
  if (object.is_none()) return nullptr;
  const Tensor tensor(object);
  bool fits = tensor.axes() == int(shape.size()) && tensor.has_kind_of(x);
  for (int axis = 0; fits && axis < tensor.axes(); ++axis) fits = tensor.size(axis) == shape.begin()[axis];
  if (fits) return tensor.data();
  std::string wanted;
  for (const int64_t size : shape) wanted += (wanted.empty() ? "" : ", ") + std::to_string(size);
  const py::object sizes(PySequence_List(object.attr("shape").ptr()));
  py::raise(PyExc_ValueError,
            "%s is %S in %S on %S, and must be [%s] in its input's dtype and on its device: check the model's weights",
            name, sizes.ptr(), object.attr("dtype").ptr(), object.attr("device").ptr(), wanted.c_str());
}

inline Norm read_norm(py::handle object, const Tensor& x) {
  if (object.is_none()) return {};
  const auto norm = object.cast<py::tuple>();
  const int64_t width = x.size(x.axes() - 1);
  return {true,
          norm[NormField::kCentred].cast<bool>(),
          checked("a norm's weight", norm[NormField::kWeight], {width}, x),
          checked("a norm's bias", norm[NormField::kBias], {width}, x),
          norm[NormField::kEps].cast<float>(),
          norm[NormField::kOffset].cast<float>()};
}

// x is [B, S, width] or [B, S, H, width].
inline NormJob read_norm_job(py::handle out, const Tensor& x, py::handle norm) {
  const bool has_heads = x.axes() == 4;
  return {{x.data(), x.stride(0), has_heads ? x.stride(2) : 0, x.stride(1)},
          has_heads ? checked("the residual", out, {x.size(0), x.size(1), x.size(2), x.size(3)}, x)
                    : checked("the residual", out, {x.size(0), x.size(1), x.size(2)}, x),
          has_heads ? int(x.size(2)) : 1,
          read_norm(norm, x)};
}

inline NormalizeParams read_norm_params(py::handle out, const Tensor& x, py::handle norm) {
  NormalizeParams p{};
  p.jobs[0] = read_norm_job(out, x, norm);
  p.batch = x.size(0);
  p.tokens = x.size(1);
  p.width = x.size(x.axes() - 1);
  return p;
}

inline void normalize(const Library& library, py::handle out, bool adds, py::handle x_object, py::handle norm,
                      py::handle sum_scale) {
  const Tensor x(x_object);
  NormalizeParams p = read_norm_params(out, x, norm);
  p.adds = adds;
  p.sum_scale = checked("a layer's scale", sum_scale, {1}, x);
  library.launch(p, x);
}

inline void normalize_heads(const Library& library, py::handle q_out, py::handle q_object, py::handle q_norm,
                            py::handle k_out, py::handle k_object, py::handle k_norm) {
  const Tensor q(q_object), k(k_object);
  NormalizeParams p = read_norm_params(q_out, q, q_norm);
  checked("K", k_object, {p.batch, p.tokens, k.size(2), p.width}, q);
  p.jobs[1] = read_norm_job(k_out, k, k_norm);
  library.launch(p, q);
}

inline void activate(const Library& library, py::handle out_object, py::handle x, int activation, bool gated) {
  const Tensor out(out_object);
  ActivateParams p{};
  p.x = checked("a projection's result", x, {out.size(0), out.size(1), out.size(2) << gated}, out);
  p.out = out.data();
  p.tokens = out.size(0) * out.size(1);
  p.width = out.size(2);
  p.activation = Activation(activation);
  p.gated = gated;
  library.launch(p, out);
}

// Turns the gate's rows and the scaled ones, in two equal parts or as the halves of one, into the kernels' one part.
inline bool pair_halves(int element_bytes, bool gate_last, ProjectParams& p) {
  WeightPart &gate = p.parts[0], &scaled = p.parts[1];
  if (p.outputs % 2 || (p.part_count > 1 && (p.part_count > 2 || gate.outputs != scaled.outputs))) return false;
  p.outputs /= 2;
  if (p.part_count == 1) {
    const int64_t bytes = int64_t(p.outputs) * element_bytes;
    scaled.weight = static_cast<const char*>(gate.weight) + bytes * (p.transposed ? 1 : p.stride);
    scaled.bias = gate.bias ? static_cast<const char*>(gate.bias) + bytes : nullptr;
  }
  if (gate_last) std::swap(gate, scaled);
  gate = {gate.weight, gate.bias, scaled.weight, scaled.bias, 0, p.outputs};
  p.part_count = 1;
  return true;
}

// False if the kernels cannot read the weights where they lie.
inline bool read_weights(const py::tuple& projection, const Tensor& x, ProjectParams& p) {
  const auto weights = projection[ProjectionField::kWeights].cast<py::tuple>();
  const auto biases = projection[ProjectionField::kBiases].cast<py::tuple>();
  const bool by_input = projection[ProjectionField::kByInput].cast<bool>();
  const bool gate_last = projection[ProjectionField::kGateLast].cast<bool>();
  if ((p.part_count = weights.size()) > kMostWeightParts) return false;
  for (int i = 0; i < p.part_count; ++i) {
    const Tensor weight(weights[i]), bias(biases[i]);
    const int64_t rows = weight.size(by_input), output_stride = weight.stride(by_input);
    const int64_t input_stride = weight.stride(!by_input);
    p.parts[i] = {
        checked("a projection's weight", weights[i], {by_input ? p.inputs : rows, by_input ? rows : p.inputs}, x),
        checked("a projection's bias", biases[i], {rows}, x),
        nullptr,
        nullptr,
        p.outputs,
        int(rows)};
    p.outputs += rows;
    const bool transposed = input_stride != 1;
    const int64_t stride = rows == 1 ? p.inputs : transposed ? input_stride : output_stride;
    if (i == 0) p.transposed = transposed, p.stride = stride;
    const bool is_dense = (transposed ? output_stride == 1 && stride >= rows : stride >= p.inputs) && rows > 0;
    if (!is_dense || transposed != p.transposed || stride != p.stride || (bias.size(0) > 1 && bias.stride(0) != 1))
      return false;
  }
  return (!p.gated || pair_halves(x.element_bytes(), gate_last, p)) && (!p.transposed || p.part_count == 1);
}

// All but the weights and the result.
inline ProjectParams read_project_params(const Tensor& x, const py::tuple& projection) {
  ProjectParams p{};
  p.x = x.data();
  p.tokens = x.size(0) * x.size(1);
  p.inputs = x.size(2);
  p.gated = projection[ProjectionField::kGated].cast<bool>();
  p.is_output = projection[ProjectionField::kIsOutput].cast<bool>();
  const Tensor following(projection[ProjectionField::kFollowing]);
  p.following = static_cast<const char*>(following.data());
  const bool is_dense = following.stride(0) == following.size(1) && following.stride(1) == 1;
  if (is_dense && following.is_beside(x) && reinterpret_cast<uintptr_t>(p.following) % 16 == 0) {
    p.following_bytes = following.size(0) * following.size(1) * following.element_bytes();
  }
  return p;
}

inline bool launch_projection(const Library& library, ProjectParams& p, py::handle out, bool adds, const Tensor& x,
                              py::handle norm, int activation) {
  p.out = checked("the residual", out, {x.size(0), x.size(1), p.outputs}, x);
  p.adds = adds;
  p.norm = read_norm(norm, x);
  p.activation = Activation(activation);
  return library.launch(p, x);
}

inline bool project(const Library& library, py::handle out, bool adds, py::handle x_object, py::handle norm,
                    py::handle normed, const py::tuple& projection, int activation) {
  const Tensor x(x_object);
  ProjectParams p = read_project_params(x, projection);
  if (!read_weights(projection, x, p)) return false;
  p.normed = checked("the norm's result", normed, {x.size(0), x.size(1), p.inputs}, x);
  return launch_projection(library, p, out, adds, x, norm, activation);
}

inline void embed(const Library& library, py::handle out_object, bool adds, py::handle ids_object,
                  py::handle table_object, int64_t offset) {
  const Tensor out(out_object), ids(ids_object), table(table_object);
  EmbedParams p{};
  p.ids = {static_cast<const int64_t*>(ids.data()), ids.stride(0), ids.stride(1)};
  p.table = checked("an embedding table", table_object, {table.size(0), out.size(2)}, out);
  p.out = out.data();
  p.adds = adds;
  p.batch = out.size(0);
  p.tokens = out.size(1);
  p.width = out.size(2);
  p.rows = table.size(0);
  p.offset = offset;
  library.launch(p, out);
}

inline void move(const Library& library, py::handle places_object, py::handle slots, py::handle path_object,
                 int kv_heads, int head_size) {
  const Tensor places(places_object), path(path_object);
  MoveParams p{};
  p.places = static_cast<const Vectors*>(places.data());
  p.slots = static_cast<const int*>(Tensor(slots).data());
  p.path = {static_cast<const int64_t*>(path.data()), path.stride(0), path.stride(1)};
  p.depths = path.size(1);
  p.caches = places.size(0) * places.size(1);
  p.batch = path.size(0);
  p.kv_heads = kv_heads;
  p.head_size = head_size;
  library.launch(p, places);
}

}  // namespace ds_ops::layers
