"""The fixture `target`: every implementation that this machine can run."""

from contextlib import nullcontext

import pytest
import torch

from ds_ops import jit
from ds_ops.ops import attention_kernels
from tests.ops.harness import Target

NAMES = ["cpu", "cuda", "cuda_portable", "cuda_fallback"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=NAMES)
def target(request, monkeypatch, default_backend):
    name = request.param
    on_kernels = name in ("cuda", "cuda_portable")
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda" if on_kernels else "fallback")
    torch.manual_seed(0)
    if name == "cpu":
        yield Target(torch.device("cpu"), None)
        return

    on_hopper = name == "cuda" and jit.capability() == (9, 0)
    prefill = "prefill_hopper" if on_hopper else "prefill_portable"
    with attention_kernels.portable_only() if name == "cuda_portable" else nullcontext():
        yield Target(torch.device("cuda", torch.cuda.current_device()), prefill if on_kernels else None)
    torch.cuda.synchronize()  # so that a fault is charged to the test that caused it
