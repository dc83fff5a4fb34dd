// The same as layers.h, for quantised weights. A library is compiled for one format and group, which Python has chosen.
#pragma once

#include "bindings/layers.h"

namespace ds_ops::layers {

inline int64_t units_of(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

// A module's buffers may have been cast, moved or replaced.
inline void check_matrix(const char* name, const Tensor& tensor, int64_t rows, int64_t columns, int element_bytes,
                         bool is_laid_out, const Tensor& x) {
  const bool has_shape = tensor.axes() == 2 && tensor.size(0) == rows && tensor.size(1) == columns;
  if (has_shape && is_laid_out && tensor.element_bytes() == element_bytes && tensor.is_beside(x)) return;
  throw py::value_error(std::string("a quantised weight's ") + name + " must be [" + std::to_string(rows) + ", " +
                        std::to_string(columns) + "] of " + std::to_string(element_bytes) +
                        "-byte elements, as they were packed, on the input's device: load the model again");
}

inline void read_codes(const py::tuple& weights, const Tensor& x, ProjectParams& p) {
  if ((p.part_count = weights.size()) > kMostWeightParts) throw py::value_error("a projection has too many parts");
  for (int i = 0; i < p.part_count; ++i) {
    const auto weight = weights[i].cast<py::tuple>();
    const Tensor codes(weight[QuantizedWeightField::kCodes]), scales(weight[QuantizedWeightField::kScales]);
    const int group = weight[QuantizedWeightField::kGroup].cast<int>();
    const int scale_rows = weight[QuantizedWeightField::kScaleRows].cast<int>();
    const int run_bytes = weight[QuantizedWeightField::kFormat].cast<std::string_view>() == "int4" ? 16 : 32;
    const int64_t rows = codes.size(0), bytes = units_of(p.inputs, 32) * run_bytes;
    const bool is_dense = codes.stride(1) == 1 && (rows == 1 || codes.stride(0) == bytes);
    check_matrix("codes", codes, rows, bytes, 1, is_dense && reinterpret_cast<uintptr_t>(codes.data()) % 16 == 0, x);
    check_matrix("scales", scales, units_of(rows, scale_rows), group ? units_of(p.inputs, group) : 1, 4, true, x);
    p.parts[i] = {codes.data(), nullptr, nullptr, nullptr, p.outputs, int(rows)};
    p.scales[i] = {static_cast<const float*>(scales.data()), int(scales.stride(0)), int(scales.stride(1))};
    p.outputs += rows, p.stride = bytes / 2, p.scale_row_bits = __builtin_ctz(scale_rows);
  }
}

// A gate and what it scales are two parts. `codes` and `scales` are None, or x as round_tokens has left it.
inline bool project_quantized(const Library& library, py::handle out, bool adds, py::handle x_object, py::handle norm,
                              const py::tuple& projection, int activation, py::handle codes, py::handle scales) {
  const Tensor x(x_object);
  ProjectParams p = read_project_params(x, projection);
  read_codes(projection[ProjectionField::kWeights], x, p);
  const auto biases = projection[ProjectionField::kBiases].cast<py::tuple>();
  for (int i = 0; i < p.part_count; ++i) {
    p.parts[i].bias = checked("a projection's bias", biases[i], {p.parts[i].outputs}, x);
    if (Tensor(biases[i]).stride(0) > 1) return false;
  }
  if (p.gated && (p.part_count != 2 || !pair_halves(x.element_bytes(), false, p))) return false;
  if (!codes.is_none()) p.x = Tensor(codes).data(), p.token_scales = static_cast<float*>(Tensor(scales).data());
  return launch_projection(library, p, out, adds, x, norm, activation);
}

inline void expand(const Library& library, py::handle out_object, const py::tuple& weights) {
  const Tensor out(out_object);
  ProjectParams p{};
  p.inputs = out.size(1);
  read_codes(weights, out, p);
  p.out = checked("the expanded weights", out_object, {p.outputs, p.inputs}, out);
  library.launch(p, out);
}

inline bool round_tokens(const Library& library, py::handle codes_object, py::handle scales, py::handle x_object,
                         py::handle norm) {
  const Tensor x(x_object), codes(codes_object);
  RoundParams p{};
  p.x = x.data();
  p.norm = read_norm(norm, x);
  p.codes = static_cast<uint8_t*>(codes.data());
  p.scales = static_cast<float*>(Tensor(scales).data());
  p.tokens = codes.size(0);
  p.width = x.size(2);
  p.stride = codes.size(1);
  return library.launch(p, x);
}

}  // namespace ds_ops::layers
