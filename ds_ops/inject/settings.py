"""Which of DeepSpeed's inference settings are honoured. Any other is refused unless it has its default."""

from typing import Any

from deepspeed.inference.config import DeepSpeedInferenceConfig
from pydantic import BaseModel

from ds_ops.models.inspection import DTYPES

_HONOURED = {
    "replace_with_kernel_inject",
    "dtype",
    "keep_module_on_host",
    "max_out_tokens",
    "min_out_tokens",
    "config",
    # These switch off or tune what is not asked for anyway.
    "replace_method",
    "tensor_parallel.enabled",
    "tensor_parallel.tp_grain_size",
    "moe.enabled",
    "quant.enabled",
}

_CURES = {
    "tensor_parallel": "ds_ops runs a model on one device; for DeepSpeed's AutoTP, drop replace_with_kernel_inject",
    "checkpoint": "load the weights with from_pretrained, and leave it out",
    "save_mp_checkpoint_path": "save the model with save_pretrained, and leave it out",
    "injection_policy": "it excludes kernel injection, so leave out one of the two",
    "quant": "ds_ops does not quantise, so leave it out",
}


def check_settings(config: DeepSpeedInferenceConfig) -> None:
    """Raises, naming the field and the cure, if `config` asks for something that would be ignored."""
    if config.dtype not in DTYPES:
        raise ValueError(f"ds_ops cannot honour dtype={config.dtype}: use torch.float16, bfloat16 or float32")
    defaults = _flatten(DeepSpeedInferenceConfig())
    for name, value in _flatten(config).items():
        if name not in _HONOURED and value != defaults.get(name):
            cure = _CURES.get(name.partition(".")[0], "leave it out")
            raise ValueError(f"ds_ops cannot honour {name}={value!r}: {cure}")


def _flatten(config: BaseModel, prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in vars(config).items():
        values |= _flatten(value, f"{prefix}{name}.") if isinstance(value, BaseModel) else {prefix + name: value}
    return values
