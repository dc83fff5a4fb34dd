"""The ops on real tensors: check, then kernel or fallback."""

from torch import Tensor

from ds_ops import fallback
from ds_ops.ops import attention_checks, attention_kernels, cache_checks, checks, choice
from ds_ops.options import Operands, Options, Rotation

# A call with no query goes to the fallback unannounced: it computes nothing, and a kernel's grid cannot be empty.


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None
) -> Tensor:
    if cu_seqlens_q is not None and cu_seqlens_k is not None:
        attention_checks.check_packed(q, k, v, options, cu_seqlens_q, cu_seqlens_k)
        if not cu_seqlens_q.is_cpu:  # unseen by the host; where they fell, no block would find some rows to write them
            cu_seqlens_q = cu_seqlens_q.cummax(0).values
        cu_seqlens_q, cu_seqlens_k = (bounds.to(q.device, non_blocking=True) for bounds in (cu_seqlens_q, cu_seqlens_k))
    elif cu_seqlens_q is None and cu_seqlens_k is None:
        attention_checks.check_attend(q, k, v, options)
    else:
        missing = "cu_seqlens_q" if cu_seqlens_q is None else "cu_seqlens_k"
        raise ValueError(f"{missing} is missing: give both cu_seqlens_q and cu_seqlens_k, or neither")
    arguments = q, k, v, without_endless_window(options), cu_seqlens_q, cu_seqlens_k
    if not q.numel():
        return fallback.attend(*arguments)
    return choice.run(attention_kernels.attend, fallback.attend, q.device, q.shape[-1], *arguments)


def attend_cached(operands: Operands, rotation: Rotation | None, options: Options, force_fallback: bool) -> Tensor:
    q = operands.q
    cache_checks.check_cached(operands, rotation, options)
    arguments = operands, rotation, without_endless_window(options)
    if force_fallback or not q.numel():
        return fallback.attend_cached(*arguments)
    is_fp8 = options.cache_scales is not None
    return choice.run(
        attention_kernels.attend_cached, fallback.attend_cached, q.device, q.shape[3], *arguments, fp8_cache=is_fp8
    )


def fused_decode(
    q: Tensor, k: Tensor, rotation: Rotation | None, options: Options
) -> attention_kernels.FusedDecode | None:
    """The decode kernel for calls like one that `attend_cached` has served, or None if they run on anything else."""
    arguments = q, k, rotation, without_endless_window(options)
    return choice.run(attention_kernels.fused_decode, lambda *_: None, q.device, q.shape[3], *arguments)


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    attention_checks.check_rotate(x, angles)
    if not x.numel():
        return x.new_empty(x.shape)
    return choice.run(attention_kernels.rotate, fallback.turn, x.device, x.shape[3], x, angles, interleaved)


def softmax(scores: Tensor, options: Options, force_fallback: bool) -> Tensor:
    attention_checks.check_softmax(scores, options)
    options = without_endless_window(options)
    if force_fallback or not scores.numel():
        return fallback.softmax(scores, options)
    return choice.run(attention_kernels.softmax, fallback.softmax, scores.device, None, scores, options)


def without_endless_window(options: Options) -> Options:
    """Drops a window that is wider than any call, and so may not fit the integers below."""
    if options.window is not None and options.window >= checks.TOKEN_LIMIT:
        return options._replace(window=None)
    return options
