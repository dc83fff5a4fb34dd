"""How the commands and the server get an engine for the model that a user names. It is slow to import."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import deepspeed
import torch
import transformers

from ds_ops import inject
from ds_ops.loading import pretrained


def causal_model_dtype(name: str, asked: str | None) -> torch.dtype:
    """The dtype to load it in. Any other kind of model is refused here, before its weights are fetched."""
    config = pretrained.config(name)
    if config.is_encoder_decoder:  # transformers would load its decoder alone
        raise ValueError(f"{name} is an encoder-decoder model: give a causal language model")
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", True):
        raise ValueError(f"{name} is an encoder, which only fills in masks: give a causal language model")
    return getattr(torch, asked) if asked else pretrained.usual_dtype(config, torch.cuda.is_available())


def injected(model: Any, dtype: torch.dtype, **settings: Any) -> Any:
    inject.install()
    return deepspeed.init_inference(model, dtype=dtype, replace_with_kernel_inject=True, **settings)


@contextmanager
def failures_explained(memory_cure: str) -> Iterator[None]:
    """Makes a ValueError of what goes wrong in the engine, so that the command ends in no traceback."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:  # such as scores that overflow at a tiny temperature
        causes = error, error.__cause__  # a Batcher passes on what stopped its thread
        is_memory = any(isinstance(cause, torch.OutOfMemoryError | MemoryError) for cause in causes)
        if is_memory or "allocate memory" in str(error):  # torch has no class for a CPU's lack of it
            raise ValueError(f"out of memory: {memory_cure}\n{error}") from error
        raise ValueError(error) from error
