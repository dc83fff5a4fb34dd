"""The norms, activations and sums behind DeepSpeed's op classes, with the arguments of its extension's functions.

Only `residual_add_bias` writes to an argument, since its op class drops what it returns.
"""

import torch
from torch import Tensor

from ds_ops import fallback, ops
from ds_ops.options import Activation, Norm

# By the values of DeepSpeed's ActivationFuncType, and whether each is gated. Its two kinds of GELU do differ.
_ACTIVATIONS: dict[int, tuple[Activation, bool]] = {
    1: ("gelu_tanh", False),
    2: ("relu", False),
    3: ("gelu", True),
    4: ("silu", True),
}


def activation_of(activation_type: int) -> tuple[Activation, bool]:
    if activation_type not in _ACTIVATIONS:
        raise ValueError(
            f"the ActivationFuncType must be GELU, ReLU, GATED_GELU or GATED_SILU, and is {activation_type!r}"
        )
    return _ACTIVATIONS[activation_type]


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    return _normalize(x, Norm(True, gamma, beta, epsilon))


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    return _normalize(x, Norm(False, gamma, None, epsilon))


def pre_rms_norm(x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The RMS norm of `x + residual`, and that sum."""
    total = x + residual
    return rms_norm(total, gamma, epsilon), total


def bias_add(x: Tensor, bias: Tensor) -> Tensor:
    return x + bias


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return fallback.activate(x.float() + bias, "gelu_tanh", False).to(x.dtype)


def bias_relu(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).relu_()


def gated_activation(x: Tensor, bias: Tensor, activation_type: int) -> Tensor:
    """The first half of `x + bias`, times the activation of its second half."""
    activation, gated = activation_of(activation_type)
    if not gated:
        raise ValueError(f"gated_activation takes GATED_GELU or GATED_SILU, and was given {activation_type!r}")
    scaled, gate = (x.float() + bias).chunk(2, -1)
    return (fallback.activate(gate, activation, False) * scaled).to(x.dtype)


def bias_residual(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    """A bias of one element is DeepSpeed's placeholder for none."""
    return residual + (x if bias.numel() == 1 else x + bias)


def vector_add(a: Tensor, b: Tensor, gamma: float) -> Tensor:
    return torch.add(b, a, alpha=gamma)


def residual_add_bias(
    mlp_output: Tensor,
    residual: Tensor,
    attended: Tensor,
    attention_bias: Tensor | None,
    final_bias: Tensor | None,
    mp_size: int,
    mlp_after_attn: bool,
    add_bias: bool,
    pre_layer_norm: bool,
) -> Tensor:
    """Turns `residual` into a layer's output, or into this rank's share of it. The ranks' shares are summed later."""
    if mlp_after_attn and not pre_layer_norm:  # the residual is a norm's result, which attention has gone into
        if mp_size == 1:
            return residual.add_(_sum(mlp_output, final_bias))
        return residual.copy_(_sum(residual.float(), final_bias) / mp_size + mlp_output)
    # DeepSpeedMLP passes the final bias in the place of an attention bias that the layer lacks.
    if not add_bias and (attention_bias is final_bias or not mlp_after_attn):
        attention_bias = None
    if mp_size == 1:
        return residual.add_(_sum(mlp_output, attended, attention_bias, final_bias))
    # Every rank holds the residual and the biases whole, and attention's output too if the MLP has read it.
    whole, partial = (attended, None) if mlp_after_attn else (None, attended)
    shared = _sum(residual.float(), whole, attention_bias, final_bias)
    return residual.copy_(_sum(shared / mp_size, mlp_output, partial))


def _sum(total: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        if term is not None:
            total = total + term
    return total


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if x.dim() == 3:
        return ops.normalize(x, norm)
    return ops.normalize(x.reshape(1, -1, x.shape[-1]), norm).view(x.shape)
