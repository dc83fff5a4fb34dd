"""The ops between a model's attention calls. torch and the binding refuse weights that do not suit the input."""

from collections.abc import Callable
from typing import TypeVar

from torch import Tensor

from ds_ops import fallback
from ds_ops.ops import attention_kernels, checks, choice, choice_kernels, layer_kernels, quantized_kernels
from ds_ops.ops.routing import unwatched
from ds_ops.options import FP8, Norm, Progress, Projection

_Result = TypeVar("_Result")


def embed(table: Tensor, ids: Tensor, *, offset: int = 0, add_to: Tensor | None = None) -> Tensor:
    """The table's rows `ids + offset`, for integers [B, S], and NaN for a row that it lacks.

    They are added to `add_to`, a dense tensor, in place; `ids` may then be [1, S].
    """
    return run_on(layer_kernels.embed, fallback.embed, table, ids, offset, add_to)


def normalize(x: Tensor, norm: Norm, *, add_to: Tensor | None = None, sum_scale: Tensor | None = None) -> Tensor:
    """The norm of x [B, S, width] or [B, S, H, width].

    It is added to `add_to`, a dense tensor, in place, and that sum multiplied by `sum_scale` [1].
    """
    return run_on(layer_kernels.normalize, fallback.normalize, x, norm, add_to, sum_scale)


def normalize_heads(q: Tensor, q_norm: Norm, k: Tensor, k_norm: Norm) -> tuple[Tensor, Tensor]:
    """The norms of Q [B, S, H, D] and K [B, S, Hkv, D], in one launch."""
    return run_on(attention_kernels.normalize_heads, fallback.normalize_heads, q, q_norm, k, k_norm)


def project(x: Tensor, projection: Projection, *, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
    """The projection of x [B, S, inputs], after `norm`. It is added to `add_to`, a dense tensor, in place."""
    kernel = quantized_kernels.project if projection.is_quantized else layer_kernels.project
    return run_on(kernel, fallback.project, x, projection, norm, add_to)


def project_with_norm(x: Tensor, projection: Projection, norm: Norm) -> tuple[Tensor, Tensor]:
    """`project`, and the norm of x too."""
    return run_on(layer_kernels.project_with_norm, fallback.project_with_norm, x, projection, norm)


def gate(x: Tensor, gates: Tensor) -> Tensor:
    """Multiplies a dense x [B, S, H, D] by the sigmoid of `gates`, of the same shape, in place."""
    return run_on(layer_kernels.gate, fallback.gate, x, gates)


def choose(logits: Tensor, progress: Progress, vocabulary: Tensor | None = None) -> None:
    """Chooses each sequence's next token from its logits [B, V], and moves `progress` on by it.

    With `vocabulary`, int32 and rising, the logits are those of these tokens alone. Each keeps its own noise.
    """
    checks.check_choices(progress.choice, logits)
    run_on(choice_kernels.choose, fallback.choose, logits, progress, vocabulary)


def move(caches: list[Tensor], places: Tensor, slots: Tensor, path: Tensor) -> None:
    """Copies slot `slots + path[:, d]` to `slots + d` where that is earlier, in caches [B, Hkv, capacity, D].

    `slots` is int32 [B], and `path` is as in `Tree`. The kernel finds the caches through `places` [layers, 2, 4], their
    `place_of`, so a graph follows them when they move.
    """
    arguments, is_fp8 = (caches, places, slots, path), caches[0].dtype is FP8
    choice.run(layer_kernels.move, fallback.move, places.device, caches[0].shape[3], *arguments, fp8_cache=is_fp8)


def run_on(kernel: Callable[..., _Result], in_torch: Callable[..., _Result], x: Tensor, *arguments: object) -> _Result:
    # A dispatch mode, such as a count of FLOPs, can follow torch's ops only, and the kernels assume at least one token.
    if not unwatched(x) or not x.numel():
        return in_torch(x, *arguments)
    return choice.run(kernel, in_torch, x.device, None, x, *arguments)
