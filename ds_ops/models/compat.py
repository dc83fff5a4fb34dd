"""What differs between the supported releases of transformers."""

import marshal
from dataclasses import fields
from inspect import unwrap
from typing import Any

from transformers.generation.continuous_batching import ContinuousMixin
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.falcon import modeling_falcon
from transformers.models.gptj import modeling_gptj

# Later releases say `cache` for the argument and the output field, and still accept the earlier name.
CACHE_NAMES = ("cache", "past_key_values")
CACHE_NAME = next(field.name for field in fields(BaseModelOutputWithPast) if field.name in CACHE_NAMES)

# Earlier releases keep only the inverse of GPT-J's scale, and a table of sines in each layer.
_HAS_ROTARY = hasattr(modeling_gptj, "GPTJRotaryEmbedding")
GPTJ_SCALE = "attn.scaling" if _HAS_ROTARY else None
GPTJ_SINES = "rotary_emb.embed_positions" if _HAS_ROTARY else "h.0.attn.embed_positions"

# In earlier releases Falcon has an attention of its own, which repeats a group's K and V before it caches them.
FALCON_REPEATS_KV = not hasattr(modeling_falcon, "eager_attention_forward")
FALCON_SCALE = None if FALCON_REPEATS_KV else "self_attention.scaling"

# Whatever `num_return_sequences` is, the `generate_batch` of earlier releases returns one sequence for each prompt.
BATCH_RETURNS_CHILDREN = b"__child#" in marshal.dumps(unwrap(ContinuousMixin.generate_batch).__code__)

CALLERS_IN_5_27 = ("codegen", "falcon", "gptj")  # of the attention interface, which they do not call in 5.17


def given_cache(arguments: dict[str, Any]) -> Any:
    """The cache among a call's keyword arguments, under either name, or None."""
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)
