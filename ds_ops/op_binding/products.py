"""The matrix products behind DeepSpeed's op classes, with the arguments of its extension's functions.

Inputs are [B, S, width]. A weight is [inputs, outputs], or [outputs, inputs] with `transposed`. The scales belong to
int8 weights, which are refused.
"""

import torch
from deepspeed.utils.types import ActivationFuncType
from torch import Tensor

from ds_ops import ops
from ds_ops.op_binding.pointwise import activation_of
from ds_ops.options import Activation, Norm, Projection


def qkv_gemm(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
    add_bias: bool,
    is_int8: bool,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    """Q, K and V of the layer norm of x, and that norm."""
    _check("qkv_gemm", x, is_int8)
    projection = _projection(weight, transposed, bias if add_bias else None)
    return ops.project_with_norm(x, projection, Norm(True, gamma, beta, epsilon))


def rms_qkv_gemm(
    x: Tensor, weight: Tensor, scale: Tensor, gamma: Tensor, epsilon: float, is_int8: bool, transposed: bool
) -> tuple[Tensor, Tensor]:
    """Q, K and V of the RMS norm of x, and that norm."""
    _check("rms_qkv_gemm", x, is_int8)
    return ops.project_with_norm(x, _projection(weight, transposed), Norm(False, gamma, None, epsilon))


def linear_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    add_bias: bool,
    do_flash_attn: bool,
    heads: int,
    transposed: bool,
    rope_theta: float,
) -> Tensor:
    _check("linear_layer", x, weight.dtype is torch.int8)
    if do_flash_attn:
        raise NotImplementedError("ds_ops does not provide DeepSpeed's linear_layer with do_flash_attn: pass False")
    return ops.project(x, _projection(weight, transposed, bias if add_bias else None))


def vector_matmul(x: Tensor, weight: Tensor, async_op: bool, scale: Tensor, is_int8: bool, transposed: bool) -> Tensor:
    """Attention's output projection. The work goes to the current stream, also with `async_op`."""
    _check("vector_matmul", x, is_int8)
    return ops.project(x, _projection(weight, transposed, is_output=True))


def mlp_gemm(
    attended: Tensor,
    residual: Tensor,
    attention_bias: Tensor | None,
    weight_in: Tensor,
    weight_out: Tensor,
    bias: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    epsilon: float,
    pre_layer_norm: bool,
    mlp_after_attn: bool,
    scale_in: Tensor,
    scale_out: Tensor,
    is_int8: bool,
    activation_type: int,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    """The MLP of a layer norm, less its last bias, and that norm. An MLP beside attention reads the residual alone."""
    _check("mlp_gemm", residual, is_int8)
    x = residual
    if mlp_after_attn:
        x = residual + (attended if attention_bias is None else attended + attention_bias)
    normed = ops.normalize(x, Norm(True, gamma, beta, epsilon))
    return _mlp(normed, None, weight_in, bias, weight_out, transposed, *activation_of(activation_type)), normed


def rms_mlp_gemm(
    attended: Tensor | None,
    residual: Tensor,
    weight_in: Tensor,
    weight_out: Tensor,
    gamma: Tensor,
    epsilon: float,
    scale_in: Tensor | None,
    scale_out: Tensor | None,
    is_int8: bool,
    activation_type: int,
    transposed: bool,
) -> tuple[Tensor, Tensor]:
    """The MLP of the RMS norm of `residual + attended`, and that sum. An MLP beside attention has no `attended`.

    `residual` is left as it is, because `ResidualAddOp` adds `attended` to it afterwards.
    """
    _check("rms_mlp_gemm", residual, is_int8)
    x, norm = residual if attended is None else residual + attended, Norm(False, gamma, None, epsilon)
    return _mlp(x, norm, weight_in, None, weight_out, transposed, *activation_of(activation_type)), x


def fused_gemm_gelu(
    x: Tensor,
    weight_in: Tensor,
    scale_in: Tensor,
    bias: Tensor | None,
    weight_out: Tensor,
    scale_out: Tensor,
    is_int8: bool,
    transposed: bool,
    activation_type: int = ActivationFuncType.GELU,
) -> Tensor:
    """An MLP with no norm of its own, less its last bias."""
    _check("fused_gemm_gelu", x, is_int8)
    return _mlp(x, None, weight_in, bias, weight_out, transposed, *activation_of(activation_type))


def _mlp(
    x: Tensor,
    norm: Norm | None,
    weight_in: Tensor,
    bias: Tensor | None,
    weight_out: Tensor,
    transposed: bool,
    activation: Activation,
    gated: bool,
) -> Tensor:
    x = ops.project(x, _projection(weight_in, transposed, bias, activation, gated), norm=norm)
    return ops.project(x, _projection(weight_out, transposed, is_output=True))


def _projection(
    weight: Tensor,
    transposed: bool,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    gated: bool = False,
    is_output: bool = False,
) -> Projection:
    _await_writes(weight)
    return Projection((weight,), (bias,), activation, gated, is_output, not transposed, gated)


def _await_writes(weight: Tensor) -> None:
    """Our kernel reads its weights while earlier kernels still run, and one of torch's waits for all of them.

    A weight that is no parameter may have been written just now: with `set_empty_params`, each layer joins its
    weights in a shared buffer at each call.
    """
    if type(weight) is Tensor and weight.is_cuda:
        weight.new_ones(1)


def _check(op: str, x: Tensor, is_int8: bool) -> None:
    if is_int8:
        raise NotImplementedError(
            f"ds_ops does not provide DeepSpeed's {op} for int8 weights: set config.dtype to a floating-point type"
        )
    if x.dim() != 3:
        raise ValueError(f"the input of {op} must be [B, S, width], and is {list(x.shape)}")
