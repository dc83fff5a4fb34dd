"""Splits quantised layers over ranks, exactly as DeepSpeed's AutoTP would split plain ones.

AutoTP knows only `nn.Linear`. So it is shown one in each layer's place, with no weights, and with a bias that numbers
its outputs. What it leaves of that bias tells the rank's outputs, even where Q, K and V lie in one matrix.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ds_ops.fallback.quantized import Codes
from ds_ops.loading.quantized.layers import quantized_layers
from ds_ops.loading.quantized.linear import QuantizedLinear
from ds_ops.loading.quantized.scheme import Scheme
from ds_ops.loading.weights import read_shard
from ds_ops.models.linear import Shard


@contextmanager
def split_as_plain(body: nn.Module, device: torch.device) -> Iterator[None]:
    """For a run of AutoTP that moves nothing. The shares of the body's layers end on `device`."""
    layers = quantized_layers(body)
    for name, layer in layers.items():
        body.set_submodule(name, _marker(layer))
    try:
        yield
        markers = {name: body.get_submodule(name) for name in layers}
    finally:
        for name in layers:
            body.set_submodule(name, layers[name])
    for name, marker in markers.items():
        outputs = marker.get_parameter("bias").detach().to(device, torch.int64)
        body.set_submodule(name, _share(layers.pop(name).to(device), outputs, read_shard(marker)))


def _marker(layer: QuantizedLinear) -> nn.Linear:
    marker = nn.Linear(layer.in_features, layer.out_features, device="meta")
    marker.bias = nn.Parameter(torch.arange(layer.out_features, dtype=torch.float32, device="cpu"))
    return marker


def _share(layer: QuantizedLinear, outputs: Tensor, shard: Shard | None) -> QuantizedLinear:
    plain, scheme = _of_outputs(layer.plain(), layer.scheme, outputs)
    share = QuantizedLinear(
        plain if shard is None else _of_inputs(plain, shard.inputs), scheme, layer.like.dtype, shard
    )
    if layer.bias is not None:
        share.bias = nn.Parameter(layer.bias.detach()[outputs], requires_grad=False)
    return share.train(layer.training)


def _of_outputs(plain: Codes, scheme: Scheme, outputs: Tensor) -> tuple[Codes, Scheme]:
    """If they cut through blocks, each output gets a copy of its scales."""
    rows, width = plain.block
    blocks = outputs // rows
    if torch.equal(blocks[::rows].repeat_interleave(rows)[: len(blocks)], blocks):
        blocks = blocks[::rows]
    else:
        rows, scheme = 1, scheme._replace(rows=1)
    codes = plain.codes.view(torch.uint8)[outputs].view(plain.codes.dtype)
    zeros = None if plain.zeros is None else plain.zeros[blocks]
    return plain._replace(codes=codes, scales=plain.scales[blocks], block=(rows, width), zeros=zeros), scheme


def _of_inputs(plain: Codes, inputs: slice) -> Codes:
    """If they begin inside a group, each input is given the number of its own."""
    codes, width = plain.codes[:, inputs], plain.block[1]
    if plain.groups is not None:
        return plain._replace(codes=codes, groups=plain.groups[inputs].clone())
    columns, groups = slice(inputs.start // width, -(-inputs.stop // width)), None
    if inputs.start % width and columns.stop - columns.start > 1:
        groups = torch.arange(inputs.start, inputs.stop, device=codes.device) // width - columns.start
    zeros = None if plain.zeros is None else plain.zeros[:, columns]
    return plain._replace(codes=codes, scales=plain.scales[:, columns].clone(), zeros=zeros, groups=groups)
