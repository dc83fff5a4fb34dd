"""Makes transformers' Llama from a checkpoint in Megatron's layout, whole or in tensor-parallel shards."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

_Shard = Mapping[str, Tensor]

_EMBEDDING, _HEAD = "tok_embeddings.weight", "output.weight"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Weight(NamedTuple):
    target: str  # the module in transformers' model
    shape: tuple[int, ...]  # in one shard
    axis: int | None  # along which the shards join; None if each has the whole


def from_megatron(state_dicts: _Shard | Sequence[_Shard], config: LlamaConfig) -> LlamaForCausalLM:
    """A model in eval mode, from one state dict or from the shards in the order of their ranks.

    It holds copies of the weights, in their dtype and on the device of the first shard's embedding.
    """
    shards = _as_shards(state_dicts)
    if not isinstance(config, LlamaConfig) or config.model_type != "llama":
        raise TypeError(f"config must be a LlamaConfig, not {type(config).__name__}")
    _check_config(config, len(shards))
    layout = _layout(config, shards)
    _check_shards(shards, layout, config)
    embedding = shards[0][_EMBEDDING]

    config = copy.deepcopy(config)
    config.dtype = embedding.dtype
    with torch.inference_mode(False):
        with torch.device("meta"):
            model: Any = LlamaForCausalLM(config)
        for key, weight in layout.items():
            if key == _HEAD and config.tie_word_embeddings:
                model.lm_head.weight = model.model.embed_tokens.weight
                continue
            for target, tensor in _convert(key, weight, shards, config):
                model.get_submodule(target).weight = torch.nn.Parameter(tensor)
        # The frequencies are in no checkpoint, and stay float32 whatever the weights are.
        with torch.device("cpu"):
            model.model.rotary_emb = type(model.model.rotary_emb)(config).to(embedding.device)
    return model.eval()


def _as_shards(state_dicts: Any) -> Sequence[_Shard]:
    shards = state_dicts if isinstance(state_dicts, (list, tuple)) else [state_dicts]
    if not shards:
        raise ValueError("state_dicts is empty: give a state dict for each tensor-parallel rank")
    for shard in shards:
        if not isinstance(shard, Mapping):
            raise TypeError(
                f"state_dicts must be a state dict or a list of them, and holds a {type(shard).__name__}: "
                "read each file with torch.load"
            )
    return shards


def _check_config(config: Any, shard_count: int) -> None:
    for name in ("attention_bias", "mlp_bias", "quantization_config"):
        if getattr(config, name, None):
            raise ValueError(f"config.{name} is set, and Megatron's layout has no weights for it: leave it unset")
    if config.hidden_act not in ("silu", "swish"):
        raise ValueError(f"config.hidden_act is {config.hidden_act!r}, and Megatron's layout computes 'silu': set that")
    if config.rope_parameters.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("config has a partial_rotary_factor, and Llama's rotary turns the whole head: leave it unset")
    if config.head_dim % 2:
        raise ValueError(f"config.head_dim is {config.head_dim}, and the rotary turns pairs of channels: make it even")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ValueError(
            f"config.num_attention_heads, {config.num_attention_heads}, is no multiple of config.num_key_value_heads, "
            f"{config.num_key_value_heads}: check both"
        )
    for name in ("num_key_value_heads", "intermediate_size"):
        if getattr(config, name) % shard_count:
            raise ValueError(
                f"config.{name} is {getattr(config, name)}, which {shard_count} shards cannot share equally: "
                "check it, and give each tensor-parallel rank's state dict once"
            )


def _layout(config: Any, shards: Sequence[_Shard]) -> dict[str, _Weight]:
    """By key, what each shard must hold."""
    count, hidden = len(shards), config.hidden_size
    queries = config.num_attention_heads * config.head_dim // count
    keys = config.num_key_value_heads * config.head_dim // count
    inner = config.intermediate_size // count
    layer = {
        "attention_norm": _Weight("input_layernorm", (hidden,), None),
        "attention.query_key_value": _Weight("self_attn", (queries + 2 * keys, hidden), 0),
        "attention.wo": _Weight("self_attn.o_proj", (hidden, queries), 1),
        "ffn_norm": _Weight("post_attention_layernorm", (hidden,), None),
        "feed_forward.w1": _Weight("mlp.gate_proj", (inner, hidden), 0),
        "feed_forward.w3": _Weight("mlp.up_proj", (inner, hidden), 0),
        "feed_forward.w2": _Weight("mlp.down_proj", (hidden, inner), 1),
    }

    def vocabulary(key: str, target: str) -> _Weight:
        """The config does not tell the padding, so the first shard's rows count if they are enough."""
        first = shards[0].get(key)
        rows = len(first) if isinstance(first, Tensor) and first.dim() == 2 else 0
        return _Weight(target, (max(rows, -(-config.vocab_size // count)), hidden), 0)

    layout = {_EMBEDDING: vocabulary(_EMBEDDING, "model.embed_tokens")}
    for index in range(config.num_hidden_layers):
        for name, weight in layer.items():
            layout[f"layers.{index}.{name}.weight"] = weight._replace(target=f"model.layers.{index}.{weight.target}")
    return layout | {"norm.weight": _Weight("model.norm", (hidden,), None), _HEAD: vocabulary(_HEAD, "lm_head")}


def _check_shards(shards: Sequence[_Shard], layout: dict[str, _Weight], config: LlamaConfig) -> None:
    tied = config.tie_word_embeddings
    if tied and not any(_HEAD in shard for shard in shards):
        layout = {key: weight for key, weight in layout.items() if key != _HEAD}
    dtypes = Counter(x.dtype for shard in shards for x in shard.values() if isinstance(x, Tensor))
    dtype = max(_DTYPES, key=lambda dtype: (dtypes[dtype], dtype is torch.float32))

    faults = defaultdict(list)
    for number, shard in enumerate(shards):
        for key in {**layout, **shard}:
            fault = _fault(key, shard, layout, dtype)
            if not fault and layout[key].axis is None and not _fault(key, shards[0], layout, dtype):
                fault = None if _equal(shard[key], shards[0][key]) else "differs from shard 0's: mix no checkpoints"
            if fault:
                faults[f"{key} {fault}"].append(str(number))
    if faults:
        lines = [f"  shard{'s' * (len(where) > 1)} {', '.join(where)}: {fault}" for fault, where in faults.items()]
        raise ValueError(
            f"the checkpoint does not fit the config as {len(shards)} tensor-parallel shard(s). Check the config's "
            "sizes, and give every rank's state dict, with no prefix on its keys.\n" + "\n".join(lines)
        )
    if tied and _HEAD in layout:
        head, embedding = (_join(key, layout[key], shards)[: config.vocab_size] for key in (_HEAD, _EMBEDDING))
        if not _equal(head, embedding):
            raise ValueError(f"{_HEAD} differs from {_EMBEDDING}: set config.tie_word_embeddings to False")


def _fault(key: str, shard: _Shard, layout: dict[str, _Weight], dtype: torch.dtype) -> str | None:
    if key not in layout:
        return "is extra"
    if key not in shard:
        return "is missing" + (": a head that is the embedding needs config.tie_word_embeddings" * (key == _HEAD))
    tensor, shape = shard[key], layout[key].shape
    if not isinstance(tensor, Tensor):
        return f"is a {type(tensor).__name__}, not a tensor"
    if tensor.shape != shape:
        return f"has shape {list(tensor.shape)}, not {list(shape)}"
    if tensor.is_meta:
        return "is on the meta device, and holds no values"
    if tensor.dtype is not dtype:
        return f"is {tensor.dtype}, not {dtype}: cast all weights to one float dtype"
    return None


def _equal(first: Tensor, second: Tensor) -> bool:
    return first is second or torch.equal(first, second.to(first.device))


def _join(key: str, weight: _Weight, shards: Sequence[_Shard]) -> Tensor:
    """The whole weight, in new memory."""
    device = shards[0][_EMBEDDING].device
    parts = shards[:1] if weight.axis is None else shards
    return torch.cat([shard[key].detach().to(device) for shard in parts], weight.axis or 0)


def _convert(key: str, weight: _Weight, shards: Sequence[_Shard], config: Any) -> Iterator[tuple[str, Tensor]]:
    """The modules that a key fills, each with its weight."""
    whole = _join(key, weight, shards)
    if key.endswith("query_key_value.weight"):
        # Multi-head rows, [H, 3, D], are grouped ones with one query in each group.
        queries = config.num_attention_heads // config.num_key_value_heads
        groups = whole.unflatten(0, (config.num_key_value_heads, queries + 2, config.head_dim))
        for name, rows in zip("qkv", groups.split([queries, 1, 1], 1), strict=True):
            yield f"{weight.target}.{name}_proj", rows.clone(memory_format=torch.contiguous_format).flatten(0, 2)
    elif key in (_EMBEDDING, _HEAD) and len(whole) > config.vocab_size:
        yield weight.target, whole[: config.vocab_size].clone()
    else:
        yield weight.target, whole
