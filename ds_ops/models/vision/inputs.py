"""Checks the arguments of `VisionAttention.forward`, and puts them in the form that the ops take."""

from itertools import pairwise

import torch
from torch import Tensor

from ds_ops.ops.checks import check_bounds, check_is_tensor, check_rank


def read_angles(angles: Tensor, x: Tensor, head_size: int) -> Tensor:
    """As float32 [B or 1, S, R/2] on x's device."""
    check_is_tensor("rotary_pos_emb", angles)
    batch, tokens, _ = x.shape
    rows = tuple(angles.shape[:-1])
    if rows not in ((tokens,), (batch * tokens,), (1, tokens), (batch, tokens)) or not (
        0 < 2 * angles.shape[-1] <= head_size
    ):
        raise ValueError(
            f"rotary_pos_emb is {list(angles.shape)}, and must be [S, R/2], [B x S, R/2] or [B, S, R/2], "
            f"with B = {batch}, S = {tokens} and R from 2 to {head_size}"
        )
    rows = (1, tokens) if rows in ((tokens,), (1, tokens)) else (batch, tokens)
    return angles.reshape(*rows, angles.shape[-1]).to(x.device, torch.float32, non_blocking=not x.is_cpu)


def read_bounds(cu_seqlens: Tensor, x: Tensor, packs_images: bool) -> Tensor:
    """As int32 on x's device. Their values are checked here if they are on the host, and else by the kernel."""
    check_rank("cu_seqlens", cu_seqlens, "images + 1", 1)
    batch, tokens, _ = x.shape
    if cu_seqlens.dtype is torch.int64:  # a bound that int32 cannot hold must stay a bad one
        cu_seqlens = cu_seqlens.clamp(-1, 2**31 - 1).int()
    check_bounds("cu_seqlens", cu_seqlens, batch * tokens if packs_images else None, x.device)
    if not packs_images:
        if len(cu_seqlens) != batch + 1:
            raise ValueError(
                f"cu_seqlens has {len(cu_seqlens)} entries, and a padded batch of {batch} needs {batch + 1}: "
                "for packed images, set use_context_forward or flatten_batch"
            )
        for start, stop in pairwise(cu_seqlens.tolist() if cu_seqlens.is_cpu else ()):
            if stop - start > tokens:
                raise ValueError(f"cu_seqlens gives a row {stop - start} tokens, and x has {tokens} in each")
    return cu_seqlens.to(x.device, non_blocking=True)
