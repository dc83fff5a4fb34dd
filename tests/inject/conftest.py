"""Fixtures for tests that call `deepspeed.init_inference` themselves, or watch what reaches the op."""

from unittest import mock

import pytest

import ds_ops
from ds_ops import ops


@pytest.fixture
def installed():
    ds_ops.install()
    yield
    ds_ops.uninstall()


@pytest.fixture
def attend():
    with mock.patch.object(ops, "attend", wraps=ops.attend) as spy:
        yield spy
