"""The ops on a KV cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from ds_ops.fallback.layers import normalize_heads
from ds_ops.fallback.ragged import attend_ragged
from ds_ops.fallback.rectangle import attend_rectangle
from ds_ops.options import FP8, Operands, Options, Rotation


def attend_cached(operands: Operands, rotation: Rotation | None, options: Options) -> Tensor:
    """Rotates q and k, appends k and v to the caches, and attends q to them."""
    operands, rotation = with_norms_applied(operands, rotation)
    if options.cache_scales is not None:
        k_cache, v_cache = (cache.view(torch.uint8) for cache in (operands.k_cache, operands.v_cache))
        operands = operands._replace(k_cache=k_cache, v_cache=v_cache)
    attend = attend_rectangle if operands.cu_seqlens_q is None else attend_ragged
    return attend(operands, rotation, options)


def with_norms_applied(
    operands: Operands, rotation: Rotation | None, normalize: Callable[..., tuple[Tensor, Tensor]] = normalize_heads
) -> tuple[Operands, Rotation | None]:
    """The same call, with no `Rotation.norms` left to do."""
    if rotation is None or rotation.norms is None:
        return operands, rotation
    q, k = normalize(operands.q, rotation.norms[0], operands.k, rotation.norms[1])
    return operands._replace(q=q, k=k), rotation._replace(norms=None)


def move(caches: list[Tensor], places: Tensor, slots: Tensor, path: Tensor) -> None:
    rows, depths = (path > torch.arange(path.shape[1], device=path.device)).nonzero(as_tuple=True)
    for cache in caches:
        cache = cache.view(torch.uint8) if cache.dtype is FP8 else cache
        cache[rows, :, slots[rows] + depths] = cache[rows, :, slots[rows] + path[rows, depths]]
