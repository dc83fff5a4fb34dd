"""Makes a backward through an op raise when it runs, in place of giving no gradient.

torch's own refusal would come too early: torch.compile traces the backward of every forward that records gradients.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def call(op: Callable[..., Tensor], *arguments: object) -> Tensor:
    """Calls a registered op, and ties its result to each argument that needs a gradient."""
    if not torch.is_grad_enabled():
        return op(*arguments)
    with torch.no_grad():
        result = op(*arguments)
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.requires_grad:
            result = result + _tie(argument)
    return result


@torch.library.custom_op("ds_ops::_tie", mutates_args=())
def _tie(source: Tensor) -> Tensor:
    return source.new_zeros(())


@torch.library.custom_op("ds_ops::_refuse_backward", mutates_args=())
def _refuse_backward(gradient: Tensor) -> Tensor:
    raise RuntimeError("ds_ops attention is for inference, and has no backward: train with another attention")


@_tie.register_fake
@_refuse_backward.register_fake
def _scalar(tensor: Tensor) -> Tensor:
    return tensor.new_empty(())


def _save_shape(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


_tie.register_autograd(lambda ctx, gradient: _refuse_backward(gradient).expand(ctx.shape), setup_context=_save_shape)
