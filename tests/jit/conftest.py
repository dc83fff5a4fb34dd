import functools

import pytest

from ds_ops.jit import loader, recipes
from tests.jit.sandbox import Sandbox


@pytest.fixture
def sandbox(monkeypatch):
    """Points this process, and those that it starts, at a `Sandbox`."""
    box = Sandbox()
    monkeypatch.setenv("DS_OPS_CACHE", str(box.cache))
    monkeypatch.setenv("CUDA_HOME", str(box.cuda_home))
    monkeypatch.setenv("DS_OPS_BACKEND", "auto")
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.delenv("DS_OPS_TEST_GPU", raising=False)
    monkeypatch.setattr(recipes, "SOURCES", box.sources)
    # What this process remembers of the real package stays apart from what it learns here.
    monkeypatch.setattr(loader, "_failed_requests", {})
    monkeypatch.setattr(loader, "_extension_or_cause", functools.cache(loader._extension_or_cause.__wrapped__))
    yield box
    box.close()
