"""A round of speculation: propose, check in one pass of the target, and keep what it agrees with.

The target chooses after each proposed token as it would in a plain step, and a proposed token is kept only if it is
that choice. So the output is the target's own, greedy or sampled. Taking the rest back costs nothing: the lengths on
the device move past the kept tokens alone. Only recurrent states wait, and then take those tokens again.
"""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from ds_ops import ops
from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.models.batch import Batch
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter
from ds_ops.options import VOID_ROUND
from ds_ops.runtime.capturing import graph_obstacle, least_on_any_rank
from ds_ops.runtime.speculation.pacer import Pacer
from ds_ops.runtime.speculation.proposers import EagleProposer, LookupProposer, ModelProposer, Proposer
from ds_ops.runtime.speculation.stopwatch import Stopwatch
from ds_ops.runtime.speculation.tree import Outline, new_tree
from ds_ops.runtime.step import Shape
from ds_ops.runtime.token_step import Request, TokenStep

_FEW_KEYS_BYTES = 2**25  # of a layer's cache: up to here, `with_few_keys` is the quicker
_USUAL_GROUP = 4  # of query heads to a KV head


class _Form(NamedTuple):
    drafts: int
    has_few_keys: bool


class Drafting(NamedTuple):
    """What a caller asks of speculation."""

    source: Drafter | int  # or for prompt lookup, the longest run of tokens to match
    outline: Outline
    is_paced: bool  # a round may draft fewer tokens, or none

    @property
    def size(self) -> int:
        return self.outline.size

    @property
    def decoder(self) -> Decoder | None:
        return self.source.decoder if isinstance(self.source, Drafter) else None

    def identity(self) -> Hashable:
        return self.source.identity() if isinstance(self.source, Drafter) else self.source, *self[1:]

    def __str__(self) -> str:
        drafts, others, has_branches = self.outline
        source = f"the {self.decoder.name} drafter" if self.decoder else "prompt lookup"
        leaves = f" and up to {others} {'leaf' if others == 1 else 'leaves'}" if others else ""
        tree = f" in a tree of {self.size}" if has_branches else leaves
        return f"with {'up to ' if self.is_paced else ''}{drafts} token{'s' * (drafts > 1)}{tree} from {source}"


class Round(TokenStep):
    """Its outcome is [rows, 2 + drafts]: how many tokens each sequence has gained, and then those tokens."""

    least_limit = 2**15  # of which the history takes four bytes each
    form: _Form

    def __init__(self, decoder: Decoder, shape: Shape, request: Request, drafting: Drafting) -> None:
        super().__init__(decoder, shape, request)
        self._drafting, (source, outline, is_paced) = drafting, drafting
        self.size, self.most_gain = outline.size, 1 + outline.drafts
        self._slot_bytes = shape.rows * _token_bytes(decoder)
        self._load = 0  # 0 for few keys, and one more for each four times as many
        self.progress = self.progress._replace(streams=torch.arange(shape.rows, device=decoder.device).int())
        self.tree = new_tree(shape.rows, outline, shape.limit, decoder.device)
        self._pacer = Pacer(outline.drafts) if is_paced else None
        self._tried: set[_Form] = set()  # the forms that have run, and so have compiled and captured all that they need
        self._timings = 0
        self._unread: deque[tuple[int, int, Stopwatch | None]] = deque()  # with their drafts and loads
        self._proposer: Proposer
        if not isinstance(source, Drafter):
            self._proposer = LookupProposer(self, source)
        elif source.eagle is not None:
            self._proposer = EagleProposer(self, source)
        else:
            self._proposer = ModelProposer(self, source, outline.drafts)

    def has_other_drafter(self, drafting: Drafting) -> bool:
        return self._drafting.decoder not in (None, drafting.decoder)

    def obstacle(self) -> str | None:
        drafter = self._drafting.decoder
        return super().obstacle() or (graph_obstacle(drafter) if drafter else None)

    def begin(self, request: Request, workspace: GrowingWorkspace, most_tokens: int) -> Tensor:
        assert request.ids is not None
        sequences, length = request.ids.shape
        self._restart_pacer()
        first, tree = super().begin(request, workspace, most_tokens), self.tree
        tree.history[:sequences, :length] = request.ids
        tree.history[:, length, None] = self.tokens
        tree.final_lengths.fill_(-1)[:sequences] = length + most_tokens - 1
        tree.rounds.zero_()
        self._launched, self._was_void = 0, False
        self._unread.clear()
        return first

    def make_room(self, workspace: GrowingWorkspace, slots: int, most: int) -> None:
        super().make_room(workspace, slots, most)
        self._proposer.make_room(slots, most)
        self._load = ((slots * self._slot_bytes // _FEW_KEYS_BYTES).bit_length() + 1) // 2

    def raise_limit(self, limit: int) -> None:
        self.tree = self.tree._replace(history=pad(self.tree.history, (0, limit - self.shape.limit)))
        self._tried.clear()
        super().raise_limit(limit)

    def release(self) -> None:
        super().release()
        self._proposer.release()

    def launch(self) -> Tensor:
        pacer, outline = self._pacer, self._drafting.outline
        drafts = outline.drafts if pacer is None else pacer.choose(self._load)
        if self._was_void:  # only a plain step can tell whether the NaN was a draft's
            drafts, self._was_void = 0, False
        self.form = _Form(drafts, drafts > 0 and self._load == 0)
        self._proposer.prepare(outline.with_drafts(drafts))
        is_timed = pacer is not None and self.form in self._tried and pacer.needs_time(self._load, drafts)
        stopwatch = Stopwatch(self.decoder.device) if is_timed else None
        with ops.with_few_keys(self.form.has_few_keys):
            self.run()
        self._unread.append((drafts, self._load, stopwatch and stopwatch.stop()))
        self._tried.add(self.form)
        self._launched += 1
        return self.tree.log[(self._launched - 1) % len(self.tree.log)]

    def read(self, outcome: Tensor) -> list[list[int]]:
        rows = super().read(outcome)
        if outcome.shape[1] == 1:  # the outcome of `begin` is one token, with no count before it
            return rows
        self._was_void |= any(row[0] == VOID_ROUND for row in rows)
        return [tokens[: max(gained, 0)] for gained, *tokens in rows]

    def note_gains(self, gains: list[int]) -> None:
        (drafts, load, stopwatch), pacer, shard = self._unread.popleft(), self._pacer, self.decoder.shard
        if pacer is not None and drafts:
            pacer.note_accepted(drafts, [gain - 1 for gain in gains])
        if pacer is not None and stopwatch is not None:
            microseconds = min(stopwatch.microseconds(), 2**31 - 1)
            if shard is not None:  # all ranks must draft alike
                [microseconds] = least_on_any_rank(shard.group, self.decoder.device, microseconds)
            pacer.note_time(load, drafts, microseconds / 1e6)
            self._timings += 1

    def forward(self) -> Tensor:
        outline, tree = self._drafting.outline.with_drafts(self.form.drafts), self.tree
        taps, nodes, slots = self._proposer.propose(outline), slice(1, 1 + outline.size), tree.slots[1]
        if (shard := self.decoder.shard) is not None and outline.drafts and self._drafting.decoder is not None:
            # A rank whose drafter had rounded otherwise would spoil the target's pass.
            for part in (tree.tokens, tree.positions, tree.ancestors) if outline.others else (tree.tokens,):
                dist.broadcast(part, group=shard.group, group_src=0)
        is_chain = not outline.others and outline.size <= ops.MAX_DECODE_TOKENS
        positions = self.decoder.embedding.clamp_positions(tree.positions[:, nodes])
        ancestors = None if is_chain else tree.ancestors[:, : outline.size]
        batch = Batch(
            tree.tokens[:, nodes], positions, slots, self._rotations, self.mask, ancestors=ancestors, taps=taps
        )
        if (drafted := self.decoder.memory_for_drafts(*positions.shape)) is not None:
            batch = batch._replace(drafted=drafted, lengths=slots.clone())
        ops.offer(self.head(self.decoder(batch, self.store)), self.progress, tree)
        ops.accept(self.progress, tree, outline.size)
        if drafted is not None:
            self.decoder.accept(batch, self.store, self.progress.lengths - batch.lengths)
        if outline.others:
            self.store.move(slots, tree.path[:, : 1 + outline.drafts])
        self._proposer.follow(outline, taps)
        return tree.log

    def _prefill(self, request: Request, prompt: Batch, workspace: GrowingWorkspace) -> Tensor:
        assert request.ids is not None
        return self._proposer.read_prompt(prompt, request.ids, workspace)

    def _restart_pacer(self) -> None:
        if self._pacer is None:
            return
        if (shard := self.decoder.shard) is not None:  # a rank may have dropped its round, and with it the times
            counts = self._timings, len(self._tried)
            least = least_on_any_rank(shard.group, self.decoder.device, *counts, *(-count for count in counts))
            if least[:2] != [-count for count in least[2:]]:
                self._pacer, self._tried, self._timings = Pacer(self._drafting.outline.drafts), set(), 0
        self._pacer.restart()


def _token_bytes(decoder: Decoder) -> int:
    """In a layer's cache. Ranks may differ in that, and must take the same steps."""
    own, shard = max(decoder.keeps.token_bytes()), decoder.shard
    return own if shard is None else 2 * decoder.dtype.itemsize * max(shard.widths) // _USUAL_GROUP
