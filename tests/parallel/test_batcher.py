"""A Batcher on two real ranks, of which the first schedules."""

import copy

import pytest
import torch.distributed as dist

from ds_ops import Batcher, Sampling
from tests.batching.oracle import alone, random_prompt
from tests.batching.test_batcher import through_data
from tests.models.twins import inject
from tests.parallel.test_tensor_parallel import TWO, uneven_model

PROMPTS = [[*random_prompt(40)[:length], length] for length in (2, 35, 7, 20, 39, 4)]


def split(family, device):
    model = uneven_model(family)
    return inject(copy.deepcopy(model), device, **TWO), model.to(device)


def generates_on_all_ranks(family, device):
    engine, untouched = split(family, device)
    with Batcher(engine, cache_tokens=96, step_tokens=16) as batcher:
        results = batcher.generate(PROMPTS, Sampling(max_new_tokens=30, repetition_penalty=1.3))
        assert [each.tokens for each in results] == [alone(untouched, x, 30, repetition_penalty=1.3) for x in PROMPTS]
        drawn = batcher.generate(PROMPTS[:2], Sampling(max_new_tokens=9, temperature=1.0, logprobs=0))
    for prompt, result in zip(PROMPTS, drawn, strict=False):  # a rank that drew otherwise would spoil the next logits
        logits = untouched(untouched.lm_head.weight.new_tensor([prompt + result.tokens]).long()).logits[0]
        expected = logits.log_softmax(1)[len(prompt) - 1 : -1][range(9), result.tokens]
        assert result.logprobs == pytest.approx(expected.tolist(), abs=2e-4)
    return drawn


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "bloom"])
def test_generate_gives_every_rank_the_untouched_models_results(ranks, device, family):
    first, second = ranks.run(generates_on_all_ranks, family, device)
    assert first == second


def streams_on_the_first_rank(device):
    engine, untouched = split("llama", device)
    for _ in range(2):
        with Batcher(engine, max_running=4) as batcher:
            if dist.get_rank():
                with pytest.raises(RuntimeError, match="only the first rank takes requests"):
                    batcher.submit(PROMPTS[0])
                continue
            left_open, read = (batcher.submit(PROMPTS[1], Sampling(max_new_tokens=most)) for most in (90, 5))
            assert [piece.token for piece in read] == alone(untouched, PROMPTS[1], 5)
        assert left_open.result(0).finish_reason in ("cancelled", "length")
    assert alone(engine, PROMPTS[0], 4) == alone(untouched, PROMPTS[0], 4)


def test_the_other_ranks_follow_until_the_first_leaves_its_block(ranks, device):
    ranks.run(streams_on_the_first_rank, device)


def generates_beside_a_group_of_one_rank(device):
    dist.group.WORLD.bound_device_id = None  # DeepSpeed sets it, and torch's gloo then fails to leave a rank out
    both, first_alone = dist.new_group([0, 1]), dist.new_group([0])
    model = uneven_model("llama")
    with Batcher(inject(copy.deepcopy(model), device, tensor_parallel={"tp_group": both}), cache_tokens=64) as batcher:
        [result] = batcher.generate(PROMPTS[:1], Sampling(max_new_tokens=4))
    assert result.tokens == alone(model.to(device), PROMPTS[0], 4)
    dist.destroy_process_group(first_alone)


def test_the_ranks_may_belong_to_different_numbers_of_groups(ranks, device):
    ranks.run(generates_beside_a_group_of_one_rank, device)


def takes_new_weights_and_names_faults(device):
    engine, untouched = split("llama", device)
    other = uneven_model("llama", seed=1)
    shares = inject(copy.deepcopy(other), device, **TWO).module
    with Batcher(engine, cache_tokens=128) as batcher:
        for model in (untouched, other.to(device)):
            [result] = batcher.generate(PROMPTS[1:2], Sampling(max_new_tokens=6))
            assert (result.tokens, result.cached_tokens) == (alone(model, PROMPTS[1], 6), 0)
            through_data(engine.module, shares)
        try:
            batcher.generate([[1 + dist.get_rank()]], Sampling(max_new_tokens=2))
        except ValueError as error:
            assert dist.get_rank() == 1 and "other prompts" in str(error)
        else:
            assert dist.get_rank() == 0
        engine.module.model.embed_tokens.weight.data[0] = float("nan")
        with pytest.raises(RuntimeError, match=r"prompts\[1\] failed.*NaN"):
            batcher.generate([[4], [0]], Sampling(max_new_tokens=3))


def test_all_ranks_take_new_weights_and_hear_of_a_fault(ranks, device):
    ranks.run(takes_new_weights_and_names_faults, device)
