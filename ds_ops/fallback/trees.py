"""The stages of a round of speculation, one sequence at a time."""

import numpy as np
import torch
from torch import Tensor

from ds_ops.fallback.choose import adjusted, choose_from, in_full, noise_for
from ds_ops.options import ENDS, NO_TOKEN, SEEN, VOID_ROUND, Choice, Growth, Progress, Tree


def plant(progress: Progress, tree: Tree, size: int, longest_match: int) -> None:
    nodes = torch.arange(-1, tree.ancestors.shape[1], device=tree.tokens.device)
    tree.slots.copy_(torch.where(tree.final_lengths < 0, -1, progress.lengths + nodes[:, None]))
    tree.positions[:, : 1 + size] = progress.positions + nodes[: 1 + size]
    tree.tokens[:, :2] = tree.history.gather(1, progress.lengths[:, None] + nodes[:2])
    tree.ancestors[:, :size] = (2 << nodes[1 : 1 + size]) - 1
    tree.chances[:, :size] = 1
    if size > 1:
        rows = zip(tree.history, progress.lengths.tolist(), strict=True)
        chains = [_looked_up(row[: length + 1].cpu().numpy(), size - 1, longest_match) for row, length in rows]
        tree.tokens[:, 2 : 1 + size] = _padded(torch.from_numpy(np.stack(chains)).to(nodes.device), progress)


def offer(logits: Tensor, progress: Progress, tree: Tree, first: int, count: int, vocabulary: Tensor | None) -> None:
    choice, rows = _choice(progress), torch.arange(len(logits), device=logits.device)
    streams = rows if progress.streams is None else progress.streams
    for node in range(first, first + logits.shape[1]):
        is_in_branch = (tree.ancestors[:, node, None] >> torch.arange(node + 1, device=rows.device) & 1).bool()
        lengths, marks = progress.lengths + is_in_branch.sum(1) - 1, progress.marks
        if choice.penalty != 1:
            branch = torch.where(is_in_branch, tree.tokens[:, 1 : node + 2], tree.tokens[:, node + 1, None])
            marks = marks.scatter(1, branch, marks.gather(1, branch) | SEEN)
        scores = adjusted(in_full(logits[:, node - first], vocabulary, marks), choice, lengths, marks)
        noise = noise_for([int(choice.seed)] * len(rows), streams, lengths, scores) if choice.samples else None
        tokens, chances = choose_from(scores, choice, noise)[:, None], torch.ones_like(scores[:, :1])
        if logits.shape[1] > 1:
            tokens.masked_fill_(scores.isnan().any(1, keepdim=True), NO_TOKEN)
        if count > 1:
            scores = scores if noise is None else scores / choice.temperature - noise.log()
            ahead = scores.nan_to_num(-torch.inf).scatter_(1, tokens.clamp(min=0), torch.inf)
            tokens = ahead.topk(min(count, ahead.shape[1])).indices
            tokens = tokens[:, torch.arange(count).clamp(max=ahead.shape[1] - 1)]
            chances = scores.softmax(1).gather(1, tokens).nan_to_num(0)
        tree.offers[:, node, :count] = _padded(tokens, progress)
        tree.offer_chances[:, node, :count] = chances * tree.chances[:, node, None]


def grow(progress: Progress, tree: Tree, growth: Growth) -> None:
    first, size, added, count = growth
    rows = torch.arange(len(tree.tokens), device=tree.tokens.device)
    chances, taken = tree.offer_chances[:, :size, :count], torch.full_like(rows, first * count)
    for node in range(size, size + added):
        if node > size:
            best, likeliest = chances.flatten(1).max(1)
            taken = torch.where(best < 0, taken, likeliest)
        parents, places = taken // count, taken % count
        tree.tokens[:, 1 + node] = tree.offers[rows, parents, places].clamp(min=0)
        tree.positions[:, 1 + node] = tree.positions[rows, 1 + parents] + 1
        tree.ancestors[:, node] = tree.ancestors[rows, parents] | torch.ones_like(rows) << node
        tree.chances[:, node] = chances[rows, parents, places].clamp(min=0)
        chances[rows, parents, places] = -1


def accept(progress: Progress, tree: Tree, size: int) -> None:
    followers, lengths, depths = tree.offers[:, :size, 0].long(), progress.lengths, tree.path.shape[1]
    ends = (progress.marks.gather(1, followers.clamp(min=0)) & ENDS).bool()
    room = (tree.final_lengths - lengths).clamp(min=0)
    stoppers = ends & ~progress.finished[:, None]
    columns = tree.tokens[:, 1:], tree.ancestors, followers.masked_fill(stoppers, -1), room
    branches = [_deepest_right(*row) for row in zip(*(each.tolist() for each in columns), strict=True)]
    tree.path.copy_(torch.tensor([branch + branch[-1:] * (depths - len(branch)) for branch in branches]))
    chosen = followers.gather(1, tree.path)
    is_void = (chosen[:, -1] < 0) & (room > 0) & (size > 1)
    gains = torch.minimum(room, room.new_tensor(list(map(len, branches)))).masked_fill_(is_void, 0)
    tree.path.masked_fill_(is_void[:, None], 0)
    padded = chosen.masked_fill(progress.finished[:, None], _choice(progress).pad_token)
    logged = torch.cat([gains.masked_fill(is_void, VOID_ROUND)[:, None], padded], 1)
    tree.log[int(tree.rounds[0]) % len(tree.log)] = logged

    rows, steps = (torch.arange(depths, device=gains.device) < gains[:, None]).nonzero(as_tuple=True)
    tokens = chosen[rows, steps].clamp(min=0)
    tree.history[rows, lengths[rows] + 1 + steps] = tokens.int()
    progress.marks[rows, tokens] |= SEEN
    progress.finished.logical_or_(ends.gather(1, tree.path[:, -1:])[:, 0] & (gains > 0))
    progress.positions.add_(gains[:, None])
    lengths += gains
    progress.tokens.copy_(tree.history.gather(1, lengths[:, None].long()))
    tree.rounds.add_(1)


def _deepest_right(tokens: list[int], ancestors: list[int], followers: list[int], room: int) -> list[int]:
    branches = {0: [0]}  # the right ones, by their last nodes
    for node in range(1, len(followers)):
        parent = (ancestors[node] & (1 << node) - 1).bit_length() - 1
        if parent in branches and tokens[node] == followers[parent] and len(branches[parent]) < room:
            branches[node] = [*branches[parent], node]
    return max(branches.values(), key=len)


def _looked_up(tokens: np.ndarray, count: int, longest_match: int) -> np.ndarray:
    last = len(tokens) - 1
    ends = np.arange(last)
    for back in range(min(longest_match, last)):
        longer = ends[(ends >= back) & (tokens[ends - back] == tokens[last - back])]
        if not len(longer):
            break
        ends = longer
    return np.resize(tokens[ends[-1] + 1 :][:count], count)  # where the run reaches the present, it repeats


def _choice(progress: Progress) -> Choice:
    return Choice(*progress.choice.flatten().tolist())


def _padded(tokens: Tensor, progress: Progress) -> Tensor:
    pad = int(_choice(progress).pad_token)
    return tokens.masked_fill(progress.finished[:, None], pad if 0 <= pad < progress.marks.shape[1] else 0)
