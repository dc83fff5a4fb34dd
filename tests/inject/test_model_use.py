"""On both tiers, an injected model takes the inputs and the changes that the untouched one does."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM

import ds_ops
from tests.inject.both_tiers import assert_same_result, model_of, on_both_tiers, on_each, on_many_families, twins_of
from tests.models.twins import assert_ran_on_ds_ops, assert_same_logits, inject, left_padded, token_ids


def generate(model):
    return model.generate(**left_padded([3, 7], model.device), max_new_tokens=6)


@on_many_families
@torch.no_grad()
def test_a_right_padded_batch_gives_the_untouched_loss_and_logits(device, family):
    ids, mask = (each.flip(1) for each in left_padded([3, 15], device).values())

    def score(model):
        output = model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
        return output.loss, output.logits[mask.bool()]

    assert_same_result(*twins_of(family, device), score)


@on_both_tiers
@torch.no_grad()
def test_each_row_is_turned_by_its_own_position_ids_up_to_8000(device, family):
    positions = torch.tensor([[0, 1, 2, 5, 6, 9], [0, 1, 2, 7998, 7999, 8000]], device=device)
    inputs = left_padded([6, 6], device) | {"position_ids": positions}
    assert_same_result(*twins_of(family, device, max_position_embeddings=8192), lambda model: model(**inputs).logits)


@on_both_tiers
@torch.no_grad()
def test_packed_sequences_each_equal_the_sequence_alone(device, family):
    engine, untouched = twins_of(family, device)
    ids, lengths = token_ids(1, 20, device), [3, 1, 16]
    positions = torch.cat([torch.arange(length, device=device) for length in lengths])[None]
    alone = [untouched(piece).logits for piece in ids.split(lengths, 1)]
    assert_same_logits(engine(ids, position_ids=positions, use_cache=False).logits, torch.cat(alone, 1))


@on_both_tiers
@pytest.mark.parametrize("name", ["hidden_states", "attentions"])
@torch.no_grad()
def test_states_and_weights_are_the_untouched_ones_and_the_next_call_is_served(device, family, name):
    engine, untouched = twins_of(family, device, attn_implementation="eager")
    inputs = left_padded([3, 15], device)
    ours, theirs = on_each(engine, untouched, lambda model: model(**inputs, **{f"output_{name}": True})[name])
    assert len(ours) >= 2
    assert_same_logits(ours, theirs)
    unserved = ds_ops.report(engine).unserved
    assert generate(engine).tolist() == generate(untouched).tolist()
    assert ds_ops.report(engine).unserved == unserved


@pytest.mark.parametrize("family", ["llama", "jais2"])
@torch.no_grad()
def test_every_form_of_a_mask_gives_one_result(device, family):
    engine, untouched = twins_of(family, device)
    ids, mask = left_padded([3, 9], device).values()
    real = mask.bool()
    square = real[:, None, None] & torch.ones(9, 9, dtype=torch.bool, device=device).tril()
    added = [torch.where(square, 0.0, hidden) for hidden in (-torch.inf, torch.finfo(torch.float32).min)]
    expected = untouched(ids, attention_mask=mask).logits
    for form in (mask, mask.int(), mask.float(), real, square, *added):
        assert_same_logits(engine(ids, attention_mask=form).logits[real], expected[real])
    assert_same_logits(engine(ids[1:]).logits, expected[1:])


@on_many_families
@torch.no_grad()
def test_nan_in_padding_and_a_row_that_is_all_padding_spoil_no_token(device, family):
    engine, untouched = twins_of(family, device)
    ids, mask = left_padded([0, 3, 15], device).values()
    real, embeddings = mask.bool(), untouched.get_input_embeddings()(ids)
    expected = untouched(inputs_embeds=embeddings, attention_mask=mask).logits
    assert engine(inputs_embeds=embeddings, attention_mask=mask).logits.isfinite().all()
    embeddings[~real] = torch.nan
    assert_same_logits(engine(inputs_embeds=embeddings, attention_mask=mask).logits[real], expected[real])
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("family", ["llama", "jais2"])
def test_the_same_request_gives_the_same_bits_whatever_ran_between(device, family):
    engine, _ = twins_of(family, device)
    request = left_padded([3, 15], device) | {"output_logits": True, "return_dict_in_generate": True}
    first = engine.generate(**request, max_new_tokens=6).logits
    generate(engine)
    assert torch.equal(torch.stack(engine.generate(**request, max_new_tokens=6).logits), torch.stack(first))


def load_other_weights(model):
    model.load_state_dict({name: weight.flip(0) for name, weight in model.state_dict().items()})


def add_tokens(model):
    size = model.config.vocab_size
    model.resize_token_embeddings(size + 30, mean_resizing=False)
    model.get_output_embeddings().weight.data[size:].normal_()


def train_one_step(model):
    ids = token_ids(2, 6, model.device)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()


@on_both_tiers
@pytest.mark.parametrize("change", [load_other_weights, add_tokens, train_one_step])
def test_generate_follows_a_change_made_since_its_last_call(device, family, change):
    engine, untouched = twins_of(family, device)
    before = generate(engine).tolist()
    on_each(engine.module, untouched, change)
    unserved = ds_ops.report(engine).unserved
    assert generate(engine).tolist() == generate(untouched).tolist() != before
    assert ds_ops.report(engine).unserved == unserved


@on_both_tiers
def test_an_engine_that_has_generated_saves_a_model_that_reloads_and_is_injected_again(device, family, tmp_path):
    engine, untouched = twins_of(family, device)
    generate(engine)
    engine.save_pretrained(tmp_path)
    assert "ds_ops" not in (tmp_path / "config.json").read_text()
    reloaded = inject(AutoModelForCausalLM.from_pretrained(tmp_path), device)
    assert_same_result(reloaded, untouched, generate)


@on_both_tiers
def test_a_second_injection_leaves_both_engines_generating_the_untouched_tokens(device, family):
    model = model_of(family)
    untouched, first = copy.deepcopy(model).to(device), inject(model, device)
    generate(first)
    for engine in (inject(model, device), first, inject(first, device)):
        assert_same_result(engine, untouched, generate)
