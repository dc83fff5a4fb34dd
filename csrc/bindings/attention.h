// From tensors and options to the parameters of the kernels in csrc/attention.
#pragma once

#include <algorithm>
#include <cmath>

#include "bindings/fields.h"
#include "bindings/layers.h"
#include "bindings/library.h"

namespace ds_ops::attention {

// [B, tokens, heads, D]
inline Vectors tokens_first(const Tensor& t) { return {t.data(), t.stride(0), t.stride(2), t.stride(1)}; }
// [B, heads, tokens, D]
inline Vectors heads_first(const Tensor& t) { return {t.data(), t.stride(0), t.stride(1), t.stride(2)}; }

// The heads of [B, tokens, heads * D], from head `first` on.
inline Vectors fused_heads(const Tensor& t, int first, int count, int head_size) {
  char* data = static_cast<char*>(t.data()) + int64_t(first) * head_size * t.element_bytes();
  return {data, t.stride(0), count > 1 ? head_size : 0, t.stride(1)};
}

// The last axis must be dense, and every other must step by a multiple of 16 bytes.
inline bool has_aligned_vectors(const Tensor& t) {
  if (!t.data()) return true;
  const int last = t.axes() - 1;
  int64_t offsets = reinterpret_cast<intptr_t>(t.data());
  for (int axis = 0; axis < last; ++axis) offsets |= t.stride(axis) * t.element_bytes();
  return t.stride(last) == 1 && offsets % 16 == 0;
}

template <typename T>
Table<T> table(const Tensor& t) {
  return {static_cast<const T*>(t.data()), t.stride(0), t.stride(1)};
}

// [B, H, S, T] or [B, T]
inline ScoreTerm score_term(const Tensor& t, int capacity) {
  if (t.axes() == 2) return {t.data(), t.stride(0), 0, 0, t.stride(1), int(std::min<int64_t>(t.size(1), capacity))};
  const int keys = std::min<int64_t>(t.size(3), capacity);
  return {t.data(), t.stride(0), t.stride(1), t.stride(2), t.stride(3), keys};
}

// [H]
inline Sinks read_sinks(py::handle sinks) {
  if (sinks.is_none()) return {};
  const Tensor t(sinks);
  const bool is_bfloat16 = sinks.attr("dtype").is(py::import("torch").attr("bfloat16"));
  const Sinks::Type half = is_bfloat16 ? Sinks::kBfloat16 : Sinks::kFloat16;
  return {t.data(), t.stride(0) * t.element_bytes(), t.element_bytes() == 4 ? Sinks::kFloat32 : half};
}

inline void read_options(const py::tuple& options, Params& p) {
  p.before = p.capacity;
  p.after = options[OptionsField::kCausal].cast<bool>() ? 0 : p.queries;
  if (!options[OptionsField::kWindow].is_none()) {
    // As a double, since a window may be any Python integer.
    const double reach = options[OptionsField::kWindow].cast<double>() - 1;
    p.before = std::min<double>(p.before, reach);
    p.after = std::min<double>(p.after, reach);
  }
  const double scale = options[OptionsField::kScale].cast<double>();
  const double unit =
      options[OptionsField::kSoftcap].is_none() ? scale : options[OptionsField::kSoftcap].cast<double>();
  p.scoring = {float(unit * M_LOG2E), float(1 / unit), float(scale / unit)};
  p.slopes = table<float>(Tensor(options[OptionsField::kAlibiSlopes]));
  p.mask = score_term(Tensor(options[OptionsField::kMask]), p.capacity);
  p.key_bias = score_term(Tensor(options[OptionsField::kKeyBias]), p.capacity);
  p.ancestors = table<int64_t>(Tensor(options[OptionsField::kAncestors]));
  p.sinks = read_sinks(options[OptionsField::kSinks]);
}

inline void read_pages(const Tensor& block_table, const Tensor& k, Params& p) {
  const int size = k.size(2);
  int shift = 30;
  while (int64_t(1) << (shift - 30) < size) ++shift;
  p.pages = {table<int>(block_table), int(k.size(0)), size, unsigned(((int64_t(1) << shift) + size - 1) / size), shift};
  p.capacity = block_table.size(1) * size;
}

inline Rotary read_rotation(const py::tuple& rotation) {
  const Tensor inv_freq(rotation[RotationField::kInvFreq]);
  return {static_cast<const float*>(inv_freq.data()),
          int(inv_freq.size(0)),
          rotation[RotationField::kInterleaved].cast<bool>(),
          rotation[RotationField::kScale].cast<float>(),
          table<int64_t>(Tensor(rotation[RotationField::kPositions])),
          {}};
}

inline HeadNorms read_head_norms(const py::tuple& rotation, const Tensor& q) {
  if (rotation[RotationField::kNorms].is_none()) return {};
  const auto norms = rotation[RotationField::kNorms].cast<py::tuple>();
  const Norm of_q = layers::read_norm(norms[0], q), of_k = layers::read_norm(norms[1], q);
  return {{of_q.weight, of_k.weight}, of_q.eps, of_q.offset};
}

// All but where the queries, the new keys and values, and the result lie.
inline Params common_params(int batch, int queries, int heads, const Tensor& k, const Tensor& v,
                            const py::tuple& options, py::handle rotation, py::handle scratch) {
  Params p{};
  p.k = heads_first(k);
  p.v = heads_first(v);
  p.batch = batch;
  p.queries = queries;
  p.heads = heads;
  p.kv_heads = k.size(1);
  p.group = heads / p.kv_heads;
  p.capacity = k.size(2);
  p.head_size = k.size(3);
  if (!options[OptionsField::kBlockTable].is_none()) read_pages(Tensor(options[OptionsField::kBlockTable]), k, p);
  if (!options[OptionsField::kCacheScales].is_none()) {
    const auto scales = options[OptionsField::kCacheScales].cast<py::tuple>();
    p.cache_scales[0] = table<float>(Tensor(scales[CacheScalesField::kKeys]));
    p.cache_scales[1] = table<float>(Tensor(scales[CacheScalesField::kValues]));
  }
  read_options(options, p);
  if (!rotation.is_none()) p.rotary = read_rotation(rotation.cast<py::tuple>());
  p.scratch = Tensor(scratch).data();
  return p;
}

inline int64_t partition_bytes(const Library&, int64_t batch) {
  return sizeof(Partition::Counts) + 2 * (batch + 1) * sizeof(Partition::Entry);
}

// From the memory for the lists, of partition_bytes(), and the most tokens of a step.
inline Partition read_partition(const py::tuple& partition, int batch) {
  auto* const counts = static_cast<Partition::Counts*>(Tensor(partition[0]).data());
  auto* const steps = reinterpret_cast<Partition::Entry*>(counts + 1);
  return {counts, steps, steps + batch + 1, partition[1].cast<int>()};
}

inline bool attend(const Library& library, py::handle out, const py::tuple& operands, py::handle rotation,
                   const py::tuple& options, py::handle scratch, py::handle partition) {
  using Field = OperandsField;
  const Tensor q(operands[Field::kQ]), k(operands[Field::kKCache]), v(operands[Field::kVCache]);
  const Tensor new_k(operands[Field::kK]), new_v(operands[Field::kV]);
  for (const Tensor* t : {&q, &k, &v, &new_k, &new_v}) {
    if (!has_aligned_vectors(*t)) return false;
  }
  const Tensor cu_queries(operands[Field::kCuSeqlensQ]);
  const int batch = cu_queries.data() ? cu_queries.size(0) - 1 : q.size(0);
  Params p = common_params(batch, q.size(1), q.size(2), k, v, options, rotation, scratch);
  if (!rotation.is_none()) p.head_norms = read_head_norms(rotation.cast<py::tuple>(), q);
  p.q = tokens_first(q);
  p.out = tokens_first(Tensor(out));
  p.new_k = tokens_first(new_k);
  p.new_v = tokens_first(new_v);
  p.lengths = table<int>(Tensor(operands[Field::kCacheLengths]));
  p.cu_queries = table<int>(cu_queries);
  p.cu_keys = table<int>(Tensor(operands[Field::kCuSeqlensK]));
  p.place = static_cast<const Vectors*>(Tensor(operands[Field::kPlace]).data());
  if (!partition.is_none()) p.partition = read_partition(partition.cast<py::tuple>(), batch);
  return library.launch(p, q);
}

// `attend` for a fused projection, which spares Python the views. The tensors that change from call to call come
// apart from `options` and `rotation`, so that those are built once.
inline bool attend_fused(const Library& library, py::handle out, py::handle qkv_object, py::handle k_object,
                         py::handle v_object, const py::tuple& options, py::handle rotation, py::handle mask,
                         py::handle key_bias, py::handle positions, py::handle token_idx, py::handle scratch) {
  const Tensor qkv(qkv_object), k(k_object), v(v_object);
  for (const Tensor* t : {&qkv, &k, &v}) {
    if (!has_aligned_vectors(*t)) return false;
  }
  const int heads = qkv.size(2) / k.size(3) - 2 * k.size(1);
  Params p = common_params(qkv.size(0), qkv.size(1), heads, k, v, options, rotation, scratch);
  p.q = fused_heads(qkv, 0, p.heads, p.head_size);
  p.out = fused_heads(Tensor(out), 0, p.heads, p.head_size);
  p.new_k = fused_heads(qkv, p.heads, p.kv_heads, p.head_size);
  p.new_v = fused_heads(qkv, p.heads + p.kv_heads, p.kv_heads, p.head_size);
  p.lengths = {static_cast<const int*>(Tensor(token_idx).data()), 0, 0};  // of an int64, the low half
  p.lengths_lead = p.queries;
  p.mask = score_term(Tensor(mask), p.capacity);
  p.key_bias = score_term(Tensor(key_bias), p.capacity);
  p.rotary.positions = table<int64_t>(Tensor(positions));
  return library.launch(p, qkv);
}

inline bool rotate(const Library& library, py::handle out, py::handle x_object, py::handle angles_object,
                   bool interleaved) {
  const Tensor x(x_object), angles(angles_object);
  if (!has_aligned_vectors(x)) return false;
  Params p{};
  p.q = tokens_first(x);
  p.out = tokens_first(Tensor(out));
  p.batch = x.size(0);
  p.queries = p.capacity = x.size(1);
  p.heads = x.size(2);
  p.head_size = x.size(3);
  p.rotary = {nullptr, int(angles.size(2)), interleaved, 1, {}, table<float>(angles)};
  return library.launch(p, x);
}

inline bool gate(const Library& library, py::handle x_object, py::handle gates_object) {
  const Tensor x(x_object), gates(gates_object);
  layers::checked("the gates", gates_object, {x.size(0), x.size(1), x.size(2), x.size(3)}, x);
  if (!has_aligned_vectors(x) || !has_aligned_vectors(gates)) return false;
  GateParams p{{}, x.data(), tokens_first(gates), int(x.size(0)), int(x.size(1)), int(x.size(2)), int(x.size(3))};
  return library.launch(p, x);
}

inline void softmax(const Library& library, py::handle out, py::handle scores_object, const py::tuple& options) {
  const Tensor scores(scores_object);
  Params p{};
  p.q = heads_first(scores);
  p.out = heads_first(Tensor(out));
  p.batch = scores.size(0);
  p.heads = scores.size(1);
  p.queries = scores.size(2);
  p.capacity = scores.size(3);
  read_options(options, p);
  library.launch(p, scores);
}

}  // namespace ds_ops::attention
