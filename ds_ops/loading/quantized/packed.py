"""What the modules of quantised weights have in common."""

import copy
from collections.abc import Collection
from typing import Any, Self

import torch
from torch import Tensor, nn

from ds_ops.fallback import quantized
from ds_ops.fallback.quantized import Codes
from ds_ops.loading.quantized.scheme import Scheme
from ds_ops.options import QuantizedWeight


class PackedModule(nn.Module):
    """Its buffers are in the kernels' layout. Its state dict and its pickle are in that of a checkpoint."""

    like: Tensor  # empty: it follows the model's casts
    _packing: tuple[str, ...]  # the attributes that `_restore` makes, beside every buffer but `like`

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("like", torch.empty(0, dtype=dtype, device=device), persistent=False)

    def _stored(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _stored_among(self, names: Collection[str]) -> list[str]:
        """Those names of a state dict that `_restore` takes."""
        raise NotImplementedError

    def _restore(self, tensors: dict[str, Tensor], prefix: str = "") -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # On the host, since a second copy of all weights may not fit their device.
        destination.update({prefix + name: tensor.cpu() for name, tensor in self._stored().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        _, _, missing_keys, _, errors = arguments
        names = self._stored_among([key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)])
        if tensors := {name: state_dict.pop(prefix + name) for name in names}:
            try:
                self._restore(tensors, prefix)
            except ValueError as error:
                fault = str(error).rpartition(": ")[0]
                errors.append(f"{fault}: give the state dict of a model that is quantised in the same way")
        else:
            missing_keys += [prefix + name for name in self._stored()]
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in super().__getstate__().items() if name not in self._packing}
        return state | {"_buffers": {"like": self.like}, "stored": self._stored()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "stored"})
        self._restore(state["stored"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """By way of `__getstate__`, `memo` would keep a third copy of each layer."""
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def codes_in(scheme: Scheme, weight: QuantizedWeight, groups: Tensor | None = None) -> Codes:
    """The codes in the scheme's own blocks, of which `pack` may have repeated the scales."""
    whole, (rows, width) = quantized.unpack(weight), scheme.block(*weight.shape)
    inputs = torch.arange(weight.shape[1], device=weight.device)
    members = inputs[::width]  # an input of each group
    if groups is not None:
        members = inputs.new_zeros(max(len(members), int(groups.max()) + 1))
        members.scatter_reduce_(0, groups.long(), inputs, "amax")
    outputs = torch.arange(0, weight.shape[0], rows, device=inputs.device)[:, None]
    where = outputs // whole.block[0], members // whole.block[1] if whole.groups is None else whole.groups[members]
    scales, zeros = whole.scales[where], None if whole.zeros is None else whole.zeros[where]
    if zeros is None and scheme.has_zeros:
        zeros = torch.full_like(scales, quantized.USUAL_ZERO, dtype=torch.uint8)
    return whole._replace(scales=scales, block=(rows, width), zeros=zeros, groups=groups)
