"""The tokens of one pass through a decoder."""

from typing import NamedTuple

from torch import Tensor

from ds_ops.cache.store import Store
from ds_ops.mixer_options import LongChunk
from ds_ops.models.images import Images
from ds_ops.options import Rotation

Rotations = dict[str | None, Rotation]  # by layer type, and without positions
NO_ROPE = "no rope"  # in place of a layer type, for a layer that turns nothing
LAST_TOKEN = slice(-1, None)


class Source(NamedTuple):
    """The keys and values that cross-attention reads: an encoder's, or a drafter's target's."""

    store: Store
    lengths: Tensor | int
    is_past: bool = False  # of a drafter's: all its tokens come before the queries, which so see them all
    pages: Tensor | None = None  # of a paged store, as in `Batch`


class Taps(NamedTuple):
    """Asks a decoder for the inputs of some of its layers."""

    layers: tuple[int, ...]  # the number of layers stands for the last one's result
    states: Tensor  # [B, S, layers x width]: it gets them side by side, for all S tokens

    def offer(self, layer: int, hidden: Tensor) -> None:
        for place, wanted in enumerate(self.layers):
            if wanted == layer:
                self.states.narrow(2, place * hidden.shape[2], hidden.shape[2]).copy_(hidden)


class Batch(NamedTuple):
    """A rectangle of S new tokens for each of B sequences, or with `cu_seqlens` one flat row [1, total] of them all."""

    tokens: Tensor  # ids [B, S], or embeddings [B, S, width]
    positions: Tensor  # int64 [B or 1, S]
    lengths: Tensor | int  # the tokens in the store: int32 [B], or for a rectangle without pages one number
    rotations: Rotations
    mask: Tensor | None = None  # bool [B or 1, 1, 1, T or more]; None without padding
    key_bias: Tensor | None = None  # as in `Options`
    ancestors: Tensor | None = None  # likewise
    cu_seqlens: Tensor | None = None  # int32 [B + 1]: where each sequence's tokens begin
    pages: Tensor | None = None  # int32 [groups of layers, B, pages]: each sequence's pages of a paged store
    logit_rows: slice | Tensor | None = None  # which of the S tokens need a result; None for all
    source: Source | None = None
    taps: Taps | None = None
    states: Tensor | None = None  # [B, S, width]: what an EAGLE drafter reads beside each token
    query_scales: Tensor | None = None  # float32 [B or 1, S, 1, 1]: a decoder with a `QueryScale` fills it in
    images: Images | None = None
    adapters: Tensor | None = None  # int32 [B, S]: which of the decoder's each token takes; None for the first
    # For delta nets.
    real_tokens: Tensor | None = None  # bool [B or 1, S]: False for padding
    state_slots: Tensor | None = None  # of a paged store, as in `DeltaRuns`
    drafted: Tensor | None = None  # [nets, B, S, width]: gets their inputs, and the states wait for `Decoder.accept`
    # For latent attention.
    long_chunks: tuple[LongChunk, ...] = ()
    # For Gemma 4.
    layer_embeddings: Tensor | None = None  # [B, S, layers, size]: those of tokens that are embedded already
    layer_inputs: Tensor | None = None  # of that shape: a decoder with `LayerInputs` fills it in
    totals: Tensor | int | None = None  # `lengths` with the new tokens: a decoder with shared layers fills it in

    @property
    def total_length(self) -> int:
        """Of a rectangle with one length: its sequences' stored tokens and new ones together."""
        return int(self.lengths) + self.tokens.shape[1]

    def with_totals(self) -> "Batch":
        """The same, with `totals` filled in. A dummy sequence's total stays negative."""
        lengths, counts = self.lengths, self.tokens.shape[1] if self.cu_seqlens is None else self.cu_seqlens.diff()
        totals = lengths + counts
        return self._replace(totals=lengths.where(lengths < 0, totals) if isinstance(lengths, Tensor) else totals)

    def select(self, states: Tensor) -> Tensor:
        """The `logit_rows` of states [B, S, ...]."""
        return states if self.logit_rows is None else states[:, self.logit_rows].contiguous()
