"""Checks the queries, keys, values and options of an attention call."""

from numbers import Integral
from typing import NoReturn

import torch
from torch import Tensor

from ds_ops.ops.checks import (
    DTYPES,
    MASK_DTYPES,
    ROW_LIMIT,
    TOKEN_LIMIT,
    check_bounds,
    check_kind,
    check_positive,
    check_rank,
    refuse_dtype,
    refuse_rank,
)
from ds_ops.options import MAX_TREE_TOKENS, Options


def check_attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    """Checks q [B, S, H, D] against k and v [B, T, Hkv, D]."""
    device, dtype = q.device, q.dtype
    batch, tokens, heads, head_size = check_queries(q)
    k_batch, key_count, kv_heads, k_size = check_pair("k", k, "v", v, "B, T, Hkv, D", 4, dtype, device)
    check_keys("k", batch, heads, head_size, k_batch, kv_heads, k_size, key_count)
    check_options(options, batch, heads, tokens, device)


def check_packed(q: Tensor, k: Tensor, v: Tensor, options: Options, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    """Checks q [total, H, D] against k and v [total, Hkv, D], and the bounds of their sequences."""
    device, dtype = q.device, q.dtype
    check_rank("q", q, "total, H, D", 3)
    _, tokens, heads, head_size = check_queries(q[None])
    key_count, kv_heads, k_size = check_pair("k", k, "v", v, "total, Hkv, D", 3, dtype, device)
    check_keys("k", 1, heads, head_size, 1, kv_heads, k_size, key_count)
    check_bounds("cu_seqlens_q", cu_seqlens_q, tokens, device)
    check_bounds("cu_seqlens_k", cu_seqlens_k, key_count, device)
    if len(cu_seqlens_q) != len(cu_seqlens_k):
        raise ValueError(
            f"cu_seqlens_q has {len(cu_seqlens_q)} entries and cu_seqlens_k has {len(cu_seqlens_k)}: "
            "both must be [B + 1]"
        )
    if options.mask is not None or options.key_bias is not None:
        refuse_packed_mask()
    check_options(options, len(cu_seqlens_q) - 1, heads, tokens, device)


def check_rotate(x: Tensor, angles: Tensor) -> None:
    """Checks x [B, S, H, D] against angles [B or 1, S, R / 2]."""
    batch, tokens, _, head_size = check_queries(x)
    check_kind("angles", angles, (torch.float32,), x.device)
    if angles.shape[:-1] not in ((batch, tokens), (1, tokens)) or not 0 < 2 * angles.shape[2] <= head_size:
        raise ValueError(
            f"angles must be [B or 1, S, R / 2] = [{batch} or 1, {tokens}, 1 to {head_size // 2}], "
            f"not {list(angles.shape)}"
        )


def check_softmax(scores: Tensor, options: Options) -> None:
    """Checks scores [B, H, S, T]."""
    check_rank("scores", scores, "B, H, S, T", 4)
    check_kind("scores", scores, DTYPES, scores.device)
    batch, heads, tokens, key_count = scores.shape
    if max(tokens, key_count) >= TOKEN_LIMIT or batch * heads * tokens >= ROW_LIMIT:
        _refuse_size("scores", max(tokens, key_count), batch * heads * tokens)
    check_options(options, batch, heads, tokens, scores.device)


def refuse_packed_mask() -> NoReturn:
    raise ValueError(
        "mask cannot be given with cu_seqlens: leave the hidden tokens out, or pad the sequences to a batch"
    )


def check_queries(q: Tensor) -> torch.Size:
    shape = q.shape
    if len(shape) != 4:
        refuse_rank("q", q, "B, S, H, D", 4)
    batch, tokens, heads, head_size = shape
    if q.dtype not in DTYPES:
        refuse_dtype("q", q, DTYPES)
    if head_size == 0:
        raise ValueError("q has a head size of 0, and it must be at least 1")
    if tokens >= TOKEN_LIMIT or batch * tokens * heads >= ROW_LIMIT:
        _refuse_size("q", tokens, batch * tokens * heads)
    return shape


def check_pair(
    k_name: str, k: Tensor, v_name: str, v: Tensor, layout: str, rank: int, dtype: torch.dtype, device: torch.device
) -> torch.Size:
    """Checks that keys and values are like q and have one shape, and returns it."""
    if k.dtype is not dtype or v.dtype is not dtype or k.device != device or v.device != device:
        for name, tensor in ((k_name, k), (v_name, v)):
            if tensor.dtype is not dtype:
                raise TypeError(f"{name} is {tensor.dtype} and q is {dtype}: convert one of them")
            check_kind(name, tensor, (dtype,), device)
    shape = k.shape
    if len(shape) != rank:
        refuse_rank(k_name, k, layout, rank)
    if v.shape != shape:
        raise ValueError(f"{v_name} must have {k_name}'s shape, {list(shape)}, not {list(v.shape)}")
    return shape


def check_keys(
    name: str, batch: int, heads: int, head_size: int, k_batch: int, kv_heads: int, k_size: int, key_count: int
) -> None:
    if k_batch != batch:
        raise ValueError(f"{name} has a batch of {k_batch} and q has a batch of {batch}: they must be equal")
    if k_size != head_size:
        raise ValueError(f"{name} has a head size of {k_size} and q has a head size of {head_size}: they must be equal")
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(
            f"q has {heads} heads, which is no multiple of the {kv_heads} KV heads of {name}: "
            "check the head counts and the order of the dimensions"
        )
    if key_count >= TOKEN_LIMIT:
        _refuse_size(name, key_count, 0)


def check_options(options: Options, batch: int, heads: int, tokens: int, device: torch.device) -> None:
    scale, causal, window, softcap, slopes, mask, key_bias, ancestors, _, _, sinks = options
    check_positive("scale", scale)
    if causal is not True and causal is not False:
        raise TypeError(f"causal must be True or False, not {causal!r}")
    if window is not None:
        if not isinstance(window, (int, Integral)) or window is True:
            raise TypeError(f"window must be an int or None, not {window!r}")
        if window < 1:
            raise ValueError(f"window must be at least 1, the query's own key, not {window}: None means no window")
    if softcap is not None:
        check_positive("softcap", softcap)
    if slopes is not None:
        check_kind("alibi_slopes", slopes, (torch.float32,), device)
        if slopes.shape not in ((batch, heads), (1, heads)):
            raise ValueError(f"alibi_slopes must be [B or 1, H] = [{batch} or 1, {heads}], not {list(slopes.shape)}")
    if mask is not None:
        _check_term("mask", mask, MASK_DTYPES, batch, heads, tokens, device)
    if key_bias is not None:
        _check_term("key_bias", key_bias, DTYPES, batch, heads, 1, device)
    if ancestors is not None:
        check_kind("ancestors", ancestors, (torch.int64,), device)
        if ancestors.shape != (batch, tokens) or tokens > MAX_TREE_TOKENS or not causal:
            raise ValueError(f"ancestors must be [B, S] for a causal call of up to {MAX_TREE_TOKENS} tokens")
    if sinks is not None:
        check_kind("sinks", sinks, DTYPES, device)
        if sinks.shape != (heads,):
            raise ValueError(f"sinks must be [H] = [{heads}], one logit for each query head, not {list(sinks.shape)}")


def _check_term(
    name: str, term: Tensor, dtypes: tuple[torch.dtype, ...], batch: int, heads: int, tokens: int, device: torch.device
) -> None:
    check_kind(name, term, dtypes, device)
    shape = term.shape
    if len(shape) != 4 or shape[0] not in (1, batch) or shape[1] not in (1, heads) or shape[2] not in (1, tokens):
        hint = ": one of two dimensions is read as [B, 1, 1, T]" if shape[1:3] == (1, 1) else ""
        raise ValueError(
            f"{name} must broadcast to [B, H, S, T] = [{batch}, {heads}, {tokens}, T], not {list(shape)}{hint}"
        )
    if shape[3] >= TOKEN_LIMIT:
        _refuse_size(name, shape[3], 0)


def _refuse_size(name: str, tokens: int, rows: int) -> NoReturn:
    if tokens >= TOKEN_LIMIT:
        raise ValueError(f"{name} spans {tokens} tokens, and the limit is {TOKEN_LIMIT - 1}")
    raise ValueError(f"{name} has B x S x H = {rows} rows, and the limit is {ROW_LIMIT - 1}: split the batch")
