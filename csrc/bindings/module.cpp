// The Python extension: loads a kernel library, and launches it. Each method belongs to libraries of one kind.
// ds_ops.ops has checked the shapes, dtypes and devices of an attention call before anything here runs.
#include "bindings/adapters.h"
#include "bindings/attention.h"
#include "bindings/choices.h"
#include "bindings/delta.h"
#include "bindings/experts.h"
#include "bindings/latent.h"
#include "bindings/layers.h"
#include "bindings/quantized.h"

PYBIND11_MODULE(ds_ops_binding, module) {
  using namespace ds_ops;
  Tensor::connect_to_torch();
  py::class_<Library>(module, "Kernel", py::module_local())
      .def(py::init<const std::string&>())
      .def("scratch_bytes", &Library::scratch_bytes, "The scratch memory that a launch needs, given the SM count.")
      .def_static("partition_bytes", attention::partition_bytes, "The memory for the lists of a ragged batch of B.")
      .def("attend", attention::attend,
           "attend(out, operands, rotation, options, scratch, partition). False, and no launch, unless every head "
           "vector is dense "
           "and 16-byte aligned.")
      .def(
          "attend_fused", attention::attend_fused,
          "attend_fused(out, qkv, k, v, options, rotation, mask, key_bias, positions, token_idx, scratch), with qkv as "
          "[B, S, (H + 2 * Hkv) * D] and out as [B, S, H * D]. False as for attend.")
      .def("rotate", attention::rotate,
           "rotate(out, x, angles, interleaved), of the append kernel, with x as [B, S, H, D]. False as for attend.")
      .def("append_latents", latent::append, "append_latents(folded, operands, latent, rotation, options, partition)")
      .def("attend_latents", latent::attend, "attend_latents(out, folded, operands, options, scratch, partition)")
      .def("unfold_latents", latent::unfold, "unfold_latents(out, mixed, latent)")
      .def_static("delta_bytes", delta::scratch_bytes, "delta_bytes(tokens, shape): the scratch memory for chunks.")
      .def("delta", delta::delta, "delta(out, projected, net, states, runs, step_tokens, scratch)")
      .def("gate", attention::gate, "gate(x, gates), both [B, S, H, D]. False as for attend.")
      .def("score", experts::score, "score(logits, normed, x, router, norm). False as for project.")
      .def("move", layers::move, "move(places, slots, path, kv_heads, head_size)")
      .def("softmax", attention::softmax, "softmax(out, scores, options), both [B, H, S, T] and contiguous.")
      .def("normalize", layers::normalize, "normalize(out, adds, x, norm, sum_scale)")
      .def("normalize_heads", layers::normalize_heads, "normalize_heads(q_out, q, q_norm, k_out, k, k_norm)")
      .def("activate", layers::activate, "activate(out, x, activation, gated)")
      .def("project", layers::project,
           "project(out, adds, x, norm, normed, projection, activation). False, and no launch, if the weights are not "
           "dense and 16-byte aligned or the tokens do not fit in shared memory.")
      .def("project_quantized", layers::project_quantized,
           "project_quantized(out, adds, x, norm, projection, activation, codes, scales). False as for project.")
      .def("expand", layers::expand, "expand(out, weights)")
      .def("round_tokens", layers::round_tokens, "round_tokens(codes, scales, x, norm). False as for project.")
      .def("mix", experts::mix, "mix(out, adds, x, logits, routing, experts, activation, shared, scratch, lists)")
      .def("adapt", adapters::adapt, "adapt(out, base, x, table, outputs, picks, inner, activation, gated)")
      .def("embed", layers::embed, "embed(out, adds, ids, table, offset)")
      .def("choose", choices::choose,
           "choose(logits, scratch, vocabulary, progress). False, and no launch, if scratch is None and the scores do "
           "not fit in shared memory.")
      .def("offer", choices::offer,
           "offer(logits, scratch, vocabulary, progress, tree, first, count). False as for choose.")
      .def("tree", choices::tree, "tree(stage, progress, tree, size, longest_match, trunk, added, offer_count)");
}
