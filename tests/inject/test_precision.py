"""Injection casts a model as `from_pretrained` would have loaded it."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from scripts.small_models import small_model
from tests.models.twins import inject


def tensors(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


# Rotary frequencies; a router's bias that must stay in float32; a buffer that does follow the dtype.
@pytest.mark.parametrize("model_type", ["olmo", "deepseek_v3", "gemma3n_text"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_tensor_equals_that_of_a_model_loaded_in_the_dtype(tmp_path, model_type, dtype):
    model = small_model(model_type)
    model.save_pretrained(tmp_path)
    loaded = tensors(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype))
    assert {tensor.dtype for tensor in loaded.values()} == {dtype, torch.float32}
    for _ in range(2):
        inject(model, torch.device("cpu"), dtype)
        torch.testing.assert_close(tensors(model), loaded, rtol=0, atol=0)
