"""Lets a vision-language model merge a prompt's images and text, and takes the result before its layers run."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ds_ops.loading.reader import Unserved

_awaited: ContextVar[Any] = ContextVar("awaited_language_model", default=None)


class _Reached(Exception):
    """Carries the arguments of the language model out of the modules around it."""


@torch.compiler.disable  # compiled code would run the original layers, and never hand over
def language_model_arguments(
    model: Any, body: Any, ids: Tensor, config: Any, model_kwargs: dict[str, Any]
) -> dict[str, Any]:
    """What the first pass of transformers' loop would give `body`. The cache stays as it is."""
    if any(getattr(module, "_compiled_call_impl", None) is not None for module in (model, model.base_model, body)):
        raise Unserved("the model was compiled in place")
    token = _awaited.set(body)
    try:
        model._prefill(ids, config, dict(model_kwargs))
    except _Reached as reached:
        return reached.args[0]
    finally:
        _awaited.reset(token)
    raise RuntimeError("the model did not call its fused language model: remove any patch or tracer around it")


def hand_over_if_awaited(body: Any, arguments: dict[str, Any]) -> None:
    if _awaited.get() is body:
        raise _Reached(arguments)
