"""Every rope type is honoured, from float32 frequencies."""

import copy
from itertools import product

import pytest
import torch
import transformers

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
    pairs, fraction = (16, {"partial_rotary_factor": 0.5}) if family in ("gpt_neox", "phi3") else (32, {})
    original = {"original_max_position_embeddings": SHORT}
    parameters = {
        "linear": {"factor": 4.0},
        "dynamic": {"factor": 4.0},
        "yarn": {"factor": 8.0, **original},
        "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **original},
        "longrope": {"factor": 8.0, "short_factor": [1.5] * pairs, "long_factor": [5.0] * pairs, **original},
        "proportional": {"partial_rotary_factor": 0.5},
    }[rope_type]
    rope = {"rope_type": rope_type, "rope_theta": 1000.0, **fraction, **parameters}
    if family == "gemma3_text":
        rope = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
    return (original if family == "phi3" else {}) | {
        "rope_parameters": rope,
        "max_position_embeddings": SHORT if rope_type == "dynamic" else 128,
    }


ROPE_TYPES = ["linear", "dynamic", "yarn", "llama3", "longrope", "proportional"]


@pytest.mark.parametrize(
    ("family", "rope_type"), [*product(["llama", "gpt_neox", "gemma3_text"], ROPE_TYPES), ("phi3", "longrope")]
)
def test_a_rope_type_is_honoured_before_across_and_after_its_change(device, family, rope_type):
    if (family, rope_type) == ("gemma3_text", "longrope") and transformers.__version__.startswith("5.17."):
        pytest.skip("this release's own rotary module raises an UnboundLocalError")
    engine, untouched = twins(family, device, **rope_options(family, rope_type))
    changes = rope_type in ("dynamic", "longrope")
    for steps in ([14, 1, 1, 1, 1, 9], [20, 1], [5, 1]) if changes else ([14, 1, 9],):
        ids = token_ids(2, sum(steps), device)
        assert_same_logits(stepwise_logits(engine, ids, steps), stepwise_logits(untouched, ids, steps))
    ids, mask = left_padded([9, 19], device).values()
    steps = [15, 1, 1, 1, 1] if changes else [18, 1]
    ours, theirs = (stepwise_logits(model, ids, steps, mask)[mask.bool()] for model in (engine, untouched))
    assert_same_logits(ours, theirs)
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gemma3_text"])
@pytest.mark.parametrize("cast_first", [True, False])
@torch.no_grad()
def test_a_cast_to_bfloat16_does_not_round_the_frequencies(device, family, cast_first):
    untouched = random_model(family, hidden_size=256, num_attention_heads=4)  # Gemma's scale is then exact too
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


@pytest.mark.parametrize(("family", "rope_type"), [("phi3", "longrope"), ("llama", "longrope"), ("llama", "dynamic")])
@pytest.mark.parametrize("prompt", [4, 12, 20])
def test_generation_across_a_change_of_frequencies_gives_the_untouched_tokens(device, family, rope_type, prompt):
    engine, untouched = twins(family, device, **rope_options(family, rope_type))
    ours, theirs = (model.generate(token_ids(2, prompt, device), max_new_tokens=10) for model in (engine, untouched))
    assert ours.tolist() == theirs.tolist()
    # transformers 5.17 restarts Phi-3 with one token and the whole mask, a call that is left to its own forward.
    if (family, prompt) != ("phi3", 12) or not transformers.__version__.startswith("5.17."):
        assert_ran_on_ds_ops(engine)
