"""Our attention inside DeepSpeed's Ulysses, which trades a slice of the tokens for a slice of the heads and back.

Ulysses needs slices of one length, and its path for uneven heads sizes a buffer by a rounded quotient, which fails
on some ranks only. So shares of unequal size travel padded to the largest, and the padding is never attended to.
"""

from numbers import Number
from typing import Any, NamedTuple

import torch
from deepspeed import comm
from deepspeed.sequence.layer import DistributedAttention
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ds_ops.ops import attention
from ds_ops.ops.checks import check_rank

_TOKENS, _HEADS = -3, -2  # of q, k and v, packed or not
_HEAD_AXES = {"alibi_slopes": -1, "mask": -3, "sinks": -1}


class _Shares(NamedTuple):
    """What each rank holds: its tokens before the exchange, and its heads after it."""

    tokens: list[int]
    heads: list[int]


class SequenceParallelAttention(nn.Module):
    """`attention` over a sequence of which each rank of `group` holds a slice, in the order of the ranks."""

    def __init__(self, group: ProcessGroup | None = None) -> None:
        super().__init__()
        if not comm.is_initialized():
            raise RuntimeError("DeepSpeed has no process group yet: call deepspeed.init_distributed() on every rank")
        if group is not None and not isinstance(group, ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this rank belongs to, or None for all, not {group!r}")
        self.group = group
        self.ulysses = DistributedAttention(_attend_to_share, group, scatter_idx=2, gather_idx=1)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Takes this rank's tokens of q [B, S, H, D], k and v [B, T, Hkv, D], and returns q's shape.

        The options are `attention`'s, for the whole sequence and all heads, and the same on every rank.
        """
        q_tokens, k_tokens = _agree(self.group, q, k, v, options)
        # All ranks now have the same shapes and options, so a check below raises on all of them or on none.
        packed = options.get("cu_seqlens_q") is not None or options.get("cu_seqlens_k") is not None
        for name, tensor in zip("qkv", (q, k, v), strict=True):
            check_rank(name, tensor, *(("total, H, D", 3) if packed else ("B, S, H, D", 4)))
        rank = comm.get_rank(self.group)
        q_heads, k_heads = _split_heads(q, k, v, len(q_tokens))
        options = _for_heads(options, q_heads, rank)

        q_shares, k_shares = _Shares(q_tokens, q_heads), _Shares(k_tokens, k_heads)
        padded = [
            _spread(_pad(x[None] if packed else x, _TOKENS, max(shares.tokens)), _HEADS, shares.heads)
            for x, shares in ((q, q_shares), (k, k_shares), (v, k_shares))
        ]
        out = self.ulysses(*padded, 0, None, q_shares, k_shares, rank, packed, options)
        out = _compact(out.narrow(_TOKENS, 0, q_tokens[rank]), _HEADS, q_heads).contiguous()
        return out[0] if packed else out


def _attend_to_share(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_shares: _Shares,
    k_shares: _Shares,
    rank: int,
    packed: bool,
    options: dict[str, Any],
) -> Tensor:
    """Ulysses' local attention: all tokens and this rank's heads, padded on the way in and on the way out."""
    q, k, v = (
        _compact(x.narrow(_HEADS, 0, shares.heads[rank]), _TOKENS, shares.tokens)
        for x, shares in ((q, q_shares), (k, k_shares), (v, k_shares))
    )
    out = attention(q[0], k[0], v[0], **options)[None] if packed else attention(q, k, v, **options)
    return _spread(_pad(out, _HEADS, max(q_shares.heads)), _TOKENS, q_shares.tokens)


def _agree(
    group: ProcessGroup | None, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> tuple[list[int], list[int]]:
    """Each rank's count of queries and of keys. Raises on all ranks if their calls differ in anything else."""
    sliced = {"q": q, "k": k, "v": v}
    device = getattr(q, "device", None)
    arguments = sliced | (attention.__kwdefaults__ or {}) | options
    call = {name: _describe(name, value, device) for name, value in arguments.items()}
    tokens = [x.shape[_TOKENS] if isinstance(x, Tensor) and x.dim() >= 3 else 0 for x in sliced.values()]
    gathered: list[Any] = [None] * comm.get_world_size(group)
    with torch.inference_mode(False):  # in some releases of torch, gloo's gather fails on inference tensors
        torch.distributed.all_gather_object(gathered, (call, tokens), group)

    calls, counts = zip(*gathered, strict=True)
    for rank, other in enumerate(calls):
        for name in calls[0] | other:
            if calls[0].get(name) != other.get(name):
                raise ValueError(
                    f"the ranks disagree: {name} is {calls[0].get(name, 'absent')} on rank 0 and "
                    f"{other.get(name, 'absent')} on rank {rank}. Slice only the tokens of q, k and v, "
                    "and give every rank the same options, for the whole sequence"
                )
    for rank, (_, keys, values) in enumerate(counts):
        if keys != values:
            raise ValueError(f"k has {keys} tokens and v has {values} on rank {rank}: slice them alike")
    return [count[0] for count in counts], [count[1] for count in counts]


def _describe(name: str, value: object, device: torch.device | None) -> str:
    """All that decides whether `attention` accepts an argument, but for the length of a rank's slice."""
    if not isinstance(value, Tensor):
        return repr(value) if value is None or isinstance(value, Number) else f"a {type(value).__name__}"
    sizes = list(map(str, value.shape))
    if name in ("q", "k", "v") and len(sizes) >= 3:
        sizes[_TOKENS] = "tokens"
    place = value.device.type if value.is_cpu or value.device == device else "another device than q's"
    entries = f" holding {value.tolist()}" if name.startswith("cu_seqlens") and value.is_cpu else ""
    return f"{value.dtype} [{', '.join(sizes)}] ({place}){entries}"


def _split_heads(q: Tensor, k: Tensor, v: Tensor, ranks: int) -> tuple[list[int], list[int]]:
    """Each rank's count of query heads and of KV heads. A query head goes where its KV head does."""
    heads, kv_heads = q.shape[_HEADS], k.shape[_HEADS]
    if v.shape[_HEADS] != kv_heads:
        raise ValueError(f"k has {kv_heads} heads and v has {v.shape[_HEADS]}: they must be equal")
    if kv_heads < ranks:
        raise ValueError(
            f"{ranks} ranks need a KV head each, and k has {kv_heads}: use a smaller group, "
            "or repeat the heads of k and v with repeat_interleave"
        )
    if heads % kv_heads:
        raise ValueError(
            f"q has {heads} heads, which is no multiple of the {kv_heads} KV heads of k: "
            "check the head counts and the order of the dimensions"
        )
    shares = [kv_heads // ranks + (rank < kv_heads % ranks) for rank in range(ranks)]
    return [share * heads // kv_heads for share in shares], shares


def _for_heads(options: dict[str, Any], heads: list[int], rank: int) -> dict[str, Any]:
    """The options, with those that differ by head cut to this rank's."""
    options = dict(options)
    for name, axis in _HEAD_AXES.items():
        term = options.get(name)
        if not isinstance(term, Tensor) or term.dim() < -axis or (name == "mask" and term.shape[axis] == 1):
            continue
        if term.shape[axis] != sum(heads):
            raise ValueError(
                f"{name} has shape {list(term.shape)}, for {term.shape[axis]} heads, and q has {sum(heads)}: "
                "give it for all heads, and each rank takes its own"
            )
        options[name] = term.split(heads, axis)[rank]
    return options


def _pad(x: Tensor, axis: int, size: int) -> Tensor:
    missing = size - x.shape[axis]
    return nn.functional.pad(x, (0, 0) * (-axis - 1) + (0, missing)) if missing else x


def _spread(x: Tensor, axis: int, sizes: list[int]) -> Tensor:
    """Pads each rank's part of an axis to the size of the largest."""
    if min(sizes) == max(sizes):
        return x
    return torch.cat([_pad(part, axis, max(sizes)) for part in x.split(sizes, axis)], axis)


def _compact(x: Tensor, axis: int, sizes: list[int]) -> Tensor:
    """Undoes `_spread`."""
    if min(sizes) == max(sizes):
        return x
    return torch.cat([x.narrow(axis, rank * max(sizes), size) for rank, size in enumerate(sizes)], axis)
