"""What differs between the supported releases of transformers."""

from dataclasses import fields

from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.gptj import modeling_gptj

# Later releases say `cache` for the argument and the output field, and still accept the earlier name.
CACHE_NAMES = ("cache", "past_key_values")
CACHE_NAME = next(field.name for field in fields(BaseModelOutputWithPast) if field.name in CACHE_NAMES)

# Earlier releases keep only its inverse.
GPTJ_SCALE = "attn.scaling" if hasattr(modeling_gptj, "GPTJRotaryEmbedding") else None
