"""Launches the kernels that choose tokens, and that build and check trees of them."""

from typing import Any

import torch
from torch import Tensor

from ds_ops.ops.kernels import launches, load
from ds_ops.options import Growth, Progress, Tree

SCRATCH_PADDING = 2**14
TREE_STAGES = ("plant", "grow", "accept")  # in the order of csrc/choice_params.h


def choose(logits: Tensor, progress: Progress, vocabulary: Tensor | None) -> None:
    _launch_on_logits("choose", logits, vocabulary, progress)


def offer(logits: Tensor, progress: Progress, tree: Tree, first: int, count: int, vocabulary: Tensor | None) -> None:
    _launch_on_logits("offer", logits, vocabulary, progress, tree, first, count)


def plant(progress: Progress, tree: Tree, size: int, longest_match: int) -> None:
    _launch_stage("plant", progress, tree, size, longest_match, 0, 0, 0)


def grow(progress: Progress, tree: Tree, growth: Growth) -> None:
    _launch_stage("grow", progress, tree, growth.size, 0, growth.first, growth.added, growth.offers)


def accept(progress: Progress, tree: Tree, size: int) -> None:
    _launch_stage("accept", progress, tree, size, 0, 0, 0, 0)


def _launch_on_logits(kernel: str, logits: Tensor, *arguments: Any) -> None:
    launch, logits = getattr(load(kernel, logits.device, logits.dtype).binding, kernel), logits.contiguous()
    if not launch(logits, None, *arguments):  # the scores do not fit in shared memory
        width = -(-logits.shape[-1] // SCRATCH_PADDING) * SCRATCH_PADDING
        launch(logits, logits.new_empty(*logits.shape[:-1], width, dtype=torch.float32), *arguments)
    launches[kernel] += 1


def _launch_stage(stage: str, progress: Progress, tree: Tree, *numbers: int) -> None:
    load("tree", tree.tokens.device, torch.float32).binding.tree(TREE_STAGES.index(stage), progress, tree, *numbers)
    launches["tree"] += 1
