"""Corrects DeepSpeed's layers and ops where their Python would compute another layer than the config describes.

Each `correct_*` runs after a constructor and changes only that object, which therefore stays right after `uninstall()`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from deepspeed.ops.transformer.inference.op_binding import LinearOp, MLPGemmOp, ResidualAddOp
from deepspeed.utils.types import NormType
from torch import Tensor

from ds_ops.cache import InferenceContext
from ds_ops.cache.ledger import Ledger
from ds_ops.cache.workspace import Workspace
from ds_ops.op_binding import pointwise, products


def check_layer(config: Any) -> None:
    if not config.pre_layer_norm and not config.mlp_after_attn:
        raise ValueError(
            "ds_ops cannot run a layer with pre_layer_norm=False and mlp_after_attn=False, since a post-norm layer's "
            "MLP follows its attention: set one of them to True"
        )


def correct_layer(layer: Any) -> None:
    if layer.config.norm_type == NormType.RMSNorm:  # DeepSpeed ends every post-norm layer with a LayerNorm
        layer.layer_norm.layer_norm_func = _rms_norm
    if layer.config.layer_id == 0 and hasattr(layer.attention, "score_context_func"):
        op = layer.attention.score_context_func
        op.softmax_context_func = partial(_attend_with_room, op.softmax_context_func)


def correct_attention(attention: Any) -> None:
    if attention.config.set_empty_params:  # only then, since the reference cycle would delay the freeing of weights
        attention._merge_qkv = partial(_join, attention, "_merge_qkv", ("attn_qb", "attn_kb", "attn_vb"))
    if not attention.config.pre_layer_norm:
        _set_forward(attention.linear_func, LinearOp, _post_norm_qkv)


def correct_mlp(mlp: Any) -> None:
    if mlp.config.set_empty_params:
        mlp._merge_inter_w = partial(_join, mlp, "_merge_inter_w", ("inter_up_b", "inter_gate_b"))
    # This op is the MLP of a layer without `attn_nw`. DeepSpeed's takes GELU, whatever the config says.
    on_attentions_norm = partial(products.fused_gemm_gelu, activation_type=mlp.config.mlp_act_func_type)
    mlp.fused_gemm_gelu.fused_gemm_gelu = on_attentions_norm if mlp.config.pre_layer_norm else _refuse_missing_norm


def correct_mlp_gemm(op: Any) -> None:
    if op.config.norm_type == NormType.RMSNorm:
        _set_forward(op, MLPGemmOp, _rms_mlp)


def correct_residual_add(op: Any) -> None:
    _set_forward(op, ResidualAddOp, _residual_add)


def _set_forward(op: Any, kind: type[torch.nn.Module], forward: Callable[..., Any]) -> None:
    if type(op).forward is kind.forward:  # a subclass keeps its own
        op.forward = partial(forward, op)


def _attend_with_room(attend: Callable[..., Any], qkv: Tensor, *arguments: Any) -> Any:
    """DeepSpeed sizes the workspace by the first batch, for good. New sequences keep nothing, so they can have more."""
    context, (is_prompt, _, _) = InferenceContext.Instance(), arguments[-3:]
    held, ledger = context.workspace, context.ledger
    if held is None or len(qkv) <= held.batch or (not is_prompt and context.tokens):
        return attend(qkv, *arguments)
    context.workspace, context.ledger = Workspace(held.layers, len(qkv), held.capacity), Ledger()
    try:
        return attend(qkv, *arguments)
    except BaseException:
        context.workspace, context.ledger = held, ledger
        raise


def _rms_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float) -> Tensor:
    return pointwise.rms_norm(x, gamma, epsilon)


def _refuse_missing_norm(*_: object) -> NoReturn:
    raise ValueError("a post-norm layer needs mlp.attn_nw, the norm after its attention, and that is None: set it")


def _join(module: Any, method: str, bias_names: tuple[str, ...]) -> tuple[Tensor, Tensor | None]:
    """Joins the weights in DeepSpeed's shared buffers. That of absent biases holds stale data, and is left out."""
    missing = [name for name in bias_names if getattr(module, name) is None]
    if 0 < len(missing) < len(bias_names):
        raise ValueError(f"{missing[0]} is None, and the layer joins {', '.join(bias_names)}: set it to zeros")
    weight, bias = getattr(type(module), method)(module)
    return weight, None if missing else bias


def _post_norm_qkv(
    op: Any, input: Tensor, weight: Tensor, bias: Tensor | None, add_bias: bool, *rest: Any, **keywords: Any
) -> tuple[Tensor, Tensor]:
    """Gives a post-norm layer's Q, K and V the form of a pre-norm layer's.

    DeepSpeedSelfAttention reads S from the first of a pair. From a bare tensor it would get the width, and take every
    decode step for a prompt. Its `add_bias` overlooks a bias that it has joined.
    """
    return LinearOp.forward(op, input, weight, bias, bias is not None, *rest, **keywords), input


def _rms_mlp(
    op: Any,
    input: Tensor,
    residual: Tensor,
    weight_interm: Tensor,
    weight_out: Tensor,
    input_bias: Tensor | None = None,
    bias: Tensor | None = None,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Leaves `input` as it is. MLPGemmOp adds attention's bias to it, and the layer would then count that twice.

    As in DeepSpeed, an MLP behind an RMS norm has no `bias` or `beta`.
    """
    config = op.config
    attended = None if not config.mlp_after_attn else input if input_bias is None else input + input_bias
    settings = config.dtype is torch.int8, config.mlp_act_func_type, config.transposed_mode
    output, x = op.mlp_gemm_func(
        attended, residual, weight_interm, weight_out, gamma, config.epsilon, None, None, *settings
    )
    return output, x if config.pre_layer_norm or gamma is None else pointwise.rms_norm(x, gamma, config.epsilon)


def _residual_add(
    op: Any,
    hidden_state: Tensor,
    residual: Tensor,
    add_bias: bool,
    attention_output: Tensor | None = None,
    residual_add: Tensor | None = None,
    attention_bias: Tensor | None = None,
    final_bias: Tensor | None = None,
) -> Tensor:
    """Without biases, ResidualAddOp takes every layer for one that is pre-norm and has its MLP after attention."""
    config = op.config
    if not config.pre_layer_norm and residual_add is not None:
        residual = residual_add
    elif attention_bias is None and final_bias is None:  # as in DeepSpeed, `residual` is then left as it is
        if config.pre_layer_norm and config.mp_size == 1 and attention_output is not None:
            return (residual + attention_output).add_(hidden_state)
        residual = residual.clone()
    settings = config.mp_size, config.mlp_after_attn, add_bias, config.pre_layer_norm
    op.residual_add_func(hidden_state, residual, attention_output, attention_bias, final_bias, *settings)
    return residual
