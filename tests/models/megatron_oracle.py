"""Checkpoints in Megatron's layout, and the forward pass that they define, with each shard computing its own part."""

import torch
from torch.nn.functional import linear, silu

from tests import oracle


def random_shards(config, count, dtype=torch.float32, vocabulary_padding=15):
    torch.manual_seed(0)
    hidden, inner = config.hidden_size, config.intermediate_size // count
    queries, keys = (n * config.head_dim // count for n in (config.num_attention_heads, config.num_key_value_heads))
    rows = (config.vocab_size + vocabulary_padding) // count
    shapes = {"tok_embeddings": (rows, hidden), "output": (rows, hidden)}
    norms = ["norm"]
    for index in range(config.num_hidden_layers):
        norms += [f"layers.{index}.attention_norm", f"layers.{index}.ffn_norm"]
        shapes |= {
            f"layers.{index}.attention.query_key_value": (queries + 2 * keys, hidden),
            f"layers.{index}.attention.wo": (hidden, queries),
            f"layers.{index}.feed_forward.w1": (inner, hidden),
            f"layers.{index}.feed_forward.w2": (hidden, inner),
            f"layers.{index}.feed_forward.w3": (inner, hidden),
        }
    if config.tie_word_embeddings:
        del shapes["output"]
    shared = {name: 1 + 0.2 * torch.randn(hidden) for name in norms}
    shards = [shared | {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()} for _ in range(count)]
    return [{f"{name}.weight": x.to(dtype, copy=True) for name, x in shard.items()} for shard in shards]


def logits(shards, config, ids):
    """In float64, from ids [B, S] to [B, S, vocabulary]."""
    embedding = torch.cat([shard["tok_embeddings.weight"] for shard in shards]).double()
    x = embedding[ids.t()]
    for index in range(config.num_hidden_layers):
        x = layer(shards, config, index, x)
    x = _norm(x, shards[0]["norm.weight"], config)
    head = embedding if config.tie_word_embeddings else torch.cat([shard["output.weight"] for shard in shards])
    return linear(x, head.double())[..., : config.vocab_size].transpose(0, 1)


def layer(shards, config, index, x, **options):
    """One layer over x [S, B, E], in x's dtype."""

    def each(name):
        return [shard[f"layers.{index}.{name}.weight"].to(x) for shard in shards]

    normed = _norm(x, each("attention_norm")[0], config)
    for qkv, wo in zip(each("attention.query_key_value"), each("attention.wo"), strict=True):
        x = x + linear(attention(linear(normed, qkv), config, **options).flatten(2), wo).transpose(0, 1)
    normed = _norm(x, each("ffn_norm")[0], config)
    for w1, w2, w3 in zip(*(each(f"feed_forward.w{n}") for n in (1, 2, 3)), strict=True):
        x = x + linear(silu(linear(normed, w1)) * linear(normed, w3), w2)
    return x


def attention(mixed, config, **options):
    """From a shard's projection [S, B, rows] to [B, S, its heads, D]."""
    group, size, rope = (
        config.num_attention_heads // config.num_key_value_heads,
        config.head_dim,
        config.rope_parameters,
    )
    heads = mixed.transpose(0, 1).unflatten(2, (-1, size))
    place = torch.arange(heads.shape[2], device=mixed.device) % (group + 2)
    q, k, v = heads[:, :, place < group], heads[:, :, place == group], heads[:, :, place == group + 1]
    inv_freq = rope["rope_theta"] ** -(torch.arange(0, size, 2).double() / size) / rope.get("factor", 1)
    q, k = (oracle.rotate(x, torch.arange(len(mixed))[None], inv_freq) for x in (q, k))
    return oracle.attention(q, k, v, causal=True, **options)


def _norm(x, weight, config):
    return x * (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).rsqrt() * weight.to(x)
