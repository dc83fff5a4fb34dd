"""Gives a decoder's projections their adapters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.adapter_options import LowRank
from ds_ops.loading.adapters.wrappers import adaptable_paths, applied_names, wrappers_in
from ds_ops.loading.family import Family
from ds_ops.models.decoder import Decoder
from ds_ops.models.layer import Branch, Layer
from ds_ops.models.linear import Linear
from ds_ops.torch_compat import copy_each

Adapter = dict[str, LowRank]  # by the path of a linear layer in the model without its head


def with_adapters(decoder: Decoder, body: Any, family: Family, adapters: Sequence[Adapter]) -> Decoder:
    """These take the place of any that it has. A batch's `adapters` number them."""

    def linear(old: Linear, paths: list[str]) -> Linear:
        parts = [[adapter.get(path) for path in paths] for adapter in adapters]
        has_any = any(map(any, parts))
        return old._replace(adapters=ops.adapters_of(parts, old.projection, decoder.dtype) if has_any else None)

    def branch(old: Branch, inputs: list[str], outputs: list[str]) -> Branch:
        return old._replace(input=linear(old.input, inputs), output=linear(old.output, outputs))

    def layer(old: Layer, paths: list[list[str]]) -> Layer:
        mlp = branch(old.mlp, *paths[2:]) if isinstance(old.mlp, Branch) else old.mlp
        return old._replace(mixer_branch=branch(old.mixer_branch, *paths[:2]), mlp=mlp)

    return replace(decoder, layers=tuple(map(layer, decoder.layers, adaptable_paths(body, family))))


class OwnAdapters:
    """Reads the adapters in a model's wrappers. A weight is copied only if the kernel cannot take it where it lies."""

    def __init__(self, body: Any, dtype: torch.dtype) -> None:
        self._wrappers, self._dtype = wrappers_in(body), dtype
        self._copies: list[Tensor] = []
        self._originals: list[Tensor] = []
        self._scaled: list[tuple[Tensor, Tensor, float]] = []  # a copy, its original, and the factor between them

    def read(self, names: Sequence[str] | None = None) -> Adapter:
        """The sum of these, or else of the active ones. It is complete after `refresh`."""
        adapter = {}
        with torch.inference_mode(False):  # so that the copies can be written in either mode
            for path, wrapper in self._wrappers.items():
                if parts := [_low_rank(wrapper, name) for name in applied_names(wrapper, names)]:
                    adapter[path] = self._fitted(*parts) if len(parts) == 1 else self._joined(parts)
        return adapter

    def refresh(self) -> None:
        """Writes all copies again, since nothing tells of a write to an original through `.data`."""
        if self._copies:
            copy_each(self._copies, self._originals)
        for copy, original, factor in self._scaled:
            torch.mul(original, factor, out=copy)

    def _fitted(self, part: LowRank) -> LowRank:
        return LowRank(self._for_kernel(part.down), self._for_kernel(part.up), part.scale)

    def _for_kernel(self, weight: Tensor) -> Tensor:
        if weight.dtype is self._dtype and weight.is_contiguous() and not weight.data_ptr() % 16:
            return weight
        self._originals.append(weight)
        self._copies.append(weight.new_empty(weight.shape, dtype=self._dtype))
        return self._copies[-1]

    def _joined(self, parts: list[LowRank]) -> LowRank:
        """Several adapters are one with all their ranks."""
        ranks, first = [len(part.down) for part in parts], parts[0]
        down = first.down.new_empty(sum(ranks), first.down.shape[1], dtype=self._dtype)
        up = down.new_empty(len(first.up), sum(ranks))
        self._copies += down.split(ranks)
        self._originals += [part.down for part in parts]
        self._scaled += [(copy, part.up, part.scale) for copy, part in zip(up.split(ranks, 1), parts, strict=True)]
        return LowRank(down, up, 1.0)


def _low_rank(wrapper: Any, name: str) -> LowRank:
    down, up = wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    return LowRank(down.detach(), up.detach(), float(wrapper.scaling[name]))
