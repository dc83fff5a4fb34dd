"""A private name that a release of torch lacks costs only its shortcut."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import pytest
import torch
from torch.nn.modules import module as modules

import ds_ops
from ds_ops import ops, torch_compat
from ds_ops.ops import attention_kernels, routing
from ds_ops.runtime import capturing, graphs
from tests.models.twins import token_ids
from tests.runtime.test_loop import assert_same_tokens, twins
from tests.without_private_names import PATHS, SOURCE, hidden

SAMPLE = "test_masks or steps_and_copies or an_edit or original_forward or scales_are_saved or a_rounded_weight"

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def chosen_without(*paths: str) -> Any:
    """A copy of the module, as a release without these names would have it."""
    with hidden(list(paths)):
        return SimpleNamespace(**runpy.run_path(str(SOURCE)))


@pytest.fixture(scope="module")
def public() -> Any:
    return chosen_without(*PATHS)


def test_the_tested_releases_take_every_shortcut() -> None:
    assert [path for path in torch_compat.missing if torch.cuda.is_available() or "_cuda" not in path] == []
    assert torch_compat.dispatch_modes is torch._C._len_torch_dispatch_stack


def test_a_name_whose_module_is_gone_counts_as_missing(public: Any) -> None:
    assert set(public.missing) == set(PATHS)
    assert chosen_without()._private("_no_such_module.name", len) is len


def test_the_public_alias_shares_memory_and_nothing_of_autograd(public: Any) -> None:
    tensor = torch.arange(12.0)[2:]
    version, arguments = tensor._version, ((2, 2), (4, 1), 1)
    view = public.alias(tensor, *arguments)
    assert torch.equal(view, torch_compat.alias(tensor, *arguments))
    view.zero_()
    assert (tensor[1], tensor._version, view._base) == (0, version, None)


def test_the_public_ways_copy_tensors_and_notice_writes(public: Any) -> None:
    targets = [torch.zeros(3, dtype=torch.bfloat16), torch.zeros(())]
    before = list(map(public.version_of, targets))
    assert list(map(public.version_of, targets)) == before
    public.copy_each(targets, [torch.ones(3), torch.tensor(2.0)])
    assert [each.tolist() for each in targets] == [[1, 1, 1], 2]
    assert all(public.version_of(each) != old for each, old in zip(targets, before, strict=True))


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_table_of_global_hooks_is_found_under_any_name_and_left_empty(kind: str) -> None:
    table = chosen_without()._hook_table("_renamed", getattr(modules, f"register_module_{kind}_hook"))
    assert table is getattr(torch_compat, f"global_{kind}_hooks") and not table


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
def test_the_public_ways_tell_tracing_from_an_eager_call(public: Any) -> None:
    assert not public.is_tracing() and not public.is_exporting()
    traced = torch.jit.trace(lambda x: x + int(public.is_tracing()), torch.zeros(1), check_trace=False)
    assert traced(torch.zeros(1)) == 1


def test_the_public_ways_of_a_gpu_ask_for_the_current_device_and_stream(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=100 + device))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    public = chosen_without(*PATHS)
    assert (public.current_gpu(), public.current_stream(3), public.is_capturing()) == (3, 103, False)
    with mock.patch.object(torch, "empty_strided") as empty:
        public.empty_on_current_gpu((2, 3), (3, 1), torch.half)
    empty.assert_called_once_with((2, 3), (3, 1), dtype=torch.half, device="cuda")


@needs_gpu
def test_the_public_ways_of_a_gpu_agree_with_the_shortcuts(public: Any) -> None:
    with torch.cuda.stream(torch.cuda.Stream()):
        device = public.current_gpu()
        assert (device, public.current_stream(device)) == attention_kernels._current_queue()
        assert not public.is_capturing()
        ours, theirs = (each.empty_on_current_gpu((2, 3), (4, 1), torch.half) for each in (public, torch_compat))
    assert all(getattr(ours, name) == getattr(theirs, name) for name in ("shape", "dtype", "device"))
    assert ours.stride() == theirs.stride()


def test_without_pools_a_step_is_no_graph_and_the_report_says_why(
    device: torch.device, monkeypatch: pytest.MonkeyPatch
) -> None:
    reason = chosen_without("_C._cuda_releasePool").WHY_NO_POOLS
    monkeypatch.setattr(graphs, "WHY_NO_POOLS", reason)
    assert "torch._C._cuda_releasePool" in reason and loop_of_a_call(device, monkeypatch).endswith(reason)


def test_where_modes_cannot_be_seen_a_step_is_no_graph_and_the_report_says_why(monkeypatch: pytest.MonkeyPatch) -> None:
    compat = chosen_without("_C._len_torch_dispatch_stack")
    monkeypatch.setattr(routing, "dispatch_modes", compat.dispatch_modes)
    monkeypatch.setattr(capturing, "WHY_ALWAYS_WATCHED", reason := compat.WHY_ALWAYS_WATCHED)
    monkeypatch.setenv("DS_OPS_BACKEND", "fallback")
    assert "_len_torch_dispatch_stack" in reason and loop_of_a_call(torch.device("cpu"), monkeypatch).endswith(reason)


def loop_of_a_call(device: torch.device, monkeypatch: pytest.MonkeyPatch) -> str:
    if device.type == "cpu":  # clears the obstacles that come first
        monkeypatch.setattr(ops, "on_kernels", lambda *_: True)
        monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    engine, untouched = twins("llama", device)
    assert_same_tokens(engine, untouched, input_ids=token_ids(2, 4, device), max_new_tokens=5)
    return ds_ops.report(engine).loop


@pytest.mark.slow
def test_masks_caches_and_quantised_weights_work_with_no_private_name() -> None:
    files = "tests/inject/test_masks.py", "tests/cache/test_fp8.py", "tests/loading/quantized/test_rounding.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.without_private_names", "-p", "no:cacheprovider"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "PYTEST_ADDOPTS": ""}
    checkout = Path(__file__).parent.parent
    run = subprocess.run(
        [*command, *files, "-k", SAMPLE], cwd=checkout, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr
