"""How a round's tree grows, and the memory in which it does."""

from typing import NamedTuple

import torch
from torch import Tensor

from ds_ops.options import MAX_OFFERS, Growth, Tree

LEAVES_PER_DRAFT = MAX_OFFERS - 1
_MOST_BREADTH = 8  # the tokens that a projection's quickest kernel takes
_LOGGED_ROUNDS = 2  # the one that the host reads, and the one that runs meanwhile


class Outline(NamedTuple):
    """A tree has the last token, a trunk of `drafts`, and `others` beside them."""

    drafts: int
    others: int = 0
    has_branches: bool = False  # else the others are leaves

    @property
    def size(self) -> int:
        return 1 + self.drafts + self.others

    @property
    def breadth(self) -> int:
        """The nodes that each pass of the drafter goes on from. A third of a tree is left for the last to add."""
        return min(max(2 * (self.size - 1) // (3 * self.drafts), 1), _MOST_BREADTH) if self.has_branches else 1

    def with_drafts(self, drafts: int) -> "Outline":
        """A smaller tree of this kind."""
        others = self.others * drafts // self.drafts if self.has_branches else self.others
        return Outline(drafts, min(others, self.most_others(drafts)), self.has_branches and drafts > 0)

    def most_others(self, drafts: int) -> int:
        """More would outnumber the offers."""
        return LEAVES_PER_DRAFT * (1 + (drafts - 1) * (_MOST_BREADTH if self.has_branches else 1)) if drafts else 0

    def growths(self) -> list[Growth]:
        """One for each pass of the drafter."""
        growths, first, size, offers = [], 0, 1, min(1 + self.others, MAX_OFFERS)
        for left in reversed(range(self.drafts)):
            added = self.breadth if left else self.size - size
            growths.append(Growth(first, size, added, offers))
            first, size = size, size + added
        return growths


def new_tree(rows: int, outline: Outline, limit: int, device: torch.device) -> Tree:
    """For sequences of up to `limit` tokens before their last."""

    def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    nodes, depths, is_pinned = outline.size, 1 + outline.drafts, device.type == "cuda"
    return Tree(
        tokens=zeros(torch.int64, rows, 1 + nodes),
        positions=zeros(torch.int64, rows, 1 + nodes),
        slots=zeros(torch.int32, 1 + nodes, rows),
        ancestors=zeros(torch.int64, rows, nodes),
        chances=zeros(torch.float32, rows, nodes),
        offers=zeros(torch.int32, rows, nodes, MAX_OFFERS),
        offer_chances=zeros(torch.float32, rows, nodes, MAX_OFFERS),
        history=zeros(torch.int32, rows, limit + 1),
        final_lengths=zeros(torch.int32, rows),
        path=zeros(torch.int64, rows, depths),
        rounds=zeros(torch.int32, rows),
        log=torch.zeros(_LOGGED_ROUNDS, rows, 1 + depths, dtype=torch.int64, device="cpu", pin_memory=is_pinned),
    )
