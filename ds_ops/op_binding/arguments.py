"""Checks DeepSpeed's arguments under their own names, and puts them in the form that the ops take."""

import functools
import logging
import math
from numbers import Integral

import torch
import torch.distributed as dist
from torch import Tensor

from ds_ops import ops
from ds_ops.cache import InferenceContext
from ds_ops.ops.checks import check_is_tensor
from ds_ops.options import Rotation

_logger = logging.getLogger("ds_ops")


def split_heads(query_key_value: Tensor, heads: int, num_kv: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Views of Q [B, S, H, D], and of K and V [B, S, Hkv, D]."""
    check_is_tensor("query_key_value", query_key_value)
    shape = query_key_value.shape
    if len(shape) != 3 or 0 in shape:
        raise ValueError(f"query_key_value must be [B, S, (H + 2 * Hkv) * D] and not empty, and is {list(shape)}")
    if query_key_value.dtype != dtype:
        raise TypeError(f"query_key_value must be {dtype}, as config.dtype says, and is {query_key_value.dtype}")
    if not isinstance(heads, Integral) or not isinstance(num_kv, Integral):
        raise TypeError(f"heads and num_kv must be ints, and are {heads!r} and {num_kv!r}")
    if heads < 1:
        raise ValueError(f"heads must be at least 1, and is {heads}")
    kv_heads = num_kv if num_kv > 0 else heads
    if heads % kv_heads:
        raise ValueError(f"heads must be a multiple of num_kv, {num_kv}, and is {heads}")
    batch, tokens, width = shape
    all_heads = heads + 2 * kv_heads
    if width % all_heads:
        raise ValueError(
            f"query_key_value is {width} wide, which does not divide into {all_heads} heads "
            f"({heads} of Q, {kv_heads} each of K and V): check heads and num_kv"
        )
    by_head = query_key_value.view(batch, tokens, all_heads, width // all_heads)
    return by_head.split_with_sizes((heads, kv_heads, kv_heads), 2)


def scale_of(norm_factor: float) -> float:
    scale = float(norm_factor * norm_factor)
    if not 0 < scale < math.inf:
        raise ValueError(f"norm_factor must be finite and not 0, and is {norm_factor}")
    return scale


def window_of(local_attention: bool, window_size: int) -> int | None:
    if not local_attention:
        return None
    if window_size < 1:
        raise ValueError(f"with local_attention, window_size must be at least 1, and is {window_size}")
    return window_size


def mask_of(attn_mask: Tensor | None, batch: int, heads: int, tokens: int, keys: int, like: Tensor) -> Tensor | None:
    """The mask as [B or 1, H or 1, S or 1, at most T]."""
    if attn_mask is None or _is_placeholder("attn_mask", attn_mask, like):
        return None
    shape = attn_mask.shape
    if len(shape) == 2 and shape[0] in (1, batch) and shape[1] <= keys:
        return ops.as_mask(attn_mask).view(shape[0], 1, 1, shape[1])
    fits = len(shape) == 4 and shape[0] in (1, batch) and shape[1] in (1, heads) and shape[2] in (1, tokens)
    if fits and shape[3] <= keys:
        return ops.as_mask(attn_mask)
    raise ValueError(
        f"attn_mask must be [B, T] = {[batch, keys]} or [B, H or 1, S or 1, T] = {[batch, heads, tokens, keys]}, "
        f"or cover fewer keys, and is {list(shape)}"
    )


def key_bias_of(
    alibi: Tensor | None, batch: int, heads: int, keys: int, like: Tensor, *, may_be_short: bool = False
) -> Tensor | None:
    """DeepSpeed's [B * H, 1, T] ALiBi terms as [B, H, 1, T]."""
    if alibi is None or _is_placeholder("alibi", alibi, like):
        return None
    shape = alibi.shape
    if len(shape) != 3 or shape[:2] != (batch * heads, 1) or shape[2] > keys or (shape[2] < keys and not may_be_short):
        raise ValueError(f"alibi must be [B * H, 1, T] = {[batch * heads, 1, keys]}, and is {list(shape)}")
    if not alibi.is_floating_point():
        raise TypeError(f"alibi must hold floating-point terms, and is {alibi.dtype}")
    return ops.as_mask(alibi.view(batch, heads, 1, shape[2]))


def rows_of_this_rank(alibi: Tensor, rows: int, mp_size: int) -> Tensor:
    """Cuts a tensor that holds `rows` rows for every rank. One of any other size is left as it is."""
    check_is_tensor("alibi", alibi)
    if alibi.dim() != 3 or alibi.shape[0] == rows:
        return alibi
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for ranks in (world_size, mp_size):
        if len(alibi) == ranks * rows:
            return alibi.narrow(0, rank % ranks * rows, rows)
    return alibi


def rotation_of(
    context: InferenceContext,
    q: Tensor,
    rotary_dim: int,
    rotate_half: bool,
    rotate_every_two: bool,
    rope_theta: float,
    position_ids: Tensor | None,
) -> Rotation | None:
    if rotary_dim <= 0:
        return None
    if not (rotate_half or rotate_every_two):
        _warn_of_unpaired_rotary()
        return None
    if rotary_dim > q.shape[3]:
        raise ValueError(f"rotary_dim must be at most the head size, {q.shape[3]}, and is {rotary_dim}")
    if position_ids is not None:
        check_is_tensor("position_ids", position_ids)
    inv_freq = context.get_rotary(rotary_dim, rope_theta, q.device).inv_freq
    return Rotation(inv_freq, not rotate_half, 1.0, positions_of(position_ids))


def positions_of(position_ids: Tensor | None) -> Tensor | None:
    return position_ids.long() if position_ids is not None and position_ids.dtype is torch.int32 else position_ids


@functools.cache
def _warn_of_unpaired_rotary() -> None:
    _logger.warning("rotary_dim is set without rotate_half or rotate_every_two: as in DeepSpeed, nothing is rotated")


def _is_placeholder(name: str, tensor: Tensor, like: Tensor) -> bool:
    """DeepSpeed's callers pass a 1-D tensor, on any device, for "none"."""
    check_is_tensor(name, tensor)
    if tensor.dim() == 1:
        return True
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device}, and the input is on {like.device}: move it there")
    return False
