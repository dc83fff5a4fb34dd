"""Growth, threads, caches and speculation in half precision, in which a GPU runs its decode and projection kernels.

Half precision may settle a near tie either way, so the untouched model in float32 judges each token.
"""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import pad
from transformers import DynamicCache

from ds_ops.models.compat import CACHE_NAME
from ds_ops.ops import kernels
from tests.cache.test_dynamic import EDITS
from tests.models.twins import (
    assert_ran_on_ds_ops,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    token_ids,
    with_weights_in,
)
from tests.runtime.test_steps import MODES

DTYPES = [torch.float16, torch.bfloat16]


@pytest.fixture
def pair(device):
    """Makes an engine whose workspace has to grow, and its judge. In the end it proves that the kernels ran."""
    before, engines = kernels.launches.copy(), []

    def make(family, dtype):
        judge = random_model(family).to(device)
        engines.append(inject(copy.deepcopy(judge), device, dtype, max_out_tokens=8))
        return engines[-1], judge

    yield make
    assert_ran_on_ds_ops(*engines)
    assert ({"decode", "project"} <= set(kernels.launches - before)) == (device.type == "cuda")


def assert_each_token_is_near_the_best(judge, tokens, prompt_mask):
    length = prompt_mask.shape[1]
    mask = pad(prompt_mask, (0, tokens.shape[1] - length), value=1)
    logits = stepwise_logits(judge, tokens, [tokens.shape[1]], mask)[:, length - 1 : -1]
    # A wrong key would give tokens at random, some 2.5 deviations below the best.
    assert (logits.amax(2) - logits.gather(2, tokens[:, length:, None])[..., 0]).max() < 0.25 * logits.std()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("family", "mode"),
    [
        *((family, mode) for family in ("gemma3_text", "gpt2") for mode in ("plain", "lookup", "tree")),
        ("llama", "glide"),
    ],
)
def test_two_turns_of_generation_while_the_workspace_grows(device, pair, family, mode, dtype):
    engine, judge = pair(family, dtype)
    new = 40 if device.type == "cuda" else 8
    for lengths in ([9, 2], [*range(1, 12)]):
        ids, mask = left_padded(lengths, device).values()
        options = MODES[mode](judge) | {"max_new_tokens": new, CACHE_NAME: DynamicCache(config=judge.config)}
        for _ in range(2):
            tokens = engine.generate(ids, attention_mask=mask, **options)
            assert_each_token_is_near_the_best(judge, tokens, mask)
            ids, mask = torch.cat([tokens, token_ids(len(ids), 3, device)], 1), pad(mask, (0, new + 3), value=1)
    engine.generate(ids[:1, -2:], max_new_tokens=2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_threads_that_share_an_engine_get_the_tokens_that_they_get_alone(device, pair, dtype):
    engine, judge = pair("llama", dtype)
    prompts = [token_ids(1 + seed % 2, 4 + seed, device, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda ids: engine.generate(ids, max_new_tokens=20), prompts))
    for ids, tokens in zip(prompts, together, strict=True):
        assert torch.equal(tokens, engine.generate(ids, max_new_tokens=20))
        assert_each_token_is_near_the_best(judge, tokens, torch.ones_like(ids))


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@torch.no_grad()
def test_steps_after_an_edit_of_the_cache_err_at_most_twice_as_much_as_transformers_own(device, pair, edit):
    engine, judge = pair("llama", torch.bfloat16)
    logits = []
    for model in (judge, engine, with_weights_in(torch.bfloat16, judge)):
        cache = model(token_ids(3, 10, device))[CACHE_NAME]
        cache = edit(cache) or cache
        ids = token_ids(len(cache.layers[0].keys), 14, device)
        logits.append(stepwise_logits(model, ids, [2] + [1] * 12, cache=cache).float())
    exact, ours, theirs = logits
    for measure in (torch.max, torch.mean):
        assert measure((ours - exact).abs()) <= 2 * measure((theirs - exact).abs())
