"""Reads a model's norms and linear layers. The parameters stay as they are, and are not copied."""

from functools import partial
from typing import Any

import torch
from deepspeed import comm
from deepspeed.module_inject.layers import LinearAllreduce
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_ops.expert_options import ClampedGate, ExpertMatrices, Experts
from ds_ops.loading.adapters.wrappers import unwrapped
from ds_ops.loading.family import Family, part
from ds_ops.loading.quantized.linear import QuantizedLinear
from ds_ops.loading.quantized.packed import PackedModule
from ds_ops.models.linear import Head, Linear, Shard
from ds_ops.options import Activation, Norm, Projection, QuantizedWeight

JOINED = ("gate_up_proj", "down_proj")  # the tensors in which transformers holds the matrices of all experts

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
    eps = norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
    weight, bias = _detached(getattr(norm, "weight", None)), _detached(getattr(norm, "bias", None))
    return Norm(family.norm == "layer", weight, bias, eps, float(family.norm == "rms_from_one"))


def read_activation(activation: nn.Module) -> Activation:
    return _ACTIVATIONS.get(type(activation).__name__, activation.forward)


def read_linear(
    *modules: Any, activation: Activation | None = None, gated: bool = False, is_output: bool = False
) -> Linear:
    """Linear layers of one input, as one, without their adapters."""
    modules = tuple(map(unwrapped, modules))
    weights: tuple[Any, ...] = ()
    for each in modules:
        weights += (_sharing_order(each.quantized, weights) if isinstance(each, QuantizedLinear) else matrix_of(each),)
    biases = tuple(_detached(getattr(each, "bias", None)) for each in modules)
    return Linear(Projection(weights, biases, activation, gated, is_output), read_shard(modules[0]))


def matrix_of(linear: Any) -> Tensor:
    """[outputs, inputs], of a plain linear layer."""
    return linear.weight.detach().t() if isinstance(linear, Conv1D) else linear.weight.detach()


def joined_matrices(experts: Any) -> list[Tensor]:
    """Each of `JOINED` as [E, outputs, inputs], of plain experts."""
    matrices = [getattr(experts, name).detach() for name in JOINED]
    return [each.mT for each in matrices] if experts.is_transposed else matrices


def read_experts(module: Any) -> Experts:
    weights: Any = module.quantized if isinstance(module, PackedModule) else joined_matrices(module)
    biases = (_detached(getattr(module, f"{name}_bias", None)) for name in JOINED)
    first, second = map(ExpertMatrices, weights, biases)
    is_clamped = hasattr(module, "limit")
    gate = ClampedGate(float(module.limit), float(module.alpha)) if is_clamped else read_activation(module.act_fn)
    return Experts(module.num_experts, first, second, gate, is_interleaved=not module.is_concatenated)


def read_head(model: Any, family: Family) -> Head:
    linear = read_linear(model.get_output_embeddings())
    return Head(linear, part(model.config, family.logit_softcap), part(model, family.logit_scale))


def read_shard(linear: nn.Module) -> Shard | None:
    """Of a layer that DeepSpeed's AutoTP has split along its inputs."""
    if isinstance(linear, QuantizedLinear):
        return linear.shard
    if not isinstance(linear, LinearAllreduce):
        return None
    all_reduce = partial(comm.inference_all_reduce, group=linear.mp_group)
    return Shard(linear.mp_group, linear.tp_index, tuple(linear._partition_sizes), all_reduce)


def _sharing_order(weight: QuantizedWeight, others: tuple[Tensor | QuantizedWeight, ...]) -> QuantizedWeight:
    """Weights take one launch only if their `order` is one object."""
    for order in (other.order for other in others if isinstance(other, QuantizedWeight)):
        if order is not None and weight.order is not None and torch.equal(order, weight.order):
            return weight._replace(order=order)
    return weight


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()
