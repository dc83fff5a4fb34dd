"""The hook in DeepSpeed's inference engine."""

import functools
from contextlib import nullcontext
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.inference.config import DeepSpeedInferenceConfig, DeepSpeedTPConfig
from deepspeed.inference.engine import InferenceEngine

from ds_ops import ops
from ds_ops.inject import paths
from ds_ops.inject.attention import interface
from ds_ops.inject.attention.callers import callers, stated_head_size
from ds_ops.inject.batching.generate_batch import FusedGenerateBatch
from ds_ops.inject.fused.forward import FusedForward
from ds_ops.inject.fused.generate import FusedGenerate
from ds_ops.inject.injected_engine import InjectedEngine, note_injection
from ds_ops.inject.parallel import tensor_parallel
from ds_ops.inject.settings import check_settings, dtype_and_weights
from ds_ops.inject.tiers import transformers_models, why_no_fused_forward
from ds_ops.inject.whisper import steps as whisper_steps
from ds_ops.inject.wrapping import restore
from ds_ops.loading.checkpoint.reader import read_weights
from ds_ops.loading.families import family_of
from ds_ops.loading.families.vision_language import towers_kept_whole
from ds_ops.loading.inspection import parts, stock_parts, unknown_part
from ds_ops.loading.kernels import prepare_kernels, prepare_quantized_kernels
from ds_ops.loading.precision import cast, check_cast
from ds_ops.loading.quantized import layers
from ds_ops.loading.quantized.shares import split_as_plain
from ds_ops.op_binding import hook as op_hook
from ds_ops.options import WeightFormat

_stock_init = InferenceEngine.__init__


def install(*, ops: bool = False) -> None:
    """Makes `deepspeed.init_inference(model, replace_with_kernel_inject=True)` inject ds_ops. Idempotent.

    With `ops`, DeepSpeed's op classes and inference layers that are made from now on run on ds_ops too.
    """
    InferenceEngine.__init__ = _init
    paths.attach()
    if ops:
        op_hook.install()


def uninstall() -> None:
    """Gives DeepSpeed its own kernel injection and its own ops back. Models that are injected stay so."""
    InferenceEngine.__init__ = _stock_init
    paths.detach()
    op_hook.uninstall()


def make_engine(model: Any, config: DeepSpeedInferenceConfig) -> InferenceEngine:
    """What `init_inference` gives after `install()`, with no hook left in DeepSpeed."""
    engine = InferenceEngine.__new__(InferenceEngine)
    _init(engine, model, config)
    return engine


def placement(config: DeepSpeedInferenceConfig) -> layers.Placement:
    """For the quantised layers of a model that is yet to be loaded."""
    is_split = tensor_parallel.rank_count(config.tensor_parallel) > 1
    tensor_parallel.select_device(config.tensor_parallel)
    return _placement(
        torch.device("cpu" if config.keep_module_on_host else get_accelerator().current_device_name()), is_split
    )


@functools.wraps(_stock_init)
def _init(engine: InferenceEngine, model: Any, config: DeepSpeedInferenceConfig) -> None:
    if not config.replace_with_kernel_inject:
        _stock_init(engine, model, config)
        return

    check_settings(config)
    dtype, weights = dtype_and_weights(config)
    config = config.model_copy(update={"dtype": dtype})
    inner = _unwrap(model)
    not_fused, no_interface = why_no_fused_forward(inner), interface.obstacle(inner)
    family = None if not_fused else family_of(inner)
    if family:
        body = family.body_of(inner)
        stock = stock_parts(body)
        not_fused = unknown_part(body, family, stock)
    if not_fused and no_interface:
        raise ValueError(_refusal(inner, not_fused, no_interface))
    if not_fused and config.enable_cuda_graph:
        raise ValueError(
            f"ds_ops cannot honour enable_cuda_graph=True: leave it out. "
            f"Only the fused tier has graphs, and {not_fused}"
        )
    check_cast(inner, config.dtype)
    to_round = _plan_rounding(inner, weights, dtype) if weights and config.checkpoint is None else []
    is_split = tensor_parallel.rank_count(config.tensor_parallel) > 1
    tensor_parallel.select_device(config.tensor_parallel)
    split = tensor_parallel.plan(inner, family, not_fused, config.tensor_parallel) if is_split else DeepSpeedTPConfig()
    config = config.model_copy(update={"tensor_parallel": split})
    device = _device(inner, config)
    place = _placement(device, is_split)
    with tensor_parallel.together(split):
        if family and not not_fused:
            prepare_kernels(body, family, device, config.dtype)
        else:
            _prepare_attention_tier(inner, device, config.dtype)
        load_weights = read_weights(model, config, weights, place)

    restore(model)  # from an earlier injection
    interface.own_configs(model)  # before they are told of quantised layers, or of ds_ops' attention
    load_weights()
    del load_weights  # it holds the whole checkpoint, of which a rank keeps only its share
    if weights and to_round:
        layers.round_layers(inner, to_round, weights, place)
    cast(model, inner, config.dtype)
    if not no_interface:
        # On the fused tier, `FusedForward` has already warned of any call that reaches these layers.
        interface.attach(model, warns=bool(not_fused))
    with towers_kept_whole(inner, device) if is_split else nullcontext():
        if is_split and layers.quantized_layers(body):
            _place_quantized_shares(engine, model, body, config, device)
        else:
            _place(engine, model, config, device)
    if is_split:
        tensor_parallel.settle(inner)
        stock = parts(body)
    prepare_quantized_kernels(inner, device, dtype)
    if family:
        # Even if a part is unknown for now: the model is fused as soon as that is removed.
        first_slots = max(config.max_out_tokens, config.min_out_tokens)
        _attach_fused(inner, FusedForward(body, family, stock, first_slots, engine.mp_group))
    else:
        whisper_steps.attach(inner)
    note_injection(engine)
    vars(engine).pop("generate", None)  # DeepSpeed's wrapper refuses beams and long prompts
    if type(engine) is InferenceEngine:
        engine.__class__ = InjectedEngine
    elif hasattr(model, "generate"):
        engine.generate = model.generate


def _attach_fused(model: Any, forward: FusedForward) -> None:
    forward.attach()
    if obstacle := forward.obstacle():
        forward.tally.warn(obstacle)
    if hasattr(model, "generate"):
        FusedGenerate(model, forward).attach()
    if hasattr(type(model), "generate_batch"):
        FusedGenerateBatch(model, forward).attach()


def _unwrap(model: Any) -> Any:
    found = transformers_models(model)
    if len(found) == 1:
        return found[0]
    what = f"it holds {len(found)} transformers models" if found else "not a transformers model"
    raise ValueError(
        f"ds_ops cannot inject {type(model).__name__} ({what}): pass one transformers model or a wrapper around one, "
        "or leave out replace_with_kernel_inject"
    )


def _refusal(model: Any, not_fused: str, no_interface: str) -> str:
    return (
        f"ds_ops cannot inject this {type(model).__name__}. Fused tier: {not_fused}. Attention tier: {no_interface}. "
        "To run it without ds_ops, leave out replace_with_kernel_inject"
    )


def _plan_rounding(model: Any, weights: WeightFormat, dtype: torch.dtype) -> list[str]:
    try:
        return layers.plan_rounding(model, weights, dtype)
    except ValueError as error:
        raise ValueError(f"ds_ops cannot honour dtype=torch.int8 for this {type(model).__name__}: {error}") from None


def _placement(device: torch.device, is_split: bool) -> layers.Placement:
    return layers.Placement(device, torch.device("cpu") if is_split else device)


def _device(model: Any, config: DeepSpeedInferenceConfig) -> torch.device:
    if not config.keep_module_on_host:
        return torch.device(get_accelerator().current_device_name())
    return torch.device("cpu") if model.device.type == "meta" else model.device


def _prepare_attention_tier(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    for head_size in set(map(stated_head_size, callers(model))):
        if head_size is None:
            ops.path(device)  # raises where the kernels are demanded and cannot run
        else:
            ops.prepare(device, dtype, head_size, is_fused=bool(whisper_steps.decoders(model)))


def _place(engine: InferenceEngine, model: Any, config: DeepSpeedInferenceConfig, device: torch.device) -> None:
    """Runs DeepSpeed's constructor. Without the flag it places or splits the model, and builds no extension."""
    config = config.model_copy(update={"enable_cuda_graph": False})  # its graph would replay the first call's shapes
    changes: dict[str, Any] = {"replace_with_kernel_inject": False, "checkpoint": None}
    if device.type == "cpu" and config.dtype not in get_accelerator().supported_dtypes():
        changes["dtype"] = torch.float32  # DeepSpeed refuses its own default, float16, on most CPUs
    vars(engine)["_convert_to_dtype"] = lambda _: None  # its cast would round what ours has kept exact
    _stock_init(engine, model, config.model_copy(update=changes))
    del engine._convert_to_dtype
    engine._config = config


def _place_quantized_shares(
    engine: InferenceEngine, model: Any, body: Any, config: DeepSpeedInferenceConfig, device: torch.device
) -> None:
    with split_as_plain(body, device):
        _place(engine, model, config.model_copy(update={"keep_module_on_host": True}), device)
    engine._config.keep_module_on_host = config.keep_module_on_host
    model.to(device)
