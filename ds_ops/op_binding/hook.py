"""Puts ds_ops behind DeepSpeed's op classes and inference layers, and takes it away again.

DeepSpeed's classes are changed in place, so it does not matter when they were imported. An op takes its functions
when it is made, and keeps them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.ops.transformer.inference import DeepSpeedTransformerInference
from deepspeed.ops.transformer.inference.ds_attention import DeepSpeedSelfAttention
from deepspeed.ops.transformer.inference.ds_mlp import DeepSpeedMLP
from deepspeed.ops.transformer.inference.op_binding import MLPGemmOp, ResidualAddOp, workspace
from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

from ds_ops.cache import InferenceContext
from ds_ops.op_binding import corrections
from ds_ops.op_binding.op_module import OpModule

_CORRECTIONS = {
    DeepSpeedTransformerInference: corrections.correct_layer,
    DeepSpeedSelfAttention: corrections.correct_attention,
    DeepSpeedMLP: corrections.correct_mlp,
    MLPGemmOp: corrections.correct_mlp_gemm,
    ResidualAddOp: corrections.correct_residual_add,
}

_INHERITED = object()

_replaced: dict[tuple[type, str], Any] = {}


def install() -> None:
    if _replaced:
        return
    replacements = {
        (BaseOp, "inference_module"): OpModule(),
        (workspace.InferenceContext, "_InferenceContext__instance"): InferenceContext.Instance(),
        # The first layer makes the WorkspaceOp that all share, and an earlier one would work on the extension.
        (DeepSpeedTransformerInference, "workspace"): None,
        (DeepSpeedSelfAttention, "__setattr__"): _set_unless_held,
        (DeepSpeedMLP, "__setattr__"): _set_unless_held,
    }
    replacements |= {(kind, "__init__"): _corrected_init(kind, correct) for kind, correct in _CORRECTIONS.items()}
    for (owner, name), ours in replacements.items():
        _replaced[owner, name] = vars(owner).get(name, _INHERITED)
        setattr(owner, name, ours)


def uninstall() -> None:
    while _replaced:
        (owner, name), stock = _replaced.popitem()
        if stock is _INHERITED:
            delattr(owner, name)
        else:
            setattr(owner, name, stock)


def _set_unless_held(module: torch.nn.Module, name: str, value: Any) -> None:
    """These modules assign the same weights at every call, and torch's checks of that take a tenth of a step."""
    fields = vars(module)
    held = fields if name in fields else fields.get("_parameters", ())
    if name not in held or held[name] is not value:
        torch.nn.Module.__setattr__(module, name, value)


def _corrected_init(kind: Any, correct: Callable[[Any], None]) -> Callable[..., None]:
    stock = kind.__init__

    @functools.wraps(stock)
    def init(module: Any, config: Any, *arguments: Any, **keywords: Any) -> None:
        if kind is DeepSpeedTransformerInference:  # before the class counts the layer
            corrections.check_layer(config)
        stock(module, config, *arguments, **keywords)
        correct(module)

    return init
