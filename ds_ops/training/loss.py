"""Cross-entropy against the target's distribution. The logits exist only for a few tokens at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_ops.training.target import Target

# A GPU wants few launches, and a CPU little memory.
_LOGITS_AT_ONCE = {"cuda": 2**28, "cpu": 2**23}
_GPU_DTYPE = torch.bfloat16  # of matrix products; the weights stay in float32


def chunks(tokens: int, head: Tensor) -> list[slice]:
    size = max(_LOGITS_AT_ONCE[head.device.type] // len(head) // 64, 1) * 64
    return [slice(start, start + size) for start in range(0, tokens, size)]


def working_dtype(device: torch.device) -> torch.dtype:
    return _GPU_DTYPE if device.type == "cuda" else torch.float32


def backward(
    target: Target, wanted: Tensor, counted: Tensor, states: Sequence[Tensor], heads: Sequence[Tensor]
) -> None:
    """Gives several drafters their gradients, from the states [B, T, width] before their heads and the target's.

    The gradient of the logits is the difference of the two distributions. Written out, it needs no copy in float32,
    and one softmax of the target serves every drafter.
    """
    dtype = working_dtype(wanted.device)
    with torch.no_grad():
        wanted, shares = wanted.flatten(0, 1), (counted / counted.sum().clamp(min=1)).view(-1, 1)
        inputs, weights = [each.flatten(0, 1) for each in states], [head.to(dtype) for head in heads]
        input_grads, head_grads = [[torch.zeros_like(each) for each in group] for group in (inputs, heads)]
        for chunk in chunks(len(wanted), heads[0]):
            distribution = target.logits(wanted[chunk]).softmax(1)
            for x, weight, x_grad, head_grad in zip(inputs, weights, input_grads, head_grads, strict=True):
                error = (x[chunk].to(dtype) @ weight.T).softmax(1).sub_(distribution)
                x_grad[chunk] = (error @ weight) * shares[chunk]
                head_grad += error.T @ (x[chunk] * shares[chunk]).to(dtype)
    for state, head, x_grad, head_grad in zip(states, heads, input_grads, head_grads, strict=True):
        head.grad = head_grad
        state.backward(x_grad.view_as(state))
