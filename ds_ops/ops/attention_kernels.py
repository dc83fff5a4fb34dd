"""Chooses a variant for a checked attention call, and launches it.

Every variant that a call needs is loaded before the first launch, so `jit.Unavailable` leaves nothing half done.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ds_ops import fallback
from ds_ops.jit import variants
from ds_ops.ops.kernels import Kernel, arch_of, dense_norm, empty, is_hopper, launches, load
from ds_ops.options import Norm, Operands, Options, Rotation
from ds_ops.torch_compat import current_gpu, current_stream, empty_on_current_gpu, is_capturing

MAX_DECODE_TOKENS = 16
DECODE_ROW_LIMIT = 2**20  # of S x H
MIN_TEAM_ITEMS = 512  # of B x Hkv: fewer would leave teams idle, or cost them merges
_TEAM_KEY_LIMIT = 2**33  # of B x Hkv x capacity, since a launch counts the teams' smaller tiles in 30 bits

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)
_scratches: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()  # the plans own them
_portable_only = ContextVar("portable_only", default=False)
_few_keys = ContextVar("few_keys", default=False)


class _Stage(NamedTuple):
    kernel: Kernel
    operands: Operands
    scratch: Tensor | None = None  # that it shares with another stage


class FusedDecode(NamedTuple):
    """The decode kernel, set up for one kind of call. It checks nothing, and keeps no tensor of the caller's."""

    binding: Any
    out_shape: tuple[int, int, int]
    out_strides: tuple[int, int, int]
    queue: tuple[int, int]
    scratch: Tensor  # for the calls in that queue, which run one after another
    options: Options
    rotation: Rotation | None

    def attend(
        self,
        qkv: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        mask: Tensor | None,
        key_bias: Tensor | None,
        positions: Tensor | None,
        token_idx: Tensor | None,
    ) -> Tensor | None:
        """`attend_cached` from [B, S, (H + 2 * Hkv) * D] to [B, S, H * D].

        The caches are exactly T long, or `token_idx` is T, in one int32 or int64.
        The mask may be [B or 1, T] too. None, with nothing launched, if the head vectors are not dense and aligned.
        """
        binding, out_shape, out_strides, queue, scratch, options, rotation = self
        if _current_queue() == queue:
            out = empty_on_current_gpu(out_shape, out_strides, qkv.dtype)
        else:
            out, scratch = qkv.new_empty(out_shape), torch.empty_like(scratch)
        if not binding.attend_fused(
            out, qkv, k_cache, v_cache, options, rotation, mask, key_bias, positions, token_idx, scratch
        ):
            return None
        launches["decode"] += 1
        return out


@contextmanager
def portable_only() -> Iterator[None]:
    """Gives Hopper the prefill kernel of the other GPUs, so that it can be tested there."""
    token = _portable_only.set(True)
    try:
        yield
    finally:
        _portable_only.reset(token)


@contextmanager
def with_few_keys(are_few: bool) -> Iterator[None]:
    """Says that the caches hold so little that reading them again costs less than merging a large tile of rows.

    Decode then takes the smallest tile, beside which a projection can start too.
    """
    token = _few_keys.set(are_few)
    try:
        yield
    finally:
        _few_keys.reset(token)


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None
) -> Tensor:
    if cu_seqlens_q is None:
        return attend_cached(Operands(q, k.transpose(1, 2), v.transpose(1, 2)), None, options)
    q, k, v = _aligned(q)[None], _aligned(k).transpose(0, 1)[None], _aligned(v).transpose(0, 1)[None]
    out, operands = q.new_empty(q.shape), Operands(q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    _launch(_Stage(_prefill(operands, options), operands), out, None, options)
    return out.squeeze_(0)


def attend_cached(operands: Operands, rotation: Rotation | None, options: Options) -> Tensor:
    q, k_cache, v_cache, k, v, _, cu_seqlens_q, _, _ = operands
    _, tokens, heads, size = shape = q.shape
    out = empty(q, tuple(shape), (tokens * heads * size, heads * size, size, 1))
    decode = _decode(q, tokens, k_cache.shape, options) if cu_seqlens_q is None else None
    if rotation and rotation.norms and not (decode and _suit_decode(*rotation.norms)):
        return attend_cached(*fallback.with_norms_applied(operands, rotation, normalize_heads), options)
    if cu_seqlens_q is not None:
        launched = _launch_ragged(out, operands, len(cu_seqlens_q) - 1, rotation, options)
    elif decode:
        launched = _launch(_Stage(decode, operands), out, rotation, options)
    else:
        stages = _prefill_stages(out, operands, rotation, options)
        launched = all(_launch(stage, out, rotation, options) for stage in stages)
    if launched:
        return out

    # The binding has declined a layout. Asking it is cheaper than looking at every stride here first.
    k_copy, v_copy = _aligned(k_cache), _aligned(v_cache)
    copies = operands._replace(q=_aligned(q), k_cache=k_copy, v_cache=v_copy, k=_aligned(k), v=_aligned(v))
    out = attend_cached(copies, rotation, options)
    for cache, copy in ((k_cache, k_copy), (v_cache, v_copy)):
        if k is not None and copy is not cache:
            cache.copy_(copy)
    return out


def attend_placed(operands: Operands, rotation: Rotation | None, options: Options) -> Tensor:
    """`attend_cached` for a CUDA graph that must follow caches as they move. It checks nothing.

    `operands.place`, int64 [2, 4] on the device, holds `place_of` the K and the V cache. Of `k_cache` and `v_cache`
    only the shape is read, so `q.as_strided(shape, (0, 0, 0, 1))` serves for both. That shape and the real caches must
    have room for each of `cache_lengths` and the new tokens, but their capacities need not be equal.
    """
    return attend_cached(operands, rotation, options)


def place_of(cache: Tensor) -> tuple[int, ...]:
    """The `Vectors` of csrc/params.h, for a cache [B, Hkv, capacity, D] with dense and aligned head vectors."""
    return cache.data_ptr(), *cache.stride()[:3]


def fused_decode(q: Tensor, k: Tensor, rotation: Rotation | None, options: Options) -> FusedDecode | None:
    kernel = _decode(q, q.shape[1], k.transpose(1, 2).shape, options)
    if kernel is None or (queue := _current_queue()) is None or queue[0] != q.get_device():
        return None
    batch, tokens, heads, head_size = q.shape
    owner = queue, kernel.scratch_bytes
    if (scratch := _scratches.get(owner)) is None:
        scratch = _scratches[owner] = q.new_empty(kernel.scratch_bytes, dtype=torch.uint8)
    return FusedDecode(
        kernel.binding,
        (batch, tokens, heads * head_size),
        (tokens * heads * head_size, heads * head_size, 1),
        queue,
        scratch,
        options._replace(mask=None, key_bias=None),
        rotation and rotation._replace(positions=None),
    )


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    binding, out, angles = load("append", x.device, x.dtype).binding, x.new_empty(x.shape), angles.contiguous()
    if not binding.rotate(out, x, angles, interleaved):
        binding.rotate(out, _aligned(x), angles, interleaved)
    launches["append"] += 1
    return out


def normalize_heads(q: Tensor, q_norm: Norm, k: Tensor, k_norm: Norm) -> tuple[Tensor, Tensor]:
    q, k = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k))
    binding, q_out, k_out = load("normalize", q.device, q.dtype).binding, q.new_empty(q.shape), k.new_empty(k.shape)
    binding.normalize_heads(q_out, q, dense_norm(q_norm), k_out, k, dense_norm(k_norm))
    launches["normalize"] += 1
    return q_out, k_out


def softmax(scores: Tensor, options: Options) -> Tensor:
    out = scores.new_empty(scores.shape)
    _kernel("softmax", scores, 0, 0, options).binding.softmax(out, scores.contiguous(), options)
    launches["softmax"] += 1
    return out


def _current_queue() -> tuple[int, int] | None:
    """The current GPU and its stream. None during a capture, since a graph may be replayed on any stream."""
    if is_capturing():
        return None
    device = current_gpu()
    return device, current_stream(device)


def _launch_ragged(out: Tensor, operands: Operands, batch: int, rotation: Rotation | None, options: Options) -> bool:
    """Only the device knows which sequences decode and which bring a chunk, so the kernels of both are launched."""
    q, kv_heads = operands.q, operands.k_cache.shape[1]
    # As many tokens as fit the smallest tile of rows: a larger tile would slow down the sequences that bring one.
    step_tokens = max(variants.decode_rows(q.shape[3])[0] // (q.shape[2] // kv_heads), 1)
    partitioner = load("partition", q.device, torch.float32)
    stages = [_Stage(partitioner, operands)]
    if decode := _decode(q, step_tokens, operands.k_cache.shape, options, ragged=True):
        stages.append(_Stage(decode, operands))
    else:
        step_tokens = 0
    if q.shape[1] > step_tokens:  # else there can be no chunk, and a grid cannot be empty
        stages += _prefill_stages(out, operands, rotation, options, ragged=True)
    partition = q.new_empty(partitioner.binding.partition_bytes(batch), dtype=torch.uint8), step_tokens
    return all(_launch(stage, out, rotation, options, partition) for stage in stages)


def _prefill_stages(
    out: Tensor, operands: Operands, rotation: Rotation | None, options: Options, ragged: bool = False
) -> list[_Stage]:
    """The append kernel leaves the rotated queries in `out`, and the prefill works on them in place."""
    rotated = operands if rotation is None else Operands(out, *operands[1:])
    prefill = _prefill(rotated, options, ragged)
    if operands.k is None and rotation is None:
        return [_Stage(prefill, rotated)]
    paged, fp8_cache = options.block_table is not None, options.cache_scales is not None
    append = load("append", out.device, out.dtype, paged=paged, ragged=ragged, fp8_cache=fp8_cache)
    expanded = None  # `expanded_tokens` of csrc/attention/fp8.cuh
    if fp8_cache and operands.k is not None and prefill.name == "prefill_hopper":
        expanded = out.new_empty(2, *operands.k.shape)
    return [_Stage(append, operands, expanded), _Stage(prefill, rotated, expanded)]


def _suit_decode(*norms: Norm) -> bool:
    """Whether the decode kernel can apply these norms of Q and K."""
    return all(
        (centred, bias is None, eps, offset) == (False, True, norms[0].eps, norms[0].offset)
        and weight is not None
        and weight.is_contiguous()
        and weight.data_ptr() % 16 == 0
        for centred, weight, bias, eps, offset in norms
    )


def _decode(q: Tensor, tokens: int, cache: torch.Size, options: Options, ragged: bool = False) -> Kernel | None:
    """The decode kernel, where it serves sequences that bring up to `tokens`."""
    _, _, heads, head_size = q.shape
    # A first tile must hold all the new tokens, and that of wide heads is too short for a tree.
    is_short = tokens <= MAX_DECODE_TOKENS if options.ancestors is None else head_size <= variants.NARROW_HEAD_SIZE
    if not is_short or q.dtype is torch.float32 or tokens * heads >= DECODE_ROW_LIMIT:
        return None
    rows, teams = heads // cache[1] * tokens, False
    if options.cache_scales is not None and options.ancestors is None:
        batch, pages = (cache[0], 1) if options.block_table is None else options.block_table.shape
        is_large = batch * cache[1] >= MIN_TEAM_ITEMS and batch * cache[1] * pages * cache[2] < _TEAM_KEY_LIMIT
        teams = is_large and variants.has_teams(arch_of(q.device), head_size, rows)
    if tokens > 1 and _few_keys.get():
        rows = min(rows, variants.decode_rows(head_size)[0])
    return _kernel("decode", q, head_size, rows, options, ragged, teams)


def _prefill(operands: Operands, options: Options, ragged: bool = False) -> Kernel:
    """The Hopper kernel where it serves: TMA cannot describe an empty or expanded tensor; it takes key masks only.

    A page must fill whole runs of the eight rows that TMA swizzles together.
    """
    q, k, v = operands[:3]
    mask, table = options.mask, options.block_table
    on_hopper = (
        is_hopper(q.device)
        and q.dtype != torch.float32
        and q.shape[3] <= variants.NARROW_HEAD_SIZE
        and not _portable_only.get()
        and options.ancestors is None
        and operands.place is None
        and (mask is None or mask.shape[2] == 1 or mask.stride(2) == 0)
        and k.shape[2] > 0
        and (table is None or (k.shape[2] % 8 == 0 and table.shape[1] > 0))
        and not any(map(_is_expanded, (q, k, v)))
    )
    return _kernel("prefill_hopper" if on_hopper else "prefill_portable", q, q.shape[3], 0, options, ragged)


def _launch(
    stage: _Stage, out: Tensor, rotation: Rotation | None, options: Options, partition: tuple[Tensor, int] | None = None
) -> bool:
    """False, with nothing launched, if a tensor's head vectors are not dense and aligned."""
    kernel, operands, scratch = stage
    if kernel.scratch_bytes:
        scratch = empty(out, (kernel.scratch_bytes // out.itemsize,), (1,))
    launched: bool = kernel.binding.attend(out, operands, rotation, options, scratch, partition)
    launches[kernel.name] += launched
    return launched


def _kernel(
    name: str, like: Tensor, head_size: int, rows: int, options: Options, ragged: bool = False, teams: bool = False
) -> Kernel:
    _, _, _, softcap, slopes, mask, key_bias, ancestors, block_table, cache_scales, _ = options
    return load(
        name,
        like.device,
        like.dtype,
        head_size,
        rows,
        softcap is not None,
        slopes is not None,
        None if mask is None else mask.dtype,
        None if key_bias is None else key_bias.dtype,
        block_table is not None,
        ancestors is not None,
        ragged,
        cache_scales is not None,
        teams,
    )


def _is_expanded(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, strides, strict=True))


def _aligned(tensor: _MaybeTensor) -> _MaybeTensor:
    """The tensor itself if its head vectors are dense and start on 16-byte boundaries, else a copy."""
    if tensor is None:
        return None
    axes: list[int] = [axis for axis in range(tensor.dim() - 1) if tensor.shape[axis] > 1]
    steps: list[int] = [tensor.stride(axis) * tensor.itemsize for axis in axes]
    if tensor.stride(-1) == 1 and all(offset % 16 == 0 for offset in (tensor.data_ptr(), *steps)):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
