"""What stands in for DeepSpeed's `transformer_inference` extension, in which its op classes look up their functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from ds_ops.op_binding import pointwise, products
from ds_ops.op_binding.base import ContextOp
from ds_ops.op_binding.softmax import SoftmaxOp
from ds_ops.op_binding.softmax_context import SoftmaxContextOp
from ds_ops.op_binding.workspace import WorkspaceOp

_SUFFIXES = ("_fp16", "_bf16", "_fp32")


class OpModule:
    """Has every name, so that no op class turns silently to DeepSpeed's fallback. What we lack raises when called.

    Only attention minds the dtype in a name: some op classes ask for `_fp32` and then bring bfloat16.
    """

    def __init__(self) -> None:
        workspace, on_global_context = WorkspaceOp(), ContextOp(None, None)
        functions: dict[str, Callable[..., Any]] = {
            "softmax": SoftmaxOp._softmax_kernel,
            "allocate_workspace": workspace.allocate_workspace,
            "release_workspace": workspace.release_workspace,
            "retake_workspace": workspace.retake_workspace,
            "reset_cache": workspace.reset_cache,
            "repeat_kv_cache": workspace.repeat_kv_cache,
            "qkv_gemm": products.qkv_gemm,
            "rms_qkv_gemm": products.rms_qkv_gemm,
            "linear_layer": products.linear_layer,
            "vector_matmul": products.vector_matmul,
            "mlp_gemm": products.mlp_gemm,
            "rms_mlp_gemm": products.rms_mlp_gemm,
            "fused_gemm_gelu": products.fused_gemm_gelu,
            "layer_norm": pointwise.layer_norm,
            "rms_norm": pointwise.rms_norm,
            "pre_rms_norm": pointwise.pre_rms_norm,
            "bias_add": pointwise.bias_add,
            "bias_gelu": pointwise.bias_gelu,
            "bias_relu": pointwise.bias_relu,
            "gated_activation": pointwise.gated_activation,
            "bias_residual": pointwise.bias_residual,
            "residual_add_bias": pointwise.residual_add_bias,
            "_vector_add": pointwise.vector_add,
        }
        for name, function in functions.items():
            for suffix in ("", *_SUFFIXES):
                setattr(self, name + suffix, function)
        for name in (f"softmax_context{suffix}" for suffix in _SUFFIXES):
            setattr(self, name, partial(getattr(SoftmaxContextOp, name), on_global_context))

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(_refuse, name)


def _refuse(name: str, *_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        f"ds_ops does not provide DeepSpeed's op {name}: leave out ops=True to run on DeepSpeed's own extension"
    )
