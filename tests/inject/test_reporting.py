"""The report says what runs."""

import torch

import ds_ops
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
