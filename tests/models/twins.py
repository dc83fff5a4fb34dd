"""Small random models, each as an injected engine and as the untouched model that judges it."""

import copy
import os

import deepspeed
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ds_ops
from ds_ops.loading import families
from ds_ops.loading.families.delta_nets import WITH_DELTA_NETS
from ds_ops.loading.families.latent import WITH_LATENTS
from ds_ops.models.compat import CACHE_NAME, FALCON_REPEATS_KV

CHECKPOINT = os.environ.get("DS_OPS_TEST_MODEL", "EleutherAI/pythia-14m")
VOCABULARY = 97
EVERY_FAMILY = list(families.FAMILIES)
# These only combine the parts of others, so the long tests of generation and batching leave them out.
_COMBINATIONS = ("olmo2", "glm", "glm4", "seed_oss", "starcoder2", "phi", "cohere", "mixtral", "qwen3_moe", "olmoe")
_COMBINATIONS += ("qwen3_5_moe_text", "qwen3_next", "deepseek_v2", "glm4_moe_lite")
FAMILIES = [family for family in EVERY_FAMILY if family not in _COMBINATIONS]
# They check no tree of drafts, and are no drafters.
WITH_CHAINS_ONLY = [*WITH_DELTA_NETS, *WITH_LATENTS]
WITH_OTHER_MIXERS = [*WITH_CHAINS_ONLY, "gemma4_text"]
ONE_OF_EACH_MIXER = ["qwen3_5_text", "deepseek_v3", "gemma4_text"]
WINDOW = 12

# A head size of 64 throughout, since each other size costs a GPU more kernels to compile.
_GROUPED = {
    "hidden_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "intermediate_size": 80,
}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_PLAIN = {"hidden_size": 128, "num_attention_heads": 2}
_SHARPENING_ROPE = {  # the queries grow at every eighth position
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 16.0,
    "original_max_position_embeddings": 8,
    "llama_4_scaling_beta": 0.3,
}
_SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
# The kernels take delta nets and latents of the real models' sizes only.
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED_EXPERT = _SPARSE | {"num_experts": 6, "shared_expert_intermediate_size": 72}
_LATENT = _SPARSE | {
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "qk_nope_head_dim": 64,
    "v_head_dim": 48,
    "q_lora_rank": 40,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
    "initializer_range": 0.08,
}
_GEMMA4 = _GROUPED | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": WINDOW,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": VOCABULARY,
    "final_logit_softcapping": 5.0,
}
_SHAPES = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "qwen2": _GROUPED | {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    "qwen3": _GROUPED | _MIXED | {"use_sliding_window": True},
    "gemma": _GROUPED,
    # Some releases' sdpa drops the softcap without a word.
    "gemma2": _GROUPED
    | _MIXED
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, "attn_implementation": "eager"},
    "gemma3_text": _GROUPED | _MIXED | {"query_pre_attn_scalar": 40},
    "phi3": _PLAIN | {"num_key_value_heads": 1, "intermediate_size": 80, "sliding_window": WINDOW},
    "smollm3": _GROUPED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
    "olmo2": _GROUPED,
    "olmo3": _GROUPED | _MIXED | {"rope_theta": 300.0},
    "granite": _GROUPED
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 0.7},
    "glm": _GROUPED,
    "glm4": _GROUPED,
    "ministral3": _GROUPED | {"rope_parameters": _SHARPENING_ROPE},
    "seed_oss": _GROUPED,
    "gpt2": _PLAIN,
    "gpt_neo": _PLAIN | {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": WINDOW},
    "gptj": _PLAIN | {"rotary_dim": 24},
    "gpt_neox": _PLAIN | {"intermediate_size": 80},
    "opt": _PLAIN | {"ffn_dim": 80, "init_std": 0.1},
    "bloom": {"hidden_size": 192, "num_attention_heads": 3},
    "starcoder2": _GROUPED | {"sliding_window": WINDOW},
    "phi": _PLAIN | {"intermediate_size": 80},
    "cohere": _GROUPED | {"logit_scale": 1.3},
    "cohere2": _PLAIN | _MIXED | {"num_key_value_heads": 1, "intermediate_size": 80, "logit_scale": 1.3},
    "falcon": _PLAIN | {"ffn_hidden_size": 80},
    "mixtral": _GROUPED | {"num_local_experts": 4, "sliding_window": WINDOW},
    "qwen2_moe": _GROUPED
    | _MIXED
    | _SPARSE
    | {"num_experts": 5, "shared_expert_intermediate_size": 72, "use_sliding_window": True},
    "qwen3_moe": _GROUPED | _SPARSE | {"num_experts": 6, "norm_topk_prob": True},
    "glm4_moe": _GROUPED
    | _SPARSE
    | {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "routed_scaling_factor": 1.7},
    "olmoe": _PLAIN | {"num_key_value_heads": 1, "intermediate_size": 40, "num_experts": 6, "num_experts_per_tok": 3},
    "gpt_oss": _GROUPED | _MIXED | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 64},
    "qwen3_5_text": _GROUPED | _DELTA,
    "qwen3_5_moe_text": _GROUPED | _DELTA | _SHARED_EXPERT,
    "qwen3_next": _GROUPED | _DELTA | _SHARED_EXPERT | {"mlp_only_layers": [2]},
    "deepseek_v2": _LATENT | {"q_lora_rank": None, "first_k_dense_replace": 1, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1},
    "glm4_moe_lite": _LATENT | {"rope_interleave": False, "v_head_dim": 128},
    "gemma4_text": _GEMMA4,
}
# Rounding may change a token's picks, in transformers too, and that error would hide any other.
EVERY_PICK = {
    "mixtral": {"num_experts_per_tok": 4},
    "qwen2_moe": {"num_experts_per_tok": 5},
    "glm4_moe": {"num_experts_per_tok": 12, "topk_group": 4},
    **{family: {"num_experts_per_tok": 6} for family in ("qwen3_moe", "olmoe", "gpt_oss")},
    **{family: {"num_experts_per_tok": 6} for family in ("qwen3_5_moe_text", "qwen3_next")},
    **{family: {"num_experts_per_tok": 12, "topk_group": 4} for family in WITH_LATENTS},
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 40}
FALCON_40B = {"new_decoder_architecture": True, "hidden_size": 384, "num_attention_heads": 6, "num_kv_heads": 3}
with_later_falcon = pytest.mark.skipif(FALCON_REPEATS_KV, reason="it needs the Falcon of transformers 5.27")


def random_model(family, seed=0, auto_class=AutoModelForCausalLM, **options):
    """The weights are large and the head is untied, so that a wrong rotary or mask shows.

    With the default initialiser attention is almost uniform, and with a tied head a model repeats its last token.
    """
    settings = {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "max_position_embeddings": 128,
        "initializer_range": 0.1,
        "tie_word_embeddings": False,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(seed)
    model = auto_class.from_config(AutoConfig.for_model(family, **copy.deepcopy(settings | _SHAPES[family] | options)))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or name.endswith("_bias"):  # biases, sinks, and the norms' weights
            parameter.data += (2 if name.endswith("sinks") else 0.2) * torch.randn_like(parameter)
        if name.endswith("A_log"):  # from a head that forgets at once to one that remembers all
            parameter.data = torch.linspace(1, -6, len(parameter))
        if name.endswith("conv1d.weight"):
            parameter.data *= 5
        if name.endswith(("q_norm.weight", "k_norm.weight")) and model.config.model_type.startswith("gemma4"):
            parameter.data *= 0.4  # its scores have no scale, and would pick one key alone
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer += 0.2 * torch.randn_like(buffer)
    return model.eval()


def with_few_tokens(*models):
    """Changes their heads so that they choose among four tokens. Any drafter is then right now and then."""
    for model in models:
        model.get_output_embeddings().weight.data[4:] = 0
    return models[0]


def _has_experts(config):
    return config.model_type in EVERY_PICK or getattr(config, "enable_moe_block", False)


def with_weights_in(dtype, model):
    """The model as `from_pretrained(dtype=dtype)` gives it: unlike `to`, that leaves the rotary frequencies exact."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    if dtype is torch.float64 and getattr(model, "config", None) and _has_experts(model.config):
        model.set_experts_implementation("eager")  # grouped products take no float64
    return model


def inject(model, device, dtype=torch.float32, **settings):
    ds_ops.install()
    try:
        return deepspeed.init_inference(
            model, dtype=dtype, replace_with_kernel_inject=True, keep_module_on_host=device.type == "cpu", **settings
        )
    finally:
        ds_ops.uninstall()


def twins(family, device, settings=None, **options):
    """An engine and the untouched model, in float32."""
    model = random_model(family, **options)
    return inject(copy.deepcopy(model), device, **settings or {}), model.to(device)


def decoder_of(engine):
    return engine.module.model.forward.runner().decoder


def token_ids(batch, tokens, device, seed=0):
    return torch.randint(1, VOCABULARY, (batch, tokens), generator=torch.Generator().manual_seed(seed)).to(device)


def left_padded(lengths, device):
    mask = torch.arange(max(lengths), 0, -1, device=device) <= torch.tensor(lengths, device=device)[:, None]
    return {"input_ids": token_ids(*mask.shape, device) * mask, "attention_mask": mask.long()}


@torch.no_grad()
def stepwise_logits(model, ids, steps, mask=None, cache=None):
    """The logits of `ids`, which go through a cache in pieces of the lengths `steps`."""
    logits, start = [], 0
    for length in steps:
        end, padding = start + length, {}
        if mask is not None:
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            padding = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
        output = model(ids[:, start:end], use_cache=True, **{CACHE_NAME: cache}, **padding)
        logits.append(output.logits)
        cache, start = output[CACHE_NAME], end
    return torch.cat(logits, 1)


def assert_same_logits(ours, theirs):
    """Two float32 runs that differ in the order of their sums. A wrong mask or angle is off by more than 0.01."""
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def why_no_graph(engine):
    if engine.device.type != "cuda":
        return "the fallback runs"
    config = engine.module.config
    if engine.module.dtype is not torch.float32 or not _has_experts(config):
        return None
    part = "latent attention" if config.model_type in WITH_LATENTS else "experts"
    return f"the kernels take {part} in half precision only"


def assert_ran_on_ds_ops(engine):
    report = ds_ops.report(engine)
    assert report.unserved == {}
    assert report.layers == engine.module.config.num_hidden_layers
    assert report.path == ("cuda" if engine.device.type == "cuda" else "fallback")
