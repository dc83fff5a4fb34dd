"""The fixture `installed`, for tests that call `deepspeed.init_inference` themselves."""

import pytest

import ds_ops


@pytest.fixture
def installed():
    ds_ops.install()
    yield
    ds_ops.uninstall()
