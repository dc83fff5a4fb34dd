"""Requests that pick their adapters, each against PEFT's model with that adapter alone."""

import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import ds_ops
from ds_ops import Batcher, Sampling
from ds_ops.ops.kernels import launches
from tests.batching.drafters import akin, assert_some_are_accepted
from tests.batching.oracle import alone, assert_greedy, logits_of, random_prompt
from tests.loading.quantized.checkpoints import with_weights_of
from tests.models import vision_language
from tests.models.adapters import fused_targets, lora, saved, saved_kinds, with_adapter, with_all
from tests.models.twins import ONE_OF_EACH_MIXER, inject, random_model, twins, with_weights_in

pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|deleted)")
PROMPT = random_prompt(37)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return saved_kinds(random_model("llama"), tmp_path_factory.mktemp("adapters"))


def models_for(untouched, folders):
    return {None: untouched} | {name: with_adapter(untouched, folder) for name, folder in folders.items()}


def assert_each_gets_its_own(batcher, models, lengths=(37, 3), most=8):
    asked = [(name, random_prompt(length)) for length in lengths for name in models]
    settings = [Sampling(max_new_tokens=most, adapter=name, logprobs=0) for name, _ in asked]
    results = batcher.generate([prompt for _, prompt in asked], settings)
    for (name, prompt), result in zip(asked, results, strict=True):
        assert_greedy(models[name], prompt, result.tokens)
        expected = logits_of(models[name], prompt + result.tokens).log_softmax(1)[len(prompt) - 1 : -1]
        assert result.logprobs == pytest.approx(expected[range(most), result.tokens].tolist(), abs=2e-4)
    assert len({tuple(each.tokens) for each in results[: len(models)]}) == len(set(models.values()))


def test_one_graph_serves_any_mix_also_when_requests_are_set_back(device, folders, replays):
    engine, untouched = twins("llama", device)
    with Batcher(engine, cache_tokens=160, step_tokens=16, adapters=folders) as batcher:
        assert_each_gets_its_own(batcher, models_for(untouched, folders), (14, 3, 30), 24)
        assert batcher._loop.scheduler.preemptions and any(shape.picks_adapters for shape in replays)
        replays.clear()
        assert batcher.generate([PROMPT], Sampling(max_new_tokens=5))[0].tokens == alone(untouched, PROMPT, 5)
        assert replays and not any(shape.picks_adapters for shape in replays)
    assert engine.module.state_dict().keys() == untouched.state_dict().keys()


@pytest.mark.parametrize(
    "family", ["gpt2", "phi3", "gpt_neox", "gemma2", "granite", "glm4_moe", "qwen3_next", *ONE_OF_EACH_MIXER]
)
def test_joined_and_transposed_matrices_and_other_layers_take_a_folder(device, tmp_path, family):
    engine, untouched = twins(family, device)
    folders = {"own": saved(untouched, tmp_path, target_modules=fused_targets(family))}
    with Batcher(engine, cache_tokens=256, adapters=folders) as batcher:
        assert_each_gets_its_own(batcher, models_for(untouched, folders))


def test_a_vision_language_model_takes_the_part_of_its_language_model(device, tmp_path):
    engine, untouched = vision_language.twins("llava", device)
    folder, prompt = saved(untouched, tmp_path), [5, 6, 7, 8]
    with Batcher(engine, cache_tokens=64, adapters={"own": folder}) as batcher:
        [result] = batcher.generate([prompt], Sampling(max_new_tokens=6, adapter="own"))
    assert result.tokens == alone(with_adapter(untouched, folder), prompt, 6) != alone(untouched, prompt, 6)


def test_a_prefix_is_shared_only_within_an_adapter(device, folders):
    engine, untouched = twins("llama", device)
    models = models_for(untouched, folders)
    with Batcher(engine, cache_tokens=512, adapters=folders) as batcher:
        for cached in (0, 32):
            for name, model in models.items():
                result = batcher.submit(PROMPT, Sampling(max_new_tokens=4, adapter=name)).result(600)
                assert (result.cached_tokens, result.tokens) == (cached, alone(model, PROMPT, 4))


def test_prompt_logprobs_are_the_adapters(device, folders):
    engine, untouched = twins("llama", device)
    with Batcher(engine, cache_tokens=256, step_tokens=16, adapters=folders) as batcher:
        settings = [Sampling(max_new_tokens=1, prompt_logprobs=0, adapter=name) for name in folders]
        for folder, result in zip(folders.values(), batcher.generate([PROMPT] * 3, settings), strict=True):
            expected = logits_of(with_adapter(untouched, folder), PROMPT).log_softmax(1)[range(36), PROMPT[1:]]
            assert result.prompt_logprobs[-36:] == pytest.approx(expected.tolist(), abs=2e-4)


def test_drafts_are_checked_with_each_requests_adapter(device, folders, replays):
    engine, untouched = twins("llama", device)
    with Batcher(engine, cache_tokens=512, adapters=folders, drafter=akin(untouched), num_assistant_tokens=3) as own:
        assert_each_gets_its_own(own, models_for(untouched, folders), most=16)
        assert_some_are_accepted(own, 0)


def test_folders_run_on_quantised_weights(device, folders):
    engine, untouched = twins("llama", device)
    ds_ops.quantize(engine, weights="int4")
    with Batcher(engine, cache_tokens=512, adapters=folders) as batcher:
        assert_each_gets_its_own(batcher, models_for(with_weights_of(engine, untouched), folders))


def test_half_precision_runs_the_kernel_and_is_as_exact_as_peft(device, folders):
    model, before = with_weights_in(torch.bfloat16, random_model("llama")).to(device), launches["adapt"]
    with Batcher(inject(copy.deepcopy(model), device, torch.bfloat16), cache_tokens=256, adapters=folders) as batcher:
        results = batcher.generate([PROMPT] * 3, [Sampling(max_new_tokens=30, logprobs=0, adapter=x) for x in folders])
    assert (launches["adapt"] > before) == (device.type == "cuda")
    errors = []
    for folder, result in zip(folders.values(), results, strict=True):
        both = (with_weights_in(dtype, with_adapter(model, folder)) for dtype in (torch.float64, torch.bfloat16))
        exact, theirs = (
            logits_of(x, PROMPT + result.tokens).log_softmax(1)[range(36, 66), result.tokens] for x in both
        )
        errors.append(torch.stack([torch.tensor(result.logprobs) - exact, theirs - exact]).abs())
    ours, theirs = torch.cat(errors, 1)
    assert ours.max() <= 2 * theirs.max() and ours.mean() <= 1.5 * theirs.mean()


def test_the_models_own_adapters_have_their_names_and_the_active_one_is_the_default(device, folders):
    engine, untouched = twins("llama", device)
    models = models_for(untouched, folders) | {"__base__": untouched}
    ours = with_all(engine, {name: folders[name] for name in ("all", "patterns")})
    ours.add_adapter("dora", lora(use_dora=True, target_modules=["q_proj"]))
    with Batcher(ours, cache_tokens=1024, adapters={"last": folders["last"]}) as batcher:
        for active in ("all", "patterns"):
            ours.set_adapter(active)
            assert_each_gets_its_own(batcher, models | {None: models[active]})
        for name, parameter in [*ours.named_parameters(), *models["all"].named_parameters()]:
            if "lora_B.all" in name or "lora_B.default" in name:
                parameter.data.neg_()
        assert_each_gets_its_own(batcher, models | {None: models["patterns"]})
        with pytest.raises(ValueError, match="'dora' has PEFT's Dora"):
            batcher.submit(PROMPT, Sampling(adapter="dora"))
        ours.delete_adapter("all")
        with pytest.raises(RuntimeError, match=r"'all' has changed.*make a new Batcher"):
            batcher.submit(PROMPT, Sampling(max_new_tokens=1, adapter="all")).result(600)
    with pytest.raises(ValueError, match="name is taken"):
        Batcher(ours, cache_tokens=64, adapters={"patterns": folders["last"]})


def test_an_unknown_name_is_refused_and_the_batcher_goes_on(device, folders):
    engine, untouched = twins("llama", device)
    with Batcher(engine, cache_tokens=64, adapters=folders) as batcher:
        for name in ("al", "", 1, ["all"]):
            with pytest.raises(ValueError, match="give one of 'all', 'patterns', 'last'"):
                batcher.submit(PROMPT, Sampling(adapter=name))
        assert batcher.generate([PROMPT], Sampling(max_new_tokens=2))[0].tokens == alone(untouched, PROMPT, 2)


def configured(**settings):
    def change(folder):
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))

    return change


def with_nan(folder):
    tensors = {name: each.clone() for name, each in load_file(folder / "adapter_model.safetensors").items()}
    next(iter(tensors.values()))[0, 0] = torch.nan
    save_file(tensors, folder / "adapter_model.safetensors")


def prompt_tuning(folder):
    config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    peft.get_peft_model(random_model("llama"), config).save_pretrained(folder)


FAULTS = {
    "lacks adapter_config.json": shutil.rmtree,
    "cannot be read as safetensors": lambda folder: Path(folder, "adapter_model.safetensors").write_text("cut"),
    "holds NaN": with_nan,
    "give a LoRA adapter": prompt_tuning,
    "use_dora=True": configured(use_dora=True),
    "init_lora_weights='pissa'": configured(init_lora_weights="pissa"),
    "alora_invocation_tokens": configured(alora_invocation_tokens=[3]),
    "bad rank, alpha or pattern": configured(lora_alpha="16"),
    r"is \[8, 96\], and should be \[4, 96\]": configured(r=4),
    r"is \[48, 8\], and should be \[80, 8\]": lambda folder: saved(random_model("llama", intermediate_size=48), folder),
    r"layers\.1\..* is missing": lambda folder: saved(
        random_model("llama", num_hidden_layers=1), folder, target_modules=["v_proj"]
    ),
    r"layers\.2\..* is no LoRA matrix": lambda folder: saved(random_model("llama", num_hidden_layers=3), folder),
    "lm_head.* is no LoRA matrix": lambda folder: saved(random_model("llama"), folder, target_modules=["lm_head"]),
}


def test_a_bad_folder_is_named_with_its_fault(device, folders, tmp_path):
    engine, _ = twins("llama", device)
    for number, (fault, spoil) in enumerate(FAULTS.items()):
        spoil(folder := shutil.copytree(folders["all"], tmp_path / str(number)))
        with pytest.raises(ValueError, match=f"the adapter 'bad' cannot be used: .*{fault}"):
            Batcher(engine, cache_tokens=64, adapters=folders | {"bad": folder})
    for adapters, fault in ((list(folders), "give a dict"), ({"a": None}, "give the folder"), ({3: "a"}, "no text")):
        with pytest.raises(ValueError, match=fault):
            Batcher(engine, cache_tokens=64, adapters=adapters)


def test_a_folder_that_holds_more_than_its_config_targets_is_refused(device, folders, tmp_path):
    engine, _ = twins("llama", device)
    first_layer = {"target_modules": r".*\.0\..*_proj"}
    by_number = {
        "target_modules": [f"{kind}_proj" for kind in [*"qkvo", "gate", "up", "down"]],
        "layers_to_transform": 0,
    }
    for number, change in enumerate([first_layer, by_number, {"exclude_modules": ["up_proj"]}]):
        configured(**change, merge_weights=True)(folder := shutil.copytree(folders["all"], tmp_path / str(number)))
        with pytest.raises(ValueError, match="does not target"):
            Batcher(engine, cache_tokens=64, adapters={"own": folder})


def test_a_folder_with_the_older_names_of_a_vision_language_model_gives_the_same(device, tmp_path):
    engine, untouched = vision_language.twins("llava", device)
    folder, prompt = saved(untouched, tmp_path), [5, 6, 7, 8]
    expected, file = alone(with_adapter(untouched, folder), prompt, 6), tmp_path / "adapter_model.safetensors"
    older = {
        key.replace("model.model.", "model.").replace("language_model.", "language_model.model."): tensor.clone()
        for key, tensor in load_file(file).items()
    }
    assert any(key.startswith("base_model.model.language_model.model.layers.") for key in older)
    save_file(older, file)
    with Batcher(engine, cache_tokens=64, adapters={"own": folder}) as batcher:
        assert batcher.generate([prompt], Sampling(max_new_tokens=6, adapter="own"))[0].tokens == expected


def test_a_folder_is_not_stacked_on_a_merged_adapter(device, folders):
    engine, _ = twins("llama", device)
    peft.PeftModel.from_pretrained(engine, folders["all"]).merge_adapter()
    with pytest.raises(ValueError, match="'default' is merged into the weights"):
        Batcher(engine, cache_tokens=64, adapters={"own": folders["last"]})


@pytest.mark.parametrize("injects_first", [False, True])
def test_a_learned_prompt_is_refused(device, injects_first):
    config, model = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4), random_model("llama")
    if injects_first:
        engine = peft.get_peft_model(inject(model, device), config)
    else:
        engine = inject(peft.get_peft_model(model, config), device)
    with pytest.raises(ValueError, match="a learned prompt"):
        Batcher(engine, cache_tokens=64)
