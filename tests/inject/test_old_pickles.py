"""A model that an earlier release injected and pickled still loads, and runs on ds_ops."""

import dataclasses
import pickle
from unittest.mock import patch

import pytest
import torch

import ds_ops
from ds_ops.inject.fused.forward import DecoderForward
from tests.inject.both_tiers import twins_of
from tests.inject.whispers import clips, whispers
from tests.models.twins import token_ids

CPU = torch.device("cpu")
# Every name in such pickles that has moved since, as it is now and as it was.
NAMES = {
    "inject.attention.interface\nAlias": "inject.interface\nAlias",
    "inject.attention.layers\nLayerTally": "inject.attention\nLayerTally",
    "inject.attention.limits\nLimits": "inject.attention_limits\nLimits",
    "inject.fused.": "inject.",
    "inject.whisper.methods\n": "inject.whisper\n",
    "inject.whisper.steps\n": "inject.whisper_steps\n",
    "loading.families.experts\nin_groups": "loading.families.experts\n_in_groups",
    "loading.families.experts\nrenormalized": "loading.families.experts\n_renormalized",
    "loading.family\n": "models.family\n",
}


def as_first_released(model):
    present = DecoderForward.__getstate__
    vars(model.module).pop("generate_batch", None)  # that release left it to transformers

    def state_of(forward):
        state = {name: value for name, value in present(forward).items() if name not in ("_reader", "_runner", "group")}
        state["first_capacity"] = state.pop("_first_slots")
        return state | {"_reading": None, "family": dataclasses.replace(forward.family, embedding_scale=None)}

    with patch.object(DecoderForward, "__getstate__", state_of):
        saved = pickle.dumps(model, 2)
    for now, then in NAMES.items():
        saved = saved.replace(f"ds_ops.{now}".encode(), f"ds_ops.{then}".encode())
    return saved


@pytest.mark.parametrize("family", ["gemma3_text", "phimoe", "mixtral", "qwen2_moe", "glm4_moe", "whisper"])
def test_an_old_pickle_of_an_engine_gives_the_untouched_tokens(family):
    engine, untouched = whispers(CPU) if family == "whisper" else twins_of(family, CPU)
    inputs = clips(CPU) if family == "whisper" else {"input_ids": token_ids(2, 5, CPU), "max_new_tokens": 8}
    loaded = pickle.loads(as_first_released(engine))
    assert torch.equal(loaded.generate(**inputs), untouched.generate(**inputs))
    assert ds_ops.report(loaded).tier == ds_ops.report(engine).tier
