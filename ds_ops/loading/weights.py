"""Norms and projections in the form that the ops take. They share the memory of the model's own parameters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_ops.loading.family import Family, part
from ds_ops.options import Activation, Norm, Projection

# By class name. Several of these spell one function out in as many as eight launches.
_ACTIVATIONS: dict[str, Activation] = {
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "BloomGelu": "gelu_tanh",
}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers, a tied one under each of its names."""
    return dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])


def read_norm(norm: Any, family: Family) -> Norm | None:
    if norm is None:
        return None
    weight, bias = (
        None if tensor is None else tensor.detach() for tensor in (norm.weight, getattr(norm, "bias", None))
    )
    eps = norm.variance_epsilon if family.norm == "rms" else norm.eps
    return Norm(family.norm == "layer", weight, bias, eps, float(family.norm == "rms_from_one"))


def read_activation(activation: nn.Module) -> Activation:
    return _ACTIVATIONS.get(type(activation).__name__, activation.forward)


def read_projection(owner: nn.Module, *paths: str) -> Projection:
    """Linear layers of one input as one projection. Their weights are fused if they are not yet.

    With no path, the owner is the one linear layer.
    """
    linears = [part(owner, path) for path in paths] or [owner]
    if isinstance(linears[0], Conv1D):
        weight = _by_output(linears[0].weight)
    else:
        weight = _fuse([linear.weight for linear in linears])
    if all(linear.bias is None for linear in linears):
        return Projection(weight, None)
    biases = [weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias for linear in linears]
    return Projection(weight, _fuse(biases))


def _by_output(parameter: Tensor) -> Tensor:
    """A parameter [inputs, outputs] as [outputs, inputs] with dense rows, of which it is a view from now on."""
    if not parameter.t().is_contiguous():
        with torch.inference_mode(parameter.is_inference()):
            parameter.data = parameter.detach().t().contiguous().t()
    return parameter.detach().t()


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
