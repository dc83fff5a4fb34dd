"""A mixture of experts, in the place of a layer's MLP."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ds_ops import ops
from ds_ops.expert_options import Experts, Routing
from ds_ops.models.linear import Linear
from ds_ops.options import Norm


class SharedExpert(NamedTuple):
    """An MLP that every token takes, beside its picks."""

    input: Linear
    output: Linear
    gate: Linear | None  # the sigmoid of its one output scales the result

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor:
        if self.gate is None:
            return self.output(self.input(x), add_to=add_to)
        return add_to.addcmul_(self.output(self.input(x)), self.gate(x).sigmoid_())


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
            last = shared.output if later is None else shared.output.before(later)
            shared = shared._replace(input=shared.input.before(shared.output), output=last)
        return earlier if self.routes_in_float32 else earlier.before(self.router), self._replace(shared=shared)

    def __call__(self, hidden: Tensor, _picks: Tensor | None = None) -> Tensor:
        """Adds its result to the residual stream, which it may overwrite. It has no adapters for tokens to pick."""
        routing = self.routing
        if self.routes_in_float32:
            normed = ops.normalize(hidden, self.norm)
            logits = _float32_product(normed, self.router.projection.weights[0])
        else:
            logits, normed = ops.project_with_norm(hidden, self.router.projection, self.norm)
        if (bias := routing.choice_bias) is not None and bias.dtype is not torch.float32:  # as after `model.half()`
            routing = routing._replace(choice_bias=bias.float())
        hidden = ops.mix_experts(normed, logits, routing, self.experts, add_to=hidden)
        return hidden if self.shared is None else self.shared(normed, hidden)


def _float32_product(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and weight.dtype is not torch.float32:
        return torch.mm(x.flatten(0, 1), weight.t(), out_dtype=torch.float32).unflatten(0, x.shape[:2])
    return linear(x.float(), weight.float())
