"""The GLIDE drafter: a small Llama that also attends to the KV cache of its target's last layer."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from ds_ops.models.glide.config import GlideLlamaConfig, Glimpse, describe_glimpse
from ds_ops.models.glide.model import GlideInput, GlideLlamaForCausalLM, GlideLlamaModel, check_draft_vocabulary

__all__ = [
    "GlideInput",
    "GlideLlamaConfig",
    "GlideLlamaForCausalLM",
    "GlideLlamaModel",
    "Glimpse",
    "check_draft_vocabulary",
    "describe_glimpse",
]

AutoConfig.register(GlideLlamaConfig.model_type, GlideLlamaConfig, exist_ok=True)
AutoModel.register(GlideLlamaConfig, GlideLlamaModel, exist_ok=True)
AutoModelForCausalLM.register(GlideLlamaConfig, GlideLlamaForCausalLM, exist_ok=True)
