"""The op of a mixture of experts, and the launch of csrc/experts."""

import torch
from torch import Tensor

from ds_ops.expert_options import ClampedGate, ExpertMatrices, Experts, GatedPart, Routing
from ds_ops.fallback import experts as fallback
from ds_ops.ops import choice
from ds_ops.ops.kernels import launches, load
from ds_ops.ops.layer_kernels import ACTIVATIONS, MAX_PROJECTED_TOKENS, normalize, result_for
from ds_ops.ops.layers import run_on
from ds_ops.options import Norm, QuantizedWeight

MAX_EXPERTS, MAX_PICKS, MAX_GROUPS = 512, 32, 32
_PIECE = 8  # the elements that the kernels move at a time
_LONE_PAIRS_SHARE = 0.125  # of the experts: with no more picks than that, few are picked twice


def score_experts(x: Tensor, router: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """A router's logits in float32, and the norm of x that they come from. `router` may be float32 in any model."""
    return run_on(_score, fallback.score_experts, x, router, norm)


def mix_experts(
    x: Tensor,
    logits: Tensor,
    routing: Routing,
    experts: Experts,
    *,
    add_to: Tensor | None = None,
    shared: GatedPart | None = None,
) -> Tensor:
    """For each token of x [B, S, width], the sum of its picks' results, each times its share.

    `logits` are the router's, [B, S, E], in x's dtype or float32. The sum is added in place to a dense `add_to`.
    """
    return run_on(_launch, fallback.mix_experts, x, logits, routing, experts, add_to, shared)


def experts_obstacle(routing: Routing, experts: Experts, dtype: torch.dtype) -> str | None:
    """Why these experts run in PyTorch on a GPU too, which no CUDA graph can hold."""
    if dtype is torch.float32:
        return "the kernels take experts in half precision only"
    if experts.number > MAX_EXPERTS or routing.top_k > MAX_PICKS or routing.groups > MAX_GROUPS:
        return f"the kernels take up to {MAX_EXPERTS} experts, {MAX_PICKS} picks and {MAX_GROUPS} groups"
    if not isinstance(experts.activation, ClampedGate) and experts.activation not in ACTIVATIONS:
        return "the kernels lack the experts' activation"
    if _kind(experts.input) != _kind(experts.output):
        return "the experts' two matrices are quantised in different ways"
    return _matrices_obstacle(experts.input) or _matrices_obstacle(experts.output)


def _kind(matrices: ExpertMatrices) -> tuple[str | None, int]:
    weight = matrices.weight
    return (weight.format, weight.group) if isinstance(weight, QuantizedWeight) else (None, 0)


def _matrices_obstacle(matrices: ExpertMatrices) -> str | None:
    weight, bias = matrices
    if weight.shape[-1] % _PIECE:  # each matrix's outputs are the other's inputs
        return f"the kernels take experts whose widths are multiples of {_PIECE}"
    if isinstance(weight, QuantizedWeight):
        if weight.order is not None:
            return "the kernels take no experts whose groups of inputs are scattered"
        is_in_place = weight.format != "mxfp4" or weight.scales.mT.is_contiguous()
    else:
        experts, *strides = weight.stride()
        is_in_place = min(strides) == 1 and not (experts % _PIECE or max(strides) % _PIECE or weight.data_ptr() % 16)
    if is_in_place and (bias is None or bias.is_contiguous()):
        return None
    return "the experts' weights are not dense and aligned"


def _score(x: Tensor, router: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    if x.dtype is not torch.float32 and x.shape[0] * x.shape[1] <= MAX_PROJECTED_TOKENS:
        logits, normed = x.new_empty(*x.shape[:2], len(router), dtype=torch.float32), result_for(x, x.shape[2])
        if load("score", x.device, x.dtype).binding.score(logits, normed, x.contiguous(), router, norm):
            launches["score"] += 1
            return logits, normed
    return fallback.float32_product(normed := normalize(x, norm, None), router), normed


def _launch(
    x: Tensor, logits: Tensor, routing: Routing, experts: Experts, add_to: Tensor | None, shared: GatedPart | None
) -> Tensor:
    if cause := experts_obstacle(routing, experts, x.dtype):
        choice.warn_once(cause)
        return fallback.mix_experts(x, logits, routing, experts, add_to, shared)
    weights, group = _kind(experts.input)
    binding = load("mix", x.device, x.dtype, weights=weights, group=group).binding
    tokens, width, inner_width = x.shape[0] * x.shape[1], x.shape[2], experts.output.weight.shape[-1]
    pairs, lists = tokens * routing.top_k, None
    if tokens > 1 and pairs > _LONE_PAIRS_SHARE * experts.number:
        lists = x.new_empty(pairs + experts.number * (1 + tokens), dtype=torch.int32)
    out = result_for(x, width) if add_to is None else add_to
    scratch = x.new_empty(pairs * (inner_width + width)), lists
    gate = experts.activation
    activation = gate if isinstance(gate, ClampedGate) else ACTIVATIONS.index(gate)
    binding.mix(out, add_to is not None, x.contiguous(), logits, routing, experts, activation, shared, *scratch)
    launches["mix"] += 1
    return out
