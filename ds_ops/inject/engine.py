"""The hook in DeepSpeed's inference engine."""

import functools
from typing import Any

import torch
import transformers
from deepspeed.accelerator import get_accelerator
from deepspeed.inference.config import DeepSpeedInferenceConfig
from deepspeed.inference.engine import InferenceEngine

from ds_ops import ops
from ds_ops.inject.checkpoint import load_weights
from ds_ops.inject.forward import FusedForward
from ds_ops.inject.settings import check_settings
from ds_ops.models.families import FAMILIES, Family, family_of
from ds_ops.models.inspection import stock_parts, unknown_part

_stock_init = InferenceEngine.__init__


class InjectedEngine(InferenceEngine):
    """An engine that also has its model's public attributes, such as `device`, so that it can stand in for it."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)


def install() -> None:
    """Makes `deepspeed.init_inference(model, replace_with_kernel_inject=True)` inject ds_ops. Idempotent."""
    InferenceEngine.__init__ = _init


def uninstall() -> None:
    """Gives `deepspeed.init_inference` its own kernel injection back. Models that are injected stay so."""
    InferenceEngine.__init__ = _stock_init


@functools.wraps(_stock_init)
def _init(engine: InferenceEngine, model: Any, config: DeepSpeedInferenceConfig) -> None:
    if not config.replace_with_kernel_inject:
        _stock_init(engine, model, config)
        return

    check_settings(config)
    family = _family(model)
    body = family.body_of(model)
    stock = stock_parts(body)
    if obstacle := _wrapped(body) or unknown_part(body, family, stock):
        raise ValueError(f"ds_ops cannot inject this {type(model).__name__}: {obstacle}")
    device = body.device if config.keep_module_on_host else torch.device(get_accelerator().current_device_name())
    ops.prepare(device, config.dtype, family.head_size_of(body))
    load_weights(model, config)

    # Without the flag, DeepSpeed casts and places the model, and builds none of its extensions.
    changes: dict[str, Any] = {"replace_with_kernel_inject": False}
    if device.type == "cpu" and config.dtype not in get_accelerator().supported_dtypes():
        changes["dtype"] = (
            torch.float32
        )  # DeepSpeed refuses its own default, float16, on most CPUs; the fallback runs it
    _stock_init(engine, model, config.model_copy(update=changes))
    model.to(config.dtype)
    engine._config = config
    FusedForward(body, family, stock, max(config.max_out_tokens, config.min_out_tokens)).attach()
    if type(engine) is InferenceEngine:
        engine.__class__ = InjectedEngine
    if hasattr(model, "generate"):
        engine.generate = model.generate  # DeepSpeed's wrapper refuses beams and long prompts


def _family(model: Any) -> Family:
    if isinstance(model, transformers.PreTrainedModel):
        if family := family_of(model):
            return family
        what = f"model type {model.config.model_type!r}, built on {type(model.base_model).__name__}"
    else:
        what = "not a transformers model; a PEFT model becomes one with merge_and_unload()"
    raise ValueError(
        f"ds_ops cannot inject {type(model).__name__} ({what}). It runs transformers' own "
        f"{', '.join(family.name for family in FAMILIES.values())} models: use one of them, "
        "or leave out replace_with_kernel_inject"
    )


def _wrapped(body: torch.nn.Module) -> str | None:
    if "forward" in vars(body) and not isinstance(body.forward, FusedForward):
        return f"{type(body).__name__}.forward was replaced: remove the patch, or load the model without a device_map"
    return None
