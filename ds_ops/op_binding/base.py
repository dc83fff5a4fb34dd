"""What the op classes share."""

from typing import TYPE_CHECKING

import torch

from ds_ops import ops
from ds_ops.cache import InferenceContext

if TYPE_CHECKING:
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig


class ContextOp(torch.nn.Module):
    """An op that works on an inference context: the one given, or else the global one."""

    def __init__(self, config: "DeepSpeedInferenceConfig | None", context: InferenceContext | None) -> None:
        super().__init__()
        if context is not None and not isinstance(context, InferenceContext):
            raise TypeError(f"context must be a ds_ops.InferenceContext or None, and is {context!r}")
        self.config = config
        self._own_context = context

    @property
    def inference_context(self) -> InferenceContext:
        # The global one is looked up and never held, so that a deep copy of a layer still shares it.
        return self._own_context or InferenceContext.Instance()


def check_config(config: object, *fields: str) -> None:
    """Any object serves that has these `fields`, by which an op tells its config from something else."""
    if missing := [field for field in fields if not hasattr(config, field)]:
        raise TypeError(
            "config must be a deepspeed.ops.transformer.inference.config.DeepSpeedInferenceConfig, "
            f"and this {type(config).__name__} has no attribute {' or '.join(missing)}"
        )


def activation_dtype(config: "DeepSpeedInferenceConfig") -> torch.dtype:
    """A model with int8 weights computes in float16."""
    if config.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.int8):
        raise ValueError(f"config.dtype must be torch.float16, bfloat16, float32 or int8, and is {config.dtype!r}")
    return torch.float16 if config.dtype == torch.int8 else config.dtype


def has_kernels() -> bool:
    return ops.has_extension("cuda" if torch.cuda.is_available() else "cpu")
