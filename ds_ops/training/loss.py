"""Cross-entropy against the target's distribution. The logits exist only for a few tokens at a time."""

import torch
from torch import Tensor

from ds_ops.models.linear import Head

# A GPU wants few launches, and a CPU little memory.
_LOGITS_AT_ONCE = {"cuda": 2**28, "cpu": 2**23}
_GPU_DTYPE = torch.bfloat16  # of matrix products; the weights stay in float32


def chunks(tokens: int, head: Tensor) -> list[slice]:
    size = max(_LOGITS_AT_ONCE[head.device.type] // len(head) // 64, 1) * 64
    return [slice(start, start + size) for start in range(0, tokens, size)]


def working_dtype(device: torch.device) -> torch.dtype:
    return _GPU_DTYPE if device.type == "cuda" else torch.float32


def backward(teacher: Head, wanted: Tensor, importance: Tensor, states: Tensor, head: Tensor) -> None:
    """Gives a drafter its gradients, from the states [B, T, width] before its head, and the target's `wanted`.

    `teacher` is the target's head for the drafter's tokens. `importance` [B, T] weighs the positions.
    The gradient of the logits is the difference of the two distributions. Written out, it needs no copy in float32.
    """
    dtype = working_dtype(wanted.device)
    with torch.no_grad():
        shares = (importance / importance.sum().clamp(min=1)).view(-1, 1)
        wanted, x, weight = wanted.flatten(0, 1), states.flatten(0, 1), head.to(dtype)
        x_grad, head.grad = torch.empty_like(x), torch.zeros_like(head)
        for chunk in chunks(len(x), head):
            error = (x[chunk].to(dtype) @ weight.T).softmax(1).sub_(teacher(wanted[None, chunk])[0].softmax(1))
            torch.mul(error @ weight, shares[chunk], out=x_grad[chunk])
            head.grad += error.T @ (x[chunk] * shares[chunk]).to(dtype)
    states.backward(x_grad.view_as(states))
