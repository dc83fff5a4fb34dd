"""Random mixtures of experts, and what they compute, written token by token from the models' descriptions."""

from typing import NamedTuple

import torch

from ds_ops.expert_options import ClampedGate, ExpertMatrices, Experts, Routing
from ds_ops.fallback import quantized
from tests.ops.quantized import random_codes, values_of
from tests.ops.test_layers import ACTIVATIONS, randn


def mxfp4_codes(outputs, inputs, device):
    """With their values in float64: a sign, two bits of exponent with a bias of 1, and one of mantissa."""
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=device)
    powers = torch.randint(-2, 1, (outputs, -(-inputs // 32)), device=device) - inputs.bit_length() // 2
    sign, exponent, mantissa = (field.double() for field in (codes >> 3, codes >> 1 & 3, codes & 1))
    values = (1 - 2 * sign) * torch.where(exponent > 0, (1 + mantissa / 2) * 2 ** (exponent - 1), mantissa / 2)
    values *= 2 ** powers.double().repeat_interleave(32, 1)[:, :inputs]
    return quantized.Codes("mxfp4", codes, (127 + powers).to(torch.uint8), (1, 32)), values


def random_matrices(form, number, outputs, inputs, like, has_bias):
    """`form` is "plain", "transposed", "mxfp4" or a scheme. The values come second."""
    bias = randn(number, outputs, like=like) if has_bias else None
    if form in ("plain", "transposed"):
        values = randn(number, outputs, inputs, like=like, scale=inputs**-0.5)
        return ExpertMatrices(values if form == "plain" else values.mT.contiguous().mT, bias), values
    if form == "mxfp4":
        codes, values = mxfp4_codes(number * outputs, inputs, like[0])
    else:
        values = values_of(codes := random_codes(form, number * outputs, inputs, like[0]))
    return ExpertMatrices(quantized.pack(codes), bias), values.view(number, outputs, inputs)


def picks_of(logits, routing):
    """One token's {expert: share}."""
    logits, numbers = routing.logit_scale * logits.double().cpu(), range(len(logits))
    scores = (1 / (1 + (-logits).exp()) if routing.is_sigmoid else logits.exp() / logits.exp().sum()).tolist()
    biases = [0] * len(logits) if routing.choice_bias is None else routing.choice_bias.tolist()
    keys, size = [score + bias for score, bias in zip(scores, biases, strict=True)], len(logits) // routing.groups
    groups = [numbers[first : first + size] for first in numbers[::size]]
    ranking = 2 if routing.is_sigmoid else 1  # of a group's best
    groups.sort(key=lambda group: -sum(sorted(keys[number] for number in group)[-ranking:]))
    allowed = [number for group in groups[: routing.kept_groups] for number in group]
    picks = sorted(allowed, key=lambda number: (-keys[number], number))[: routing.top_k]
    total = sum(scores[pick] for pick in picks) if routing.renormalizes else 1
    scales = [1] * len(logits) if routing.expert_scales is None else routing.expert_scales.tolist()
    return {pick: routing.scale * scales[pick] * scores[pick] / total for pick in picks}


class Mixture(NamedTuple):
    routing: Routing
    experts: Experts
    values: tuple  # of the two matrices

    @classmethod
    def random(cls, like, routing, number, width, inner, form="plain", activation="silu", bias=False, turns=False):
        shapes = (2 * inner, width), (width, inner)
        matrices, values = zip(*(random_matrices(form, number, *shape, like, bias) for shape in shapes), strict=True)
        return cls(routing, Experts(number, *matrices, activation, turns), values)

    def expected(self, x, logits, residual, dtype, shared=None):
        """In that dtype, with every expert applied to every token."""
        experts, x = self.experts, x.to(dtype)
        shares = torch.zeros(x.shape[0] * x.shape[1], experts.number, dtype=torch.float64)
        for token, own in enumerate(logits.flatten(0, 1).cpu()):
            picks = picks_of(own, self.routing)
            shares[token, list(picks)] = torch.tensor(list(picks.values()), dtype=torch.float64)
        both = self._linear(x.flatten(0, 1), 0, experts.input.bias)
        gate, scaled = both.unflatten(2, (-1, 2)).unbind(3) if experts.is_interleaved else both.chunk(2, 2)
        if isinstance(experts.activation, ClampedGate):
            limit, alpha = experts.activation
            gate = gate.clamp(max=limit)
            inner = (scaled.clamp(-limit, limit) + 1) * gate / (1 + (-alpha * gate).exp())
        else:
            inner = ACTIVATIONS[experts.activation](gate) * scaled
        parts = self._linear(inner, 1, experts.output.bias) * shares.T[:, :, None].to(x.device, dtype)
        total = parts.sum(0).view(x.shape)
        if shared is not None:
            total = total + shared.result.to(dtype) * shared.gate.to(dtype).sigmoid()
        return total + (0 if residual is None else residual.to(dtype))

    def _linear(self, x, which, bias):
        result = x @ self.values[which].to(x.dtype).mT
        return result if bias is None else result + bias[:, None].to(x.dtype)
