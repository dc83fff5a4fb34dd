"""A mixture of experts, one expert at a time. It waits for the device, to learn which ones were picked."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops.expert_options import ClampedGate, ExpertMatrices, Experts, GatedPart, Routing
from ds_ops.fallback import quantized
from ds_ops.fallback.layers import activate, normalize
from ds_ops.options import Norm, QuantizedWeight


def score_experts(x: Tensor, router: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    return float32_product(normed := normalize(x, norm, None), router), normed


def float32_product(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and weight.dtype is not torch.float32:
        return torch.mm(x.flatten(0, 1), weight.t(), out_dtype=torch.float32).unflatten(0, x.shape[:2])
    return F.linear(x.float(), weight.float())


def mix_experts(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, add_to: Tensor | None, shared: GatedPart | None
) -> Tensor:
    picks, shares = _route(logits.flatten(0, 1).float() * routing.logit_scale, routing)
    total = sum_picks(x.flatten(0, 1), picks, shares, experts).view(x.shape)
    if shared is not None:
        total += shared.result * shared.gate.float().sigmoid()
    return total.to(x.dtype) if add_to is None else add_to.add_(total)


def sum_picks(x: Tensor, picks: Tensor, shares: Tensor, experts: Experts) -> Tensor:
    """In float32, of x [tokens, width] and its picks and shares [tokens, top_k]."""
    picked, pairs = picks.flatten().sort(stable=True)
    numbers, counts = picked.unique_consecutive(return_counts=True)
    parts = x.new_empty(len(pairs), x.shape[1])
    for number, own in zip(numbers.tolist(), pairs.split(counts.tolist()), strict=True):
        inner = _gate(_linear(x[own // picks.shape[1]], experts.input, number, experts.number), experts)
        parts[own] = (_linear(inner, experts.output, number, experts.number) * shares.reshape(-1, 1)[own]).to(x.dtype)
    return parts.view(*picks.shape, x.shape[1]).sum(1, dtype=torch.float32)


def _route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The picks and their shares, [tokens, top_k]."""
    scores = logits.sigmoid() if routing.is_sigmoid else logits.softmax(1)
    keys = scores if routing.is_sigmoid else logits
    if routing.choice_bias is not None:
        keys = keys + routing.choice_bias
    if routing.kept_groups < routing.groups:
        grouped = keys.unflatten(1, (routing.groups, -1))
        dropped = _ranked(grouped.topk(1 + routing.is_sigmoid).values.sum(2))[:, routing.kept_groups :, None]
        keys = grouped.scatter(1, dropped.expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    picks = _ranked(keys)[:, : routing.top_k]
    shares = scores.gather(1, picks)
    if routing.renormalizes:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    if routing.expert_scales is not None:
        shares = shares * routing.expert_scales[picks]
    return picks, shares * routing.scale


def _ranked(keys: Tensor) -> Tensor:
    return keys.argsort(dim=1, descending=True, stable=True)


def _linear(x: Tensor, matrices: ExpertMatrices, number: int, of: int) -> Tensor:
    weight, bias = matrices.weight, None if matrices.bias is None else matrices.bias[number]
    if not isinstance(weight, QuantizedWeight):
        return F.linear(x, weight[number], bias)
    rows = weight.shape[0] // of
    return quantized.linear(x, quantized.rows_of(weight, number * rows, (number + 1) * rows), bias)


def _gate(both: Tensor, experts: Experts) -> Tensor:
    gate, scaled = (both[:, ::2], both[:, 1::2]) if experts.is_interleaved else both.chunk(2, 1)
    if not isinstance(experts.activation, ClampedGate):
        return activate(gate, experts.activation, False) * scaled
    limit, alpha = experts.activation
    gate = gate.clamp(max=limit)
    return gate * (gate * alpha).sigmoid() * (scaled.clamp(-limit, limit) + 1)
