"""Norms and projections in the form that the ops take. They share the memory of the model's own parameters."""

from typing import Any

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
    """Linear layers of one input as one projection. With no path, the owner is the one linear layer."""
    linears = [part(owner, path) for path in paths] or [owner]
    weights = (each.weight.detach().t() if isinstance(each, Conv1D) else each.weight.detach() for each in linears)
    return Projection(tuple(weights), tuple(None if each.bias is None else each.bias.detach() for each in linears))
