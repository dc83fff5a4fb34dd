"""Stateless attention ops: check, then kernel or fallback."""

from ds_ops.ops.adapters import adapters_of, project_adapted
from ds_ops.ops.attention_kernels import MAX_DECODE_TOKENS, attend_placed, place_of, with_few_keys
from ds_ops.ops.checks import DTYPES, MASK_DTYPES
from ds_ops.ops.choice import (
    MAX_HEAD_SIZE,
    Path,
    has_extension,
    on_kernels,
    path,
    prepare,
    prepare_batching,
    prepare_quantized,
)
from ds_ops.ops.delta import delta_obstacle, mix_delta
from ds_ops.ops.eager import fused_decode
from ds_ops.ops.experts import experts_obstacle, mix_experts, score_experts
from ds_ops.ops.functional import attention, attention_with_cache
from ds_ops.ops.latent import attend_latent, is_long_chunk, latent_obstacle
from ds_ops.ops.layers import choose, embed, gate, move, normalize, normalize_heads, project, project_with_norm
from ds_ops.ops.masks import as_mask
from ds_ops.ops.rotary import Rotary
from ds_ops.ops.routing import attend, attend_cached, rotate, softmax, unwatched
from ds_ops.ops.trees import accept, grow, offer, plant

__all__ = [
    "DTYPES",
    "MASK_DTYPES",
    "MAX_DECODE_TOKENS",
    "MAX_HEAD_SIZE",
    "Path",
    "Rotary",
    "accept",
    "adapters_of",
    "as_mask",
    "attend",
    "attend_cached",
    "attend_latent",
    "attend_placed",
    "attention",
    "attention_with_cache",
    "choose",
    "delta_obstacle",
    "embed",
    "experts_obstacle",
    "fused_decode",
    "gate",
    "grow",
    "has_extension",
    "is_long_chunk",
    "latent_obstacle",
    "mix_delta",
    "mix_experts",
    "move",
    "normalize",
    "normalize_heads",
    "offer",
    "on_kernels",
    "path",
    "place_of",
    "plant",
    "prepare",
    "prepare_batching",
    "prepare_quantized",
    "project",
    "project_adapted",
    "project_with_norm",
    "rotate",
    "score_experts",
    "softmax",
    "unwatched",
    "with_few_keys",
]
