"""`checkpoint=` gives the model the saved weights, or says why not and leaves it as it was."""

import argparse
import copy
import json

import deepspeed
import pytest
import torch
from deepspeed.inference.config import DeepSpeedInferenceConfig
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from ds_ops.loading.checkpoint.reader import read_weights
from ds_ops.loading.quantized.layers import Placement
from tests.models.twins import VOCABULARY, assert_ran_on_ds_ops, assert_same_logits, inject, random_model, token_ids

CPU = torch.device("cpu")
NORM = "model.norm.weight"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def trained():
    return random_model("llama")


def on_meta(model, **changes):
    config = copy.deepcopy(model.config)
    config.update(changes)
    with torch.device("meta"):
        return type(model)(config)


def load(model, checkpoint, **settings):
    settings = {"dtype": torch.float32, "keep_module_on_host": True} | settings
    on_host = Placement(torch.device("cpu"), torch.device("cpu"))
    read_weights(model, DeepSpeedInferenceConfig(checkpoint=checkpoint, **settings), None, on_host)()
    return model


def tensors(model):
    return dict([*model.named_parameters(), *model.named_buffers()])  # a tied weight has one entry


def assert_same_tensors(model, trained):
    torch.testing.assert_close(tensors(model), tensors(trained), rtol=0, atol=0)


def assert_refused(model, checkpoint, message):
    before, values = tensors(model), copy.deepcopy(tensors(model))
    with pytest.raises(ValueError, match=message):
        inject(model, CPU, torch.bfloat16, checkpoint=checkpoint)
    assert all(tensor is before[name] for name, tensor in tensors(model).items())
    torch.testing.assert_close(tensors(model), values, rtol=0, atol=0)


def save(content, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({name: tensor.clone() for name, tensor in content.items()}, path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(content), **options)
    else:
        torch.save(content, path, **options)
    return str(path)


def shards(model, folder, suffixes=(".bin", ".pt", ".safetensors")):
    """Saves the weights in several files, and returns DeepSpeed's description of them."""
    entries, names = list(model.state_dict().items()), [f"part{suffix}" for suffix in suffixes]
    for index, name in enumerate(names):
        save(dict(entries[index :: len(names)]), folder / name)
    return {"type": "ds_model", "version": 1.0, "checkpoints": names}


def pretrained(model, folder, **options):
    model.save_pretrained(folder, **options)
    return str(folder)


def training_folder(model, folder, files=("mp_rank_00_model_states.pt",), **client_state):
    state = {"module": model.state_dict(), "optimizer": None, "sparse_tensor_module_names": set(), "global_steps": 7}
    for file in files:
        save(state | client_state, folder / "global_step7" / file)
    (folder / "latest").write_text("global_step7\n")
    return str(folder)


def prefixed(model, prefix):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


FORMS = {
    "files in the working directory": lambda model, folder: shards(model, folder.parent),
    "base_dir in the description": lambda model, folder: shards(model, folder) | {"base_dir": folder},
    "JSON beside its files": lambda model, folder: save(shards(model, folder), folder / "ds.json"),
    "JSON from Windows": lambda model, folder: save(shards(model, folder), folder / "ds.json", encoding="utf-16"),
    "Megatron's type": lambda model, folder: {
        "type": "Megatron",
        "checkpoints": [training_folder(model, folder) + "/global_step7/mp_rank_00_model_states.pt"],
        "parallelization": "tp",
    },
    "training folder": training_folder,
    "one step of a training folder": lambda model, folder: training_folder(model, folder) + "/global_step7",
    "save_pretrained": pretrained,
    "save_pretrained in shards": lambda model, folder: pretrained(model, folder, max_shard_size="200KB"),
    "safetensors": lambda model, folder: save(model.state_dict(), folder / "weights.safetensors"),
    "pickle": lambda model, folder: save(model.state_dict(), folder / "weights.pt"),
    "pickle of the old format": lambda model, folder: save(
        model.state_dict(), folder / "weights.bin", _use_new_zipfile_serialization=False
    ),
    "an engine's state dict": lambda model, folder: save(prefixed(model, "module."), folder / "weights.pt"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_checkpoint_fills_a_meta_model(trained, tmp_path, form):
    assert_same_tensors(load(on_meta(trained), FORMS[form](trained, tmp_path / "my weights")), trained)


def test_base_dir_locates_the_files_unless_the_description_has_its_own(trained, tmp_path):
    other, description = random_model("llama", seed=1), shards(trained, tmp_path / "trained")
    save(shards(other, tmp_path / "other"), tmp_path / "other" / "ds.json")
    assert_same_tensors(load(on_meta(trained), "other/ds.json", base_dir="trained"), trained)
    assert_same_tensors(load(on_meta(trained), "ds.json", base_dir="other"), other)
    assert_same_tensors(load(on_meta(trained), description | {"base_dir": "trained"}, base_dir="other"), trained)


def test_a_latest_file_from_windows_is_read_or_named(trained, tmp_path):
    folder = training_folder(trained, tmp_path)
    (tmp_path / "latest").write_bytes("global_step7\r\n\r\n".encode("utf-8-sig"))
    assert_same_tensors(load(on_meta(trained), folder), trained)
    for text, encoding, message in [
        ("global_step7", "utf-16", "latest is not UTF-8"),
        ("global_step7", "utf-16-le", "latest does not name one folder"),
        ("\n", "utf-8", "latest does not name one folder"),
    ]:
        (tmp_path / "latest").write_text(text, encoding)
        assert_refused(trained, folder, message)


def under_on_device(model):
    with deepspeed.OnDevice(dtype=torch.float16, device="meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(model.config))


STARTS = {
    "meta": on_meta,
    "OnDevice": under_on_device,
    "to_empty": lambda model: on_meta(model).to_empty(device="cpu"),
    "other weights in half precision": lambda model: random_model(model.config.model_type, seed=1).bfloat16(),
}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@torch.no_grad()
def test_an_engine_gives_the_saved_models_logits(device, tmp_path, family, start):
    trained, ids = random_model(family), token_ids(2, 7, device)
    engine = inject(STARTS[start](trained), device, checkpoint=pretrained(trained, tmp_path))
    assert_same_logits(engine(ids).logits, trained.to(device)(ids).logits)
    assert_ran_on_ds_ops(engine)


@torch.no_grad()
def test_a_model_that_is_injected_already_takes_new_weights(device, trained, tmp_path):
    first, ids = inject(random_model("llama", seed=1), device), token_ids(2, 7, device)
    first(ids)
    second = inject(first.module, device, checkpoint=pretrained(trained, tmp_path))
    for engine in (first, second):
        assert_same_logits(engine(ids).logits, trained.to(device)(ids).logits)
        assert_ran_on_ds_ops(engine)


# Computed buffers of each kind, tied weights, and keys that transformers renames or merges as it loads.
ARCHITECTURES = {
    "gemma3_text": {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gptj": {"rotary_dim": 8},
    "gpt_neox": {},
    "bloom": {},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}


def small_model(architecture):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 16, "max_position_embeddings": 32}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(architecture, **sizes, **counts, **ARCHITECTURES[architecture])
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("start", ["meta", "OnDevice"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_buffers_ties_and_converted_keys_come_out_as_they_were_saved(tmp_path, architecture, start):
    trained = small_model(architecture)
    assert_same_tensors(load(STARTS[start](trained), pretrained(trained, tmp_path)), trained)


def test_keys_load_with_or_without_the_base_models_prefix(tmp_path):
    trained = random_model("gpt2", tie_word_embeddings=True)
    assert_same_tensors(load(on_meta(trained), pretrained(trained.base_model, tmp_path / "bare")), trained)
    assert_same_tensors(load(on_meta(trained.base_model), pretrained(trained, tmp_path / "whole")), trained.base_model)


def test_the_masks_that_old_checkpoints_hold_are_passed_over(tmp_path):
    trained = small_model("gpt_neo")
    masks = {f"transformer.h.0.attn.attention.{name}": torch.ones(1) for name in ("bias", "masked_bias")}
    assert_same_tensors(load(on_meta(trained), save(trained.state_dict() | masks, tmp_path / "old.bin")), trained)


def test_weights_arrive_in_the_engines_dtype_and_frequencies_in_float32(trained, tmp_path):
    model = load(on_meta(trained), pretrained(trained, tmp_path), dtype=torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert torch.equal(model.model.rotary_emb.inv_freq, trained.model.rotary_emb.inv_freq)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_loaded_weights_do_not_change_with_their_file(trained, tmp_path, name):
    model = load(on_meta(trained), save(trained.state_dict(), tmp_path / name))
    (tmp_path / name).write_bytes(bytes((tmp_path / name).stat().st_size))
    assert_same_tensors(model, trained)


def test_loading_keeps_frozen_weights_frozen_and_draws_no_random_numbers(trained, tmp_path):
    model, state = on_meta(trained), torch.get_rng_state()
    model.lm_head.requires_grad_(False)
    load(model, pretrained(trained, tmp_path))
    assert [name for name, parameter in model.named_parameters() if not parameter.requires_grad] == ["lm_head.weight"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_meta_model_without_a_checkpoint_is_refused(trained):
    assert_refused(on_meta(trained), None, "lm_head.weight, .* on the meta device: pass checkpoint=")
    trained.model.rotary_emb.to("meta")
    assert_refused(trained, None, "inv_freq on the meta device")


@pytest.mark.parametrize("start", ["meta", "other weights in half precision"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({NORM: None}, f"lacks {NORM}: .* list all its files"),
        ({NORM: torch.ones(48)}, rf"has {NORM} as \[48\] for \[96\]: .* own class and config"),
        ({"score.weight": torch.ones(2)}, "has score.weight, which the model lacks"),
        ({NORM: torch.ones(96, device="meta")}, "does not hold a model's weights"),
    ],
    ids=["missing", "misshapen", "unexpected", "empty"],
)
def test_weights_that_do_not_fit_are_refused_by_name(trained, tmp_path, start, changes, message):
    weights = {name: tensor for name, tensor in (trained.state_dict() | changes).items() if tensor is not None}
    assert_refused(STARTS[start](trained), save(weights, tmp_path / "weights.pt"), message)


def test_a_missing_expert_is_refused(tmp_path):
    trained = small_model("mixtral")
    weights = load_file(pretrained(trained, tmp_path) + "/model.safetensors")
    del weights["model.layers.1.block_sparse_moe.experts.2.w1.weight"]
    with pytest.raises(ValueError, match="list all its files"):
        load(on_meta(trained), save(weights, tmp_path / "weights.pt"))


def test_two_weights_are_not_loaded_into_one_that_is_tied(trained, tmp_path):
    tied = on_meta(trained, tie_word_embeddings=True)
    assert_refused(tied, pretrained(trained, tmp_path), "ties lm_head.weight .* tie_word_embeddings=False")


def test_a_model_that_its_config_does_not_describe_is_refused(trained, tmp_path):
    model = on_meta(trained)
    model.lm_head = torch.nn.Linear(96, 5, bias=False)
    assert_refused(model, pretrained(trained, tmp_path), "differs from what its config describes, in lm_head.weight")


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ("absent.json", "there is no 'absent.json' .* correct the path or base_dir"),
        ("", "there is no ''"),
        (".", "has none of model.safetensors, .* name the file"),
        ({"type": "ds_model"}, 'has no "checkpoints"'),
        ({"checkpoints": []}, r'"checkpoints" is \[\]'),
        ({"checkpoints": ["absent.bin"]}, "there is no 'absent.bin'"),
        ({"checkpoints": ["a.bin"], "basedir": "."}, "unknown key 'basedir'"),
        ({"checkpoints": ["a.bin"], "base_dir": 3}, '"base_dir" is 3'),
        ({"checkpoints": ["a.pt", "b.pt"], "parallelization": "tp"}, "split over 2 ranks: .* whole model"),
        ({"checkpoints": ["a.pt", "b.pt"], "mp_size": 2}, "split over 2 ranks"),
        ({"checkpoints": {"tp": ["tp_00_00.pt"], "non_tp": ["non-tp.pt"]}}, "save_mp_checkpoint_path wrote it"),
    ],
    ids=str,
)
def test_a_checkpoint_that_leads_to_no_whole_model_is_refused(trained, checkpoint, message):
    assert_refused(trained, checkpoint, message)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("ds.json", '{"checkpoints": ["a.bin",]}', "ds.json is not valid JSON .*line 1"),
        ("ds.json", '["a.bin"]', 'has no "checkpoints"'),
        ("index.json", '{"weight_map": {}}', 'index.json has no "weight_map" that names a file'),
        ("index.json", '{"weight_map": {"a": null, "b": "b.bin"}}', 'index.json has no "weight_map" that names a file'),
        ("weights.bin", "version 1\noid sha256:0\n", "weights.bin cannot be read .* Git LFS pointer"),
        ("weights.pt", "", "weights.pt cannot be read"),
        ("weights.safetensors", "version 1\n", "weights.safetensors cannot be read"),
    ],
)
def test_a_damaged_file_is_named(trained, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    assert_refused(trained, name, message)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["mp_rank_00_model_states.pt", "mp_rank_01_model_states.pt"], "saved by 2 model-parallel ranks"),
        (["zero_pp_rank_0_mp_rank_00_model_states.pt"], "ZeRO-3 .* zero_to_fp32.py"),
    ],
)
def test_a_training_folder_in_parts_is_refused(trained, tmp_path, files, message):
    assert_refused(trained, training_folder(trained, tmp_path, files), message)


def test_files_that_disagree_on_a_weight_are_refused(trained, tmp_path):
    files = [save(random_model("llama", seed).state_dict(), tmp_path / f"{seed}.pt") for seed in (0, 1)]
    assert_refused(trained, {"checkpoints": files}, "0.pt and .*1.pt hold different values .* tensor-parallel")


def test_other_objects_in_a_pickle_are_built_only_once_they_are_allowed(trained, tmp_path):
    folder = training_folder(trained, tmp_path, args=argparse.Namespace(rate=0.1))
    assert_refused(on_meta(trained), folder, "holds argparse.Namespace .*add_safe_globals")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert_same_tensors(load(on_meta(trained), folder), trained)
