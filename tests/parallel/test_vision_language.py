"""Two real ranks, each with a share of the language model and the whole tower, against the untouched model."""

import copy

import pytest
import torch

import ds_ops
from tests.batching.oracle import alone
from tests.models.twins import assert_same_logits, inject
from tests.models.vision_language import KINDS, mixed_batch, random_model
from tests.parallel.test_tensor_parallel import TWO


@torch.no_grad()
def gives_the_untouched_results(kind, device):
    untouched, inputs = random_model(kind), mixed_batch(kind, device)
    engine, real = inject(copy.deepcopy(untouched), device, **TWO), inputs["attention_mask"].bool()
    assert "has 2 of the 4 heads" in ds_ops.report(engine).reason
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same_logits(engine(**inputs).logits[real], untouched.to(device)(**inputs).logits[real])
        options = {"max_new_tokens": 4} | inputs
        assert torch.equal(engine.generate(**options), untouched.generate(**options))
    assert ds_ops.report(engine).loop.startswith("ds_ops") and not ds_ops.report(engine).unserved
    with ds_ops.Batcher(engine, cache_tokens=256) as batcher:
        [result] = batcher.generate([[3, 1, 4]], ds_ops.Sampling(max_new_tokens=4))
    assert result.tokens == alone(untouched, [3, 1, 4], 4)
    on_original = engine(**inputs, output_hidden_states=True).logits
    assert_same_logits(on_original[real], untouched(**inputs).logits[real])


@pytest.mark.parametrize("kind", KINDS)
def test_ranks_split_the_language_model(ranks, device, kind):
    ranks.run(gives_the_untouched_results, kind, device)
