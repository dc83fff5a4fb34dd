"""EAGLE-3 checkpoints load as they are published, and compute what their description says."""

import copy
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ds_ops
from ds_ops.cache.store import FixedStore
from ds_ops.inject.drafters import DrafterReader
from ds_ops.inject.named_model import check_drafter
from ds_ops.inject.tiers import fused_forward
from ds_ops.models.batch import LAST_TOKEN, Batch, Taps
from tests.loading.eagle_checkpoints import LAYOUTS, eagle_for, tapped_states, write_eagle
from tests.models.twins import inject, random_model, token_ids, with_weights_in

VARIANTS = {
    "plain": {},
    "all tokens": {"draft_vocabulary": None},
    "own embedding": {"own_embedding": True},
    "the target's head": {"own_head": False, "draft_vocabulary": None},
    "rows of the target's head": {"own_head": False},
    "narrower": {"width": 64, "own_embedding": True},
    "biases": {"biases": True},
    "qwen3": {"head_norms": True},
    "window": {"window": 5},
    "rope": {"theta": 500.0, "slowdown": 4.0},
    "partial rope": {"rotated": 0.5},
    "norm_before_residual": {"norm_before_residual": True},
    "norm_before_fc": {"norm_before_fc": True},
    "fc_norm and norm_output": {"fc_norm": True, "norm_output": True},
    "two taps": {"taps": (2, 1)},
    "two layers": {"layers": 2},
}


class Pair:
    """A drafter as ds_ops reads it, with its target."""

    def __init__(self, drafter, model, device, dtype=torch.float32, weights=None, **settings):
        engine = inject(copy.deepcopy(model), device, dtype, **settings)
        if weights:
            ds_ops.quantize(engine, weights=weights)
        self.model = engine.module
        self.target = fused_forward(self.model).runner().decoder
        self.reader = DrafterReader()
        self.drafter = self.read(drafter)

    def read(self, drafter):
        return self.reader.read(drafter, self.model, self.target)

    def tapped(self, ids):
        eagle = self.drafter.eagle
        states = torch.empty(*ids.shape, eagle.merger.inputs, dtype=eagle.dtype, device=eagle.device)
        batch = batch_of(self.target, ids, 0, taps=Taps(eagle.taps, states), logit_rows=LAST_TOKEN)
        assert self.target(batch, store_for(self.target, len(ids))).shape[1] == 1
        return states

    def logits(self, ids, known):
        """Those of each entry from the last one with a state of the target's, which reads `known` tokens."""
        eagle, store = self.drafter.eagle, store_for(self.drafter.decoder, len(ids))
        states, logits = eagle.merge(self.tapped(ids[:, :known])), []
        eagle.remember(batch_of(eagle, ids[:, 1 : known - 1], 0, states=states[:, : known - 2]), store)
        states, start = states[:, known - 2 :], known - 2
        while (end := start + states.shape[1]) < ids.shape[1]:
            before = states.clone()
            rows = LAST_TOKEN if end % 2 else torch.tensor([end - start - 1], device=ids.device)
            following = eagle(
                batch_of(eagle, ids[:, start + 1 : end + 1], start, states=states, logit_rows=rows), store
            )
            assert torch.equal(states, before)
            logits.append(self.drafter.logits(following))
            states, start = following, end
        return torch.cat(logits, 1).cpu()


def store_for(decoder, sequences):
    return FixedStore([decoder.keeps.allocate(layer, sequences, 64) for layer in range(len(decoder.layers))])


def batch_of(decoder, ids, start, **fields):
    positions = torch.arange(start, start + ids.shape[1], device=ids.device)[None]
    return Batch(ids, positions, start, decoder.rotations(positions), **fields)


def expected_logits(eagle, ids, tapped):
    """As `Pair.logits`, in the dtype of the drafter's weights."""
    ids, states, logits = ids.cpu(), eagle.merge(tapped.to(eagle.weights["fc.weight"].dtype)), []
    for end in range(tapped.shape[1], ids.shape[1]):
        following, scores = eagle(states, ids[:, 1 : end + 1])
        states = torch.cat([states, following[:, -1:]], 1)
        logits.append(scores[:, -1:])
    return torch.cat(logits, 1)


def assert_computes(pair, eagle, model):
    ids = token_ids(2, 16, pair.target.device)
    expected = expected_logits(eagle.to(torch.float64), ids, tapped_states(model, ids[:, :12], eagle.taps))
    torch.testing.assert_close(pair.logits(ids, 12).double(), expected, rtol=2e-4, atol=2e-4)


@pytest.fixture(scope="module")
def model():
    return random_model("llama")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_computes_what_its_description_says(device, model, tmp_path, layout, variant):
    eagle = eagle_for(model, **VARIANTS[variant])
    pair = Pair(eagle.save(tmp_path, layout), model, device)
    assert_computes(pair, eagle, model)
    vocabulary = pair.drafter.vocabulary
    if eagle.draft_vocabulary is None:
        assert vocabulary is None
    else:
        assert (vocabulary.dtype, vocabulary.device) == (torch.int32, device)
        assert vocabulary.tolist() == eagle.tokens.tolist()


def edit_config(folder, **changes):
    """None removes a field."""
    file = Path(folder, "config.json")
    stored = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in stored.items() if value is not None}))


def edit_weights(folder, changes):
    """Of the `speculators` layout. None removes a tensor."""
    file = Path(folder, "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in (load_file(file) | changes).items() if tensor is not None}
    file.unlink()
    save_file(tensors, file)


@pytest.mark.parametrize("family", ["gemma2", "qwen3", "gpt2", "gpt_neox"])
def test_the_states_and_the_bare_table_of_other_families_are_read(device, tmp_path, family):
    model = random_model(family)
    eagle = eagle_for(model)
    assert_computes(Pair(eagle.save(tmp_path), model, device), eagle, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "variant", ["plain", "biases", "norm_before_residual", "norm_before_fc", "fc_norm and norm_output"]
)
def test_half_precision_is_about_as_exact_as_pytorchs(device, model, tmp_path, dtype, variant):
    eagle, ids = eagle_for(model, **VARIANTS[variant]).to(dtype), token_ids(2, 20, device)
    pair = Pair(eagle.save(tmp_path), with_weights_in(dtype, model), device, dtype)
    tapped = pair.tapped(ids[:, :12]).cpu()
    exact = expected_logits(eagle.to(torch.float64), ids, tapped)
    ours, theirs = ((each - exact).abs().mean() for each in (pair.logits(ids, 12), expected_logits(eagle, ids, tapped)))
    assert ours < 1.5 * theirs


@pytest.mark.parametrize("variant", ["plain", "the target's head", "rows of the target's head"])
def test_a_quantised_target_gives_its_states_and_keeps_the_drafter_plain(device, model, tmp_path, variant):
    eagle, ids = eagle_for(model, **VARIANTS[variant]), token_ids(2, 16, device)
    pair = Pair(eagle.save(tmp_path), model, device, torch.float16, weights="int8")
    expected = expected_logits(eagle, ids, tapped_states(model, ids[:, :12], eagle.taps))
    assert pair.target.layers[0].mlp.input.projection.is_quantized
    assert (pair.logits(ids, 12) - expected).abs().mean() < 0.05 * expected.abs().mean()


@pytest.mark.parametrize(
    ("changes", "taps"),
    [
        ({"eagle_config": None}, (2, 4, 5)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": []}}, (2, 4, 5)),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 7]}}, (1, 4, 8)),
        ({"eagle_config": None, "spec_config": {"algorithm": "eagle3", "target_layer_ids": [0, 3, 6]}}, (1, 4, 7)),
        ({"eagle_config": None, "eagle_aux_hidden_state_layer_ids": [0, 3, 7]}, (0, 3, 7)),
    ],
    ids=str,
)
def test_each_way_to_name_the_tapped_layers_is_read(device, tmp_path, changes, taps):
    model = random_model("llama", num_hidden_layers=8)
    folder = write_eagle(tmp_path, model)
    edit_config(folder, **changes)
    assert Pair(folder, model, device).drafter.eagle.taps == taps


def test_the_first_published_config_needs_no_rope_theta_or_head_dim(device, tmp_path):
    model = random_model("llama", hidden_size=256, num_hidden_layers=8)
    eagle = eagle_for(model)
    folder = eagle.save(tmp_path)
    absent = ("rope_theta", "head_dim", "eagle_config", "attention_bias", "sliding_window", "use_sliding_window")
    edit_config(folder, **dict.fromkeys(absent))
    assert_computes(Pair(folder, model, device), eagle, model)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}, "rope_theta": 500},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}, "rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 4.0, "mrope_section": [8, 12, 12]}},
        {"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 4.0}}, "rope_scaling": None},
    ],
    ids=str,
)
def test_each_spelling_of_a_rope_is_read(device, model, tmp_path, rope):
    eagle = eagle_for(model, **VARIANTS["rope"])
    edit_config(eagle.save(tmp_path), **rope)
    assert_computes(Pair(tmp_path, model, device), eagle, model)


@pytest.mark.parametrize("form", ["CRLF", "shards", "prefixed", "no d2t", "no t2d", "unsorted", "left to the target"])
def test_each_form_of_the_files_gives_the_same_drafter(device, model, tmp_path, form):
    eagle = eagle_for(model)
    eagle.save(tmp_path, "speculators")
    config, tensors = (
        tmp_path / "config.json",
        {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()},
    )
    if form == "CRLF":
        config.write_bytes(config.read_bytes().replace(b"\n", b"\r\n"))
    elif form == "shards":
        (tmp_path / "model.safetensors").unlink()
        places = {key: f"part-{number % 2}.safetensors" for number, key in enumerate(tensors)}
        for part in set(places.values()):
            save_file({key: tensors[key] for key in tensors if places[key] == part}, tmp_path / part)
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    elif form == "prefixed":
        edit_weights(tmp_path, dict.fromkeys(tensors) | {f"model.{key}": each for key, each in tensors.items()})
    elif form == "unsorted":
        offsets = eagle.tokens.flip(0) - torch.arange(len(eagle.tokens))
        edit_weights(tmp_path, {"d2t": offsets, "lm_head.weight": tensors["lm_head.weight"].flip(0)})
    elif form == "left to the target":
        unset = torch.full((97, 96), torch.nan)
        edit_weights(tmp_path, {"embed_tokens.weight": unset, "verifier_norm.weight": torch.ones(96)})
    else:
        edit_weights(tmp_path, {form.removeprefix("no "): None})
    pair = Pair(tmp_path, model, device)
    assert_computes(pair, eagle, model)
    assert pair.drafter.vocabulary.tolist() == eagle.tokens.tolist()


def test_a_copy_of_the_targets_embedding_takes_no_memory(device, model, tmp_path):
    pair = Pair(replace(eagle_for(model), own_embedding=True).save(tmp_path), model, device)
    assert pair.drafter.decoder.embedding.table is pair.target.embedding.table


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("made_for", "settings", "message"),
    [
        ({"vocab_size": 120}, {}, "a vocabulary of 120 tokens, and this one has a vocabulary of 97 tokens"),
        ({"hidden_size": 64}, {}, "a hidden size of 64, and this one has a hidden size of 96"),
        ({"hidden_size": 64}, {"width": 96, "own_embedding": True}, "size of 64, and this one has a hidden size of 96"),
        ({"num_hidden_layers": 8}, {}, "at least 5 layers, and this one has 2 layers"),
    ],
    ids=["vocabulary", "width", "target_hidden_size", "layers"],
)
def test_a_drafter_for_another_target_is_refused_with_both_values(model, tmp_path, layout, made_for, settings, message):
    folder = write_eagle(tmp_path, random_model("llama", **made_for), layout, **settings)
    with pytest.raises(ValueError, match=message):
        Pair(folder, model, torch.device("cpu"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"speculators_model_type": "eagle"}, "a drafter for EAGLE-1 or EAGLE-2"),
        ({"speculators_model_type": "dflash"}, "a drafter for DFlash"),
        ({"speculators_model_type": "mtp"}, "a drafter for 'mtp'"),
        ({"architectures": ["DFlashDraftModel"], "draft_vocab_size": None, "eagle_config": None}, "for DFlash"),
        ({"architectures": ["PEagleDraftModel"]}, "a drafter for P-EAGLE"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "with use_aux_hidden_state = false"),
        ({"quantization_config": {"quant_method": "fp8"}}, "with quantised weights"),
        ({"model_type": "deepseek_v3"}, "with layers of type 'deepseek_v3'"),
        ({"hidden_size": None}, "lacks hidden_size: make that a whole number"),
        ({"num_key_value_heads": 3}, "num_key_value_heads = 3: make that a divisor"),
        ({"norm_output": "no"}, "norm_output = 'no': make that of type bool"),
        ({"hidden_act": "wish"}, "hidden_act = 'wish'"),
        ({"layer_types": ["linear_attention"]}, "layer_types = ['linear_attention']"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, -1]}, "a list of the target's layers, counted from 0"),
    ],
    ids=lambda value: "" if isinstance(value, str) else str(value),
)
def test_a_config_that_cannot_be_computed_is_refused_before_any_weight_is_read(model, tmp_path, changes, message):
    edit_config(write_eagle(tmp_path, model), **changes)
    (tmp_path / "pytorch_model.bin").unlink()
    with pytest.raises(ValueError, match=re.escape(message)):
        check_drafter(str(tmp_path))


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ({}, {"norm.weight": None}, "lacks norm.weight"),
        ({}, {"mask_hidden": torch.ones(1, 288)}, "holds mask_hidden"),
        ({}, {"input_norm.weight": torch.ones(288)}, "holds input_norm.weight"),
        ({"fc_norm": True}, {}, "lacks fc_norm.0.weight"),
        ({}, {"norm.weight": torch.ones(5)}, "is [5], and its config.json makes that [96]"),
        ({"draft_vocab_size": 70}, {}, "is [80], and its config.json makes that [70]"),
        ({}, {"d2t": None, "t2d": None}, "lacks d2t"),
        ({}, {"d2t": torch.full((80,), 18)}, "leads outside the 97 tokens"),
        ({}, {"d2t": -(torch.arange(80) % 2)}, "leads to a token twice"),
        ({}, {"d2t": torch.zeros(80, dtype=torch.long)}, "disagrees with its t2d"),
        ({}, {"d2t": torch.zeros(80, dtype=torch.bfloat16)}, "rounds offsets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_do_not_match_the_config_are_refused_by_name(model, tmp_path, config, weights, message):
    edit_config(write_eagle(tmp_path, model, "speculators"), **config)
    edit_weights(tmp_path, weights)
    with pytest.raises(ValueError, match=re.escape(message)):
        Pair(tmp_path, model, torch.device("cpu"))


def test_an_unknown_rope_is_refused_by_name(model, tmp_path):
    edit_config(write_eagle(tmp_path, model), rope_scaling={"rope_type": "spiral"})
    with pytest.raises(ValueError, match=r"cannot compute the rope of .*spiral"):
        Pair(tmp_path, model, torch.device("cpu"))


def test_an_eagle_1_drafter_that_calls_itself_a_llama_is_refused_by_name(model, tmp_path):
    first = random_model("llama", num_hidden_layers=1)
    first.config.save_pretrained(tmp_path)
    torch.save(first.model.state_dict() | {"fc.weight": torch.ones(96, 192)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="a drafter for EAGLE-1 or EAGLE-2"):
        Pair(tmp_path, model, torch.device("cpu"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kept", [0, 20, 0.5, -1])
def test_a_file_that_is_cut_short_is_named(model, tmp_path, layout, kept):
    write_eagle(tmp_path, model, layout)
    [file] = tmp_path.glob("*model*")
    whole = file.read_bytes()
    file.write_bytes(whole[: len(whole) // 2 if kept == 0.5 else kept])
    with pytest.raises(ValueError, match=re.escape(f"{file} is cut short or damaged")):
        Pair(tmp_path, model, torch.device("cpu"))


def test_a_pickle_of_more_than_tensors_is_not_run(model, tmp_path):
    write_eagle(tmp_path, model)
    torch.save({"fc.weight": Path("not a tensor")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="is no file of weights alone"):
        Pair(tmp_path, model, torch.device("cpu"))


def test_missing_weights_and_a_config_with_a_bom_are_named(model, tmp_path):
    write_eagle(tmp_path, model)
    (tmp_path / "pytorch_model.bin").unlink()
    with pytest.raises(ValueError, match=r"has neither model\.safetensors nor pytorch_model\.bin"):
        Pair(tmp_path, model, torch.device("cpu"))
    config = tmp_path / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes())
    with pytest.raises(ValueError, match="in UTF-8 without a BOM"):
        Pair(tmp_path, model, torch.device("cpu"))


def test_a_taught_drafter_is_mostly_right_and_needs_both_its_states_and_its_attention(model):
    prompts = token_ids(2, 8, "cpu")
    eagle = eagle_for(model, taught=prompts, new_tokens=24)
    ids = model.generate(prompts, max_new_tokens=24, do_sample=False)
    states = eagle.merge(tapped_states(model, ids[:, :-2], eagle.taps))

    def right(states, sees=None):
        return (eagle.tokens[eagle(states, ids[:, 1:-1], sees=sees)[1].argmax(-1)] == ids[:, 2:])[:, 7:].float().mean()

    assert right(states) > 0.6
    assert right(states.roll(1, 1)) < 0.2
    assert right(states, torch.eye(states.shape[1], dtype=torch.bool)) < 0.3
    sequence = ids[0].tolist()
    assert any(eagle.drafts(model, sequence[:end], 3) == sequence[end : end + 3] for end in range(9, 20))
