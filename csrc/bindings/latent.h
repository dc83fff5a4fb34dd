// From latent attention to the parameters of attention/latent.cu, and of the decode kernel's variant for it.
// ds_ops/ops/latent.py has checked the sizes, and the alignment of the weights.
#pragma once

#include "bindings/attention.h"
#include "latent_params.h"

namespace ds_ops::latent {

using attention::table;
using attention::tokens_first;

// Where each field lies in the named tuple of ds_ops/mixer_options.py, as in fields.h.
struct LatentField {
  enum { kNorm, kUp, kSplitsPairs };
};

inline Tensor aligned(py::handle object) {
  const Tensor tensor(object);
  if (attention::has_aligned_vectors(tensor)) return tensor;
  throw py::value_error("the vectors of latent attention must be dense, and aligned to 16 bytes: clone them");
}

inline Params read_call(const py::tuple& operands, py::handle rotation, const py::tuple& options, py::handle scratch,
                        py::handle partition) {
  using Field = OperandsField;
  const Tensor q = aligned(operands[Field::kQ]), bounds(operands[Field::kCuSeqlensQ]);
  const int batch = bounds.data() ? bounds.size(0) - 1 : q.size(0);
  Params p = attention::common_params(batch, q.size(1), q.size(2), aligned(operands[Field::kKCache]),
                                      aligned(operands[Field::kVCache]), options, rotation, scratch);
  p.q = tokens_first(q);
  p.lengths = table<int>(Tensor(operands[Field::kCacheLengths]));
  p.cu_queries = table<int>(bounds);
  p.place = static_cast<const Vectors*>(Tensor(operands[Field::kPlace]).data());
  if (!partition.is_none()) p.partition = attention::read_partition(partition.cast<py::tuple>(), p.queries);
  return p;
}

inline void read_up(const py::tuple& latent, const Tensor& q, int plain_size, int value_size, LatentParams& p) {
  p.plain_size = plain_size, p.value_size = value_size;
  p.up = layers::checked("kv_b_proj", latent[LatentField::kUp], {p.heads, plain_size + value_size, kLatentRank}, q);
}

inline void append(const Library& library, py::handle folded, const py::tuple& operands, const py::tuple& latent,
                   py::handle rotation, const py::tuple& options, py::handle partition) {
  const Tensor q(operands[OperandsField::kQ]), new_latents = aligned(operands[OperandsField::kK]);
  LatentParams p{read_call(operands, rotation, options, py::none(), partition)};
  if (2 * p.rotary.pairs != kRotarySize)
    throw py::value_error("the rope must turn a whole rotary key: check the config");
  p.new_k = tokens_first(new_latents);
  p.new_v = tokens_first(Tensor(operands[OperandsField::kV]));
  p.out = tokens_first(Tensor(folded));
  const int plain_size = q.size(3) - kRotarySize;
  read_up(latent, q, plain_size, Tensor(latent[LatentField::kUp]).size(1) - plain_size, p);
  const Norm norm = layers::read_norm(latent[LatentField::kNorm], new_latents);
  p.norm_weight = norm.weight, p.eps = norm.eps;
  p.splits_pairs = latent[LatentField::kSplitsPairs].cast<bool>();
  library.launch(p, q);
}

// The new tokens are in the cache by now.
inline void attend(const Library& library, py::handle out, py::handle folded, const py::tuple& operands,
                   const py::tuple& options, py::handle scratch, py::handle partition) {
  const Tensor q(operands[OperandsField::kQ]);
  Params p = read_call(operands, py::none(), options, scratch, partition);
  p.rotary_q = p.q;
  p.rotary_q.data = static_cast<char*>(p.q.data) + (q.size(3) - kRotarySize) * q.element_bytes();
  p.q = tokens_first(aligned(folded));
  p.out = tokens_first(Tensor(out));
  library.launch(p, q);
}

inline void unfold(const Library& library, py::handle out_object, py::handle mixed_object, const py::tuple& latent) {
  const Tensor out(out_object), mixed(mixed_object);
  LatentParams p{};
  p.unfolds = true;
  p.q = tokens_first(mixed), p.out = tokens_first(out);
  p.batch = out.size(0), p.queries = out.size(1), p.heads = out.size(2);
  read_up(latent, mixed, Tensor(latent[LatentField::kUp]).size(1) - out.size(3), out.size(3), p);
  library.launch(p, mixed);
}

}  // namespace ds_ops::latent
