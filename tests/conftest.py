"""What all tests share: the devices, and an environment that does not depend on the caller's."""

import gc
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# Seeded, and with no deadline, because an example may have to compile a kernel. For the same reason a failure on a
# GPU is reported as found: shrinking it could compile for minutes.
settings.register_profile(
    "ds_ops",
    derandomize=True,
    database=None,
    deadline=None,
    print_blob=False,
    report_multiple_bugs=False,
    phases=[Phase.explicit, Phase.generate, *([] if torch.cuda.is_available() else [Phase.shrink])],
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("ds_ops")

# Where these are installed, transformers' delta nets call their kernels, which take neither a CPU nor float64, and
# round float32. The untouched model must stay exact.
sys.modules.update(dict.fromkeys(("fla", "causal_conv1d")))

# A shell's background job, which this run may be, ignores Ctrl-C, and so would each process that it starts.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """The imports have made hundreds of thousands of objects that never die. No later collection need walk them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def default_backend(monkeypatch):
    monkeypatch.delenv("DS_OPS_BACKEND", raising=False)


@pytest.fixture(autouse=True, scope="session")
def steady_drafts():
    """Here `generate` drafts five tokens, or a test's own number. By the clock, a short call might draft none."""
    from ds_ops.inject.fused import drafting
    from ds_ops.runtime.speculation import round as rounds

    class Steady(rounds.Pacer):
        def choose(self, load):
            return self._counts[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafting, "USUAL_DRAFTS", 5)
        patch.setattr(rounds, "Pacer", Steady)
        yield


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request, monkeypatch, default_backend):
    """A torch.device: the CPU on the fallback, and a GPU on the kernels, where any fallback is an error."""
    if request.param == "cpu":
        monkeypatch.setenv("DS_OPS_BACKEND", "fallback")
        return torch.device("cpu")
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # transformers' delta nets have a convolution
    return torch.device("cuda", torch.cuda.current_device())
