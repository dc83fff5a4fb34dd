"""A layer's weights in the decoder's form. They share the memory of the model's own parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ds_ops.models.families import Family


class Projection(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None


class LayerNorm(NamedTuple):
    shape: tuple[int, ...]
    weight: Tensor
    bias: Tensor | None
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return torch.layer_norm(x, *self)


class RMSNorm(NamedTuple):
    shape: tuple[int, ...]
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return torch.rms_norm(x, *self)


class Layer(NamedTuple):
    attention_norm: LayerNorm | RMSNorm
    qkv: Projection
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    attention_output: Projection
    mlp_norm: LayerNorm | RMSNorm
    mlp_input: Projection
    activation: Callable[[Tensor], Tensor]
    mlp_output: Projection
    parallel_residual: bool


def part(module: nn.Module, path: str) -> Any:
    """What a path of a `Family` leads to."""
    return attrgetter(path)(module)


def read_layer(layer: nn.Module, family: Family) -> Layer:
    """Reads a transformers layer, and fuses its projections if they are not fused yet."""
    qkv = _read_projection(layer, *family.qkv)
    attention_output = _read_projection(layer, family.attention_output)
    head_size = part(layer, family.head_size)
    heads = attention_output.weight.shape[1] // head_size
    return Layer(
        attention_norm=read_norm(part(layer, family.attention_norm), family),
        qkv=qkv,
        heads=heads,
        kv_heads=(qkv.weight.shape[0] // head_size - heads) // 2,
        head_size=head_size,
        scale=part(layer, family.attention).scaling,
        attention_output=attention_output,
        mlp_norm=read_norm(part(layer, family.mlp_norm), family),
        mlp_input=_read_projection(layer, *family.mlp_input),
        activation=_read_activation(part(layer, family.activation)),
        mlp_output=_read_projection(layer, family.mlp_output),
        parallel_residual=bool(family.parallel_residual and part(layer, family.parallel_residual)),
    )


def read_norm(norm: Any, family: Family) -> LayerNorm | RMSNorm:
    shape = tuple(norm.weight.shape)
    if family.norm == "rms":
        return RMSNorm(shape, norm.weight, norm.variance_epsilon)
    return LayerNorm(shape, norm.weight, norm.bias, norm.eps)


def _read_activation(activation: nn.Module) -> Callable[[Tensor], Tensor]:
    # These two spell out the tanh approximation in eight launches.
    if isinstance(activation, NewGELUActivation | FastGELUActivation):
        return partial(F.gelu, approximate="tanh")
    return activation.forward


def _read_projection(layer: nn.Module, *paths: str) -> Projection:
    linears = [part(layer, path) for path in paths]
    weight = _fuse([linear.weight for linear in linears])
    bias = None if linears[0].bias is None else _fuse([linear.bias for linear in linears])
    return Projection(weight.t() if isinstance(linears[0], Conv1D) else weight, bias)


def _fuse(parameters: Sequence[Tensor]) -> Tensor:
    """The parameters' rows as one tensor, of which each parameter is a view from now on."""
    first = parameters[0]
    if len(parameters) == 1:
        return first.detach()
    rows = [len(parameter) for parameter in parameters]
    # Whichever mode the caller is in, a parameter that could be trained must stay so.
    with torch.inference_mode(first.is_inference()):
        if _lie_in_a_row(parameters):
            return first.detach().as_strided((sum(rows), *first.shape[1:]), first.stride())
        fused = torch.cat([parameter.detach() for parameter in parameters])
        for parameter, view in zip(parameters, fused.split(rows), strict=True):
            parameter.data = view
    return fused


def _lie_in_a_row(tensors: Sequence[Tensor]) -> bool:
    storage, address = tensors[0].untyped_storage().data_ptr(), tensors[0].data_ptr()
    for tensor in tensors:
        if (tensor.untyped_storage().data_ptr(), tensor.data_ptr()) != (storage, address) or not tensor.is_contiguous():
            return False
        address += tensor.nbytes
    return True
