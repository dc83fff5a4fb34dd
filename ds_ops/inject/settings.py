"""Which of DeepSpeed's inference settings are honoured. Any other is refused unless it has its default."""

from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.inference.config import DeepSpeedInferenceConfig
from pydantic import BaseModel

from ds_ops.ops import DTYPES
from ds_ops.options import WeightFormat

_HONOURED = {
    "replace_with_kernel_inject",
    "dtype",
    "keep_module_on_host",
    "max_out_tokens",
    "min_out_tokens",
    "checkpoint",
    "base_dir",
    *(f"tensor_parallel.{name}" for name in ("enabled", "tp_size", "tp_grain_size", "tp_group", "mpu")),
    "enable_cuda_graph",  # by the fused tier, which always uses graphs; engine.py refuses it for the other
}

_WITHOUT_EFFECT = {
    # These concern the insides of DeepSpeed's own layers, and never what the model returns.
    "return_tuple",
    "set_empty_params",
    "transposed_mode",
    "replace_method",
    # These switch or tune something that only a refused setting can ask for.
    "triton_autotune",
    "moe.enabled",
    "quant.enabled",
    "quant.activation.enabled",
    "quant.weight.enabled",
    "quant.qkv.enabled",
}

_POLICY_CURE = "a policy excludes kernel injection, so leave out either it or replace_with_kernel_inject"

# By top-level field.
_CURES = {
    "use_triton": "ds_ops runs its own CUDA kernels in place of DeepSpeed's Triton ones, so leave it out",
    "zero": "ds_ops keeps a rank's weights on its device; for ZeRO-Inference, use deepspeed.initialize",
    "triangular_masking": "the model itself decides whether its attention is causal, so leave it out",
    "moe": "it sets up DeepSpeed's MoE layers, and a transformers model has its own experts, so leave it out",
    "quant": "DeepSpeed never reads it either; pass dtype=torch.int8, or call ds_ops.quantize",
    "save_mp_checkpoint_path": "leave it out, and save the model with engine.module.save_pretrained",
    "checkpoint_config": "DeepSpeed never reads it either; pass checkpoint= and base_dir=",
    "training_mp_size": "ds_ops does not merge tensor-parallel shards; merge them first, and leave it out",
    "injection_policy": _POLICY_CURE,
    "injection_policy_tuple": _POLICY_CURE,
    "config": "it describes a Megatron model, and ds_ops reads model.config, so leave it out",
}


def check_settings(config: DeepSpeedInferenceConfig) -> None:
    """Raises, naming the field and the cure, if `config` asks for something that would be ignored."""
    if config.dtype not in (*DTYPES, torch.int8):
        raise ValueError(f"ds_ops cannot honour dtype={config.dtype}: use torch.float16, bfloat16, float32 or int8")
    for name, value, alias in _changes(config, DeepSpeedInferenceConfig()):
        if name not in _HONOURED | _WITHOUT_EFFECT:
            others = [other for other in (alias, _deprecated_name(name)) if other]
            spellings = f" (also spelled {' or '.join(others)})" if others else ""
            cure = _CURES.get(name.partition(".")[0], "ds_ops does not know this setting, so leave it out")
            raise ValueError(f"ds_ops cannot honour {name}={value!r}{spellings}: {cure}")


def dtype_and_weights(config: DeepSpeedInferenceConfig) -> tuple[torch.dtype, WeightFormat | None]:
    """The activations' dtype, and the format that the weights are rounded to. DeepSpeed's int8 stands for both."""
    return (torch.float16, "int8") if config.dtype is torch.int8 else (config.dtype, None)


def _changes(config: BaseModel, defaults: BaseModel, prefix: str = "") -> Iterator[tuple[str, Any, str | None]]:
    """The dotted name, value and alias of each field that lacks its default."""
    for name, value in vars(config).items():  # DeepSpeed has moved each deprecated field's value to its successor
        default = getattr(defaults, name)
        if isinstance(value, BaseModel) and isinstance(default, BaseModel):
            yield from _changes(value, default, f"{prefix}{name}.")
        elif value != default:
            yield prefix + name, value, type(config).model_fields[name].alias


def _deprecated_name(name: str) -> str | None:
    fields = DeepSpeedInferenceConfig.model_fields.items()
    return next((old for old, field in fields if (field.json_schema_extra or {}).get("new_param") == name), None)
