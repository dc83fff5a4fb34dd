"""New tokens that form a tree: each must get what it would get as the last token of its own branch alone."""

import random

import pytest
import torch

from ds_ops import ops
from ds_ops.options import Operands
from tests import oracle
from tests.ops.harness import BF16, FP32, assert_appended, cached_attention, options_for
from tests.ops.paging import scatter


def branch(parents, token):
    return [] if token < 0 else [*branch(parents, parents[token]), token]


def ancestors_of(forest, device):
    masks = [[sum(1 << each for each in branch(parents, token)) for token in range(len(parents))] for parents in forest]
    return torch.tensor(masks, dtype=torch.uint64).view(torch.int64).to(device)


def random_forest(batch, tokens):
    draw = random.Random(tokens)
    return [
        [draw.randrange(max(token - 6, 0), token) if token else -1 for token in range(tokens)] for _ in range(batch)
    ]


def by_branch(q, k_cache, v_cache, k, v, lengths, rotation, forest, mask=None, **options):
    rows = []
    for sequence, (length, parents) in enumerate(zip(lengths, forest, strict=True)):
        for token in range(len(parents)):
            own, row = branch(parents, token), slice(sequence, sequence + 1)
            tensors = q[row, own], k_cache[row], v_cache[row], k[row, own], v[row, own]
            padding = None if mask is None else mask[row]
            rows.append(cached_attention(*tensors, [length], rotation, causal=True, mask=padding, **options)[0, -1])
    return torch.stack(rows).view(q.shape)


@pytest.mark.parametrize(
    ("tokens", "dtype", "size", "feature"),
    [
        *((tokens, BF16, 64, None) for tokens in (1, 8, 41, 64)),
        *((41, BF16, 64, feature) for feature in ("window", "short window", "alibi", "padding")),
        (41, BF16, 128, None),
        (41, BF16, 256, "window"),
        (41, FP32, 128, "short window"),
    ],
)
@pytest.mark.parametrize("has_few_keys", [False, True])
def test_a_token_sees_its_own_branch_alone(target, tokens, dtype, size, feature, has_few_keys):
    lengths = [300, 9]
    q, k_cache, v_cache, k, v = target.step(tokens, lengths, dtype=dtype, size=size)
    old, forest, rotation = (k_cache.clone(), v_cache.clone()), random_forest(2, tokens), target.rotation(size)
    options = {
        None: {},
        "window": {"window": 70},
        "short window": {"window": 3},
        "alibi": {"alibi_slopes": target.slopes(1, 4)},
        "padding": {"mask": (torch.arange(400, device=target.device) > 4).expand(2, 1, 1, -1)},
    }[feature]
    depths = [[len(branch(parents, token)) - 1 for token in range(tokens)] for parents in forest]
    placed = rotation._replace(positions=(target.ints(depths) + target.ints(lengths)[:, None]).long())
    tree = options_for(q, causal=True, ancestors=ancestors_of(forest, target.device), **options)

    with target.launching({"prefill_portable" if dtype is FP32 else "decode"}), ops.with_few_keys(has_few_keys):
        context = ops.attend_cached(Operands(q, k_cache, v_cache, k, v, target.ints(lengths)), placed, tree)

    assert_appended(k_cache, v_cache, *old, k, v, lengths, placed)
    oracle.assert_accurate(
        context, lambda dtype: by_branch(q.to(dtype), *old, k, v, lengths, rotation, forest, **options)
    )


def test_a_tree_lies_across_page_edges(target):
    lengths, forest = [30, 9], random_forest(2, 41)
    q, *caches, k, v = target.step(41, lengths)
    table, pools = scatter(caches, [71, 50], 16)
    tree = options_for(q, causal=True, window=20, ancestors=ancestors_of(forest, target.device), block_table=table)
    with target.launching({"decode"}):
        context = ops.attend_cached(Operands(q, *pools, k, v, target.ints(lengths)), None, tree)
    oracle.assert_accurate(
        context, lambda dtype: by_branch(q.to(dtype), *caches, k, v, lengths, None, forest, window=20)
    )


def test_a_tree_of_more_tokens_than_a_mask_has_bits_is_refused(target):
    step, ancestors = target.step(65, [0]), torch.ones(1, 65, dtype=torch.int64, device=target.device)
    with pytest.raises(ValueError, match="up to 64 tokens"):
        ops.attend_cached(
            Operands(*step, target.ints([0])), None, options_for(step[0], causal=True, ancestors=ancestors)
        )


@pytest.mark.parametrize(("tokens", "heads", "size"), [(6, 8, 128), (6, 6, 64), (16, 14, 64)])
def test_a_chain_in_small_tiles_of_rows_agrees_with_float64(target, tokens, heads, size):
    lengths = [900, 0, 70]
    q, k_cache, v_cache, k, v = target.step(tokens, lengths, heads=heads, size=size)
    q, old, rotation = 4 * q, (k_cache.clone(), v_cache.clone()), target.rotation(size)
    operands = Operands(q, k_cache, v_cache, k, v, target.ints(lengths))
    with target.launching({"decode"}), ops.with_few_keys(True):
        context = ops.attend_cached(operands, rotation, options_for(q, causal=True))
    assert_appended(k_cache, v_cache, *old, k, v, lengths, rotation)
    oracle.assert_accurate(
        context, lambda dtype: cached_attention(q.to(dtype), *old, k, v, lengths, rotation, causal=True)
    )


def moved_in_place(caches, slots, path):
    """`caches` is [layers, 2, B, Hkv, capacity, D]."""
    places = torch.tensor([[ops.place_of(cache) for cache in layer] for layer in caches], device=caches.device)
    ops.move(list(caches.flatten(0, 1)), places, slots, torch.as_tensor(path, device=caches.device))
    return caches


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_branch_moves_in_every_cache_and_nothing_else_changes(device, dtype):
    caches = torch.randn(3, 2, 2, 20, 9, 72, device=device).to(dtype)
    expected = caches.clone()
    expected[:, :, 0, :, 2:5] = caches[:, :, 0, :, [3, 4, 7]]
    slots = torch.tensor([1, 3], dtype=torch.int32, device=device)
    assert torch.equal(moved_in_place(caches, slots, [[0, 2, 3, 6], [0, 1, 1, 1]]), expected)
