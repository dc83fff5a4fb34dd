"""A program written for DeepSpeed's classes needs only another import."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
from deepspeed.ops.transformer.inference.op_binding import softmax, softmax_context, workspace

import ds_ops

THEIRS = {
    "SoftmaxContextOp": softmax_context.SoftmaxContextOp,
    "SoftmaxOp": softmax.SoftmaxOp,
    "WorkspaceOp": workspace.WorkspaceOp,
    "InferenceContext": workspace.InferenceContext,
}
METHODS = {
    "SoftmaxContextOp": "__init__ forward softmax_context_fallback bias_add_transform_0213 transform4d_0213 repeat_kv",
    "SoftmaxOp": "__init__ forward softmax_fallback",
    "WorkspaceOp": "__init__ is_allocated reset_cache release_workspace retake_workspace repeat_kv_cache",
    "InferenceContext": "Instance gen_workspace update_cache get_kv_cache reset_tokens current_tokens advance_tokens "
    "get_rotary get_max_tokens_num release_workspace retake_workspace",
}


def positional(function):
    """Names and defaults. Ours may add keyword-only arguments."""
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.default) for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]


@pytest.mark.parametrize(("name", "method"), [(name, method) for name in METHODS for method in METHODS[name].split()])
def test_a_method_has_deepspeeds_signature(name, method):
    ours, theirs = getattr(ds_ops, name), THEIRS[name]
    assert positional(getattr(ours, method)) == positional(getattr(theirs, method))
    assert type(inspect.getattr_static(ours, method)) is type(inspect.getattr_static(theirs, method))


@pytest.mark.parametrize("suffix", ["fp16", "bf16", "fp32"])
def test_the_kernel_entry_points_take_the_fallbacks_arguments(suffix):
    ours = getattr(ds_ops.SoftmaxContextOp, f"softmax_context_{suffix}")
    assert positional(ours) == positional(THEIRS["SoftmaxContextOp"].softmax_context_fallback)


def test_allocate_workspace_names_the_arguments_that_deepspeeds_passes_on():
    ours, theirs = ds_ops.WorkspaceOp.allocate_workspace, THEIRS["WorkspaceOp"].allocate_workspace_fp16_fallback
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


def test_the_op_classes_import_neither_deepspeed_nor_transformers(monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "fallback")
    script = "import sys, ds_ops.op_binding; print({'deepspeed', 'transformers'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(ds_ops.__file__).parents[1], text=True)
    assert printed.strip() == "set()"
