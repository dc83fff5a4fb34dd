"""What differs between the supported releases of transformers."""

from dataclasses import fields

from transformers.modeling_outputs import BaseModelOutputWithPast

# Later releases say `cache` for the argument and the output field, and still accept the earlier name.
CACHE_NAMES = ("cache", "past_key_values")
CACHE_NAME = next(field.name for field in fields(BaseModelOutputWithPast) if field.name in CACHE_NAMES)
