"""Delta nets, latent attention and heads of 512 in half precision, in which a GPU runs their kernels inside graphs.

Against float64 they err at most twice as much as transformers in the same precision. On a CPU, stand-in graphs take the
same paths through the fallback.
"""

import copy
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad

import ds_ops
from ds_ops import Batcher, Sampling
from ds_ops.inject.fused import own_loop
from ds_ops.models.compat import CACHE_NAME
from ds_ops.ops import attention_kernels, kernels, latent
from ds_ops.runtime import graphs
from tests.batching.conftest import replays  # noqa: F401
from tests.batching.drafters import assert_some_are_accepted, paced
from tests.batching.oracle import logits_of, random_prompt
from tests.batching.test_tokens import with_shared_prefixes
from tests.models.twins import (
    EVERY_PICK,
    GEMMA4_EXPERTS,
    assert_ran_on_ds_ops,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    with_weights_in,
)
from tests.runtime.test_half_precision import assert_each_token_is_near_the_best
from tests.runtime.test_steps import as_on_a_gpu  # noqa: F401

_WIDE_WITH_EXPERTS = GEMMA4_EXPERTS | {"global_head_dim": 512, "top_k_experts": 4}
_DELTA, _LATENT = {"delta_step", "gate", "decode"}, {"latent", "decode", "mix"}
# The kernels of each family's step, and those that only its prompts take.
KERNELS = {
    "qwen3_5_text": (_DELTA, {"delta_chunks"}),
    "qwen3_5_moe_text": (_DELTA | {"mix"}, {"delta_chunks"}),
    "qwen3_next": (_DELTA | {"mix"}, {"delta_chunks"}),
    "deepseek_v2": (_LATENT, set()),
    "deepseek_v3": (_LATENT, set()),
    "glm4_moe_lite": (_LATENT, set()),
    "gemma4_text": ({"decode of 512", "mix"}, {"prefill_portable of 512"}),
}
ONE_OF_EACH = ["qwen3_next", "deepseek_v3", "gemma4_text"]


class Trio:
    """An engine, transformers in the same precision and in float64, and the kernels that have run."""

    def __init__(self, family, dtype, device, monkeypatch):
        options = _WIDE_WITH_EXPERTS if family == "gemma4_text" else EVERY_PICK.get(family, {})
        self.halved = with_weights_in(dtype, random_model(family, max_position_embeddings=512, **options)).to(device)
        self.exact = with_weights_in(torch.float64, self.halved)
        self.engine = inject(copy.deepcopy(self.halved), device, dtype, max_out_tokens=8)
        self.of_steps, self.of_prompts = KERNELS[family]
        self._captured, self._on_gpu = Counter(), device.type == "cuda"
        monkeypatch.setattr(attention_kernels, "_kernel", self._counting_wide_heads(attention_kernels._kernel))
        monkeypatch.setattr(graphs, "capture", self._counting_captured(graphs.capture))
        self._before = kernels.launches.copy()

    def assert_kernels_ran(self, in_graphs, anywhere=frozenset()):
        assert_ran_on_ds_ops(self.engine)
        if self._on_gpu:
            assert in_graphs <= set(self._captured) and anywhere <= set(kernels.launches - self._before)

    def _counting_wide_heads(self, kernel):
        def counted(name, q, head_size, *rest):
            kernels.launches[f"{name} of 512"] += head_size == 512
            return kernel(name, q, head_size, *rest)

        return counted

    def _counting_captured(self, capture):
        def counted(*arguments):
            before, graph = kernels.launches.copy(), capture(*arguments)
            self._captured += kernels.launches - before
            return graph

        return counted


def assert_errs_at_most_twice_as_much(ours, theirs, exact):
    for measure in (torch.max, torch.mean):
        assert measure((ours - exact).abs()) <= 2 * measure((theirs - exact).abs())


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize(
    ("family", "dtype", "lengths"),
    [
        *((family, torch.bfloat16, [70, 3, 31]) for family in KERNELS),
        *((family, torch.float16, [70]) for family in ONE_OF_EACH),
        *((family, torch.bfloat16, [*range(10, 21)]) for family in ONE_OF_EACH),  # a graph with five dummy rows
    ],
    ids=lambda value: f"B={len(value)}" if isinstance(value, list) else str(value),
)
def test_the_logits_of_generate(device, monkeypatch, family, dtype, lengths):
    trio, inputs, length, steps = (
        Trio(family, dtype, device, monkeypatch),
        left_padded(lengths, device),
        max(lengths),
        12,
    )
    output = trio.engine.generate(**inputs, max_new_tokens=steps + 1, output_logits=True, return_dict_in_generate=True)
    assert ds_ops.report(trio.engine).loop == "ds_ops, one CUDA graph a token"
    scores = {"score"} if "latent" in trio.of_steps and len(lengths) <= 8 else set()
    trio.assert_kernels_ran(trio.of_steps | scores, trio.of_prompts)

    ids, mask = output.sequences[:, :-1], pad(inputs["attention_mask"], (0, steps), value=1)
    theirs = stepwise_logits(trio.halved, ids, [length] + [1] * steps, mask)[:, length - 1 :]
    exact = stepwise_logits(trio.exact, ids, [length + steps], mask)[:, length - 1 :]
    assert_errs_at_most_twice_as_much(torch.stack(output.logits, 1), theirs, exact)


@pytest.mark.usefixtures("as_on_a_gpu")
@pytest.mark.parametrize("family", ONE_OF_EACH)
@pytest.mark.parametrize(
    ("lengths", "drafts"), [([20, 3], 3), ([*range(10, 21)], 2), ([20, 9], 18)], ids=["few", "dummy rows", "long chain"]
)
def test_the_cache_that_rounds_leave(device, monkeypatch, family, lengths, drafts):
    """A round shows no logits, so those of a later call judge all that the rounds have stored."""
    trio, inputs, new, later = Trio(family, torch.bfloat16, device, monkeypatch), left_padded(lengths, device), 16, 12
    for model in (trio.engine.module, trio.halved, trio.exact):
        model.lm_head.weight.data[4:] *= 0.25  # few tokens, so that some drafts are right
    drafting = {"prompt_lookup_num_tokens": drafts, "num_assistant_tokens": drafts}
    with mock.patch.object(own_loop, "rewind") as rewind:  # which would compute the states in another way
        output = trio.engine.generate(**inputs, **drafting, max_new_tokens=new, return_dict_in_generate=True)
    report = ds_ops.report(trio.engine)
    assert report.loop.endswith("one CUDA graph a round") and report.tokens_per_pass > 1 and not rewind.called
    trio.assert_kernels_ran(trio.of_steps - ({"decode", "decode of 512"} if drafts >= 16 else set()))
    assert_each_token_is_near_the_best(trio.exact, output.sequences, inputs["attention_mask"])

    ids = torch.cat([output.sequences, inputs["input_ids"][:1, 1 - later :].expand(len(lengths), -1)], 1)
    mask = pad(inputs["attention_mask"], (0, new + later - 1), value=1)
    call = {"attention_mask": mask, "position_ids": mask.cumsum(1)[:, -later:] - 1, CACHE_NAME: output[CACHE_NAME]}
    with torch.no_grad():
        ours = trio.engine(ids[:, -later:], **call).logits
    theirs, exact = (stepwise_logits(each, ids, [ids.shape[1]], mask)[:, -later:] for each in (trio.halved, trio.exact))
    assert_errs_at_most_twice_as_much(ours, theirs, exact)


def assert_logprobs_are_accurate(trio, prompts, results):
    def logprobs(model, prompt, tokens):
        return logits_of(model, prompt + tokens)[len(prompt) - 1 : -1].log_softmax(1)[range(len(tokens)), tokens]

    theirs, exact = (
        torch.cat([logprobs(model, prompt, result.tokens) for prompt, result in zip(prompts, results, strict=True)])
        for model in (trio.halved, trio.exact)
    )
    assert_errs_at_most_twice_as_much(torch.tensor([x for result in results for x in result.logprobs]), theirs, exact)


SAMPLING = Sampling(max_new_tokens=20, temperature=1, logprobs=0, seed=0)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_the_logprobs_of_a_batcher(device, replays, monkeypatch, family):  # noqa: F811
    trio, prompts = Trio(family, torch.bfloat16, device, monkeypatch), with_shared_prefixes(random.Random(1), 19)
    with Batcher(trio.engine, cache_tokens=1200, step_tokens=48, max_running=11) as batcher:
        results = batcher.generate(prompts, SAMPLING)
    assert any(shape.is_decode and shape.sequences == 16 for shape in replays)
    trio.assert_kernels_ran(trio.of_steps, trio.of_prompts)
    assert_logprobs_are_accurate(trio, prompts, results)


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_the_logprobs_of_a_batchers_rounds(device, replays, monkeypatch, family):  # noqa: F811
    trio, prompts = Trio(family, torch.bfloat16, device, monkeypatch), with_shared_prefixes(random.Random(1), 11, 40)
    drafter = random_model("llama")  # it shares the target's noise, so it is right now and then
    with paced(0, 3, 3, 18), Batcher(trio.engine, cache_tokens=1200, drafter=drafter) as batcher:
        results = batcher.generate(prompts, SAMPLING)
    assert any(shape.drafts and not hasattr(shape, "entries") for shape in replays)
    assert_some_are_accepted(batcher, 0)
    trio.assert_kernels_ran(trio.of_steps)
    assert_logprobs_are_accurate(trio, prompts, results)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite"])
def test_the_logprobs_after_long_chunks_of_latents_among_short_ones(device, replays, monkeypatch, family):  # noqa: F811
    trio = Trio(family, torch.bfloat16, device, monkeypatch)
    prompts = [random_prompt(length) for length in (5, 70, 9, 3, 300, 20)]
    monkeypatch.setattr(latent, "_LEAST_LONG_SCORES", 0)  # three heads would need thousands of tokens
    with (
        mock.patch.object(latent, "_piece_by_piece", wraps=latent._piece_by_piece) as pieces,
        Batcher(trio.engine, cache_tokens=1024, step_tokens=64) as batcher,
    ):
        results = batcher.generate(prompts, SAMPLING)
    chunks = [chunk for call in pieces.call_args_list for chunk in call.args[-1]]
    assert any(chunk.keys > chunk.tokens for chunk in chunks), "no chunk has followed stored tokens"
    trio.assert_kernels_ran(trio.of_steps)
    assert_logprobs_are_accurate(trio, prompts, results)
