// The Python extension: loads a kernel library, and turns tensors and options into its Params.
// ds_ops.ops has checked shapes, dtypes and devices before anything here runs.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "bindings/tensor.h"
#include "params.h"

namespace ds_ops {
namespace {

// The fields of ds_ops.options.Options and Rotation, in order.
enum OptionField { kScale, kCausal, kWindow, kSoftcap, kAlibiSlopes, kMask, kKeyBias };
enum RotationField { kInvFreq, kInterleaved, kRotaryScale, kPositions };

// [B, tokens, heads, D]
Vectors tokens_first(const Tensor& t) { return {t.data(), t.stride(0), t.stride(2), t.stride(1)}; }
// [B, heads, tokens, D]
Vectors heads_first(const Tensor& t) { return {t.data(), t.stride(0), t.stride(1), t.stride(2)}; }

// The heads of [B, tokens, heads * D], from head `first` on.
Vectors fused_heads(const Tensor& t, int first, int count, int head_size) {
  char* data = static_cast<char*>(t.data()) + int64_t(first) * head_size * t.element_bytes();
  return {data, t.stride(0), count > 1 ? head_size : 0, t.stride(1)};
}

// The last axis must be dense, and every other must step by a multiple of 16 bytes.
bool has_aligned_vectors(const Tensor& t) {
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
ScoreTerm score_term(const Tensor& t, int capacity) {
  if (t.axes() == 2) return {t.data(), t.stride(0), 0, 0, t.stride(1), int(std::min<int64_t>(t.size(1), capacity))};
  const int keys = std::min<int64_t>(t.size(3), capacity);
  return {t.data(), t.stride(0), t.stride(1), t.stride(2), t.stride(3), keys};
}

void read_options(const py::tuple& options, Params& p) {
  p.before = p.capacity;
  p.after = options[kCausal].cast<bool>() ? 0 : p.queries;
  if (!options[kWindow].is_none()) {
    // As a double, since a window may be any Python integer.
    const double reach = options[kWindow].cast<double>() - 1;
    p.before = std::min<double>(p.before, reach);
    p.after = std::min<double>(p.after, reach);
  }
  const double scale = options[kScale].cast<double>();
  const double unit = options[kSoftcap].is_none() ? scale : options[kSoftcap].cast<double>();
  p.scoring = {float(unit * M_LOG2E), float(1 / unit), float(scale / unit)};
  p.slopes = table<float>(Tensor(options[kAlibiSlopes]));
  p.mask = score_term(Tensor(options[kMask]), p.capacity);
  p.key_bias = score_term(Tensor(options[kKeyBias]), p.capacity);
}

Rotary read_rotation(const py::tuple& rotation) {
  const Tensor inv_freq(rotation[kInvFreq]);
  return {static_cast<const float*>(inv_freq.data()), int(inv_freq.size(0)), rotation[kInterleaved].cast<bool>(),
          rotation[kRotaryScale].cast<float>(), table<int64_t>(Tensor(rotation[kPositions]))};
}

class Kernel {
 public:
  // The library stays loaded for good: a CUDA graph may outlive this object.
  explicit Kernel(const std::string& path) {
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!library) throw std::runtime_error(dlerror());
    launch_ = reinterpret_cast<LaunchFunction>(dlsym(library, "ds_ops_launch"));
    scratch_bytes_ = reinterpret_cast<ScratchFunction>(dlsym(library, "ds_ops_scratch_bytes"));
    if (!launch_) throw std::runtime_error(path + " is not a ds_ops kernel library");
  }

  int64_t scratch_bytes(int multiprocessors) const { return scratch_bytes_ ? scratch_bytes_(multiprocessors) : 0; }

  bool attend(py::handle out_object, py::handle q_object, py::handle k_object, py::handle v_object,
              const py::tuple& options, py::handle new_k_object, py::handle new_v_object, py::handle lengths,
              py::handle rotation, py::handle cu_queries_object, py::handle cu_keys, py::handle scratch) const {
    const Tensor q(q_object), k(k_object), v(v_object), new_k(new_k_object), new_v(new_v_object);
    for (const Tensor* t : {&q, &k, &v, &new_k, &new_v}) {
      if (!has_aligned_vectors(*t)) return false;
    }
    const Tensor cu_queries(cu_queries_object);
    Params p{};
    p.q = tokens_first(q);
    p.k = heads_first(k);
    p.v = heads_first(v);
    p.out = tokens_first(Tensor(out_object));
    p.new_k = tokens_first(new_k);
    p.new_v = tokens_first(new_v);
    p.batch = cu_queries.data() ? cu_queries.size(0) - 1 : q.size(0);
    p.heads = q.size(2);
    p.kv_heads = k.size(1);
    p.group = p.heads / p.kv_heads;
    p.head_size = q.size(3);
    p.queries = q.size(1);
    p.capacity = k.size(2);
    p.lengths = table<int>(Tensor(lengths));
    p.cu_queries = table<int>(cu_queries);
    p.cu_keys = table<int>(Tensor(cu_keys));
    read_options(options, p);
    if (!rotation.is_none()) p.rotary = read_rotation(rotation.cast<py::tuple>());
    p.scratch = Tensor(scratch).data();
    launch(p, q);
    return true;
  }

  // `attend` for a fused projection, which spares Python the views. The tensors that change from call to call come
  // apart from `options` and `rotation`, so that those are built once.
  bool attend_fused(py::handle out_object, py::handle qkv_object, py::handle k_object, py::handle v_object,
                    const py::tuple& options, py::handle rotation, py::handle mask, py::handle key_bias,
                    py::handle positions, py::handle token_idx, py::handle scratch) const {
    const Tensor qkv(qkv_object), k(k_object), v(v_object);
    for (const Tensor* t : {&qkv, &k, &v}) {
      if (!has_aligned_vectors(*t)) return false;
    }
    Params p{};
    p.batch = qkv.size(0);
    p.kv_heads = k.size(1);
    p.head_size = k.size(3);
    p.heads = qkv.size(2) / p.head_size - 2 * p.kv_heads;
    p.group = p.heads / p.kv_heads;
    p.queries = qkv.size(1);
    p.capacity = k.size(2);
    p.q = fused_heads(qkv, 0, p.heads, p.head_size);
    p.k = heads_first(k);
    p.v = heads_first(v);
    p.out = fused_heads(Tensor(out_object), 0, p.heads, p.head_size);
    p.new_k = fused_heads(qkv, p.heads, p.kv_heads, p.head_size);
    p.new_v = fused_heads(qkv, p.heads + p.kv_heads, p.kv_heads, p.head_size);
    p.lengths = {static_cast<const int*>(Tensor(token_idx).data()), 0, 0};  // of an int64, the low half
    p.lengths_lead = p.queries;
    read_options(options, p);
    p.mask = score_term(Tensor(mask), p.capacity);
    p.key_bias = score_term(Tensor(key_bias), p.capacity);
    if (!rotation.is_none()) p.rotary = read_rotation(rotation.cast<py::tuple>());
    p.rotary.positions = table<int64_t>(Tensor(positions));
    p.scratch = Tensor(scratch).data();
    launch(p, qkv);
    return true;
  }

  void softmax(py::handle out, py::handle scores_object, const py::tuple& options) const {
    const Tensor scores(scores_object);
    Params p{};
    p.q = heads_first(scores);
    p.out = heads_first(Tensor(out));
    p.batch = scores.size(0);
    p.heads = scores.size(1);
    p.queries = scores.size(2);
    p.capacity = scores.size(3);
    read_options(options, p);
    launch(p, scores);
  }

 private:
  void launch(Params& p, const Tensor& input) const {
    p.device = input.device();
    p.stream = input.current_stream();
    // A launch blocks while the stream's queue is full.
    py::gil_scoped_release released;
    if (const char* error = launch_(&p)) throw std::runtime_error(error);
  }

  LaunchFunction launch_;
  ScratchFunction scratch_bytes_;
};

}  // namespace
}  // namespace ds_ops

PYBIND11_MODULE(ds_ops_binding, module) {
  using ds_ops::Kernel;
  ds_ops::Tensor::connect_to_torch();
  pybind11::class_<Kernel>(module, "Kernel", pybind11::module_local())
      .def(pybind11::init<const std::string&>())
      .def("scratch_bytes", &Kernel::scratch_bytes, "The scratch memory that a launch needs, given the SM count.")
      .def("attend", &Kernel::attend,
           "attend(out, q, k, v, options, new_k, new_v, lengths, rotation, cu_queries, cu_keys, scratch), with k and v "
           "as [B, Hkv, T, D]. False, and no launch, unless every head vector is dense and 16-byte aligned.")
      .def(
          "attend_fused", &Kernel::attend_fused,
          "attend_fused(out, qkv, k, v, options, rotation, mask, key_bias, positions, token_idx, scratch), with qkv as "
          "[B, S, (H + 2 * Hkv) * D] and out as [B, S, H * D]. False as for attend.")
      .def("softmax", &Kernel::softmax, "softmax(out, scores, options), both [B, H, S, T] and contiguous.");
}
