import pytest

from ds_ops.jit import toolchain
from tests.jit.conftest import sandbox as sandbox


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(toolchain, "gpu_present", lambda: False)
