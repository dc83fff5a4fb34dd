"""Puts ds_ops behind DeepSpeed's op classes and inference layers, and takes it away again.

DeepSpeed's classes are changed in place, so it does not matter when they were imported. An op takes its functions
when it is made, and keeps them.
"""

import functools
from typing import Any

import torch
from deepspeed.ops.transformer.inference import DeepSpeedTransformerInference
from deepspeed.ops.transformer.inference.ds_attention import DeepSpeedSelfAttention
from deepspeed.ops.transformer.inference.ds_mlp import DeepSpeedMLP
from deepspeed.ops.transformer.inference.op_binding import MLPGemmOp, workspace
from deepspeed.ops.transformer.inference.op_binding.base import BaseOp
from deepspeed.utils.types import NormType
from torch import Tensor

from ds_ops.cache import InferenceContext
from ds_ops.op_binding.op_module import OpModule

_stock_allocate_workspace = DeepSpeedTransformerInference.allocate_workspace
_stock_init_attention = DeepSpeedSelfAttention.__init__
_stock_init_mlp = MLPGemmOp.__init__

_replaced: dict[tuple[type, str], Any] = {}


def install() -> None:
    if _replaced:
        return
    replacements = {
        (BaseOp, "inference_module"): OpModule(),
        (workspace.InferenceContext, "_InferenceContext__instance"): InferenceContext.Instance(),
        # The first layer makes the WorkspaceOp that all share, and an earlier one would work on the extension.
        (DeepSpeedTransformerInference, "workspace"): None,
        (DeepSpeedTransformerInference, "allocate_workspace"): _allocate_workspace,
        (DeepSpeedSelfAttention, "__init__"): _init_attention,
        (MLPGemmOp, "__init__"): _init_mlp,
        (DeepSpeedSelfAttention, "__setattr__"): _set_unless_held,
        (DeepSpeedMLP, "__setattr__"): _set_unless_held,
    }
    for (owner, name), ours in replacements.items():
        _replaced[owner, name] = getattr(owner, name)
        setattr(owner, name, ours)


def uninstall() -> None:
    while _replaced:
        (owner, name), stock = _replaced.popitem()
        setattr(owner, name, stock)


def _set_unless_held(module: torch.nn.Module, name: str, value: Any) -> None:
    """These modules assign the same weights at every call, and torch's checks of that take a tenth of a step."""
    fields = vars(module)
    held = fields if name in fields else fields.get("_parameters", ())
    if name not in held or held[name] is not value:
        torch.nn.Module.__setattr__(module, name, value)


@functools.wraps(_stock_allocate_workspace)
def _allocate_workspace(layer: Any, size: torch.Size) -> None:
    # DeepSpeed sizes the workspace by the first batch, for good. A prompt keeps nothing, so it can have a larger one.
    if size[1] > 1 and layer.config.layer_id == 0:
        held = InferenceContext.Instance().workspace
        if held is not None and size[0] > held.batch:
            layer._should_allocate_workspace = True
    _stock_allocate_workspace(layer, size)


@functools.wraps(_stock_init_attention)
def _init_attention(attention: Any, *arguments: Any, **keywords: Any) -> None:
    _stock_init_attention(attention, *arguments, **keywords)
    if not attention.config.pre_layer_norm:
        attention.linear_func.register_forward_hook(_pair_with_input, with_kwargs=True)


def _pair_with_input(op: Any, arguments: Any, keywords: dict[str, Any], qkv: Tensor) -> tuple[Tensor, Tensor]:
    """Gives a post-norm layer's Q, K and V the form of a pre-norm layer's.

    DeepSpeedSelfAttention reads S from the first of a pair. From a bare tensor it would get the width, and take every
    decode step for a prompt.
    """
    return qkv, arguments[0] if arguments else keywords["input"]


@functools.wraps(_stock_init_mlp)
def _init_mlp(op: Any, config: Any) -> None:
    _stock_init_mlp(op, config)
    if config.norm_type == NormType.RMSNorm:
        op.forward = functools.partial(_rms_mlp_forward, op)


def _rms_mlp_forward(
    op: Any,
    input: Tensor,
    residual: Tensor,
    weight_interm: Tensor,
    weight_out: Tensor,
    input_bias: Tensor | None = None,
    bias: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
) -> Any:
    """Leaves `input` as it is. MLPGemmOp adds attention's bias to it, and the layer would then count that twice.

    As in DeepSpeed, an MLP behind an RMS norm has no `bias` or `beta`.
    """
    attended = input if input_bias is None else input + input_bias
    config = op.config
    settings = config.dtype is torch.int8, config.mlp_act_func_type, config.transposed_mode
    return op.mlp_gemm_func(attended, residual, weight_interm, weight_out, gamma, config.epsilon, None, None, *settings)
