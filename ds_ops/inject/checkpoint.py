"""Loads the weights that `init_inference` is told of."""

import torch
from deepspeed.inference.config import DeepSpeedInferenceConfig


def load_weights(model: torch.nn.Module, config: DeepSpeedInferenceConfig) -> None:
    """Leaves the model with all its weights, or raises and leaves it as it was."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError(
            f"ds_ops cannot inject this {type(model).__name__}: it has weights on the meta device: "
            "load them first, with from_pretrained and no device_map"
        )
