"""Calls with a `token_idx`: a tensor that counts the valid tokens, the new ones included.

A prompt is padded on the right to S tokens. Later calls put their S tokens in the slots just before `token_idx`.
Nothing here waits for a GPU, so one CUDA graph serves every step.
"""

import math

import torch
from torch import Tensor

from ds_ops.cache.workspace import Layout
from ds_ops.ops.checks import check_is_tensor


def check_token_idx(token_idx: Tensor, k: Tensor | Layout, capacity: int, is_prompt: bool) -> None:
    check_is_tensor("token_idx", token_idx)
    if token_idx.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"token_idx must be torch.int32 or torch.int64, and is {token_idx.dtype}")
    if token_idx.numel() != 1:
        raise ValueError(f"token_idx must hold 1 count for the whole batch, and holds {token_idx.numel()}")
    if token_idx.device != k.device:
        raise ValueError(f"token_idx is on {token_idx.device}, and the new tokens are on {k.device}: move it there")
    if token_idx.is_cpu and not torch.compiler.is_compiling():
        _check_count(int(token_idx), k.shape[1], capacity, is_prompt)


def _check_count(count: int, new_tokens: int, capacity: int, is_prompt: bool) -> None:
    if is_prompt:
        if not 1 <= count <= new_tokens:
            raise ValueError(f"token_idx must count 1 to {new_tokens} of the prompt's tokens, and is {count}")
    elif count < new_tokens:
        raise ValueError(f"token_idx must count the {new_tokens} new tokens too, and is {count}")
    elif count > capacity:
        raise RuntimeError(
            f"the KV workspace holds {capacity} tokens, and token_idx needs {count}: raise max_out_tokens"
        )


def cache_lengths(token_idx: Tensor, batch: int, new_tokens: int, is_prompt: bool) -> Tensor:
    """The tokens before this call, int32 [B]. Out of range where `token_idx` is, so that nothing is written."""
    count = token_idx.reshape(1).expand(batch)
    if is_prompt:
        return -((count < 1) | (count > new_tokens)).int()
    # Subtracting into the int32 result takes one launch in place of two.
    return torch.sub(count, new_tokens, out=count.new_empty(batch, dtype=torch.int32))


def hide_padding(mask: Tensor | None, token_idx: Tensor, prompt_length: int) -> Tensor:
    """A prompt's 4-D mask, with the keys from `token_idx` on hidden too."""
    keys = prompt_length if mask is None else min(prompt_length, mask.shape[3])
    valid = torch.arange(keys, device=token_idx.device) < token_idx.reshape(1, 1, 1, 1)
    if mask is None:
        return valid
    return mask[..., :keys].masked_fill(~valid, False if mask.dtype == torch.bool else -math.inf)


def store(cache: Tensor, new: Tensor, token_idx: Tensor, is_prompt: bool) -> None:
    """Writes `new` [B, Hkv, S, D] into `cache` [B, Hkv, capacity, D]; nothing where `token_idx` is out of range."""
    count, new_tokens, capacity = token_idx.reshape(()).long(), new.shape[2], cache.shape[2]
    if is_prompt:
        cache[:, :, :new_tokens] = new
        # The caller attends to the whole cache, where a weight of zero would not stop a NaN.
        cache.masked_fill_(torch.arange(capacity, device=cache.device)[:, None] >= count, 0)
        return
    end = count.clamp(new_tokens, capacity)
    slots = end + torch.arange(-new_tokens, 0, device=cache.device)
    cache.index_copy_(2, slots, torch.where(end == count, new, cache.index_select(2, slots)))
