"""A call of `forward` is served, left to the original forward with its reason, or refused."""

import pytest
import torch
from transformers import DynamicCache

import ds_ops
from ds_ops import ops
from ds_ops.models.compat import CACHE_NAME
from tests.models.twins import (
    FAMILIES,
    VOCABULARY,
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    random_model,
    stepwise_logits,
    token_ids,
    twins,
)

RIGHT_PADDING = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])

SERVED = {
    "labels": {"labels": torch.arange(12).view(2, 6)},
    "last logits": {"logits_to_keep": 2},
    "no cache": {"use_cache": False},
    "shifted int32 positions": {"position_ids": torch.arange(7, 13, dtype=torch.int32)[None]},
    "bool mask": {"attention_mask": RIGHT_PADDING.bool()},
    "float mask": {"attention_mask": RIGHT_PADDING.float()},
    "flags that are off": {"output_attentions": False, "output_hidden_states": False, "return_dict": True},
}

UNSERVED = {
    "output_attentions": {"output_attentions": True},
    "output_hidden_states": {"output_hidden_states": True},
    "packed sequences": {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False},
    "attention_mask": {"attention_mask": torch.zeros(2, 1, 6, 6)},
    "token_type_ids": {"token_type_ids": torch.ones(2, 6, dtype=torch.long)},
    "is_causal": {"is_causal": False},
}


def assert_same_output(engine, untouched, arguments):
    arguments = {
        name: value.to(engine.device) if torch.is_tensor(value) else value for name, value in arguments.items()
    }
    ours, theirs = (model(token_ids(2, 6, engine.device), **arguments) for model in (engine, untouched))
    assert (type(ours), list(ours)) == (type(theirs), list(theirs))
    for name in ours.keys() - {CACHE_NAME}:
        assert_same_logits(ours[name], theirs[name])


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "gptj", "opt", "bloom"])
@torch.no_grad()
def test_a_served_call_gives_the_untouched_output(device, family):
    engine, untouched = twins(family, device)
    for arguments in SERVED.values():
        assert_same_output(engine, untouched, arguments)
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("reason", UNSERVED)
@torch.no_grad()
def test_an_unserved_call_gives_the_untouched_output_and_is_reported(device, reason, caplog):
    engine, untouched = twins("gpt2", device, attn_implementation="eager")
    for arguments in (UNSERVED[reason], {}, UNSERVED[reason]):
        assert_same_output(engine, untouched, arguments)
    [(reported, calls)] = ds_ops.report(engine).unserved.items()
    assert reason in reported
    assert calls == 2
    assert sum(reported in message for message in caplog.messages) == 1


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_model_without_its_head_takes_positional_arguments_and_gives_tuples(device, family):
    engine, untouched = twins(family, device)
    mask = RIGHT_PADDING.to(device)
    arguments = (
        token_ids(2, 6, device),
        *((None, mask) if family in ("gpt2", "gpt_neo", "gptj", "bloom", "falcon") else (mask,)),
    )
    (ours, cache), (theirs, _) = (
        model.base_model(*arguments, return_dict=False) for model in (engine.module, untouched)
    )
    assert_same_logits(ours, theirs)
    assert cache.get_seq_length() == 6
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", ["bloom", "gpt_neo", "gptj"])
@torch.no_grad()
def test_a_setting_in_the_config_holds_where_the_head_passes_none_for_it(device, family):
    engine, untouched = twins(family, device, output_hidden_states=True)
    assert_same_output(engine, untouched, {})
    if family != "gptj":  # whose newer code takes None for True
        engine.config.update({"output_hidden_states": False, "return_dict": False})
        assert type(engine.base_model(token_ids(1, 2, device), return_dict=None)) is tuple


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "opt"])
@torch.no_grad()
def test_an_empty_batch_gives_empty_logits(family):
    engine = inject(random_model(family), torch.device("cpu"))
    assert engine(token_ids(0, 6, "cpu")).logits.shape == (0, 6, engine.config.vocab_size)


def test_a_mask_without_padding_does_not_reach_the_kernel(device, monkeypatch):
    engine, _ = twins("llama", device)
    attend, masks = ops.attend_cached, []
    monkeypatch.setattr(ops, "attend_cached", lambda *arguments: masks.append(arguments[-1].mask) or attend(*arguments))
    stepwise_logits(engine, token_ids(2, 6, device), [4, 2], RIGHT_PADDING.to(device))
    assert masks[:2] == [None, None]
    assert [(mask.dtype, mask.shape) for mask in masks[2:]] == [(torch.bool, (2, 1, 1, 6))] * 2


def test_a_backward_pass_gives_the_untouched_gradients(device):
    engine, untouched = twins("llama", device)
    ids = token_ids(2, 6, device)
    for model in (engine, untouched):
        model(ids, labels=ids).loss.backward()
    assert_same_logits(*([parameter.grad for parameter in model.parameters()] for model in (engine, untouched)))
    assert "torch.no_grad()" in str(ds_ops.report(engine))


def test_a_frozen_model_is_served_with_autograd_on_unless_an_input_needs_gradients(device):
    engine, _ = twins("llama", device)
    engine.requires_grad_(False)
    assert not engine(token_ids(1, 3, device)).logits.requires_grad
    assert_ran_on_ds_ops(engine)
    assert engine(inputs_embeds=torch.ones(1, 3, 96, device=device, requires_grad=True)).logits.requires_grad
    prefix = torch.ones(1, 2, 4, 64, device=device, requires_grad=True)
    assert engine(token_ids(1, 3, device), **{CACHE_NAME: DynamicCache([(prefix, prefix)] * 2)}).logits.requires_grad


@pytest.mark.parametrize(
    ("batch", "tokens", "arguments", "message"),
    [
        (3, 1, {}, "the cache holds 2 sequences .* needs 3 sequences"),
        (2, 1, {"attention_mask": torch.ones(2, 1)}, r"attention_mask is \[2, 1\], and this call needs \[2, 6\]"),
        (2, 1, {"attention_mask": torch.ones(3, 6)}, r"attention_mask is \[3, 6\], and this call needs \[2, 6\]"),
        (2, 1, {"position_ids": torch.arange(6)[None]}, r"position_ids is \[1, 6\], and the input \[2, 1\]"),
        (2, 1, {"position_ids": torch.tensor([[128]])}, "positions 0 to 127, and this call needs 128"),
        (2, 1, {"position_ids": torch.tensor([[-1]])}, "positions 0 to 127, and this call needs -1"),
        (2, 124, {}, "positions 0 to 127, and this call needs 128"),
        (2, 1, {"inputs_embeds": torch.ones(2, 1, 128)}, "either input_ids or inputs_embeds"),
    ],
)
@torch.no_grad()
def test_a_wrong_call_is_refused_with_both_numbers_and_the_next_one_works(device, batch, tokens, arguments, message):
    engine, untouched = twins("gpt2", device)
    ids = token_ids(2, 6, device)
    cache = engine(ids[:, :5])[CACHE_NAME]
    with pytest.raises(ValueError, match=message):
        engine(token_ids(batch, tokens, device), **{CACHE_NAME: cache}, **arguments)
    assert_same_logits(stepwise_logits(engine, ids[:, 5:], [1], cache=cache), untouched(ids).logits[:, 5:])


@pytest.mark.parametrize("token", [-1, VOCABULARY])
@pytest.mark.parametrize(("past", "tokens"), [(0, 1), (0, 3), (2, 2)])
@torch.no_grad()
def test_a_prompts_token_outside_the_vocabulary_is_refused_and_the_next_call_works(device, token, past, tokens):
    engine, untouched = twins("llama", device)
    ids = token_ids(2, past + tokens, device)
    cache = engine(ids[:, :past])[CACHE_NAME] if past else DynamicCache(config=engine.module.config)
    wrong = ids[:, past:].clone()
    wrong[1, -1] = token
    with pytest.raises(ValueError, match=f"input_ids holds {token}, and the model has tokens 0 to {VOCABULARY - 1}"):
        engine(wrong, **{CACHE_NAME: cache})
    assert_same_logits(engine(ids[:, past:], **{CACHE_NAME: cache}).logits, untouched(ids).logits[:, past:])


@torch.no_grad()
def test_a_compiled_engine_gives_the_untouched_logits_and_the_report_says_what_was_compiled(device):
    engine, untouched = twins("llama", device)
    engine.compile(backend="eager", compile_kwargs={"fullgraph": True})
    assert_same_output(engine, untouched, {"use_cache": False})
    assert "torch.compile" in ds_ops.report(engine).reason
