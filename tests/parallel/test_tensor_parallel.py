"""Two real ranks, each with a share of the model, against the untouched model on one."""

import copy
import os
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from deepspeed.inference.config import DeepSpeedTPConfig
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import ds_ops
from ds_ops.inject.parallel import tensor_parallel
from ds_ops.loading import families
from ds_ops.loading.families.experts import WITH_EXPERTS
from ds_ops.loading.families.llama_like import LLAMA_LIKE
from ds_ops.models.compat import CACHE_NAME
from ds_ops.ops import kernels
from tests.cache.test_fp8 import RoundingCache, give_scales
from tests.commands.test_run import ENVIRONMENT
from tests.inject.both_tiers import model_of
from tests.models.twins import (
    CHECKPOINT,
    EVERY_FAMILY,
    FALCON_40B,
    WITH_OTHER_MIXERS,
    assert_ran_on_ds_ops,
    assert_same_logits,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    token_ids,
    with_later_falcon,
    with_weights_in,
)
from tests.runtime.test_observer import StopAt

TWO = {"tensor_parallel": {"tp_size": 2}}
_GROUPED = {"num_attention_heads": 6, "num_key_value_heads": 3}
_UNGROUPED = {"hidden_size": 192, "num_attention_heads": 3}
# Three KV heads, so that the ranks' shares differ.
UNEVEN = dict.fromkeys((*LLAMA_LIKE, "starcoder2", "cohere", *WITH_EXPERTS), _GROUPED)
UNEVEN |= dict.fromkeys(("phi3", "phi", "cohere2", "olmoe"), _GROUPED | {"hidden_size": 384})


def uneven_model(family, **options):
    return model_of(family, **UNEVEN.get(family, _UNGROUPED) | options)


def equals_one_rank(family, device, options):
    model = uneven_model(family, **options)
    engine, untouched = inject(copy.deepcopy(model), device, max_out_tokens=8, **TWO), model.to(device)
    inputs = left_padded([20, 5], device)
    ids, mask = inputs.values()
    ours, theirs = (stepwise_logits(each, ids, [17, 2, 1], mask)[mask.bool()] for each in (engine, untouched))
    assert_same_logits(ours, theirs)
    ours, theirs = (each.generate(**inputs, max_new_tokens=6, do_sample=False) for each in (engine, untouched))
    assert torch.equal(ours, theirs)
    assert_ran_on_ds_ops(engine)
    report = ds_ops.report(engine)
    assert report.tier == "fused" and report.loop.startswith("ds_ops")
    if families.FAMILIES[family].runs_split:
        with torch.no_grad():
            assert_same_logits(*(each(ids[:1], output_hidden_states=True).logits for each in (engine, untouched)))
    return report.reason


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in EVERY_FAMILY if family not in ("gpt2", "falcon", *WITH_OTHER_MIXERS)),
        ("falcon", {"multi_query": False, "bias": True}),
        pytest.param("falcon", FALCON_40B, marks=with_later_falcon),
        ("phi", {"qk_layernorm": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 48}),
        ("llama", {"tie_word_embeddings": True}),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_two_ranks_equal_one(ranks, device, family, options):
    first, second = ranks.run(equals_one_rank, family, device, options)
    group = 2 if family in UNEVEN or options == FALCON_40B else 1
    assert first.endswith(f"rank 0 of 2 has {2 * group} of the {3 * group} heads")
    assert second.endswith(f"rank 1 of 2 has {group} of the {3 * group} heads")


def rounds_as_one_rank(device, scaled_first):
    untouched, scales = uneven_model("llama"), [([0.003, 0.37, 2.1], 0.11), (1.7, [0.05, 3.0, 0.002])]
    model, inputs = copy.deepcopy(untouched), left_padded([20, 5], device)
    if scaled_first:
        give_scales(model, scales)
    engine = inject(model, device, **TWO)
    if not scaled_first:
        give_scales(engine.module, scales)
    expected = untouched.to(device).generate(**inputs, max_new_tokens=6, **{CACHE_NAME: RoundingCache(scales)})
    assert torch.equal(engine.generate(**inputs, max_new_tokens=6), expected)
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("scaled_first", [True, False])
def test_each_rank_takes_its_heads_scales_of_an_fp8_cache(ranks, device, scaled_first):
    ranks.run(rounds_as_one_rank, device, scaled_first)


def half_precision_errors(family, device):
    model, ids = uneven_model(family), token_ids(2, 40, device)
    rounded = with_weights_in(torch.bfloat16, model).to(device)
    engine, before = inject(copy.deepcopy(model), device, torch.bfloat16, **TWO), Counter(kernels.launches)
    exact = stepwise_logits(with_weights_in(torch.float64, rounded), ids, [40])
    errors = [(stepwise_logits(each, ids, [36, 1, 1, 2]) - exact).abs().mean().item() for each in (engine, rounded)]
    return *errors, set(kernels.launches - before)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_half_precision_is_as_accurate_as_the_untouched_model(ranks, device, family):
    for ours, theirs, launched in ranks.run(half_precision_errors, family, device):
        assert ours <= 1.5 * theirs
        assert device.type == "cpu" or {"decode", "project", "append"} <= launched


def with_a_difference_on_one_rank(device, difference):
    model = uneven_model("llama")
    engine, ids = inject(copy.deepcopy(model), device, **TWO), token_ids(2, 5, device)
    options = {"max_new_tokens": 5, "return_dict_in_generate": True}
    expected = model.to(device).generate(ids, **options).sequences
    if dist.get_rank() == 0 and difference == "hook":
        engine.module.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    elif dist.get_rank() == 0:
        options[difference] = True
    assert torch.equal(engine.generate(ids, **options).sequences, expected)
    report = ds_ops.report(engine)
    return report.loop, bool(report.unserved)


@pytest.mark.parametrize("difference", ["hook", "renormalize_logits", "output_hidden_states"])
def test_what_one_rank_leaves_to_transformers_all_ranks_do(ranks, device, difference):
    (first, _), (second, ran_the_modules) = ranks.run(with_a_difference_on_one_rank, device, difference)
    assert first.startswith("transformers") and second == "transformers, because another rank cannot serve the call"
    assert ran_the_modules == (difference != "renormalize_logits")


def test_one_rank_alone_may_ask_for_scores(ranks, device):
    for loop, _ in ranks.run(with_a_difference_on_one_rank, device, "output_scores"):
        assert loop.startswith("ds_ops")


def stopped_by_one_rank(device, kind):
    model = uneven_model("llama")
    engine, ids = inject(copy.deepcopy(model), device, **TWO), token_ids(2, 5, device)
    options = {"max_new_tokens": 9, "min_new_tokens": 9, "eos_token_id": 1}
    stop, never = {"max_time": -1.0}, {"max_time": 1e6}
    if kind == "criterion":
        stop, never = {"stopping_criteria": [StopAt([8, 11])]}, {}
    expected = model.to(device).generate(ids, **options, **stop)
    assert expected.shape[1] < 14
    assert torch.equal(engine.generate(ids, **options, **stop if dist.get_rank() else never), expected)
    return ds_ops.report(engine).loop


@pytest.mark.parametrize("kind", ["criterion", "max_time"])
def test_a_row_that_one_rank_stops_ends_on_all(ranks, device, kind):
    assert all(loop.startswith("ds_ops") for loop in ranks.run(stopped_by_one_rank, device, kind))


def stored_bytes(device):
    model = random_model("llama", intermediate_size=256)
    whole = sum(parameter.nbytes for parameter in model.model.layers.parameters() if parameter.dim() == 2)
    engine = inject(model, device, **TWO)
    storages = [parameter.untyped_storage() for parameter in model.model.layers.parameters() if parameter.dim() == 2]
    cache = engine(token_ids(1, 5, device))[CACHE_NAME]
    assert_ran_on_ds_ops(engine)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values()) / whole, cache.layers[0].keys.shape[1]


def test_a_rank_stores_half_of_the_layers_and_of_the_cache(ranks, device):
    assert ranks.run(stored_bytes, device) == [(0.5, 1)] * 2


def sampled(device, options):
    engine = inject(uneven_model("llama"), device, **TWO)
    torch.manual_seed(dist.get_rank())
    calls = [engine.generate(token_ids(2, 4, device), max_new_tokens=12, do_sample=True, **options) for _ in range(2)]
    return [tokens.tolist() for tokens in calls]


@pytest.mark.parametrize("options", [{}, {"no_repeat_ngram_size": 2}], ids=["our loop", "transformers' loop"])
def test_ranks_with_different_seeds_sample_the_same_tokens(ranks, device, options):
    first, second = ranks.run(sampled, device, options)
    assert first == second
    assert first[0] != first[1]


def other_calls(device, folder):
    model, ids = uneven_model("qwen2"), token_ids(2, 6, device)
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(model.config)
    engine, untouched = inject(empty, device, checkpoint=str(folder), **TWO), model.to(device)
    assert torch.equal(*(each.generate(ids, num_beams=2, max_new_tokens=5) for each in (engine, untouched)))
    assert_same_logits(*(each(ids, output_hidden_states=True).hidden_states[1] for each in (engine, untouched)))


def test_a_checkpoint_beams_and_the_original_forward_work(ranks, device, tmp_path):
    uneven_model("qwen2").save_pretrained(tmp_path)
    ranks.run(other_calls, device, tmp_path)


def with_a_file_on_one_rank(device, folder):
    model = uneven_model("qwen2", seed=1)
    before = copy.deepcopy(model.state_dict())
    try:
        inject(model, device, checkpoint=str(folder / "absent" if dist.get_rank() else folder), **TWO)
    finally:
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_checkpoint_that_one_rank_lacks_stops_every_rank_and_changes_no_model(ranks, device, tmp_path):
    uneven_model("qwen2").save_pretrained(tmp_path)
    first, second = ranks.outcomes(with_a_file_on_one_rank, device, tmp_path)
    assert "rank 1 failed with ValueError" in str(first) and "absent" in str(first) and "absent" in str(second)


def with_a_given_group(device, form):
    group, model, ids = dist.new_group([0, 1]), random_model("llama", auto_class=AutoModel), token_ids(1, 6, device)
    given = group if form == "tp_group" else SimpleNamespace(get_model_parallel_group=lambda: group)
    engine = inject(copy.deepcopy(model), device, tensor_parallel={form: given})
    assert_same_logits(engine(ids)[0], model.to(device)(ids)[0])
    return model.layers[0].self_attn.k_proj.weight.shape[0] / engine.layers[0].self_attn.k_proj.weight.shape[0]


@pytest.mark.parametrize("form", ["tp_group", "mpu"])
def test_a_given_group_splits_a_model_without_a_head(ranks, device, form):
    assert ranks.run(with_a_given_group, device, form) == [2, 2]


def refusal_outside_the_group(device):
    dist.group.WORLD.bound_device_id = None  # DeepSpeed sets it, and torch's gloo then fails to leave a rank out
    group = dist.new_group([0])
    try:
        engine = inject(random_model("llama"), device, tensor_parallel={"tp_group": group})
    except ValueError as error:
        return str(error)
    return ds_ops.report(engine).tier


def test_a_rank_that_is_not_in_its_group_is_refused(ranks, device):
    first, second = ranks.run(refusal_outside_the_group, device)
    assert first == "fused" and "a ProcessGroup that it belongs to" in second


@pytest.mark.parametrize(
    ("settings", "local_rank", "current", "bound", "expected"),
    [
        ({"tp_size": 2}, "3", 0, None, 3),
        ({"tp_group": object()}, "3", 0, None, 3),
        ({"mpu": SimpleNamespace(get_model_parallel_group=object)}, "3", 0, None, 3),
        ({"tp_size": 2}, None, 2, None, 2),
        ({"tp_group": object()}, "3", 2, None, 2),
        ({"tp_group": object()}, "3", 0, torch.device("cuda", 1), 1),
        ({"tp_size": 2}, "5", 0, None, 0),
        ({}, "3", 0, None, 0),
    ],
    ids=["tp_size", "tp_group", "mpu", "no launcher", "set_device", "device_id", "too few are visible", "one rank"],
)
def test_a_rank_takes_the_gpu_that_its_script_chose_or_else_that_of_its_local_rank(
    monkeypatch, settings, local_rank, current, bound, expected
):
    chosen = [current]
    four_gpus = SimpleNamespace(
        device_name=lambda: "cuda", device_count=lambda: 4, current_device=lambda: chosen[-1], set_device=chosen.append
    )
    monkeypatch.setattr(tensor_parallel, "get_accelerator", lambda: four_gpus)
    monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=SimpleNamespace(bound_device_id=bound)))
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    tensor_parallel.select_device(DeepSpeedTPConfig(**settings))
    assert chosen[-1] == expected


def refused(family, device, options, settings):
    model = model_of(family, **options)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError) as refusal:
        inject(model, device, torch.bfloat16, tensor_parallel={"tp_size": 2} | settings)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("family", "options", "settings", "message"),
    [
        ("llama", {"num_key_value_heads": 1}, {}, "each needs a KV head, and the model has 1"),
        ("falcon", {}, {}, "each needs a KV head, and the model has 1"),
        ("gpt2", {}, {}, "AutoTP has no rule for GPT-2"),
        ("phimoe", {}, {}, "only the fused tier runs on several, and model type 'phimoe'"),
        ("llama", _GROUPED, {"tp_size": 3}, "over 3 ranks: 2 are running"),
        ("llama", {}, {"tp_grain_size": 128}, "Choose one from 1 to 40"),
        *((family, {}, {}, "only layers of plain attention are split") for family in WITH_OTHER_MIXERS),
    ],
    ids=["heads", "multi-query", "no rule", "not fused", "world", "grain", *WITH_OTHER_MIXERS],
)
def test_a_split_that_cannot_work_is_refused_on_every_rank(ranks, device, family, options, settings, message):
    assert all(message in refusal for refusal in ranks.run(refused, family, device, options, settings))


def hidden_states_of_bloom(device):
    engine = inject(uneven_model("bloom"), device, **TWO)
    with pytest.raises(ValueError, match="output_hidden_states is set, and that of BLOOM does not run on several"):
        engine(token_ids(1, 4, device), output_hidden_states=True)


def test_an_original_forward_that_cannot_run_split_is_refused(ranks, device):
    ranks.run(hidden_states_of_bloom, device)


def test_a_script_that_no_launcher_started_is_told_how_to_start(device):
    with pytest.raises(ValueError, match=r"1 is running.*torchrun --nproc-per-node 2"):
        inject(random_model("llama"), device, **TWO)


@pytest.mark.slow
def test_the_example_under_torchrun_prints_the_untouched_models_text():
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher.append(f"--master-port={free.getsockname()[1]}")
    on_the_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    on_the_cpu["PYTHONPATH"] = ENVIRONMENT["PYTHONPATH"]  # ds_ops need not be installed
    run = subprocess.run([*launcher, example, CHECKPOINT], env=on_the_cpu, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    untouched = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)
    tokens = untouched.generate(**tokenizer("Once upon a time", return_tensors="pt"), max_new_tokens=20)
    assert tokenizer.decode(tokens[0]) in run.stdout and "rank 0 of 2" in run.stdout
