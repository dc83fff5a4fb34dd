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

namespace ds_ops {

struct Kernel : PyObject {
  Library library;
};

PyObject* new_kernel(PyTypeObject* type, PyObject* arguments, PyObject*) {
  return py::guarded([&] {
    const py::object path(PyUnicode_EncodeFSDefault(py::tuple(arguments)[0].ptr()));
    const Library library(PyBytes_AS_STRING(path.ptr()));
    auto* const kernel = static_cast<Kernel*>(py::unless_raised(PyType_GenericAlloc(type, 0)));
    kernel->library = library;
    return kernel;
  });
}

template <auto kFunction>
PyObject* call_on_kernel(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return py::call(kFunction, static_cast<Kernel*>(self)->library, arguments, count);
}

template <auto kFunction>
PyMethodDef method(const char* name, const char* doc) {
  return {name, reinterpret_cast<PyCFunction>(call_on_kernel<kFunction>), METH_FASTCALL, doc};
}

int64_t scratch_bytes(const Library& library, int multiprocessors) { return library.scratch_bytes(multiprocessors); }

PyMethodDef methods[] = {
    method<scratch_bytes>("scratch_bytes", "The scratch memory that a launch needs, given the SM count."),
    method<attention::partition_bytes>("partition_bytes", "The memory for the lists of a ragged batch of B."),
    method<attention::attend>("attend",
                              "attend(out, operands, rotation, options, scratch, partition). False, and no launch, "
                              "unless every head vector is dense and 16-byte aligned."),
    method<attention::attend_fused>(
        "attend_fused",
        "attend_fused(out, qkv, k, v, options, rotation, mask, key_bias, positions, token_idx, scratch), with qkv as "
        "[B, S, (H + 2 * Hkv) * D] and out as [B, S, H * D]. False as for attend."),
    method<attention::rotate>(
        "rotate",
        "rotate(out, x, angles, interleaved), of the append kernel, with x as [B, S, H, D]. False as for attend."),
    method<attention::gate>("gate", "gate(x, gates), both [B, S, H, D]. False as for attend."),
    method<attention::softmax>("softmax", "softmax(out, scores, options), both [B, H, S, T] and contiguous."),
    method<latent::append>("append_latents", "append_latents(folded, operands, latent, rotation, options, partition)"),
    method<latent::attend>("attend_latents", "attend_latents(out, folded, operands, options, scratch, partition)"),
    method<latent::unfold>("unfold_latents", "unfold_latents(out, mixed, latent)"),
    method<delta::scratch_bytes>("delta_bytes", "delta_bytes(tokens, shape): the scratch memory for chunks."),
    method<delta::delta>("delta", "delta(out, projected, net, states, runs, step_tokens, scratch)"),
    method<layers::embed>("embed", "embed(out, adds, ids, table, offset)"),
    method<layers::move>("move", "move(places, slots, path, kv_heads, head_size)"),
    method<layers::normalize>("normalize", "normalize(out, adds, x, norm, sum_scale)"),
    method<layers::normalize_heads>("normalize_heads", "normalize_heads(q_out, q, q_norm, k_out, k, k_norm)"),
    method<layers::activate>("activate", "activate(out, x, activation, gated)"),
    method<layers::project>("project",
                            "project(out, adds, x, norm, normed, projection, activation). False, and no launch, if the "
                            "weights are not dense and 16-byte aligned or the tokens do not fit in shared memory."),
    method<layers::project_quantized>(
        "project_quantized",
        "project_quantized(out, adds, x, norm, projection, activation, codes, scales). False as for project."),
    method<layers::expand>("expand", "expand(out, weights)"),
    method<layers::round_tokens>("round_tokens", "round_tokens(codes, scales, x, norm). False as for project."),
    method<experts::score>("score", "score(logits, normed, x, router, norm). False as for project."),
    method<experts::mix>("mix", "mix(out, adds, x, logits, routing, experts, activation, shared, scratch, lists)"),
    method<adapters::adapt>("adapt", "adapt(out, base, x, table, outputs, picks, inner, activation, gated)"),
    method<choices::choose>("choose",
                            "choose(logits, scratch, vocabulary, progress). False, and no launch, if scratch is None "
                            "and the scores do not fit in shared memory."),
    method<choices::offer>("offer",
                           "offer(logits, scratch, vocabulary, progress, tree, first, count). False as for choose."),
    method<choices::tree>("tree", "tree(stage, progress, tree, size, longest_match, trunk, added, offer_count)"),
    {}};

PyType_Slot kernel_slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_kernel)}, {Py_tp_methods, methods}, {}};
PyType_Spec kernel_spec{"ds_ops_binding.Kernel", sizeof(Kernel), 0, Py_TPFLAGS_DEFAULT, kernel_slots};
PyModuleDef definition{PyModuleDef_HEAD_INIT, "ds_ops_binding"};

}  // namespace ds_ops

PyMODINIT_FUNC PyInit_ds_ops_binding() {
  using namespace ds_ops;
  return py::guarded([] {
    Tensor::connect_to_torch();
    const py::object module(PyModule_Create(&definition)), kernel(PyType_FromSpec(&kernel_spec));
    py::unless_raised(PyModule_AddObjectRef(module.ptr(), "Kernel", kernel.ptr()), -1);
    return Py_NewRef(module.ptr());
  });
}
