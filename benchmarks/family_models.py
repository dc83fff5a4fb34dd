"""Today's models in their real shapes, with random weights, and the bytes that a step of one reads."""

from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks import generate, traces
from ds_ops import ops
from ds_ops.fallback.quantized import RUN, Codes
from ds_ops.loading.quantized.experts import QuantizedExperts
from ds_ops.loading.quantized.layers import plain_experts, put_layer
from ds_ops.loading.quantized.stored_experts import MXFP4, Part

MODELS = {
    "qwen3-30b-a3b": transformers.Qwen3MoeConfig(
        hidden_size=2048,
        moe_intermediate_size=768,
        num_hidden_layers=48,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        vocab_size=151936,
    ),
    "gpt-oss-20b": transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32),
    "smollm3-3b": transformers.SmolLM3Config(),
    "qwen3-0.6b": traces.MODELS["qwen3-0.6b"],
    "llama8b": generate.MODELS["llama8b"],
}
_POPULARITY = 0.15  # the spread of the lengths of a router's rows: some experts get several times the tokens of others
_MXFP4_SCALE = 120  # which gives random codes the spread of random weights


@torch.no_grad()
def build(name: str) -> Any:
    model = generate.build(name, MODELS)
    model.generation_config.eos_token_id = None
    routers = [weight for key, weight in model.named_parameters() if key.endswith((".gate.weight", ".router.weight"))]
    if routers:  # random layers would drown the embedding, and then all tokens would pick the same experts
        model.get_input_embeddings().weight.normal_()
    for weight in routers:
        weight.normal_(std=weight.shape[1] ** -0.5).mul_(torch.randn_like(weight[:, :1]).mul_(_POPULARITY).exp_())
    return model


def with_mxfp4_experts(model: Any) -> Any:
    def read(part: Part) -> tuple[Codes, Any]:
        codes = torch.randint(16, part.shape, dtype=torch.uint8, device=model.device)
        return Codes("mxfp4", codes, torch.full_like(codes[:, ::RUN], _MXFP4_SCALE), (1, RUN)), MXFP4

    for name, shape in plain_experts(model).items():
        put_layer(model, name, QuantizedExperts(shape, read, model.dtype, model.device))
    return model


def picked_share(model: Any, tokens: torch.Tensor) -> float:
    """Of an injected model's experts, those that a pass over these tokens picks. It is 1 for a dense model."""
    shares, mix = [], ops.mix_experts

    def counting(x: Any, logits: Any, routing: Any, experts: Any, **options: Any) -> Any:
        shares.append(len(logits[:, -1].topk(routing.top_k).indices.unique()) / experts.number)
        return mix(x, logits, routing, experts, **options)

    with mock.patch.object(ops, "mix_experts", counting), torch.no_grad():
        model(tokens, logits_to_keep=1)
    return sum(shares) / len(shares) if shares else 1


def step_bytes(model: Any, workload: generate.Workload) -> float:
    """The weights that a step reads, and its caches. The picks are counted at the end of a short generation."""
    batch, length = workload.batch, workload.prompt + (generate.FEW + generate.MANY) // 2
    ids = torch.randint(5, 49000, (batch, 32), device=model.device)
    ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, do_sample=False, pad_token_id=0)
    share, config = picked_share(model, ids), model.config
    tensors = {tensor: key for key, tensor in (*model.named_parameters(), *model.named_buffers())}
    del tensors[model.get_input_embeddings().weight]
    tensors[model.get_output_embeddings().weight] = "head"
    weights = sum(tensor.nbytes * (share if ".experts." in key else 1) for tensor, key in tensors.items())
    kinds = getattr(config, "layer_types", None) or [None] * config.num_hidden_layers
    keys = sum(min(length, config.sliding_window) if kind == "sliding_attention" else length for kind in kinds)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return weights + 4 * batch * keys * config.num_key_value_heads * head_size
