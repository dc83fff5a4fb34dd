"""What may be passed as a drafter, and how often it is read."""

import copy
import gc
import shutil
import weakref

import pytest
import torch

import ds_ops
from ds_ops.inject.drafters import DrafterReader
from ds_ops.inject.tiers import fused_forward
from tests.inject.both_tiers import model_of
from tests.loading.eagle_checkpoints import write_eagle
from tests.models.twins import VOCABULARY, inject, left_padded, random_model, token_ids

KINDS = {"eagle": "EAGLE-3", "glide": "GLIDE", "small-head": "GLIDE", "small": "Llama"}
SMALL_HEAD = torch.arange(3, VOCABULARY, 2)


def glide_for(heads=4, kv_heads=2, tokens=None):
    torch.manual_seed(3)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 1, "vocab_size": VOCABULARY}
    target = {"large_num_attention_heads": heads, "large_num_key_value_heads": kv_heads, "large_head_dim": 64}
    rows = None if tokens is None else len(tokens)
    config = ds_ops.GlideLlamaConfig(
        num_hidden_layers=2, initializer_range=0.2, draft_vocab_size=rows, **sizes | target
    )
    drafter = ds_ops.GlideLlamaForCausalLM(config).eval()
    if tokens is not None:
        drafter.draft_vocabulary.copy_(tokens)
    return drafter


def reading(engine):
    reader = DrafterReader()
    return lambda drafter: reader.read(drafter, engine.module, fused_forward(engine.module).runner().decoder)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("my drafters")
    write_eagle(root / "eagle", random_model("llama"))
    glide_for().save_pretrained(root / "glide")
    glide_for(tokens=SMALL_HEAD).save_pretrained(root / "small-head")
    random_model("llama", seed=1, num_hidden_layers=1).save_pretrained(root / "small")
    return root


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_is_loaded_once_in_the_targets_dtype(device, folders, tmp_path, kind):
    read, folder = reading(inject(random_model("llama"), device, torch.bfloat16)), tmp_path / kind
    drafter = read(shutil.copytree(folders / kind, folder))
    assert (drafter.decoder.name, drafter.decoder.dtype, drafter.decoder.device) == (
        KINDS[kind],
        torch.bfloat16,
        device,
    )
    shutil.rmtree(folder)
    assert read(str(folder)) is drafter and read(folder) is drafter


@pytest.mark.parametrize("kind", KINDS)
def test_a_named_drafter_changes_no_token_and_its_loading_no_seed(device, folders, kind):
    model, inputs = random_model("llama"), left_padded([9, 4], device)
    engine, drafting = (
        inject(copy.deepcopy(model), device),
        {"assistant_model": folders / kind, "num_assistant_tokens": 2},
    )
    samples = []
    for _ in range(2):
        torch.manual_seed(0)
        samples.append(engine.generate(**inputs, **drafting, max_new_tokens=8, do_sample=True))
    assert torch.equal(*samples)
    expected = model.to(device).generate(**inputs, max_new_tokens=8)
    assert torch.equal(engine.generate(**inputs, **drafting, max_new_tokens=8), expected)
    assert f"{KINDS[kind]} drafter" in ds_ops.report(engine).loop


def test_a_named_drafter_follows_a_target_that_has_changed(device, folders):
    engine = inject(random_model("llama"), device)
    read = reading(engine)
    first = weakref.ref(read(folders / "eagle").decoder)
    assert first().dtype is torch.float32
    engine.module.half()
    gc.collect()
    assert first() is None
    assert read(folders / "eagle").decoder.dtype is torch.float16


def test_a_quantised_folder_is_a_drafter(device, tmp_path):
    small = inject(random_model("llama", seed=1), device, torch.float16)
    ds_ops.quantize(small, weights="int8")
    small.module.save_pretrained(tmp_path)
    drafter = reading(inject(random_model("llama"), device, torch.float16))(tmp_path)
    assert drafter.decoder.layers[0].mlp.input.projection.is_quantized and drafter.decoder.device == device


def test_a_small_head_brings_its_tokens_and_a_write_to_them_is_checked(device):
    read, given = reading(inject(random_model("llama"), device)), glide_for(tokens=SMALL_HEAD).to(device)
    drafter = read(given)
    assert (drafter.vocabulary.dtype, drafter.vocabulary.device) == (torch.int32, device)
    assert drafter.vocabulary.tolist() == SMALL_HEAD.tolist()
    assert read(given).identity() == drafter.identity()
    given.draft_vocabulary[0] = 1
    assert read(given).vocabulary[0] == 1
    given.draft_vocabulary[-1] = VOCABULARY
    with pytest.raises(ValueError, match="rising int64 ids below 97"):
        read(given)


@pytest.mark.parametrize("kind", ["eagle", "small"])
@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [("llama", {"num_beams": 2}, "the mode is beam search"), ("jais2", {}, "the model is not on the fused tier")],
)
def test_a_name_is_refused_where_transformers_loop_runs(device, folders, kind, family, options, reason):
    engine = inject(model_of(family), device)
    with pytest.raises(ValueError, match=f"given by name needs ds_ops' loop, which cannot run because {reason}"):
        engine.generate(token_ids(1, 4, device), assistant_model=str(folders / kind), max_new_tokens=2, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": 98}, "97 tokens, .* 98 tokens"),
        ({"num_attention_heads": 8}, "4 attention heads, .* 8 attention heads"),
        ({"num_key_value_heads": 1}, "2 KV heads, .* 1 KV heads"),
        ({"head_dim": 128}, "head size of 64, .* head size of 128"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_with_both_values(change, message):
    cpu, drafter = torch.device("cpu"), glide_for()
    reading(inject(random_model("llama"), cpu))(drafter)
    with pytest.raises(ValueError, match=message):
        reading(inject(random_model("llama", **change), cpu))(drafter)


@pytest.mark.parametrize(("given", "message"), [(5, "the drafter is of type int"), ("./absent", "is no folder")])
def test_what_is_no_drafter_is_refused(device, given, message):
    with pytest.raises(ValueError, match=message):
        reading(inject(random_model("llama"), device))(given)
