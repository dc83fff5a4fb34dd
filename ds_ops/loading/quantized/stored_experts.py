"""A layer's experts as checkpoints hold them: each matrix as a linear layer of its own, or all together in MXFP4."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_ops.fallback.quantized import RUN, Codes
from ds_ops.loading.quantized.scheme import Scheme
from ds_ops.loading.quantized.stored import Layout, StoredLayer, unpacked
from ds_ops.loading.weights import JOINED, joined_matrices

MXFP4 = Scheme("mxfp4", 1, RUN)
MXFP4_NAMES = tuple(f"{matrix}_{ending}" for matrix in JOINED for ending in ("blocks", "scales"))
_LARGEST_MXFP4_SCALE = 192  # that the kernels take


class Part(NamedTuple):
    """One matrix of one expert."""

    expert: int
    kind: str  # such as "up_proj"
    joined: int  # the index in `JOINED` of the tensor that it belongs to
    rows: slice  # among the expert's own there
    inputs: int

    @property
    def name(self) -> str:
        return f"{self.expert}.{self.kind}"

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.stop - self.rows.start, self.inputs


class ExpertsShape(NamedTuple):
    number: int
    width: int
    inner_width: int
    kinds: tuple[str, ...]  # a `Mixture`'s `stored_names`

    @classmethod
    def of(cls, plain: Any, kinds: tuple[str, ...]) -> "ExpertsShape":
        number, width, inner_width = joined_matrices(plain)[1].shape
        return cls(number, width, inner_width, kinds)

    def matrix(self, joined: int) -> tuple[int, int]:
        """An expert's outputs and inputs in one of `JOINED`."""
        return (self.width, self.inner_width) if joined else (2 * self.inner_width, self.width)

    def parts(self, joined: int) -> Iterator[Part]:
        """In the order of their rows."""
        kinds, (outputs, inputs) = self.kinds[-1:] if joined else self.kinds[:-1], self.matrix(joined)
        rows = outputs // len(kinds)
        for expert in range(self.number):
            for index, kind in enumerate(kinds):
                yield Part(expert, kind, joined, slice(index * rows, (index + 1) * rows), inputs)


PartReader = Callable[[Part], tuple[Codes, Scheme]]


class StoredExperts:
    """Hands out the quantised parts of a layer's experts, checked and copied to a device."""

    def __init__(self, prefix: str, tensors: dict[str, Tensor], shape: ExpertsShape, device: torch.device) -> None:
        self._prefix, self._tensors, self._shape, self._device = prefix, tensors, shape, device
        self._by_part: dict[str, dict[str, Tensor]] = {}
        for key, tensor in tensors.items():
            name, _, ending = key.rpartition(".")
            self._by_part.setdefault(name, {})[ending] = tensor

    def check_names(self, is_mxfp4: bool) -> None:
        parts = {part.name for joined in (0, 1) for part in self._shape.parts(joined)}
        for name in self._tensors:
            if not (name in MXFP4_NAMES if is_mxfp4 else name.rpartition(".")[0] in parts):
                example = MXFP4_NAMES[0] if is_mxfp4 else f"0.{self._shape.kinds[0]}"
                raise ValueError(
                    f"{self._prefix}{name} is no part of these {self._shape.number} quantised experts: "
                    f"give a checkpoint of this model that has tensors such as {self._prefix}{example}"
                )

    def read(self, part: Part, layout: Layout, scheme: Scheme) -> Codes:
        if scheme == MXFP4:
            return self._mxfp4(part)
        layer = StoredLayer(f"{self._prefix}{part.name}.", self._by_part.get(part.name, {}), part.shape, self._device)
        plain = layout(layer, scheme)
        layer.check_all_taken(scheme, has_bias=False)
        if plain.groups is not None:
            raise ValueError(
                f"{self._prefix}{part.name} has its inputs in activation order, which ds_ops does not take in "
                "experts: give a checkpoint that was made without desc_act, or with actorder='weight'"
            )
        return plain

    def _mxfp4(self, part: Part) -> Codes:
        """A block is the 16 bytes of 32 inputs, with the earlier of two in the low nibble."""
        (outputs, inputs), stem = part.shape, JOINED[part.joined]
        layer = StoredLayer(self._prefix, self._by_part.get("", {}), part.shape, self._device)
        shape = self._shape.number, outputs, -(-inputs // RUN)
        blocks = layer.take(f"{stem}_blocks", (torch.uint8,), (*shape, RUN // 2), part.expert)
        scales = layer.take(f"{stem}_scales", (torch.uint8,), shape, part.expert)
        if (largest := int(scales.max())) > _LARGEST_MXFP4_SCALE:
            fault = f"holds {largest}, and ds_ops takes scales up to {_LARGEST_MXFP4_SCALE}, which stands for 2^65"
            raise layer.fault(f"{stem}_scales", fault)
        return Codes("mxfp4", unpacked(blocks, 4, inputs), scales, (1, RUN))


def mxfp4_tensors(stem: str, experts: Iterator[Codes]) -> dict[str, Tensor]:
    """The inverse of reading them."""
    blocks, scales = [], []
    for plain in experts:
        runs = torch.nn.functional.pad(plain.codes, (0, -plain.codes.shape[1] % RUN)).unflatten(1, (-1, RUN))
        blocks.append(runs[..., ::2] | runs[..., 1::2] << 4)
        scales.append(plain.scales)
    return {f"{stem}_blocks": torch.stack(blocks), f"{stem}_scales": torch.stack(scales)}
