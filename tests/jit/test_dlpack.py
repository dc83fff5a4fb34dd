"""The extension reads tensors through DLPack's exchange API. A torch without it gets the fallback."""

import shutil
from pathlib import Path

import pytest

from tests.jit.sandbox import Sandbox, finish, needs_cxx
from tests.jit.test_processes import ours

pytestmark = [needs_cxx, pytest.mark.slow]

ATTENDING = """
import os, torch
os.environ["DS_OPS_BACKEND"] = "fallback"
import ds_ops
from ds_ops.ops import attention_kernels, choice
value = torch.full((1, 1, 1, 64), 3.0)
ds_ops.attention(value, value, value)
del os.environ["DS_OPS_BACKEND"]
choice._hardware_obstacle = lambda *_: None
attention_kernels.attend = lambda *_: ds_ops.jit.extension()
{loss}
print(*(ds_ops.attention(value, value, value).mean().item() for _ in range(2)))
"""


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        ("del torch.Tensor.__dlpack_c_exchange_api__", "install another release of torch"),
        ("torch.__file__ = os.path.abspath('no headers/__init__.py')", "ATen/dlpack.h"),
    ],
    ids=["no exchange API", "no header"],
)
def test_a_torch_without_it_costs_one_warning_and_then_the_fallback_runs(
    sandbox: Sandbox, loss: str, cause: str
) -> None:
    shutil.copytree(Path(__file__).parents[2] / "csrc", sandbox.sources, dirs_exist_ok=True)
    output, messages = finish(sandbox.start(ATTENDING.format(loss=loss), real_torch=True))
    (warning,) = [line for line in ours(messages) if "compiling the extension" not in line]
    assert output == "3.0 3.0"
    assert warning.startswith("ds_ops falls back") and cause in "\n".join(messages)
