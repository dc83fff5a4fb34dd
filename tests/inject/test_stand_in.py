"""An engine stands in for its model wherever transformers or a user's script takes one."""

import pytest
import torch
from transformers import GenerationConfig, pipeline

from tests.inject.both_tiers import assert_same_result, letter_tokenizer, model_of, on_both_tiers, twins_of
from tests.models.twins import inject, left_padded, token_ids


@on_both_tiers
def test_stop_strings_keep_the_model_on_ds_ops(device, family):
    tokenizer, ids = letter_tokenizer(), token_ids(1, 4, device)
    request = {"max_new_tokens": 3, "stop_strings": ["."], "tokenizer": tokenizer}
    assert_same_result(*twins_of(family, device), lambda model: model.generate(ids, **request))


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_drafted_tokens_keep_a_model_with_windows_on_the_decoder(device, family):
    request = {"input_ids": token_ids(1, 6, device).repeat(1, 3), "max_new_tokens": 12, "prompt_lookup_num_tokens": 4}
    assert_same_result(*twins_of(family, device), lambda model: model.generate(**request))


@pytest.mark.parametrize("family", ["llama", "jais2"])
def test_an_engine_drafts_tokens_for_another_model(device, family):
    engine, untouched = twins_of(family, device)
    assistant, ids = inject(model_of(family), device), token_ids(1, 6, device)
    expected = untouched.generate(ids, max_new_tokens=8).tolist()
    assert engine.generate(ids, max_new_tokens=8, assistant_model=assistant).tolist() == expected


@on_both_tiers
def test_a_generation_config_that_is_assigned_to_an_engine_is_followed(device, family):
    def generate(model):
        model.generation_config = GenerationConfig(max_new_tokens=3, pad_token_id=0)
        return model.generate(token_ids(1, 4, device))

    assert_same_result(*twins_of(family, device), generate)


@on_both_tiers
def test_an_engine_loads_a_state_dict_of_the_untouched_model(device, family):
    engine, untouched = twins_of(family, device)
    untouched.load_state_dict({name: weight.flip(0) for name, weight in untouched.state_dict().items()})
    engine.load_state_dict(untouched.state_dict(), strict=False)
    assert_same_result(engine, untouched, lambda model: model.generate(token_ids(1, 4, device), max_new_tokens=6))


def test_a_pipeline_samples_by_default_on_an_engine_as_on_the_model(device):
    torch.manual_seed(0)
    for model in twins_of("llama", device):
        generator = pipeline("text-generation", model=model, tokenizer=letter_tokenizer(), device=device)
        texts = {generator("abc", max_new_tokens=6)[0]["generated_text"] for _ in range(3)}
        assert len(texts) > 1, type(model).__name__


@pytest.mark.parametrize(
    ("family", "original"),
    [
        ("llama", "sdpa"),
        ("llama", "eager"),
        ("jais2", "eager"),
        *((name, None) for name in ("bloom", "gpt_neo", "gptj")),
    ],
)
@torch.no_grad()
def test_a_left_padded_batch_gives_the_untouched_loss_on_what_real_tokens_predict(device, family, original):
    inputs = left_padded([3, 15], device)
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"].cumsum(1) <= 1, -100)
    assert_same_result(*twins_of(family, device, attn_implementation=original), lambda model: model(**inputs).loss)
