"""The op of latent attention. Few new tokens attend to the latents themselves, and many to keys that are made for them.

Its `Operands` have q [B, S, H, N + rotary], and one KV head: the latents in place of K, and the rotary keys of V.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_ops.fallback import latent as fallback
from ds_ops.jit.variants import LATENT_RANK, padded_head_size
from ds_ops.mixer_options import Latent, LongChunk
from ds_ops.ops import choice
from ds_ops.ops.attention_kernels import MAX_DECODE_TOKENS
from ds_ops.ops.kernels import launches, load
from ds_ops.ops.layers import run_on
from ds_ops.ops.routing import attend
from ds_ops.options import Operands, Options, Rotation

_ROTARY_SIZE, _MOST_PLAIN_SIZE = 64, 256
_MOST_FOLDED_TOKENS = 256  # for more, cuBLAS multiplies by `up`
_EXPANDED_BYTES = 2**29  # of the keys and values that exist at a time, unless a single head has more
_LEAST_LONG_TOKENS, _LEAST_LONG_SCORES = 64, 2**23  # of a `LongChunk`: with fewer, its launches cost more than it saves


def attend_latent(
    operands: Operands, latent: Latent, rotation: Rotation, options: Options, long_chunks: Sequence[LongChunk] = ()
) -> Tensor:
    """Appends the new latents and rotary keys, and gives [B, S, H, Dv]. It overwrites q, and checks no length.

    The rotation must have positions. Of the options it takes the scale, a mask of keys and a block table, and it is
    causal. Only a ragged batch, which must be paged, has `long_chunks`.
    """
    q, latents, rotary_keys, *_ = operands
    options = options if options.causal else options._replace(causal=True)
    if long_chunks:
        return _piece_by_piece(operands, latent, rotation, options, long_chunks)
    if operands.cache_lengths is None and q.shape[1] > MAX_DECODE_TOKENS:
        run_on(_append, _append_in_torch, q, operands, latent, rotation, options)
        return _attend_expanded(q, latents, rotary_keys, latent.up, options)
    return run_on(_attend_folded, _attend_in_torch, q, operands, latent, rotation, options)


def is_long_chunk(tokens: Any, keys: Any, heads: int) -> Any:
    """Whether a sequence of a ragged batch should be a `LongChunk`. The counts may be arrays."""
    return (tokens >= _LEAST_LONG_TOKENS) & (tokens * keys * heads >= _LEAST_LONG_SCORES)


def latent_obstacle(latent: Latent, query_size: int, rotary_size: int) -> str | None:
    """Why steps of this attention run in PyTorch on a GPU too, which no CUDA graph can hold."""
    (_, rows, rank), plain = latent.up.shape, query_size - rotary_size
    if latent.up.dtype is torch.float32:
        return "the kernels take latent attention in half precision only"
    if (rank, rotary_size) != (LATENT_RANK, _ROTARY_SIZE) or plain % 16 or rows % 16 or plain > _MOST_PLAIN_SIZE:
        return (
            f"the kernels take latents of {LATENT_RANK} and rotary keys of {_ROTARY_SIZE}, for values and up to "
            f"{_MOST_PLAIN_SIZE} other channels of a key in multiples of 16"
        )
    weights = latent.up, latent.norm.weight
    if not all(each is not None and each.is_contiguous() and each.data_ptr() % 16 == 0 for each in weights):
        return "the latent's weights are not dense and aligned"
    return None


def _piece_by_piece(
    operands: Operands, latent: Latent, rotation: Rotation, options: Options, long_chunks: Sequence[LongChunk]
) -> Tensor:
    """Each long chunk by itself, and the sequences between two of them together."""
    q, _, _, k, v, lengths, bounds, *_ = operands
    table, positions = options.block_table, rotation.positions
    assert k is not None and v is not None and lengths is not None and bounds is not None
    assert table is not None and positions is not None

    def piece(sequences: slice, tokens: slice, own_bounds: Tensor | None) -> tuple[Operands, Latent, Rotation, Options]:
        own = Operands(q[:, tokens], *operands[1:3], k[:, tokens], v[:, tokens], lengths[sequences], own_bounds)
        own_options = options._replace(block_table=table[sequences])
        return own, latent, rotation._replace(positions=positions[:, tokens]), own_options

    results, done, start = [], 0, 0
    for sequence, first, tokens, keys in (*long_chunks, LongChunk(len(lengths), q.shape[1], 0, 0)):
        if start < first:
            short_bounds = bounds[done : sequence + 1] - start
            results.append(attend_latent(*piece(slice(done, sequence), slice(start, first), short_bounds)))
        done, start = sequence + 1, first + tokens
        if tokens:
            own, *rest = piece(slice(sequence, done), slice(first, start), None)
            run_on(_append, _append_in_torch, own.q, own, *rest)
            latents, rotary_keys = fallback.stored_tokens(operands, sequence, keys, table)
            results.append(_attend_expanded(own.q, latents, rotary_keys, latent.up, options._replace(block_table=None)))
    return results[0] if len(results) == 1 else torch.cat(results, 1)


def _attend_expanded(q: Tensor, latents: Tensor, rotary_keys: Tensor, up: Tensor, options: Options) -> Tensor:
    """Plain attention takes one head size, so the shorter of a key and a value is filled up with zeros."""
    (batch, _, keys, _), (_, _, heads, query_size) = latents.shape, q.shape
    plain = query_size - rotary_keys.shape[3]
    value_size, rows = up.shape[1] - plain, latents.flatten(0, 2)
    size = padded_head_size(max(query_size, value_size))
    at_once, results = max(_EXPANDED_BYTES // (2 * batch * keys * size * q.itemsize), 1), []
    for own_q, own_up in zip(q.split(at_once, 2), up.split(at_once), strict=True):
        count = len(own_up)
        k, v = q.new_empty(2, count, batch * keys, size)
        k[..., :plain].baddbmm_(rows.expand(count, -1, -1), own_up[:, :plain].mT, beta=0)
        v[..., :value_size].baddbmm_(rows.expand(count, -1, -1), own_up[:, plain:].mT, beta=0)
        k[..., plain:query_size], k[..., query_size:], v[..., value_size:] = rotary_keys.flatten(0, 2), 0, 0
        k, v = (each.unflatten(1, (batch, keys)).permute(1, 2, 0, 3) for each in (k, v))
        own_q = own_q if size == query_size else torch.nn.functional.pad(own_q, (0, size - query_size))
        results.append(attend(own_q, k, v, options)[..., :value_size])
    return results[0].contiguous() if at_once >= heads else torch.cat(results, 2)


def _append_in_torch(_: Tensor, *call: Any) -> None:
    fallback.append_latents(*call)


def _attend_in_torch(_: Tensor, *call: Any) -> Tensor:
    return fallback.attend_latents(*call)


def _lacks_kernels(operands: Operands, latent: Latent) -> bool:
    if cause := latent_obstacle(latent, operands.q.shape[3], operands.v_cache.shape[3]):
        choice.warn_once(cause)
    return cause is not None


def _append(q: Tensor, operands: Operands, latent: Latent, rotation: Rotation, options: Options) -> None:
    if _lacks_kernels(operands, latent):
        return fallback.append_latents(operands, latent, rotation, options)
    kernel = load("latent", q.device, q.dtype, paged=options.block_table is not None)
    kernel.binding.append_latents(None, operands, latent, rotation, options, None)
    launches["latent"] += 1


def _attend_folded(q: Tensor, operands: Operands, latent: Latent, rotation: Rotation, options: Options) -> Tensor:
    """A ragged batch's tokens each count as a step of their own, so one kernel serves any mix of sequences."""
    if _lacks_kernels(operands, latent):
        return fallback.attend_latents(operands, latent, rotation, options)
    (batch, tokens, heads, _), plain, mask = q.shape, q.shape[3] - _ROTARY_SIZE, options.mask
    form = {"paged": options.block_table is not None, "ragged": operands.cu_seqlens_q is not None}
    mask_dtype = None if mask is None else mask.dtype
    decode = load("decode", q.device, q.dtype, LATENT_RANK, 1, mask=mask_dtype, latent=True, **form)
    around, partition = load("latent", q.device, q.dtype, **form).binding, None
    if form["ragged"]:
        partition = q.new_empty(around.partition_bytes(tokens), dtype=torch.uint8), 1
    is_few = batch * tokens <= _MOST_FOLDED_TOKENS
    folded = q.new_empty(batch, tokens, heads, LATENT_RANK) if is_few else None
    around.append_latents(folded, operands, latent, rotation, options, partition)
    if folded is None:
        folded = fallback.per_head(q[..., :plain], latent.up[:, :plain])
    mixed, scratch = torch.empty_like(folded), q.new_empty(decode.scratch_bytes, dtype=torch.uint8)
    decode.binding.attend_latents(mixed, folded, operands, options, scratch, partition)
    launches.update(("latent", "decode"))
    if not is_few:
        return fallback.per_head(mixed, latent.up[:, plain:].mT)
    out = q.new_empty(batch, tokens, heads, latent.up.shape[1] - plain)
    around.unfold_latents(out, mixed, latent)
    return out
