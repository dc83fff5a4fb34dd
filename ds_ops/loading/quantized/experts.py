"""The module of a layer's quantised experts."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ds_ops.fallback import experts as fallback
from ds_ops.fallback import quantized
from ds_ops.fallback.quantized import BLOCK_ROWS, Codes
from ds_ops.loading.quantized.packed import PackedModule, codes_in
from ds_ops.loading.quantized.scheme import Scheme
from ds_ops.loading.quantized.stored import compressed_tensors, read_compressed
from ds_ops.loading.quantized.stored_experts import (
    MXFP4,
    MXFP4_NAMES,
    ExpertsShape,
    Part,
    PartReader,
    StoredExperts,
    mxfp4_tensors,
)
from ds_ops.loading.weights import JOINED, read_experts
from ds_ops.options import QuantizedWeight

_INHERITED = ("is_concatenated", "act_fn", "alpha", "limit", *(f"{name}_bias" for name in JOINED))


class QuantizedExperts(PackedModule):
    """Takes the place of transformers' module of experts, behind the same router.

    It stores each expert's matrices as compressed-tensors does, or MXFP4 as gpt-oss is published.
    """

    schemes: tuple[Scheme, ...]  # of each of `JOINED`
    _packing = ("_blocks",)

    def __init__(self, shape: ExpertsShape, read: PartReader, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self.shape, self.num_experts = shape, shape.number
        self._hold(read)

    def inherit(self, plain: Any) -> None:
        """Takes over all that the plain module has beside its matrices."""
        for name in _INHERITED:
            if hasattr(plain, name):
                setattr(self, name, getattr(plain, name))

    @property
    def quantized(self) -> tuple[QuantizedWeight, ...]:
        """Each of `JOINED`, in which the experts' rows follow each other."""
        weights = []
        for joined, (stem, scheme) in enumerate(zip(JOINED, self.schemes, strict=True)):
            codes, scales, order = (getattr(self, f"{stem}_{name}") for name in ("codes", "scale_bits", "order"))
            scales = scales if scheme == MXFP4 else scales.view(torch.float32)
            shape, (group, rows) = (len(codes), self.shape.matrix(joined)[1]), self._blocks[joined]
            weights.append(QuantizedWeight(scheme.format, shape, codes, scales, group, rows, order))
        return tuple(weights)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Of tokens [tokens, width], and their picks and shares [tokens, k]."""
        experts = read_experts(self)
        biases = [getattr(self, f"{stem}_bias", None) for stem in JOINED]  # not detached, so that they can be trained
        first, second = experts.input._replace(bias=biases[0]), experts.output._replace(bias=biases[1])
        total = fallback.sum_picks(
            hidden_states, top_k_index, top_k_weights, experts._replace(input=first, output=second)
        )
        return total.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        number, width, inner_width, _ = self.shape
        return f"{number} of {width} x {inner_width}, {' and '.join(dict.fromkeys(map(str, self.schemes)))}"

    def _hold(self, read: PartReader) -> None:
        """Nothing changes until all parts have been read. New buffers tell an engine that the weights have changed."""
        weights, schemes = zip(*(_joined(self.shape, joined, read) for joined in (0, 1)), strict=True)
        weights = _in_group_of(weights[1], weights[0]), _in_group_of(weights[0], weights[1])
        self.schemes, self._blocks = schemes, tuple((weight.group, weight.scale_rows) for weight in weights)
        for stem, weight in zip(JOINED, weights, strict=True):
            bits = weight.scales.view(torch.int32) if weight.scales.is_floating_point() else weight.scales
            for name, tensor in {"codes": weight.codes, "scale_bits": bits, "order": weight.order}.items():
                self.register_buffer(f"{stem}_{name}", tensor, persistent=False)

    def _plain(self, weight: QuantizedWeight, part: Part) -> Codes:
        first = part.expert * self.shape.matrix(part.joined)[0]
        rows = quantized.rows_of(weight, first + part.rows.start, first + part.rows.stop)
        return codes_in(self.schemes[part.joined], rows)

    def _stored(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for joined, (weight, scheme) in enumerate(zip(self.quantized, self.schemes, strict=True)):
            parts = self.shape.parts(joined)
            if scheme == MXFP4:
                tensors |= mxfp4_tensors(JOINED[joined], (self._plain(weight, part) for part in parts))
                continue
            for part in parts:
                own = compressed_tensors(self._plain(weight, part), scheme, self.like.dtype)
                # safetensors refuses views of one storage, which FP8 codes would be.
                tensors |= {f"{part.name}.{ending}": tensor.to("cpu", copy=True) for ending, tensor in own.items()}
        return tensors

    def _stored_among(self, names: Collection[str]) -> list[str]:
        return [name for name in names if name in MXFP4_NAMES or name.partition(".")[0].isdecimal()]

    def _restore(self, tensors: dict[str, Tensor], prefix: str = "") -> None:
        stored, schemes = StoredExperts(prefix, tensors, self.shape, self.like.device), self.schemes
        stored.check_names(MXFP4 in schemes)
        self._hold(lambda part: (stored.read(part, read_compressed, schemes[part.joined]), schemes[part.joined]))


def _in_group_of(other: QuantizedWeight, weight: QuantizedWeight) -> QuantizedWeight:
    """The kernel takes one group for both matrices, and a row with a single scale suits any."""
    if weight.format != other.format or not weight.scales.shape[1] == 1 < other.scales.shape[1]:
        return weight
    scales = weight.scales.t().repeat(-(-weight.shape[1] // other.group), 1).t()
    return weight._replace(scales=scales, group=other.group)


def _joined(shape: ExpertsShape, joined: int, read: PartReader) -> tuple[QuantizedWeight, Scheme]:
    """Each part is packed as it is read, so that only one is ever held in a wider form."""
    packed, has_zeros = [], False
    schemes: dict[Scheme, str] = {}
    for part in shape.parts(joined):
        plain, scheme = read(part)
        packed.append(quantized.pack(plain))
        schemes.setdefault(scheme, part.name)
        has_zeros |= plain.zeros is not None
    if len(schemes) > 1:
        found = " and ".join(f"{name} is {scheme}" for scheme, name in schemes.items())
        raise ValueError(f"among a layer's experts, {found}: give a checkpoint in which they have one scheme")
    first, scales = packed[0], [weight.scales for weight in packed]
    if first.scale_rows > 1 and (shape.width % BLOCK_ROWS or shape.inner_width % BLOCK_ROWS):  # blocks would span parts
        scales = [each.repeat_interleave(BLOCK_ROWS, 0)[: first.shape[0]] for each in scales]
        first = first._replace(scale_rows=1)
    codes, by_group = torch.cat([weight.codes for weight in packed]), torch.cat([each.t() for each in scales], 1)
    weight = first._replace(shape=(len(codes), first.shape[1]), codes=codes, scales=by_group.contiguous().t())
    return weight, scheme._replace(has_zeros=has_zeros, has_order=False)
