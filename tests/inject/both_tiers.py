"""Twins on either tier, and one call made on both."""

import copy
import string

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import ds_ops
from scripts.small_models import small_model
from tests.models.twins import EVERY_FAMILY, WINDOW, assert_ran_on_ds_ops, assert_same_logits, inject, random_model

_NOT_FUSED = {
    "phimoe": {"head_dim": 64, "sliding_window": WINDOW},
    "jais2": {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64},
}

both_originals = pytest.mark.parametrize("original", ["sdpa", "eager"])
on_both_tiers = pytest.mark.parametrize("family", ["gemma3_text", "phimoe"])
# With each kind of position: rotary, learned, and ALiBi.
on_many_families = pytest.mark.parametrize("family", ["gemma3_text", "opt", "bloom", *_NOT_FUSED])


def model_of(family, **options):
    if family in EVERY_FAMILY:
        return random_model(family, **options)
    return small_model(family, num_hidden_layers=2, tie_word_embeddings=False, **_NOT_FUSED[family] | options)


def twins_of(family, device, **options):
    """An engine whose workspace has to grow, and the untouched model."""
    model = model_of(family, **options)
    engine = inject(copy.deepcopy(model), device, max_out_tokens=8)
    assert ds_ops.report(engine).tier == ("fused" if family in EVERY_FAMILY else "attention")
    return engine, model.to(device)


def letter_tokenizer():
    """For the random models. A real vocabulary costs seconds in each call that has stop strings."""
    letters = string.printable + "".join(map(chr, range(192, 220)))
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def on_each(engine, untouched, call):
    """What `call` gives for the engine and for the untouched model, from one seed."""
    results = []
    for model in (engine, untouched):
        torch.manual_seed(1)
        results.append(call(model))
    return results


def assert_same_result(engine, untouched, call):
    """For a call that ds_ops serves, and that gives tensors: tokens are equal, and logits are close."""
    ours, theirs = on_each(engine, untouched, call)
    assert_same_logits(ours, theirs)
    assert_ran_on_ds_ops(engine)
    return ours
