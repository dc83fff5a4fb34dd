"""A round of speculation: propose, check in one pass of the target, and keep what it agrees with.

The target chooses after each proposed token as it would in a plain step, and a proposed token is kept only if it is
that choice. So the output is the target's own, greedy or sampled. Taking the rest back costs nothing: the lengths on
the device move past the kept tokens alone.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache import Workspace
from ds_ops.models.decoder import Decoder, Inputs, Rotations
from ds_ops.models.head import Head
from ds_ops.options import SEEN
from ds_ops.runtime import chooser
from ds_ops.runtime.proposers import Drafter, LookupProposer, ModelProposer, Target
from ds_ops.runtime.step import Shape, Step, graph_obstacle
from ds_ops.runtime.tree import Layout


class Drafting(NamedTuple):
    """What a caller asks of speculation."""

    source: Drafter | int  # or for prompt lookup, the longest run of tokens to match
    drafts: int
    leaves: int = 0

    def __str__(self) -> str:
        source = f"a {self.source.decoder.family.name} drafter" if isinstance(self.source, Drafter) else "prompt lookup"
        return f"with {self.drafts} tokens{f' and up to {self.leaves} leaves' if self.leaves else ''} from {source}"


class Round(Step):
    def __init__(
        self, decoder: Decoder, shape: Shape, rotations: Rotations, head: Head, drafting: Drafting, is_penalised: bool
    ) -> None:
        super().__init__(decoder, shape, rotations)
        device, source = decoder.device, drafting.source
        self._head, self._is_penalised = head, is_penalised
        self.drafter = source.decoder if isinstance(source, Drafter) else None
        self.layout = Layout(shape.batch, drafting.drafts, drafting.leaves, device)
        self._rows = torch.arange(shape.batch, device=device)
        self.progress = chooser.new_progress(shape.batch, head.vocabulary, device)._replace(
            tokens=self.tokens, positions=self.positions, lengths=self.lengths, streams=self._rows.int()
        )
        self._nodes = chooser.branched(self.progress, self.layout.size)
        self._marks = self._nodes.marks.view(shape.batch, self.layout.size, -1)
        self._final_length = torch.zeros((), dtype=torch.int64, device=device)
        self._outcome = torch.zeros(shape.batch, 2 + drafting.drafts, dtype=torch.int64, device=device)
        last_layer = partial(self.caches.attend, self.lengths, len(decoder.layers) - 1)
        target = Target(self.progress, self.mask, shape.limit, lambda _, *arguments: last_layer(*arguments))
        self.proposer = (
            ModelProposer(source, target, self.layout, is_penalised)
            if isinstance(source, Drafter)
            else LookupProposer(source, shape.limit, self.progress, self.layout)
        )

    def begin(self, hidden: Tensor, final_length: int) -> list[int]:
        """Chooses the tokens after the prompt. No sequence will have more than `final_length` before its last."""
        ops.choose(self._head(hidden)[:, 0], self.progress)
        self._marks.copy_(self.progress.marks[:, None])
        self._final_length.fill_(final_length)
        return self.progress.log[0].tolist()

    def obstacle(self) -> str | None:
        return super().obstacle() or (graph_obstacle(self.drafter) if self.drafter else None)

    def _run_directly(self, workspace: Workspace, length: int) -> Tensor:
        return self._launch()

    def _launch(self) -> Tensor:
        """Returns [B, 2 + drafts]: how many tokens each sequence has gained, and then those tokens."""
        layout, sequences, nodes = self.layout, self.progress, self._nodes
        tree = self.proposer.propose()
        is_chain = not layout.leaves and layout.size <= ops.MAX_DECODE_TOKENS
        positions = self.decoder.nearest_known(self.positions + tree.depths)
        inputs = Inputs(tree.tokens, positions, self.mask, ancestors=None if is_chain else tree.ancestors)
        logits = self._head(self.decoder(inputs, self._rotations, partial(self.caches.attend, self.lengths)))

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
        gained = torch.minimum(depth + 1, self._final_length - lengths)
        emitted = logged[:, : 1 + layout.drafts].scatter(1, depth, logged.gather(1, node))
        torch.cat([gained, emitted], 1, out=self._outcome)

        if layout.leaves:
            self.caches.move(*(lengths.t() + torch.stack([node[:, 0], depth[:, 0]])).int())
        self.proposer.accept(tree.tokens.gather(1, node), followers[:, : 1 + layout.drafts])
        if self._is_penalised:
            sequences.marks.copy_(self._marks[self._rows, node[:, 0]])
        torch.gather(followers, 1, node, out=self.tokens)
        torch.gather(ends, 1, node, out=has_ended)
        self.positions += gained
        lengths += gained
        return self._outcome
