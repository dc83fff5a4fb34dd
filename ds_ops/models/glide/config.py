"""The drafter's config, which is also the format of its checkpoints.

A stored field never changes its meaning. Defaults are resolved when a config is made, and written out, so that a later
default cannot change a stored drafter. Whatever an earlier release would compute wrongly needs a new FORMAT_VERSION.
"""

import copy
import math
import os
from dataclasses import dataclass
from typing import Any, Self

import torch
from huggingface_hub.dataclasses import strict
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ds_ops.ops import Rotary

FORMAT_VERSION = 2


@strict
class GlideLlamaConfig(LlamaConfig):
    """Llama's config, and in the `large_` fields the last attention layer of the target.

    Args:
        format_version: None for a checkpoint of ColossalAI's, which stores only the next two fields. It becomes 2
            with `draft_vocab_size`, and otherwise stays 1, which earlier releases read too.
        large_hidden_size: the target's hidden size.
        large_num_attention_heads: its query heads, and the glimpse's.
        large_num_key_value_heads: None accepts any count that divides the heads.
        large_head_dim: by default the hidden size over the heads.
        large_attention_scale: multiplies the scores; by default 1 / sqrt(head size).
        large_rope_inv_freq: the float32 frequencies, and none for a target without rotary. By default those of the
            drafter's own rope over the target's head size. With the next two, as in `Rotary`.
        glimpse: False for a drafter without cross-attention.
        draft_vocab_size: the rows of a head that has only some of the target's tokens. None gives it all `vocab_size`.
    """

    model_type = "glide_llama"

    format_version: int | None = 1
    large_hidden_size: int = 4096
    large_num_attention_heads: int = 32
    large_num_key_value_heads: int | None = None
    large_head_dim: int | None = None
    large_attention_scale: float | int | None = None
    large_rope_inv_freq: list[float | int] | None = None
    large_rope_interleaved: bool = False
    large_rope_scale: float | int | None = None
    glimpse: bool = True
    draft_vocab_size: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)  # ColossalAI's says "llama", and would hide the class's
        super().__post_init__(**kwargs)
        glimpse = _resolve(self)
        if self.draft_vocab_size is not None:
            _check_small_head(self, self.draft_vocab_size)
            self.format_version = 2
        if not glimpse.colossal:
            self.large_head_dim, self.large_attention_scale = glimpse.head_size, glimpse.scale
            self.large_rope_inv_freq = glimpse.rotary.inv_freq.tolist() if glimpse.rotary else []
            self.large_rope_scale = glimpse.rotary.scale if glimpse.rotary else 1.0

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        stored, rest = super().get_config_dict(*args, **kwargs)
        if stored.get("model_type") == LlamaConfig.model_type:  # as ColossalAI saves it
            stored["model_type"] = cls.model_type
        return stored, rest

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        return super().from_dict(config_dict | {"format_version": stored_version(config_dict)}, **kwargs)

    @classmethod
    def from_json_file(cls, json_file: str | os.PathLike[str]) -> Self:
        path = os.path.realpath(json_file, strict=True)  # or a missing file would be looked for on the Hub
        return cls.from_dict(cls.get_config_dict(path)[0])


def stored_version(stored: dict[str, Any]) -> int | None:
    """The format of a stored config. It is read before the other fields, whose types a newer format may change."""
    version = stored.get("format_version")
    if version is not None and (type(version) is not int or version < 1):
        raise ValueError(f"a drafter's format_version is a whole number from 1, or None for ColossalAI's: {version!r}")
    if version is not None and version > FORMAT_VERSION:
        raise ValueError(
            f"the drafter has format version {version}, and this ds_ops reads up to {FORMAT_VERSION}: upgrade ds_ops"
        )
    return version


@dataclass(frozen=True)
class Glimpse:
    """The cross-attention: plain attention of a rotated query to all the keys that the target has cached."""

    heads: int
    kv_heads: int | None  # None where the config does not say
    head_size: int
    scale: float
    rotary: Rotary | None  # of the query; its frequencies are on the CPU
    # ColossalAI's drafters glimpse only in steps of one token, and add `n_spec_tokens` to every position.
    colossal: bool


def describe_glimpse(config: GlideLlamaConfig) -> Glimpse | None:
    """None for a drafter without cross-attention."""
    return _resolve(config) if config.glimpse else None


def _check_small_head(config: GlideLlamaConfig, rows: int) -> None:
    if not 1 <= rows <= config.vocab_size:
        raise ValueError(f"draft_vocab_size must be from 1 to vocab_size, {config.vocab_size}, not {rows}")
    if config.tie_word_embeddings:
        raise ValueError("a head of draft_vocab_size rows cannot be the embedding: set tie_word_embeddings=False")
    if config.format_version is None:
        raise ValueError("ColossalAI's format has no draft_vocab_size: leave out that, or format_version=None")


def _resolve(config: GlideLlamaConfig) -> Glimpse:
    colossal = stored_version(vars(config)) is None
    for name in ("large_hidden_size", "large_num_attention_heads", "large_num_key_value_heads", "large_head_dim"):
        if (size := getattr(config, name)) is not None and size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}")
    heads, kv_heads = config.large_num_attention_heads, config.large_num_key_value_heads
    if config.large_head_dim is None and config.large_hidden_size % heads:
        raise ValueError(
            f"large_hidden_size, {config.large_hidden_size}, is no multiple of large_num_attention_heads, {heads}: "
            "correct them, or give large_head_dim"
        )
    if kv_heads is not None and heads % kv_heads:
        raise ValueError(f"large_num_key_value_heads, {kv_heads}, must divide large_num_attention_heads, {heads}")
    head_size = config.large_head_dim or config.large_hidden_size // heads
    scale = head_size**-0.5 if config.large_attention_scale is None else float(config.large_attention_scale)
    if not 0 < scale < math.inf:
        raise ValueError(f"large_attention_scale must be positive and finite, not {scale}")
    with torch.device("cpu"):  # a model is often built on the meta device
        return Glimpse(heads, kv_heads, head_size, scale, _rotary(config, head_size), colossal)


def _rotary(config: GlideLlamaConfig, head_size: int) -> Rotary | None:
    inv_freq: torch.Tensor
    if config.large_rope_inv_freq is None:
        widened = copy.copy(config)
        widened.head_dim = head_size
        own = LlamaRotaryEmbedding(widened)
        inv_freq, scale = own.inv_freq, own.attention_scaling
    else:
        inv_freq, scale = torch.tensor(config.large_rope_inv_freq, dtype=torch.float32), 1.0
    if 2 * len(inv_freq) > head_size:
        raise ValueError(
            f"large_rope_inv_freq has {len(inv_freq)} frequencies, and a head of size {head_size} has only "
            f"{head_size // 2} pairs to turn"
        )
    scale = scale if config.large_rope_scale is None else config.large_rope_scale
    return Rotary(inv_freq, config.large_rope_interleaved, scale) if len(inv_freq) else None
