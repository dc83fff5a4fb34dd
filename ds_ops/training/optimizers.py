"""Muon for the matrices of a drafter's layers, and AdamW for its other weights."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from ds_ops.models.glide import GlideLlamaForCausalLM
from ds_ops.training.loss import working_dtype

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.2  # at a pace of 1
# The root mean square of a step at a learning rate of 1. Like AdamW's, it starts at 1, while the gradients agree.
_SETTLED_SIZE = 0.2
_SETTLING_STEPS = 30  # after which it is half way there
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5  # the coefficients of Jordan et al., who introduced Muon


def new_optimizers(drafter: GlideLlamaForCausalLM, paces: dict[str, float], uses_muon: bool) -> dict[str, Optimizer]:
    """By their keys in a run's state. Runs of earlier releases have only AdamW, with its groups in this order.

    A step has one size, whatever the scale of a weight and of its input. So each group has a `pace`, by which the
    learning rate is to be multiplied: that of the first key of `paces` that occurs in its weights' names, or 1.
    """
    adam: dict[str, dict[str, Any]] = {}
    muon: dict[str, dict[str, Any]] = {}
    for name, weight in drafter.named_parameters():
        groups = muon if uses_muon and ".layers." in name and weight.dim() == 2 else adam
        kind = next((kind for kind in paces if kind in name), "")
        groups.setdefault(kind, {"params": [], "pace": paces.get(kind, 1.0)})["params"].append(weight)
    optimizer = AdamW(list(adam.values()), betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    return {"optimizer": optimizer, "muon": Muon(list(muon.values()))} if muon else {"optimizer": optimizer}


class Muon(Optimizer):
    """Steps along the momentum with all its singular values made alike.

    torch's own takes one matrix at a time, which is several times the launches, and multiplies in bfloat16 on a CPU
    too, where that is slow.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "pace": 1.0, "steps": 0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        by_shape = defaultdict(list)
        for group in self.param_groups:
            size = _SETTLED_SIZE + (1 - _SETTLED_SIZE) / (1 + group["steps"] / _SETTLING_STEPS)
            group["steps"] += 1
            for weight in group["params"]:
                weight.mul_(1 - _WEIGHT_DECAY * group["lr"] / group["pace"])
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                direction = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                by_shape[_wide(weight).shape].append((_wide(weight), _wide(direction), group["lr"] * size))
        for (_, columns), members in by_shape.items():
            weights, directions, sizes = zip(*members, strict=True)
            for weight, step, size in zip(weights, _orthogonal(torch.stack(directions)), sizes, strict=True):
                weight.add_(step, alpha=-size * columns**0.5)


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def _orthogonal(matrices: Tensor) -> Tensor:
    """Wide matrices [N, rows, columns], with their singular values brought near 1."""
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices / norms.clamp(min=1e-12)).to(working_dtype(matrices.device))
    for a, b, c in _NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
