"""Rotary frequencies in float32. The model's own rotary module supplies them, so every rope type is served."""

import threading
from typing import Any

import torch
from torch import Tensor

from ds_ops.loading.family import Family, part
from ds_ops.options import Rotation

# A rope type that follows the length rewrites its module's frequencies, which threads share.
_rewriting = threading.Lock()


class ModuleRope:
    """The rope of one layer type, from one of transformers' rotary modules."""

    def __init__(self, module: Any, layer_type: str | None, interleaved: bool = False) -> None:
        by_type = isinstance(module.rope_type, dict)
        self._module, self._interleaved = module, interleaved
        self._prefix = f"{layer_type}_" if by_type else ""
        self._arguments = (layer_type,) if by_type else ()
        self._rope_type = module.rope_type[layer_type] if by_type else module.rope_type
        parameters = module.config.rope_parameters
        self._parameters = parameters[layer_type] if by_type else parameters

    @property
    def inv_freq(self) -> Tensor:
        return getattr(self._module, f"{self._prefix}inv_freq")

    def at(self, positions: Tensor) -> Rotation:
        inv_freq = self.inv_freq
        if "dynamic" in self._rope_type or self._rope_type == "longrope":
            with _rewriting, torch.inference_mode(False):
                self._module(inv_freq, positions.amax().view(1, 1), *self._arguments)
                inv_freq = self.inv_freq.clone()
        return Rotation(inv_freq, self._interleaved, float(getattr(self._module, f"{self._prefix}attention_scaling")))

    def is_steady(self, shortest: int, longest: int) -> bool:
        if "dynamic" in self._rope_type:
            return longest <= self._module.original_max_seq_len
        if self._rope_type == "longrope":
            return not shortest <= self._parameters["original_max_position_embeddings"] < longest
        return True


class InterleavedRope:
    """GPT-J's, which transformers holds as a table of sines and not as frequencies."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self.inv_freq = _table_frequencies(channels).to(device)

    def at(self, positions: Tensor) -> Rotation:
        return Rotation(self.inv_freq, interleaved=True)

    def is_steady(self, shortest: int, longest: int) -> bool:
        return True


def read_rope(
    model: Any, family: Family, layer_type: str | None, device: torch.device
) -> ModuleRope | InterleavedRope | None:
    if family.sine_table:
        return InterleavedRope(part(model, family.sine_table).shape[1], device)
    if family.rotary is None:
        return None
    rope = ModuleRope(part(model, family.rotary), layer_type, family.interleaved_rope)
    return rope if rope.inv_freq.numel() else None


def is_stock_table(table: Tensor) -> bool:
    """Whether a table [positions, sines and cosines] is what `InterleavedRope` computes, but for a cast's rounding."""
    if table.is_meta:
        return True
    angles = torch.arange(len(table), device="cpu")[:, None] * _table_frequencies(table.shape[1])
    return torch.allclose(table.to("cpu", torch.float32), torch.cat([angles.sin(), angles.cos()], 1), atol=2**-7)


def _table_frequencies(channels: int) -> Tensor:
    return 1.0 / 10000 ** (torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels)


def restore_frequencies(rotary: Any) -> None:
    """Undoes the rounding that a cast of the model to half precision does to the frequencies."""
    with torch.inference_mode(False), torch.device("cpu"):
        fresh = type(rotary)(rotary.config)
        for name, buffer in list(rotary.named_buffers(remove_duplicate=False)):
            held = buffer.to("cpu", torch.float32)
            exact = getattr(fresh, name, held)
            if _is_rounded(held, exact) and not (buffer.dtype is torch.float32 and torch.equal(held, exact)):
                setattr(rotary, name, exact.to(buffer.device, copy=True))
            elif buffer.dtype is not torch.float32:
                setattr(rotary, name, held.to(buffer.device))


def _is_rounded(held: Tensor, exact: Tensor) -> bool:
    """Whether `held` is `exact` in half precision, and not values that the user or dynamic scaling has set."""
    return (
        held.shape == exact.shape
        and any(torch.equal(held, held.to(dtype).float()) for dtype in (torch.float16, torch.bfloat16))
        and torch.allclose(held, exact, rtol=2**-7, atol=2**-24)  # bfloat16's precision, float16's smallest step
    )
