"""DeepSpeed's SoftmaxOp: the softmax stage alone."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.op_binding import arguments
from ds_ops.op_binding.base import check_config, has_kernels
from ds_ops.ops.checks import check_is_tensor
from ds_ops.options import Options

if TYPE_CHECKING:
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig


def _entry_point(name: str, force_fallback: bool) -> Callable[..., Tensor]:
    def softmax(
        attn_scores: Tensor,
        attn_mask: Tensor | None,
        alibi: Tensor | None,
        triangular: bool,
        recompute: bool,
        local_attention: bool,
        window_size: int,
        async_op: bool,
        layer_scale: float,
        head_offset: int,
        mp_size: int,
    ) -> Tensor:
        check_is_tensor("attn_scores", attn_scores)
        if attn_scores.dim() != 4:
            raise ValueError(f"attn_scores must be [B, H, S, T], and is {list(attn_scores.shape)}")
        batch, heads, tokens, keys = attn_scores.shape
        if mp_size > 1 and isinstance(alibi, Tensor) and alibi.dim() == 3 and len(alibi) == batch * heads * mp_size:
            alibi = _heads_of_this_rank(alibi, batch, heads, head_offset, mp_size)
        options = Options(
            layer_scale,
            causal=bool(triangular),
            window=arguments.window_of(local_attention, window_size),
            mask=arguments.mask_of(attn_mask, batch, heads, tokens, keys, attn_scores),
            key_bias=arguments.key_bias_of(alibi, batch, heads, keys, attn_scores),
        )
        return ops.softmax(attn_scores, options, force_fallback=force_fallback)

    softmax.__name__, softmax.__qualname__ = name, f"SoftmaxOp.{name}"
    return softmax


def _heads_of_this_rank(alibi: Tensor, batch: int, heads: int, head_offset: int, mp_size: int) -> Tensor:
    """Here, unlike in SoftmaxContextOp, DeepSpeed lays the rows out by sequence and then by the whole model's heads."""
    last_offset = heads * (mp_size - 1)
    if not 0 <= head_offset <= last_offset:
        raise ValueError(f"head_offset must be 0 to {last_offset} for {mp_size} ranks' heads, and is {head_offset}")
    return alibi.unflatten(0, (batch, heads * mp_size)).narrow(1, head_offset, heads).flatten(0, 1)


class SoftmaxOp(torch.nn.Module):
    """Turns attention scores into weights, in float32, and returns them as a new tensor of the scores' dtype."""

    _softmax_kernel = staticmethod(_entry_point("_softmax_kernel", force_fallback=False))
    softmax_fallback = staticmethod(_entry_point("softmax_fallback", force_fallback=True))

    def __init__(self, config: "DeepSpeedInferenceConfig") -> None:
        super().__init__()
        check_config(config, "heads", "mp_size")
        self.config = config
        self.num_attention_heads_per_partition = config.heads // config.mp_size
        self.softmax_func = self._softmax_kernel if has_kernels() else self.softmax_fallback

    def forward(
        self,
        attn_scores: Tensor,
        attn_mask: Tensor | None,
        alibi: Tensor | None,
        triangular: bool,
        recompute: bool,
        local_attention: bool,
        window_size: int,
        async_op: bool,
        layer_scale: float,
        head_offset: int,
    ) -> Tensor:
        """Scales scores [B, H, S, T] by `layer_scale`, adds `alibi`, then applies the mask, causal and window rules.

        `attn_mask` and `alibi` are SoftmaxContextOp's. An `alibi` of [B * H * config.mp_size, 1, T] holds all the
        model's heads, of which this rank's start at `head_offset`. `recompute` and `async_op` do not bear on the
        result: the work always goes to the current stream.
        """
        return self.softmax_func(
            attn_scores,
            attn_mask,
            alibi,
            triangular,
            recompute,
            local_attention,
            window_size,
            async_op,
            layer_scale,
            head_offset,
            self.config.mp_size,
        )
