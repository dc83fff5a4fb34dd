"""Rotary frequencies in float32. The model's own rotary module supplies them, so every rope type is served."""

import threading
from typing import Any

import torch
from torch import Tensor

from ds_ops.options import Rotation

# A rope type that follows the length rewrites its module's frequencies, which threads share.
_rewriting = threading.Lock()


def restore_frequencies(rotary: Any) -> None:
    """Undoes the rounding that a cast of the model to half precision does to the frequencies."""
    with torch.inference_mode(False), torch.device("cpu"):
        exact = type(rotary)(rotary.config).inv_freq
        for name, buffer in list(rotary.named_buffers(remove_duplicate=False)):
            held = buffer.to("cpu", torch.float32)
            setattr(rotary, name, (exact if _is_rounded(held, exact) else held).to(buffer.device, copy=True))


def _is_rounded(held: Tensor, exact: Tensor) -> bool:
    """Whether `held` is `exact` in half precision, and not values that the user or dynamic scaling has set."""
    return (
        held.shape == exact.shape
        and any(torch.equal(held, held.to(dtype).float()) for dtype in (torch.float16, torch.bfloat16))
        and torch.allclose(held, exact, rtol=2**-7, atol=2**-24)  # bfloat16's precision, float16's smallest step
    )


def rotation(rotary: Any, hidden: Tensor, past: int, positions: Tensor | None) -> Rotation | None:
    """The rotation of the new tokens `hidden`, which stand at `positions`, or else after `past` earlier ones."""
    if "dynamic" in rotary.rope_type or rotary.rope_type == "longrope":
        if positions is None:
            last = torch.full((1, 1), past + hidden.shape[1] - 1, device=hidden.device)
        else:
            last = positions.amax().view(1, 1)
        with _rewriting, torch.inference_mode(False):
            rotary(hidden, last)
            inv_freq = rotary.inv_freq.clone()
    else:
        inv_freq = rotary.inv_freq
    if not inv_freq.numel():
        return None
    return Rotation(inv_freq, scale=float(rotary.attention_scaling), positions=positions)
