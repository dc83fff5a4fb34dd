"""A small random model of an architecture that has an encoder of text, images or audio."""

import copy
import re
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

from scripts.small_models import VOCABULARY, sharpened, small_settings

PLACEHOLDER = VOCABULARY - 1  # the token that stands for a part of an image or a clip
IMAGE_SIZE, PATCH_SIZE = 32, 4
_MOST_PARAMETERS = 60_000_000  # a config that stays larger has sizes that the tables here do not know

# By model type, the task whose class is built. A later task replaces an earlier one.
TASKS = {
    model_type: task
    for task in (
        *("MASKED_LM", "BACKBONE", "IMAGE_CLASSIFICATION", "ZERO_SHOT_IMAGE_CLASSIFICATION", "AUDIO_CLASSIFICATION"),
        *("CTC", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "IMAGE_TEXT_TO_TEXT"),
    )
    for model_type in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
}

# As in small_models.py, whose sizes these add to or replace.
_FIELDS = {
    2: "num_global_layers",
    4: "num_query_tokens mm_tokens_per_image encoder_num_key_value_heads decoder_num_key_value_heads",
    16: "d_kv",
    48: "d_ff hidden_dim max_source_positions",
    64: """embed_dim dim projection_dim projection_size output_hidden_size encoder_hidden_size projector_input_dim
        projector_output_dim vision_output_dim num_position_embeddings""",
    1024: "max_position_embeddings",
    None: "begin_suppress_tokens suppress_tokens",
}
_SMALL = {name: value for value, names in _FIELDS.items() for name in names.split()}
_SMALL |= {"image_size": IMAGE_SIZE, "patch_size": PATCH_SIZE, "is_decoder": False}

_SPECIAL: dict[str, dict[str, Any]] = {
    "audio-spectrogram-transformer": {"max_length": 64, "num_mel_bins": 32},
    "gemma4_vision": {"pooling_kernel_size": 2},
    "llama4_vision_model": {"intermediate_size": 256},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [1], "vision_output_dim": 128},
    "qwen2_5_vl_vision": {"window_size": 4 * PATCH_SIZE},
    "t5": {"decoder_start_token_id": 1},
    "voxtral_encoder": {"intermediate_size": 256},
}


def small_encoder(model_type: str, attn_implementation: str | None = None, **options: Any) -> Any:
    name = getattr(modeling_auto, f"MODEL_FOR_{TASKS[model_type]}_MAPPING_NAMES")[model_type]
    kind = getattr(transformers, name if isinstance(name, str) else name[0])
    default = CONFIG_MAPPING[model_type](**{"vision_config": {}} if model_type == "gemma4" else {})  # it may have none
    config = type(default)(**_settings(default) | options)
    with torch.device("meta"):
        if (count := kind._from_config(copy.deepcopy(config)).num_parameters()) > _MOST_PARAMETERS:
            raise MemoryError(f"it has {count} parameters")
    torch.manual_seed(0)
    return sharpened(kind._from_config(config, attn_implementation=attn_implementation, dtype=torch.float32))


def _settings(default: PreTrainedConfig) -> dict[str, Any]:
    fields = default.to_dict()
    settings = small_settings(default) | {name: _SMALL[name] for name in fields.keys() & _SMALL.keys()}
    if "num_key_value_heads" in settings and "vocab_size" not in fields:
        settings["num_key_value_heads"] = 4  # not every tower can group its heads
    medium = "image" if "vision_config" in fields else "audio"
    for name, value in fields.items():
        if re.fullmatch(f"{medium}_token_(id|index)", name):
            settings[name] = PLACEHOLDER
        elif name == "eos_token_id" and value is not None:
            settings[name] = 2
        elif re.search(r"_token_(id|index)$", name) and isinstance(value, int) and name not in settings:
            settings[name] = PLACEHOLDER - (1 if "start" in name or "boi" in name else 2)
        elif name in ("fullatt_block_indexes", "deepstack_visual_indexes"):
            settings[name] = [1, 3]
        elif name == "image_grid_pinpoints":
            settings[name] = [[IMAGE_SIZE, 2 * IMAGE_SIZE]]
        elif name == "conv_dim":
            settings[name] = [16] * len(value)
        elif name in ("image_size", "patch_size") and isinstance(value, (list, tuple)):
            settings[name] = [settings[name]] * len(value)
        elif name in settings and isinstance(value, (list, tuple)) and isinstance(settings[name], int):
            del settings[name]  # a size for each stage
    if isinstance(fields.get("depths"), (list, tuple)):  # stages, whose sizes depend on one another
        settings = {"depths": [2] * len(fields["depths"])}
    if "_vl" in default.model_type or re.match("glm4|glm_ocr|qwen.*omni|qwen3_5|qwen4|cosmos", default.model_type):
        _share_out_the_frequencies(fields, settings)
    for name in default.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            # The checkpoints of language models leave out the head of a SigLIP tower.
            headless = part.model_type == "siglip_vision_model" and default.model_type != "siglip"
            role = {"vision_use_head": False} if headless else {"is_decoder": True} if name == "decoder" else {}
            settings[name] = type(part)(**_settings(part) | role)
    return settings | copy.deepcopy(_SPECIAL.get(default.model_type, {}))


def _share_out_the_frequencies(fields: dict[str, Any], settings: dict[str, Any]) -> None:
    """Multimodal rotary gives time, height and width each a part of a head's 8 frequencies."""
    if "vocab_size" in fields and "rope_theta" in (rope := fields.get("rope_parameters") or {}):
        settings["rope_parameters"] = rope | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 1.0}
