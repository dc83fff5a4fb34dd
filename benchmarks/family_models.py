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

_GEMMA4: dict[str, Any] = {
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 2**18,
}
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
    "qwen3-8b": traces.MODELS["qwen3-8b"],
    "llama8b": generate.MODELS["llama8b"],
    "qwen3.5-9b": transformers.Qwen3_5TextConfig(),
    "qwen3.5-35b-a3b": transformers.Qwen3_5MoeTextConfig(),
    "deepseek-v2-lite": transformers.DeepseekV2Config(
        hidden_size=2048,
        intermediate_size=10944,
        moe_intermediate_size=1408,
        num_hidden_layers=27,
        first_k_dense_replace=1,
        num_attention_heads=16,
        q_lora_rank=None,
        num_experts_per_tok=6,
        n_group=1,
        topk_group=1,
        max_position_embeddings=163840,
        rope_parameters={
            "rope_type": "yarn",
            "rope_theta": 10000.0,
            "factor": 40.0,
            "original_max_position_embeddings": 4096,
            "mscale": 0.707,
            "mscale_all_dim": 0.707,
        },
    ),
    "glm-4.7-flash": transformers.Glm4MoeLiteConfig(),
    "gemma-4-31b": transformers.Gemma4TextConfig(
        hidden_size=5376,
        intermediate_size=21504,
        num_hidden_layers=60,
        num_attention_heads=32,
        num_key_value_heads=16,
        num_global_key_value_heads=4,
        **_GEMMA4,
    ),
    "gemma-4-26b-a4b": transformers.Gemma4TextConfig(
        hidden_size=2816,
        intermediate_size=2112,
        moe_intermediate_size=704,
        num_hidden_layers=30,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        **_GEMMA4,
    ),
}
_ROUTERS = ".gate.weight", ".router.weight", ".router.proj.weight"
_POPULARITY = 0.15  # the spread of the lengths of a router's rows: some experts get several times the tokens of others
_MXFP4_SCALE = 120  # which gives random codes the spread of random weights


@torch.no_grad()
def build(name: str) -> Any:
    model = traces.random_model(name, shapes=MODELS)
    routers = [weight for key, weight in model.named_parameters() if key.endswith(_ROUTERS)]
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


def picked_share(model: Any, batch: int) -> float:
    """Of an injected model's experts, those that a step picks at the end of a short generation."""
    ids = torch.randint(5, 49000, (batch, 32), device=model.device)
    ids = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=32, do_sample=False, pad_token_id=0)
    shares, mix = [], ops.mix_experts

    def counting(x: Any, logits: Any, routing: Any, experts: Any, **options: Any) -> Any:
        shares.append(len(logits[:, -1].topk(routing.top_k).indices.unique()) / experts.number)
        return mix(x, logits, routing, experts, **options)

    with mock.patch.object(ops, "mix_experts", counting), torch.no_grad():
        model(ids, logits_to_keep=1)
    if not shares:
        raise RuntimeError("the model's experts have not run on ops.mix_experts, so its picks cannot be counted")
    return sum(shares) / len(shares)


def weight_bytes(model: Any) -> tuple[int, int]:
    """Of the weights that each step reads, and of all the experts. No table counts, unless it is also the head."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables.discard(model.get_output_embeddings().weight)
    keys = {tensor: key for key, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor not in tables}
    experts = sum(tensor.nbytes for tensor, key in keys.items() if ".experts." in key)
    return sum(tensor.nbytes for tensor in keys) - experts, experts


def cache_bytes(config: Any, length: int) -> int:
    """What a step moves for one sequence of this length, in all layers."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return sum(_layer_cache_bytes(config.per_layer_config[index], kind, length) for index, kind in enumerate(kinds))


def _layer_cache_bytes(config: Any, kind: str, length: int) -> int:
    if kind == "linear_attention":  # the float32 state is read and written
        return 2 * 4 * config.linear_num_value_heads * config.linear_key_head_dim * config.linear_value_head_dim
    if hasattr(config, "kv_lora_rank"):
        return 2 * length * (config.kv_lora_rank + config.qk_rope_head_dim)
    keys = min(length, config.sliding_window) if kind == "sliding_attention" else length
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * 2 * keys * config.num_key_value_heads * head_size


def step_bytes(model: Any, workload: generate.Workload) -> float:
    """The weights that a step reads, and its caches at their mean length."""
    dense, experts = weight_bytes(model)
    picked = experts * picked_share(model, workload.batch) if experts else 0
    length = workload.prompt + (generate.FEW + generate.MANY) // 2
    return dense + picked + workload.batch * cache_bytes(model.config, length)
