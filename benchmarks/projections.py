"""The four projections of a llama8b layer, in each format of weights, beside torch's kernels and GemLite's."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks import timing
from benchmarks.contenders import BYTES_IN_ROTATION, OURS, TOLERANCE
from ds_ops import ops
from ds_ops.fallback import quantized
from ds_ops.fallback.quantized import Codes
from ds_ops.options import Projection
from tests.ops.quantized import random_codes, values_of

FORMATS = ("bf16", "fp8 channel", "fp8 block", "int8 channel", "int4 g128")
TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 4096)
ROUNDED_TOLERANCE = 6e-2  # for FP8 tokens: each has an error of about 2.6%, and a gate multiplies two
CHECKED_TOKENS = 16
_LARGEST_FP8 = 448

Product = Callable[[Tensor], Callable[[], Tensor]]  # takes the tokens, and gives the call that is timed


class Shape(NamedTuple):
    inputs: int
    parts: tuple[int, ...]
    gated: bool = False


LAYER = (
    Shape(4096, (4096, 1024, 1024)),
    Shape(4096, (4096,)),
    Shape(4096, (14336, 14336), gated=True),
    Shape(14336, (4096,)),
)


def ours(shape: Shape, matrix: Codes | Tensor) -> Product:
    """As a model calls it: on the separate matrices, and with the gate."""
    if isinstance(matrix, Tensor):
        weights: tuple[Any, ...] = tuple(part.clone() for part in matrix.split(shape.parts))
    else:
        whole, ends = quantized.pack(matrix._replace(rounds_tokens=True)), torch.tensor(shape.parts).cumsum(0).tolist()
        weights = tuple(quantized.rows_of(whole, end - size, end) for size, end in zip(shape.parts, ends, strict=True))
    activation, is_output = "silu" if shape.gated else None, len(weights) == 1
    projection = Projection(weights, (None,) * len(weights), activation, shape.gated, is_output)
    return lambda x: functools.partial(ops.project, x[None], projection)


def cublas(_: Shape, matrix: Tensor) -> Product:
    return functools.partial(functools.partial, F.linear, weight=matrix.clone())


def scaled_mm(_: Shape, matrix: Codes) -> Product:
    """The rounding of its tokens is not timed."""
    codes, scales = matrix.codes.clone().t(), matrix.scales.view(1, -1)

    def product(x: Tensor) -> Callable[[], Tensor]:
        token_scales = x.abs().amax(1, keepdim=True).float() / _LARGEST_FP8
        tokens = (x / token_scales).to(codes.dtype)
        return functools.partial(torch._scaled_mm, tokens, codes, token_scales, scales, out_dtype=x.dtype)

    return product


def tinygemm(_: Shape, matrix: Codes) -> Product:
    packed = torch._convert_weight_to_int4pack(matrix.codes[:, ::2] << 4 | matrix.codes[:, 1::2], 8)
    scales = matrix.scales.t().bfloat16()
    scales_and_zeros = torch.stack((scales, torch.zeros_like(scales)), -1).contiguous()
    return lambda x: functools.partial(torch._weight_int4pack_mm, x, packed, matrix.block[1], scales_and_zeros)


def gemlite(shape: Shape, matrix: Codes) -> Product:
    from gemlite import DType, GemLiteLinear

    layer = GemLiteLinear(4, matrix.block[1], shape.inputs, sum(shape.parts), DType.BF16, DType.BF16)
    layer.pack(matrix.codes, matrix.scales.bfloat16(), quantized.USUAL_ZERO)
    return functools.partial(functools.partial, layer)


# Peers get each projection as one matrix, and compute no gate.
PEERS: dict[str, dict[str, Callable[[Shape, Any], Product]]] = {
    "bf16": {"cuBLAS": cublas},
    "fp8 channel": {"_scaled_mm": scaled_mm},
    "int4 g128": {"tinygemm": tinygemm, "GemLite": gemlite},
}


def rows(name: str, limits: dict[str, float]) -> list[dict[str, Any]]:
    contenders = {OURS: ours, **PEERS.get(name, {})}
    if "GemLite" in contenders and not importlib.util.find_spec("gemlite"):
        print("GemLite is not installed, and is skipped: pip install gemlite", file=sys.stderr)
        del contenders["GemLite"]
    torch.manual_seed(0)
    matrices = [_random_matrix(name, shape) for shape in LAYER]
    nbytes = sum(map(_stored_bytes, matrices))
    copies = -(-2 * BYTES_IN_ROTATION // nbytes)
    products = {
        contender: [make(*pair) for _ in range(copies) for pair in zip(LAYER, matrices, strict=True)]
        for contender, make in contenders.items()
    }
    measured = []
    for tokens in TOKENS:
        inputs = [torch.randn(tokens, shape.inputs, device="cuda", dtype=torch.bfloat16) for shape in LAYER]
        graphs = {}
        for contender, own in products.items():
            calls = [product(x) for product, x in zip(own, inputs * copies, strict=True)]
            error = max(map(_error, LAYER, matrices, inputs, (call() for call in calls)))
            if error < (ROUNDED_TOLERANCE if name.startswith("fp8") else 2 * TOLERANCE):
                graphs[contender] = timing.capture(calls)
            elif contender == OURS:
                raise SystemExit(f"{OURS} is wrong on {name}, {tokens} tokens: its error is {error:.3g}")
            else:
                print(f"{contender} is not timed on {tokens} tokens: its error is {error:.3g}", file=sys.stderr)
        times = timing.median_microseconds({contender: graph.replay for contender, graph in graphs.items()})
        results = {contender: {"us": microseconds / copies} for contender, microseconds in times.items()}
        share = nbytes / limits["read_tb_per_s"] / 1e6 / results[OURS]["us"]
        measured.append({"label": f"{name}, {tokens:,}", "contenders": results, "share_of_limit": share})
    return measured


def _random_matrix(name: str, shape: Shape) -> Codes | Tensor:
    if name == "bf16":
        return torch.randn(sum(shape.parts), shape.inputs, device="cuda", dtype=torch.bfloat16) * shape.inputs**-0.5
    return random_codes(name, sum(shape.parts), shape.inputs, "cuda")


def _stored_bytes(matrix: Codes | Tensor) -> int:
    if isinstance(matrix, Tensor):
        return matrix.nbytes
    weight = quantized.pack(matrix)
    return weight.codes.nbytes + weight.scales.nbytes


def _error(shape: Shape, matrix: Codes | Tensor, x: Tensor, result: Tensor) -> float:
    """Its norm over the exact result's, on the last tokens. A NaN counts as infinite."""
    exact = x[-CHECKED_TOKENS:].double() @ (matrix.double() if isinstance(matrix, Tensor) else values_of(matrix)).T
    if shape.gated and result.shape[-1] < exact.shape[-1]:
        gate, scaled = exact.chunk(2, -1)
        exact = F.silu(gate) * scaled
    return ((result[..., -CHECKED_TOKENS:, :] - exact).norm() / exact.norm()).nan_to_num(torch.inf).item()
