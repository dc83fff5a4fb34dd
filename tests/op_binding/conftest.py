"""Fixtures for tests of DeepSpeed's own classes."""

import pytest
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder import InferenceBuilder
from deepspeed.ops.transformer.inference import DeepSpeedTransformerInference
from deepspeed.ops.transformer.inference.ds_attention import DeepSpeedSelfAttention
from deepspeed.ops.transformer.inference.ds_mlp import DeepSpeedMLP

import ds_ops
from ds_ops.cache import context


class ExtensionBuilt(Exception):
    """DeepSpeed was about to build its own extension."""


@pytest.fixture
def fresh_deepspeed(monkeypatch):
    """DeepSpeed's classes and the global context as a new process has them, but for a builder that raises."""

    def load(*_, **__):
        raise ExtensionBuilt

    monkeypatch.setattr(InferenceBuilder, "load", load)
    monkeypatch.setattr(DeepSpeedTransformerInference, "layer_id", 0)
    monkeypatch.setattr(DeepSpeedSelfAttention, "num_layers", 0)
    monkeypatch.setattr(DeepSpeedSelfAttention, "_qkv_buffers", [])
    monkeypatch.setattr(DeepSpeedMLP, "_inter_w_buffers", [])
    monkeypatch.setattr(context, "_GLOBAL_CONTEXT", ds_ops.InferenceContext())
    yield
    ds_ops.uninstall()


@pytest.fixture
def ops_installed(fresh_deepspeed, device, monkeypatch):
    monkeypatch.setattr(get_accelerator(), "current_device_name", lambda: str(device))  # where the layers put tensors
    ds_ops.install(ops=True)
