"""A round's proposal: the last token, a trunk of drafted tokens after it, and leaves that are others in their place."""

from typing import NamedTuple

import torch
from torch import Tensor

LEAVES_PER_DRAFT = 7
_CONFIDENCES = (0.3, 0.6, 0.8)  # each that the drafter passes takes two leaves off a drafted token


class Tree(NamedTuple):
    """N tokens of each sequence. A token of depth d > 0 follows the trunk's of depth d - 1, which is token d - 1."""

    tokens: Tensor  # int64 [B, N]
    depths: Tensor  # int64 [B, N]
    ancestors: Tensor  # as in `Options`


class Layout:
    """What all trees of one size share."""

    def __init__(self, batch: int, drafts: int, leaves: int, device: torch.device) -> None:
        self.drafts, self.leaves, self.size = drafts, leaves, 1 + drafts + leaves
        self.trunk = torch.arange(1 + drafts, device=device).expand(batch, -1)
        self._bits = 1 << torch.arange(self.size, device=device)
        self._trunk_ancestors = self._ancestors(self.trunk)
        self._confidences = torch.tensor(_CONFIDENCES, device=device)

    def chain(self, tokens: Tensor) -> Tree:
        return Tree(tokens, self.trunk, self._trunk_ancestors)

    def with_leaves(self, trunk: Tensor, logits: Tensor) -> Tree:
        """CaPE, from the logits [B, drafts, V] of the drafted tokens. If there is no room for all, the likeliest."""
        drafted = trunk[:, 1:, None]
        chances, tokens = logits.softmax(2, torch.float32).topk(1 + LEAVES_PER_DRAFT)
        confidences = chances[:, :, :1]
        allowed = LEAVES_PER_DRAFT - 2 * torch.bucketize(confidences.contiguous(), self._confidences)
        is_other = tokens != drafted
        is_leaf = is_other & (is_other.cumsum(2) <= allowed)
        reached = confidences.cumprod(1) / confidences
        picks = torch.where(is_leaf, chances * reached, -1).flatten(1).topk(self.leaves).indices
        # A place that no leaf takes repeats the trunk's token, which changes nothing.
        leaves = torch.where(is_leaf, tokens, drafted).flatten(1).gather(1, picks)
        depths = torch.cat([self.trunk, picks // tokens.shape[2] + 1], 1)
        return Tree(torch.cat([trunk, leaves], 1), depths, self._ancestors(depths))

    def deepest_right(self, tree: Tree, followers: Tensor) -> tuple[Tensor, Tensor]:
        """The depth and the index [B, 1] of the last token of the longest branch that the target agrees with.

        `followers` [B, N] is what the target puts after each token, or -1 where nothing may follow in this round.
        """
        is_wrong = tree.tokens[:, 1:] != followers.gather(1, tree.depths[:, 1:] - 1)
        wrong_bits = (is_wrong * self._bits[1:]).sum(1, keepdim=True)
        return torch.where((tree.ancestors & wrong_bits) == 0, tree.depths, -1).max(1, keepdim=True)

    def branches(self, tree: Tree) -> Tensor:
        """[B, N, 1 + drafts]: each token's branch, filled up with the token itself."""
        is_before = self.trunk[:, None] < tree.depths[:, :, None]
        return torch.where(is_before, tree.tokens[:, None, : 1 + self.drafts], tree.tokens[:, :, None])

    def _ancestors(self, depths: Tensor) -> Tensor:
        return self._bits[depths] - 1 | self._bits[: depths.shape[1]]
