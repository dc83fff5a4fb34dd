"""The layout of a `QuantizedWeight`: how it is made, read back, expanded and multiplied.

A row of 8-bit codes is in the order of its inputs. A run of 32 int4 codes is four words, and word t holds the pairs of
inputs that lane t of four brings to a tensor core: nibbles j and j + 4 are inputs 8j + 2t and 8j + 2t + 1. An int4
group's zero point is the lowest four bits of its float32 scale, so that one load fetches both.

MXFP4, which only experts have, lays out its e2m1 codes as int4 does. A run's scale is one byte: 127 + a power of two.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops.options import CodeFormat, QuantizedWeight

RUN = 32
GROUPS = (128, 64, 32)  # that the kernels take
BLOCK_ROWS = 128
BITS = {"fp8": 8, "int8": 8, "int4": 4, "mxfp4": 4}
CODE_DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.uint8, "mxfp4": torch.uint8}
USUAL_ZERO = 8

_ZERO_BITS = 0xF
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # and with the fourth bit, their negatives
# The weights that are expanded at a time: on a CPU few enough to stay in its cache.
_CPU_SLAB, _GPU_SLAB = 2**18, 2**24


class Codes(NamedTuple):
    """A quantised matrix in its plainest form: a weight is (its code - its zero point) x its scale."""

    format: CodeFormat
    codes: Tensor  # [outputs, inputs] in the format's `CODE_DTYPES`, with four bits from 0 to 15
    scales: Tensor  # any floating dtype or MXFP4's bytes, [outputs / block[0], inputs / block[1]], rounded up
    block: tuple[int, int]  # the outputs and the inputs that share a scale
    zeros: Tensor | None = None  # int4 only: uint8 like `scales`. None means `USUAL_ZERO`
    groups: Tensor | None = None  # integers [inputs]: each input's column of `scales`, in place of block[1]
    rounds_tokens: bool = False


def pack(plain: Codes) -> QuantizedWeight:
    """Of codes whose shapes agree. Scales are repeated where the kernels do not take their block."""
    name, codes, scales, (rows, width), zeros, groups, rounds_tokens = plain
    (outputs, inputs), scales = codes.shape, scales if name == "mxfp4" else scales.float()
    if name == "int4":
        rounded = (scales.view(torch.int32) + 8) & ~_ZERO_BITS
        scales = (rounded | (USUAL_ZERO if zeros is None else zeros)).view(torch.float32)
    codes, order = codes.view(torch.uint8), None
    if groups is None and width >= inputs and BITS[name] == 8:
        group = 0
    else:
        groups = torch.arange(inputs, device=codes.device) // width if groups is None else groups.long()
        group, columns, order = _arrange(groups, BITS[name], RUN if name == "mxfp4" else _usual_group(width, inputs))
        scales = scales[:, columns]
        codes = codes if order is None else F.pad(codes, (0, 1))[:, order]
    if (name, rows, group) != ("fp8", BLOCK_ROWS, GROUPS[0]):
        # A kernel's warp wants one group of many rows at a time.
        rows, scales = 1, scales.repeat_interleave(min(rows, outputs), 0)[:outputs].t().contiguous().t()
    if short := -codes.shape[1] % RUN:
        codes = F.pad(codes, (0, short))
    if BITS[name] == 4:
        low, high = codes.unflatten(1, (-1, 2, 2, 4, 2)).permute(3, 0, 1, 4, 5, 2)
        codes = (low | high << 4).flatten(1)
    return QuantizedWeight(name, (outputs, inputs), codes.contiguous(), scales, group, rows, order, rounds_tokens)


def unpack(weight: QuantizedWeight) -> Codes:
    """The same values, with float32 scales or MXFP4's bytes, in the blocks that `pack` has chosen."""
    name, (_, inputs), _, _, group, rows, order, rounds_tokens = weight
    codes, (scales, zeros), groups = _plain_codes(weight), _scales_and_zeros(weight), None
    if order is not None:
        places = order.argsort()[:inputs]
        codes, groups = codes[:, places], places // group
    codes = codes[:, :inputs].view(CODE_DTYPES[name])
    zeros = None if zeros is None or (zeros == USUAL_ZERO).all() else zeros.to(torch.uint8)
    return Codes(name, codes, scales, (rows, group or inputs), zeros, groups, rounds_tokens)


def expand(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs]. Each weight is computed in float32, and rounded once."""
    values, order = _values(weight).to(dtype), weight.order
    return values[:, : weight.shape[1]] if order is None else values[:, order.argsort()[: weight.shape[1]]]


def rows_of(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    """A view, for a start that is a multiple of `scale_rows`."""
    codes, unit = weight.codes[start:stop], weight.scale_rows
    scales = weight.scales[start // unit : -(-stop // unit)]
    return weight._replace(shape=(len(codes), weight.shape[1]), codes=codes, scales=scales)


def in_order(x: Tensor, weight: QuantizedWeight) -> Tensor:
    """The inputs as the weight's codes want them, for use with `without_order(weight)`."""
    if (order := weight.order) is None:
        return x
    return (x if len(order) == x.shape[-1] else F.pad(x, (0, 1))).index_select(-1, order)


def without_order(weight: QuantizedWeight) -> QuantizedWeight:
    return weight if weight.order is None else weight._replace(shape=(weight.shape[0], len(weight.order)), order=None)


def linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Expands a few rows at a time, so the weights stay small."""
    x, weight = in_order(x, weight), without_order(weight)
    outputs, inputs = weight.shape
    step = max((_CPU_SLAB if x.is_cpu else _GPU_SLAB) // inputs // BLOCK_ROWS, 1) * BLOCK_ROWS
    parts = []
    for start in range(0, outputs, step):
        slab = expand(rows_of(weight, start, start + step), x.dtype)
        parts.append(F.linear(x, slab, None if bias is None else bias[start : start + step]))
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _usual_group(width: int, inputs: int) -> int:
    return GROUPS[0] if width >= inputs else max(math.gcd(width, GROUPS[0]), RUN)


def _arrange(groups: Tensor, bits: int, usual: int) -> tuple[int, Tensor, Tensor | None]:
    """The kernels' group for inputs in these groups, the column of scales that each takes, and any `order`."""
    inputs = len(groups)
    for group in GROUPS[GROUPS.index(usual) :]:
        if torch.equal(groups[::group].repeat_interleave(group)[:inputs], groups):
            return group, groups[::group], None
    # Scattered or uneven groups are sorted, and each is filled up with zeros.
    counts = groups.bincount()
    group = min(GROUPS, key=lambda size: int((-(-counts // size)).sum()) * (size * bits + 32))
    runs = -(-counts // group)
    filling = runs * group - counts
    sorted_groups, sources = groups.sort(stable=True)
    order = torch.full((int(runs.sum()) * group,), inputs, dtype=torch.int32, device=groups.device)
    order[torch.arange(inputs, device=groups.device) + (filling.cumsum(0) - filling)[sorted_groups]] = sources.int()
    return group, torch.repeat_interleave(runs), order


def _plain_codes(weight: QuantizedWeight) -> Tensor:
    """A byte for each code, in whole runs."""
    if BITS[weight.format] == 8:
        return weight.codes
    packed = weight.codes.unflatten(1, (-1, 4, 2, 2)).permute(0, 1, 4, 2, 3)
    return torch.stack((packed & 0xF, packed >> 4), 3).flatten(1)


def _scales_and_zeros(weight: QuantizedWeight) -> tuple[Tensor, Tensor | None]:
    if weight.format != "int4":
        return weight.scales, None
    bits = weight.scales.view(torch.int32)
    return (bits & ~_ZERO_BITS).view(torch.float32), bits & _ZERO_BITS


def _values(weight: QuantizedWeight) -> Tensor:
    """In float32 and in the codes' order, filled up to whole groups."""
    codes, (scales, zeros) = _plain_codes(weight), _scales_and_zeros(weight)
    if weight.group and (short := -codes.shape[1] % weight.group):
        codes = F.pad(codes, (0, short))
    if weight.scale_rows > 1:
        scales = scales.repeat_interleave(weight.scale_rows, 0)[: len(codes)]
    if weight.format == "fp8":  # as the bits of a float16 that is 256 times smaller: torch's own cast is slow on a CPU
        codes = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)
        scales = scales * 256
    if weight.format == "mxfp4":
        magnitudes = torch.tensor(_E2M1, device=codes.device)
        codes, scales = torch.cat([magnitudes, -magnitudes])[codes.int()], (scales.float() - 127).exp2()
    values = (codes.view(torch.int8) if weight.format == "int8" else codes).float().unflatten(1, (scales.shape[1], -1))
    if zeros is not None:
        values -= zeros[..., None].float()
    return values.mul_(scales[..., None]).flatten(1)
