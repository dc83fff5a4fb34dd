"""From the mask forms that users have to the one that `Options` holds."""

import torch
from torch import Tensor

from ds_ops.ops.checks import check_is_tensor

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def as_mask(mask: Tensor) -> Tensor:
    """The mask in a dtype that `Options` takes: 0/1 integers become bool, and float64 becomes float32."""
    dtype = mask.dtype
    if dtype in _INTEGERS:
        return mask.bool()
    return mask.float() if dtype is torch.float64 else mask


def broadcast_mask(mask: Tensor, key_count: int, *, may_be_short: bool) -> Tensor:
    """A mask [B, T], or one that broadcasts to [B, H, S, T], with four dimensions and a literal last one."""
    check_is_tensor("mask", mask)
    rank = mask.dim()
    if rank > 4:
        raise ValueError(f"mask must have at most 4 dimensions, [B, H, S, T], not {rank}: {list(mask.shape)}")
    mask = as_mask(mask)
    if rank < 4:
        mask = mask[:, None, None] if rank == 2 else mask[(None,) * (4 - rank)]
    length = mask.shape[3]
    if length == 1:
        return mask.expand(-1, -1, -1, key_count)
    if may_be_short and length > key_count:
        raise ValueError(f"mask covers {length} keys, and k_cache holds {key_count}: cut its last dimension")
    if not may_be_short and length != key_count:
        raise ValueError(f"mask covers {length} keys, and k has {key_count}: its last dimension must be T")
    return mask
