"""The drafter as a transformers model."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import (
    LlamaDecoderLayer,
    LlamaForCausalLM,
    LlamaModel,
    LlamaPreTrainedModel,
)

from ds_ops.models.compat import CACHE_NAME, given_cache
from ds_ops.models.glide.config import GlideLlamaConfig, Glimpse, describe_glimpse, stored_version
from ds_ops.ops import attention_with_cache

# Given queries [B, S, H, D] that are not yet rotated, and their positions [B or 1, S], it attends to the target's keys.
Look = Callable[[Tensor, Tensor], Tensor]

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token", "revision", "subfolder", "proxies")


@dataclass
class GlideInput:
    """The paged cache of the target's last layer. The drafter reads it in place."""

    block_tables: Tensor | None = None  # int32 [B, pages of a sequence]
    large_k_cache: Tensor | None = None  # [blocks, Hkv, block_size, D], rotated
    large_v_cache: Tensor | None = None
    sequence_lengths: Tensor | None = None  # int32 [B]: the keys that the target has written
    n_spec_tokens: int = 5  # only ColossalAI's drafters read it

    @property
    def glimpse_ready(self) -> bool:
        tensors = (self.block_tables, self.large_k_cache, self.large_v_cache, self.sequence_lengths)
        return all(tensor is not None for tensor in tensors)


class GlideCrossAttention(nn.Module):
    def __init__(self, hidden_size: int, glimpse: Glimpse) -> None:
        super().__init__()
        self.head_dim = glimpse.head_size
        self.q_proj = nn.Linear(hidden_size, glimpse.heads * glimpse.head_size, bias=False)
        self.o_proj = nn.Linear(glimpse.heads * glimpse.head_size, hidden_size, bias=False)

    def forward(self, hidden: Tensor, positions: Tensor, look: Look) -> Tensor:
        return self.o_proj(look(self.q_proj(hidden).unflatten(2, (-1, self.head_dim)), positions).flatten(2))


class GlideLlamaDecoderLayer(LlamaDecoderLayer):
    def __init__(self, config: GlideLlamaConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        glimpse = describe_glimpse(config)
        self.cross_attn = GlideCrossAttention(config.hidden_size, glimpse) if glimpse else None

    def forward(self, hidden_states: Tensor, *, look: Look | None = None, **kwargs: Any) -> Tensor:  # type: ignore[override]
        hidden = hidden_states + self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)[0]
        if look is not None and self.cross_attn is not None:
            hidden = hidden + self.cross_attn(hidden, kwargs["position_ids"], look)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class GlideLlamaModel(LlamaModel):
    config: GlideLlamaConfig
    _no_split_modules = ["GlideLlamaDecoderLayer"]  # noqa: RUF012

    def __init__(self, config: GlideLlamaConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList(GlideLlamaDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.glimpse = describe_glimpse(config)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        glide_input: GlideInput | None = None,
        **kwargs: Any,
    ) -> Any:
        """Llama's, with a glimpse of `glide_input`."""
        tokens = kwargs.get("inputs_embeds") if input_ids is None else input_ids
        if glide_input is not None and self.glimpse is not None and tokens is not None:
            if not glide_input.glimpse_ready:
                warnings.warn(
                    "glide_input lacks one of block_tables, large_k_cache, large_v_cache and sequence_lengths, "
                    "so the drafter runs without its glimpse",
                    stacklevel=2,
                )
            elif tokens.shape[1] == 1 or not self.glimpse.colossal:
                _check_input(glide_input, self.glimpse, tokens)
                kwargs["look"] = partial(_look_at_pages, glide_input, self.glimpse)
            if self.glimpse.colossal:
                position_ids = _positions(position_ids, tokens, kwargs) + glide_input.n_spec_tokens
        return super().forward(input_ids, attention_mask, position_ids, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the frequencies in float32 through `to` and `half`, since rounded ones spoil far positions."""
        exact = dict(self.rotary_emb.named_buffers(remove_duplicate=False))
        super()._apply(fn, recurse)
        for name, before in exact.items():
            if (after := getattr(self.rotary_emb, name)).dtype != before.dtype:
                setattr(self.rotary_emb, name, before.to(after.device))
        return self


class GlideLlamaForCausalLM(LlamaForCausalLM):
    """A Llama whose `forward` also takes `glide_input=`, and then attends to its target's cache in each layer."""

    config: GlideLlamaConfig
    draft_vocabulary: Tensor | None  # int64, rising: the target's token for each row of a small head
    _no_split_modules = GlideLlamaModel._no_split_modules

    def __init__(self, config: GlideLlamaConfig) -> None:
        if not isinstance(config, GlideLlamaConfig):
            raise TypeError(f"a GLIDE drafter needs a ds_ops.GlideLlamaConfig, not {type(config).__name__}")
        LlamaPreTrainedModel.__init__(self, config)  # Llama's own would first build a model to throw away
        self.model = GlideLlamaModel(config)
        self.vocab_size = config.vocab_size
        rows = config.draft_vocab_size
        self.lm_head = nn.Linear(config.hidden_size, rows or config.vocab_size, bias=False)
        self.register_buffer("draft_vocabulary", None if rows is None else torch.arange(rows))
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        """Llama's. The logits are as wide as the target's, with -inf for the tokens that a small head lacks."""
        inputs = dict(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, **kwargs)
        inputs |= {"inputs_embeds": inputs_embeds, "use_cache": use_cache, "logits_to_keep": logits_to_keep}
        if past_key_values is not None:
            inputs[CACHE_NAME] = past_key_values
        if self.draft_vocabulary is None:
            return super().forward(**inputs, labels=labels)
        return_dict = inputs.pop("return_dict", None)
        output = super().forward(**inputs, return_dict=True)
        logits = output.logits.new_full((*output.logits.shape[:-1], self.config.vocab_size), -torch.inf)
        logits = logits.index_copy_(-1, self.draft_vocabulary.to(logits.device), output.logits)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        output = type(output)(**{**output, "loss": loss, "logits": logits})
        return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """ColossalAI's users pass a new config with the checkpoint. The weights' format is the checkpoint's still."""
        config = kwargs.get("config")
        if isinstance(config, GlideLlamaConfig) and pretrained_model_name_or_path is not None:
            options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
            stored, _ = GlideLlamaConfig.get_config_dict(pretrained_model_name_or_path, **options)
            if stored:
                kwargs["config"] = copy.deepcopy(config)
                kwargs["config"].format_version = stored_version(stored)
        loaded: Any = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        check_draft_vocabulary(loaded[0] if kwargs.get("output_loading_info") else loaded)
        return loaded


def check_draft_vocabulary(drafter: GlideLlamaForCausalLM) -> None:
    """Refuses a small head whose rows are not different tokens of the target. It waits for the GPU."""
    tokens, size = drafter.draft_vocabulary, drafter.config.vocab_size
    if tokens is None or tokens.is_meta:
        return
    is_list = tokens.shape == (drafter.lm_head.out_features,) and tokens.dtype is torch.int64
    if not is_list or tokens[0] < 0 or tokens[-1] >= size or (tokens.diff() <= 0).any():
        raise ValueError(
            f"the drafter's draft_vocabulary must be {drafter.lm_head.out_features} rising int64 ids below {size}, "
            "one for each row of its head: restore it, or train the drafter again"
        )


def _positions(position_ids: Tensor | None, tokens: Tensor, arguments: dict[str, Any]) -> Tensor:
    if position_ids is not None:
        return position_ids
    start = 0 if (cache := given_cache(arguments)) is None else cache.get_seq_length()
    return torch.arange(tokens.shape[1], device=tokens.device)[None] + start


def _check_input(pages: Any, glimpse: Glimpse, tokens: Tensor) -> None:
    """The op checks as much, but only after self-attention has written to the drafter's cache."""
    shape = pages.large_k_cache.shape
    if len(shape) != 4 or shape != pages.large_v_cache.shape:
        raise ValueError(
            "large_k_cache and large_v_cache must both be [blocks, Hkv, block_size, D], "
            f"not {list(shape)} and {list(pages.large_v_cache.shape)}"
        )
    if shape[3] != glimpse.head_size:
        raise ValueError(f"the drafter is for a head size of {glimpse.head_size}, and the cache has {shape[3]}")
    if not shape[1] or glimpse.heads % shape[1] or glimpse.kv_heads not in (None, shape[1]):
        wanted = glimpse.kv_heads or f"a divisor of {glimpse.heads}"
        raise ValueError(f"the drafter is for {wanted} KV heads, and the cache has {shape[1]}")
    for name, rank in (("block_tables", 2), ("sequence_lengths", 1)):
        tensor = getattr(pages, name)
        if tensor.dim() != rank or len(tensor) != len(tokens) or tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"{name} must be integers of rank {rank}, for each of the {len(tokens)} sequences, "
                f"not {tensor.dtype} {list(tensor.shape)}"
            )


def _look_at_pages(pages: Any, glimpse: Glimpse, q: Tensor, positions: Tensor) -> Tensor:
    return attention_with_cache(
        q.to(pages.large_k_cache.dtype),
        pages.large_k_cache,
        pages.large_v_cache,
        cache_lengths=pages.sequence_lengths.to(q.device, torch.int32),
        block_table=pages.block_tables.to(q.device, torch.int32),
        rotary=glimpse.rotary,
        position_ids=positions if glimpse.rotary else None,
        causal=False,
        scale=glimpse.scale,
    ).to(q.dtype)
