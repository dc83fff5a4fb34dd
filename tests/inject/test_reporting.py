"""The report says what runs."""

import torch

import ds_ops
from scripts.small_models import small_model
from tests.models.twins import inject, random_model, token_ids, twins


def test_the_report_prints_the_tier_the_layers_the_path_and_its_reason(device):
    engine, _ = twins("gpt_neox", device, num_hidden_layers=3)
    path, reason = "fallback", "DS_OPS_BACKEND=fallback is set"
    if device.type == "cuda":
        path, reason = "cuda", f"the CUDA kernels run on {torch.cuda.get_device_name(device)}"
    lines = [
        "ds_ops in GPTNeoXForCausalLM",
        "  tier:   fused",
        "  layers: 3",
        f"  path:   {path}",
        f"  reason: {reason}",
    ]
    assert str(ds_ops.report(engine)).splitlines() == lines
    engine(token_ids(1, 2, device))
    [*same, last] = str(ds_ops.report(engine.module)).splitlines()
    assert same == lines
    assert last.startswith("  1 call ran the original forward, because autograd")


def test_the_report_does_not_raise_where_calls_would(monkeypatch):
    engine = inject(random_model("llama"), torch.device("cpu"))
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    report = ds_ops.report(engine)
    assert report.layers == 0
    assert report.reason.startswith("calls raise, because the tensors are on cpu")


def test_the_attention_tier_reports_why_it_is_not_fused_and_the_calls_that_it_left(device):
    engine = inject(small_model("olmo"), device)
    engine(token_ids(1, 2, device))
    [_, tier, layers, path, reason, left] = str(ds_ops.report(engine)).splitlines()
    assert (tier, layers) == ("  tier:   attention", "  layers: 4")
    assert path == f"  path:   {'cuda' if device.type == 'cuda' else 'fallback'}"
    assert reason.endswith("the model keeps its own modules, because model type 'olmo' is not a fused family")
    assert left.startswith("  4 calls ran the original attention, because autograd")


def test_layers_with_sinks_for_each_token_are_not_counted():
    model = small_model("olmo")
    for layer in model.model.layers[:2]:
        layer.self_attn.sink_proj = torch.nn.Identity()  # as in Inkling 2
    report = ds_ops.report(inject(model, torch.device("cpu")))
    assert report.layers == 2
    assert "attention sinks keep 2 of the layers" in report.reason


def test_the_report_notices_that_another_attention_was_set(device):
    engine = inject(small_model("olmo"), device)
    engine.set_attn_implementation("eager")
    report = ds_ops.report(engine)
    assert (report.layers, report.path) == (0, "fallback")
    assert "attn_implementation was changed after injection" in report.reason
    assert ds_ops.report(inject(engine.module, device)).layers == 4
