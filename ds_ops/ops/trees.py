"""The ops of a round of speculation. Only `accept` changes the `Progress`."""

from torch import Tensor

from ds_ops.fallback import trees as fallback
from ds_ops.ops import checks, choice, choice_kernels
from ds_ops.ops.layers import run_on
from ds_ops.options import Growth, Progress, Tree


def plant(progress: Progress, tree: Tree, size: int = 1, longest_match: int = 0) -> None:
    """Starts each tree from its sequence's last token, with a chain of `size` - 1 more from prompt lookup.

    Those are what followed the longest, and among those the latest, earlier run of the sequence's last tokens.
    """
    choice.run(choice_kernels.plant, fallback.plant, tree.tokens.device, None, progress, tree, size, longest_match)


def offer(
    logits: Tensor, progress: Progress, tree: Tree, first: int = 0, count: int = 1, vocabulary: Tensor | None = None
) -> None:
    """Notes the `count` likeliest tokens to follow each node from `first` on, given their logits [B, nodes, V].

    The first is what `choose` would give a sequence that had got to that node. A single offer counts as certain.
    Among several nodes, one with NaN gets `NO_TOKEN`.
    """
    checks.check_choices(progress.choice, logits)
    run_on(choice_kernels.offer, fallback.offer, logits, progress, tree, first, count, vocabulary)


def grow(progress: Progress, tree: Tree, growth: Growth) -> None:
    """Adds the first offer of node `growth.first`, and then the likeliest others of any node.

    Where the offers run out, the last is repeated.
    """
    choice.run(choice_kernels.grow, fallback.grow, tree.tokens.device, None, progress, tree, growth)


def accept(progress: Progress, tree: Tree, size: int) -> None:
    """Moves each sequence along its longest branch of first offers, and one offer further.

    It stops at an end token and at the final length, and notes the tokens in the tree's `log`, `history` and `path`.
    NaN in any draft may reach the other nodes as 0 x NaN, so a sequence that meets it in a tree does not move.
    """
    choice.run(choice_kernels.accept, fallback.accept, tree.tokens.device, None, progress, tree, size)
