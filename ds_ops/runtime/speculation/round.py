"""A round of speculation: propose, check in one pass of the target, and keep what it agrees with.

The target chooses after each proposed token as it would in a plain step, and a proposed token is kept only if it is
that choice. So the output is the target's own, greedy or sampled. Taking the rest back costs nothing: the lengths on
the device move past the kept tokens alone.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter
from ds_ops.options import SEEN
from ds_ops.runtime import sampling
from ds_ops.runtime.speculation.proposers import LookupProposer, ModelProposer
from ds_ops.runtime.speculation.tree import Layout
from ds_ops.runtime.step import Shape, graph_obstacle
from ds_ops.runtime.token_step import Request, TokenStep


class Drafting(NamedTuple):
    """What a caller asks of speculation."""

    source: Drafter | int  # or for prompt lookup, the longest run of tokens to match
    drafts: int
    leaves: int = 0

    @property
    def size(self) -> int:
        return 1 + self.drafts + self.leaves

    @property
    def decoder(self) -> Decoder | None:
        return self.source.decoder if isinstance(self.source, Drafter) else None

    @property
    def kind(self) -> type["Round"]:
        return Round if self.decoder else LookupRound

    def identity(self) -> Hashable:
        source = self.source
        return (source.decoder, source.head.identity()) if isinstance(source, Drafter) else source, *self[1:]

    def __str__(self) -> str:
        source = f"a {self.decoder.name} drafter" if self.decoder else "prompt lookup"
        return f"with {self.drafts} tokens{f' and up to {self.leaves} leaves' if self.leaves else ''} from {source}"


class Round(TokenStep):
    """Its outcome is [rows, 2 + drafts]: how many tokens each sequence has gained, and then those tokens."""

    def __init__(self, decoder: Decoder, shape: Shape, request: Request, drafting: Drafting) -> None:
        super().__init__(decoder, shape, request)
        device, source, is_penalised = decoder.device, drafting.source, request.sampling.choice.penalty != 1
        self.size, self.most_gain = drafting.size, 1 + drafting.drafts
        self._has_host_length = False  # each sequence has its own
        self._drafter, self._is_penalised = drafting.decoder, is_penalised
        self._layout = Layout(shape.rows, drafting.drafts, drafting.leaves, device)
        self._rows = torch.arange(shape.rows, device=device)
        self.progress = self.progress._replace(streams=self._rows.int())
        self._nodes = sampling.branched(self.progress, self.size)
        self._marks = self._nodes.marks.view(shape.rows, self.size, -1)
        self._final_lengths = torch.zeros(shape.rows, 1, dtype=torch.int64, device=device)
        self._proposer = (
            ModelProposer(source, self, self._layout, is_penalised)
            if isinstance(source, Drafter)
            else LookupProposer(source, self, self._layout)
        )

    def has_other_drafter(self, drafting: Drafting) -> bool:
        return self._drafter not in (None, drafting.decoder)

    def obstacle(self) -> str | None:
        return super().obstacle() or (graph_obstacle(self._drafter) if self._drafter else None)

    def begin(self, request: Request, workspace: GrowingWorkspace, most_tokens: int) -> Tensor:
        assert request.ids is not None
        first = super().begin(request, workspace, most_tokens)
        self._marks.copy_(self.progress.marks[:, None])
        self._final_lengths.copy_((self.lengths + self.is_real * (most_tokens - 1))[:, None])  # a dummy row stays put
        self._proposer.start(request.ids, request.prompt.mask, workspace)
        return first

    def make_room(self, workspace: GrowingWorkspace, slots: int, most: int) -> None:
        super().make_room(workspace, slots, most)
        self._proposer.make_room(slots, most)

    def release(self) -> None:
        super().release()
        self._proposer.release()

    def launch(self) -> Tensor:
        return self.run().to("cpu", non_blocking=True, copy=True)

    def read(self, outcome: Tensor) -> list[list[int]]:
        rows = super().read(outcome)
        if outcome.shape[1] == 1:  # the outcome of `begin` is one token, with no count before it
            return rows
        return [tokens[:gained] for gained, *tokens in rows]

    def forward(self) -> Tensor:
        layout, sequences, nodes, batch = self._layout, self.progress, self._nodes, self.batch()
        tree = self._proposer.propose(batch)
        is_chain = not layout.leaves and layout.size <= ops.MAX_DECODE_TOKENS
        positions = self.decoder.embedding.clamp_positions(self.positions + tree.depths)
        batch = batch._replace(tokens=tree.tokens, positions=positions, ancestors=None if is_chain else tree.ancestors)
        logits = self.head(self.decoder(batch, self.store))

        by_node = tree.tokens.shape
        lengths, has_ended = self.lengths[:, None], sequences.finished[:, None]
        torch.add(lengths, tree.depths, out=nodes.lengths.view(by_node))
        ends = nodes.finished.view(by_node).copy_(has_ended)
        if self._is_penalised:
            branches = layout.branches(tree)
            self._marks.copy_(sequences.marks[:, None]).scatter_(2, branches, self._marks.gather(2, branches) | SEEN)
        ops.choose(logits.flatten(0, 1), nodes)

        # The choices after a new end token were made as if it were none. The next round gives the pad tokens.
        followers, logged = nodes.tokens.view(by_node), nodes.log.view(by_node)
        depth, node = layout.deepest_right(tree, torch.where(ends == has_ended, followers, -1))
        gained = torch.minimum(depth + 1, self._final_lengths - lengths)
        emitted = logged[:, : 1 + layout.drafts].scatter(1, depth, logged.gather(1, node))
        outcome = torch.cat([gained, emitted], 1)

        if layout.leaves:
            slots = lengths.t() + torch.stack([node[:, 0], depth[:, 0]])
            self.store.move(*self.stored_lengths(slots.int()))
        self._proposer.accept(tree.tokens.gather(1, node), followers[:, : 1 + layout.drafts])
        if self._is_penalised:
            sequences.marks.copy_(self._marks[self._rows, node[:, 0]])
        torch.gather(followers, 1, node, out=self.tokens)
        torch.gather(ends, 1, node, out=has_ended)
        self.positions += gained
        lengths += gained
        return outcome


class LookupRound(Round):
    least_limit = 4096  # prompt lookup searches as far as the limit in every round
