"""One layer of the decoder: a mixer and an MLP, each on a branch off the residual stream."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ds_ops import ops
from ds_ops.cache.store import Store
from ds_ops.models.batch import Batch
from ds_ops.models.experts import DenseAndSparseMLP, SparseMLP
from ds_ops.models.layer_inputs import LayerInputBranch
from ds_ops.models.linear import Linear
from ds_ops.models.mixers import CrossAttention, SelfAttention
from ds_ops.options import Norm


class Mixer(Protocol):
    """What lies between a layer's first two projections."""

    @property
    def attention(self) -> SelfAttention | None:
        """The plain attention that it is or holds."""

    @property
    def graph_obstacle(self) -> str | None: ...

    def __call__(self, projected: Tensor, batch: Batch, store: Store, /) -> Tensor: ...


class Branch(NamedTuple):
    """The projections and norms around a mixer. With nothing between its projections, it is an MLP."""

    input: Linear
    output: Linear
    stream_norm: Norm | None = None  # of the residual stream itself, before the branch leaves it
    input_norm: Norm | None = None
    output_norm: Norm | None = None
    sum_norm: Norm | None = None  # of the residual stream, after the branch has joined it
    scale: float = 1.0  # of what the branch adds to the stream
    sum_scale: Tensor | None = None  # [1]: of the whole stream, after a branch with an `output_norm` has joined it

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.input, self.output

    @property
    def token_weights(self) -> int:
        """The weights that a token is multiplied by."""
        return self.input.size + self.output.size

    @property
    def inner_width(self) -> int:
        return self.output.inputs

    @property
    def graph_obstacle(self) -> str | None:
        """Of an MLP."""
        return None if isinstance(self.input.projection.activation, str) else "the kernels lack the model's activation"

    def between(self, earlier: Linear, later: Linear | None) -> tuple[Linear, "Branch"]:
        """The projection before this MLP, and the MLP, with each projection told of the one that follows it."""
        last = self.output if later is None else self.output.before(later)
        return earlier.before(self.input), self._replace(input=self.input.before(self.output), output=last)

    def leave(self, hidden: Tensor, picks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The input projection's result, and the residual stream. `picks` are the tokens' adapters."""
        if self.stream_norm is not None:
            hidden = ops.normalize(hidden, self.stream_norm)
        return self.input(hidden, self.input_norm, picks=picks), hidden

    def join(self, inner: Tensor, hidden: Tensor, picks: Tensor | None = None) -> Tensor:
        """Adds the output projection of `inner` to the residual stream, which it may overwrite."""
        if self.scale != 1:
            result = self.output(inner, picks=picks)
            result = result if self.output_norm is None else ops.normalize(result, self.output_norm)
            hidden = hidden.add_(result, alpha=self.scale)
        elif self.output_norm is None:
            hidden = self.output(inner, add_to=hidden, picks=picks)
        else:
            result = self.output(inner, picks=picks)
            hidden = ops.normalize(result, self.output_norm, add_to=hidden, sum_scale=self.sum_scale)
        return hidden if self.sum_norm is None else ops.normalize(hidden, self.sum_norm)

    def __call__(self, hidden: Tensor, picks: Tensor | None = None) -> Tensor:
        return self.join(*self.leave(hidden, picks), picks)


class Layer(NamedTuple):
    mixer: Mixer
    mixer_branch: Branch
    mlp: Branch | SparseMLP | DenseAndSparseMLP
    is_parallel: bool = False  # the MLP reads the layer's input, not the mixer's result
    cross: tuple[CrossAttention, Branch] | None = None
    own_input: LayerInputBranch | None = None  # after the MLP

    def before(self, other: "Layer | None") -> "Layer":
        """The same, with each projection told of the one that directly follows it."""
        if self.is_parallel or self.cross is not None:
            return self
        output, mlp = self.mlp.between(self.mixer_branch.output, None if other is None else other.mixer_branch.input)
        return self._replace(mixer_branch=self.mixer_branch._replace(output=output), mlp=mlp)

    def __call__(self, hidden: Tensor, batch: Batch, store: Store, is_last: bool) -> Tensor:
        """Takes the residual stream [B, S, width] through the layer, and overwrites it on the way.

        In the last layer all tokens reach the mixer, and only the batch's `logit_rows` go on from there.
        """
        picks = batch.adapters
        projected, hidden = self.mixer_branch.leave(hidden, picks)
        if is_last:
            hidden, picks = batch.select(hidden), None if picks is None else batch.select(picks)
        if self.is_parallel:  # first, since two output projections in a row could not share an SM
            hidden = self.mlp(hidden, picks)
        mixed = self.mixer(projected, batch, store)
        hidden = self.mixer_branch.join(batch.select(mixed) if is_last else mixed, hidden, picks)
        if self.cross is not None:
            attention, branch = self.cross
            queries, hidden = branch.leave(hidden)
            hidden = branch.join(attention(queries, batch), hidden)
        if not self.is_parallel:
            hidden = self.mlp(hidden, picks)
        if self.own_input is not None and (inputs := batch.layer_inputs) is not None:
            hidden = self.own_input(hidden, batch.select(inputs) if is_last else inputs)
        return hidden
