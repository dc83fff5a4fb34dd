"""Every rope type is honoured, from float32 frequencies."""

import copy

import pytest
import torch

from tests.models.twins import (
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
)

SHORT = 16  # the length past which frequencies change


def rope_options(family, rope_type):
    pairs, fraction = (32, {}) if family == "llama" else (16, {"partial_rotary_factor": 0.5})
    original = {"original_max_position_embeddings": SHORT}
    parameters = {
        "linear": {"factor": 4.0},
        "dynamic": {"factor": 4.0},
        "yarn": {"factor": 8.0, **original},
        "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **original},
        "longrope": {"factor": 8.0, "short_factor": [1.5] * pairs, "long_factor": [5.0] * pairs, **original},
        "proportional": {"partial_rotary_factor": 0.5},
    }[rope_type]
    return {
        "rope_parameters": {"rope_type": rope_type, "rope_theta": 1000.0, **fraction, **parameters},
        "max_position_embeddings": SHORT if rope_type == "dynamic" else 128,
    }


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@pytest.mark.parametrize("rope_type", ["linear", "dynamic", "yarn", "llama3", "longrope", "proportional"])
def test_a_rope_type_is_honoured_before_across_and_after_its_change(device, family, rope_type):
    engine, untouched = twins(family, device, **rope_options(family, rope_type))
    for steps in ([14, 1, 1, 1, 1, 9], [20, 1], [5, 1]):
        ids = token_ids(2, sum(steps), device)
        assert_same_logits(stepwise_logits(engine, ids, steps), stepwise_logits(untouched, ids, steps))
    ids, mask = left_padded([9, 19], device).values()
    ours, theirs = (stepwise_logits(model, ids, [15, 1, 1, 1, 1], mask)[mask.bool()] for model in (engine, untouched))
    assert_same_logits(ours, theirs)
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@pytest.mark.parametrize("cast_first", [True, False])
@torch.no_grad()
def test_a_cast_to_bfloat16_does_not_round_the_frequencies(device, family, cast_first):
    untouched = random_model(family)
    for parameter in untouched.parameters():
        parameter.copy_(parameter.bfloat16())  # so that the cast can change nothing but the frequencies
    model = copy.deepcopy(untouched)
    engine = inject(model.bfloat16(), device) if cast_first else inject(model, device).bfloat16().float()
    inputs = {
        "input_ids": token_ids(1, 12, device),
        "attention_mask": torch.ones(1, 12, device=device),
        "position_ids": torch.arange(12, device=device)[None] * 50,
    }
    assert_same_logits(engine(**inputs).logits, untouched.to(device)(**inputs).logits)
    assert_ran_on_ds_ops(engine)


def test_frequencies_that_the_user_set_are_kept(device):
    untouched = random_model("llama")
    untouched.model.rotary_emb.inv_freq /= 3
    engine, ids = inject(copy.deepcopy(untouched), device), token_ids(1, 12, device)
    assert_same_logits(stepwise_logits(engine, ids, [11, 1]), stepwise_logits(untouched.to(device), ids, [12]))
