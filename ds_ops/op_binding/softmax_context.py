"""DeepSpeed's SoftmaxContextOp: rotary, cache append and attention for one layer."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ds_ops import fallback, ops
from ds_ops.cache import InferenceContext, static_shapes
from ds_ops.op_binding import arguments, decode
from ds_ops.op_binding.base import ContextOp, activation_dtype, check_config, has_kernels
from ds_ops.options import Operands, Options

if TYPE_CHECKING:
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig

ContextKeysValues = tuple[Tensor, Tensor, Tensor]


def _entry_point(name: str, kernel_dtype: torch.dtype | None) -> Callable[..., ContextKeysValues]:
    """Makes the method for the kernels of one dtype, or, with None, for the fallback in the config's dtype."""

    def softmax_context(
        self: "SoftmaxContextOp",
        query_key_value: Tensor,
        attn_mask: Tensor | None,
        rotary_dim: int,
        rotate_half: bool,
        rotate_every_two: bool,
        heads: int,
        num_kv: int,
        norm_factor: float,
        triangular_masking: bool,
        local_attention: bool,
        window_size: int,
        no_masking: bool,
        layer_id: int,
        num_layers: int,
        alibi: Tensor | None,
        rope_theta: float,
        is_prompt: bool,
        token_idx: Tensor | None,
        position_ids: Tensor | None,
    ) -> ContextKeysValues:
        context = self.inference_context
        mask = None if no_masking else attn_mask
        signature = None
        if kernel_dtype is not None and not is_prompt:
            # The types count too, because 8.0 equals 8 and is refused.
            sizes = heads, num_kv, window_size, type(heads), type(num_kv), type(window_size)
            rotary = rotary_dim, rotate_half, rotate_every_two, rope_theta
            settings = kernel_dtype, arguments.scale_of(norm_factor), triangular_masking, local_attention, sizes, rotary
            signature = decode.signature_of(query_key_value, mask, alibi, position_ids, token_idx, settings)
            if signature is not None and (plan := context.plans.get(signature)):
                results = decode.repeat(
                    plan, context, query_key_value, mask, alibi, position_ids, token_idx, layer_id, num_layers
                )
                if results is not None:
                    return results

        q, k, v = arguments.split_heads(query_key_value, heads, num_kv, kernel_dtype or activation_dtype(self.config))
        batch, tokens, _, head_size = q.shape
        workspace, slots = context.make_room(layer_id, num_layers, k, is_prompt, token_idx)

        mask = arguments.mask_of(mask, batch, heads, tokens, slots, q)
        key_bias = arguments.key_bias_of(alibi, batch, heads, slots, q, may_be_short=token_idx is not None)
        lengths = None
        if token_idx is not None:
            lengths = static_shapes.cache_lengths(token_idx, batch, tokens, is_prompt)
            if is_prompt:
                mask = static_shapes.hide_padding(mask, token_idx, tokens)
        window = arguments.window_of(local_attention, window_size)
        options = Options(arguments.scale_of(norm_factor), bool(triangular_masking), window, None, None, mask, key_bias)
        rotation = arguments.rotation_of(
            context, q, rotary_dim, rotate_half, rotate_every_two, rope_theta, position_ids
        )

        first_use = workspace.stored(layer_id) is None
        keys, values = workspace.views(layer_id, slots, k)
        try:
            output = ops.attend_cached(
                Operands(q, keys, values, k, v, lengths), rotation, options, force_fallback=kernel_dtype is None
            )
        except BaseException:
            # A refused call must not settle the layer's heads, dtype or device.
            if first_use:
                workspace.release(layer_id)
            raise
        if signature is not None:
            decode.remember(context, signature, q, k, rotation, options)
        context.ledger.record(layer_id, batch, slots, is_prompt, token_idx)
        if layer_id == num_layers - 1:
            context.ledger.advance()
        return output.view(batch, tokens, heads * head_size), keys, values

    softmax_context.__name__, softmax_context.__qualname__ = name, f"SoftmaxContextOp.{name}"
    return softmax_context


class SoftmaxContextOp(ContextOp):
    """One layer's attention over the context's KV workspace, which `WorkspaceOp.allocate_workspace` sets up."""

    config: "DeepSpeedInferenceConfig"

    softmax_context_fp16 = _entry_point("softmax_context_fp16", torch.float16)
    softmax_context_bf16 = _entry_point("softmax_context_bf16", torch.bfloat16)
    softmax_context_fp32 = _entry_point("softmax_context_fp32", torch.float32)
    softmax_context_fallback = _entry_point("softmax_context_fallback", None)

    bias_add_transform_0213 = staticmethod(fallback.bias_add_transform_0213)
    transform4d_0213 = staticmethod(fallback.transform4d_0213)

    def __init__(self, config: "DeepSpeedInferenceConfig", *, context: InferenceContext | None = None) -> None:
        super().__init__(config, context)
        check_config(config, "dtype", "rotary_dim")
        kernel = {
            torch.float16: self.softmax_context_fp16,
            torch.bfloat16: self.softmax_context_bf16,
            torch.float32: self.softmax_context_fp32,
        }[activation_dtype(config)]
        self.softmax_context_func = kernel if has_kernels() else self.softmax_context_fallback

    @staticmethod
    def repeat_kv(hidden_states: Tensor, n_rep: int) -> Tensor:
        """[B, Hkv, T, D] as [B, Hkv * n_rep, T, D]. A single head is returned as it is, since it broadcasts."""
        if hidden_states.dim() != 4:
            raise ValueError(f"hidden_states must be [B, Hkv, T, D], and is {list(hidden_states.shape)}")
        if n_rep <= 1 or hidden_states.shape[1] == 1:
            return hidden_states
        return hidden_states.repeat_interleave(n_rep, dim=1)

    def forward(
        self,
        query_key_value: Tensor,
        attn_mask: Tensor | None,
        heads: int,
        num_kv: int,
        norm_factor: float,
        no_masking: bool,
        layer_id: int,
        num_layers: int,
        alibi: Tensor | None,
        is_prompt: bool,
        token_idx: Tensor | None,
        position_ids: Tensor | None,
    ) -> ContextKeysValues:
        """Returns the context [B, S, H * D], and the layer's keys and values [B, Hkv, T, D] as views of the workspace.

        query_key_value: [B, S, (H + 2 * Hkv) * D]; all of Q, then K, then V.
        attn_mask: [B, T] or [B, H or 1, S or 1, T]; additive, or bool or 0/1 integers that mean keep. Keys past a short
            mask's end are hidden. None, a 1-D tensor and `no_masking` mean no mask.
        num_kv: Hkv; 0 or less means H.
        norm_factor: scores are multiplied by its square.
        alibi: [B * H, 1, T], or such rows for every rank; added to the scaled scores. None or 1-D means none.
        is_prompt: True starts new sequences, False appends; both take any S. Tokens count after the last layer.
        token_idx: for static shapes, a tensor that counts the valid tokens, the new ones included. A prompt is padded
            on the right, and T is the capacity. A count out of range raises on a CPU; on a GPU it gives NaN.
        position_ids: [B or 1, S] rotary positions; by default, the tokens' places in the cache.
        """
        config = self.config
        if alibi is not None:
            alibi = arguments.rows_of_this_rank(alibi, query_key_value.shape[0] * heads, config.mp_size)
        return self.softmax_context_func(
            query_key_value,
            attn_mask,
            config.rotary_dim,
            config.rotate_half,
            config.rotate_every_two,
            heads,
            num_kv,
            norm_factor,
            config.triangular_masking,
            config.local_attention,
            config.window_size,
            no_masking,
            layer_id,
            num_layers,
            alibi,
            config.rope_theta,
            is_prompt,
            token_idx,
            position_ids,
        )
