"""A mixture of experts, in the place of a layer's MLP."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.expert_options import Experts, GatedPart, Routing
from ds_ops.models.linear import Linear
from ds_ops.options import Norm

_MOST_JOINED_TOKENS = 128  # for more, an odd number of outputs costs the router more than a launch for the gate would


class SharedExpert(NamedTuple):
    """An MLP that every token takes, beside its picks."""

    input: Linear
    output: Linear
    gate: Linear | None  # the sigmoid of its one output scales the result


class SparseMLP(NamedTuple):
    """Every rank has the router and the experts whole. Only a shared expert is split."""

    norm: Norm
    router: Linear
    routes_in_float32: bool  # the router's weight may then be float32 in a model of any dtype
    routing: Routing
    experts: Experts
    shared: SharedExpert | None
    graph_obstacle: str | None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (self.router,) if self.shared is None else (self.router, self.shared.input, self.shared.output)

    @property
    def token_weights(self) -> int:
        """The weights that a token is multiplied by."""
        picked = 3 * self.routing.top_k * self.router.inputs * self.experts.output.weight.shape[-1]
        return picked + sum(each.size for each in self.linears)

    @property
    def inner_width(self) -> int:
        """Roughly the values that a token has between the first product and the sum."""
        picked = self.routing.top_k * (self.router.inputs + self.experts.output.weight.shape[-1])
        return picked + (0 if self.shared is None else self.shared.output.inputs)

    def between(self, earlier: Linear, later: Linear | None) -> tuple[Linear, "SparseMLP"]:
        """As `Branch.between`."""
        shared = self.shared
        if shared is not None:
            last = shared.output if later is None or shared.gate else shared.output.before(later)
            shared = shared._replace(input=shared.input.before(shared.output), output=last)
        return earlier if self.routes_in_float32 else earlier.before(self.router), self._replace(shared=shared)

    def __call__(self, hidden: Tensor, _picks: Tensor | None = None) -> Tensor:
        """Adds its result to the residual stream, which it may overwrite. It has no adapters for tokens to pick."""
        routing, shared, (logits, gate, normed) = self.routing, self.shared, self._score(hidden)
        if (bias := routing.choice_bias) is not None and bias.dtype is not torch.float32:  # as after `model.half()`
            routing = routing._replace(choice_bias=bias.float())
        gated = None if shared is None or gate is None else GatedPart(shared.output(shared.input(normed)), gate)
        hidden = ops.mix_experts(normed, logits, routing, self.experts, add_to=hidden, shared=gated)
        return hidden if shared is None or gated else shared.output(shared.input(normed), add_to=hidden)

    def _score(self, hidden: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """The router's logits, the shared expert's gate, and the norm that both come from."""
        router, gate = self.router.projection, self.shared and self.shared.gate
        if self.routes_in_float32:
            logits, normed = ops.score_experts(hidden, router.weights[0], self.norm)
        elif gate and not gate.projection.is_quantized and hidden.shape[:2].numel() <= _MOST_JOINED_TOKENS:
            weights, biases, *_ = gate.projection
            both = router._replace(weights=router.weights + weights, biases=router.biases + biases)
            logits, normed = ops.project_with_norm(hidden, both, self.norm)
            return logits[:, :, :-1], logits[:, :, -1:], normed
        else:
            logits, normed = ops.project_with_norm(hidden, router, self.norm)
        return logits, gate(normed) if gate else None, normed


class DenseAndSparseMLP(NamedTuple):
    """Gemma 4's: an MLP and a mixture side by side. Each has a norm before and after it, and their sum has one more."""

    dense: SharedExpert
    sparse: SparseMLP  # its norm is the experts' own
    dense_norms: tuple[Norm, Norm]
    router_norm: Norm
    sparse_output_norm: Norm
    sum_norm: Norm
    sum_scale: Tensor | None  # as in a `Branch`

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.dense.input, self.dense.output, *self.sparse.linears

    @property
    def token_weights(self) -> int:
        return self.dense.input.size + self.dense.output.size + self.sparse.token_weights

    @property
    def inner_width(self) -> int:
        return self.dense.output.inputs + self.sparse.inner_width

    @property
    def graph_obstacle(self) -> str | None:
        return self.sparse.graph_obstacle

    def between(self, earlier: Linear, _later: Linear | None) -> tuple[Linear, "DenseAndSparseMLP"]:
        """As `Branch.between`."""
        dense = self.dense._replace(input=self.dense.input.before(self.dense.output))
        return earlier.before(dense.input), self._replace(dense=dense)

    def __call__(self, hidden: Tensor, _picks: Tensor | None = None) -> Tensor:
        sparse, (before, after) = self.sparse, self.dense_norms
        total = ops.normalize(self.dense.output(self.dense.input(hidden, before)), after)
        logits = sparse.router(hidden, self.router_norm)
        mixed = ops.mix_experts(ops.normalize(hidden, sparse.norm), logits, sparse.routing, sparse.experts)
        total = ops.normalize(mixed, self.sparse_output_norm, add_to=total)
        return ops.normalize(total, self.sum_norm, add_to=hidden, sum_scale=self.sum_scale)
