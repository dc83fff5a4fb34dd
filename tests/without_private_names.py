"""With `python -m pytest -p tests.without_private_names`, ds_ops takes the public ways of torch in any tests."""

import re
import sys
from contextlib import ExitStack
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from unittest import mock

import pytest
import torch

SOURCE = Path(__file__).parent.parent / "ds_ops" / "torch_compat.py"
PATHS: list[str] = re.findall(r'_private\("([\w.]+)"', SOURCE.read_text())


def hidden(paths: list[str]) -> ExitStack:
    """torch needs the names itself, so hide them only while ds_ops chooses."""
    stack = ExitStack()
    for path in paths:
        owner, _, name = path.rpartition(".")
        stack.enter_context(mock.patch.object(attrgetter(owner)(torch) if owner else torch, name, None, create=True))
    return stack


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests() -> None:
    import_module("ds_ops")
    assert "ds_ops.torch_compat" not in sys.modules, "ds_ops has already chosen"
    with hidden(PATHS):
        import_module("ds_ops.torch_compat")
