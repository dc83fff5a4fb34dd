"""Makes up text, images and audio for a small model with an encoder, and compares it injected and untouched."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ds_ops.loading.families import family_of
from scripts.comparison import Outcome, compare_calls, summary
from scripts.encoder_models import IMAGE_SIZE, PATCH_SIZE, PLACEHOLDER, TASKS, small_encoder
from scripts.small_models import VOCABULARY


@torch.no_grad()
def compare_encoder(model_type: str, device: torch.device, attn_implementation: str | None = None) -> Outcome:
    """How an architecture fares under injection, in float32, on a padded batch of two."""
    try:
        model = small_encoder(model_type, attn_implementation)
        inputs = {name: tensor.to(device) for name, tensor in inputs_for(model, TASKS[model_type]).items()}
    except Exception as error:
        return Outcome("untested", f"transformers does not build it: {summary(error)}")
    prefix = {"decoder_input_ids": _ids(5).to(device)} if model.config.is_encoder_decoder else {}
    is_fused = family_of(model) is not None

    def forward(model: Any) -> Tensor:
        output = model(**inputs, **prefix)
        if is_fused:  # a decoder's result at the padding means nothing
            return output.logits[inputs["attention_mask"].bool()]
        return torch.cat([each.flatten() for each in output.get("feature_maps") or output.to_tuple()[:1]])

    def generate(model: Any, beams: int = 1) -> Tensor:
        returned = {"output_logits": True, "return_dict_in_generate": True}
        output = model.generate(**inputs, max_new_tokens=3, do_sample=False, num_beams=beams, **returned)
        return torch.stack(output.logits)

    calls = {"forward": forward}
    if model.can_generate():
        calls |= {"generate": generate, "beams": lambda model: generate(model, 2)}
    reference = None
    if any(getattr(getattr(part, "config", None), "attn_logit_softcapping", None) for part in model.modules()):
        reference = "eager"  # sdpa drops the softcap
    elif model_type == "seamless_m4t_v2" and model._supports_sdpa:
        reference = "sdpa"  # its eager attention adds a bool mask to the scores, and so hides nothing
    return compare_calls(model.to(device), calls, reference)


def inputs_for(model: Any, task: str) -> dict[str, Tensor]:
    """Two samples on the CPU, of two lengths where the model takes a mask."""
    torch.manual_seed(0)
    takes = inspect.signature(model.forward).parameters
    if task == "IMAGE_TEXT_TO_TEXT":
        return _images_in_text(model, takes)
    if "pixel_values" in takes:
        size = getattr(model.config, "vision_config", model.config).to_dict().get("image_size", 224)
        images = {"pixel_values": torch.randn(2, 3, *[size] * 2 if isinstance(size, int) else size)}
        return images | (_text() if "input_ids" in takes else {})
    if audio := {"input_features", "input_values"} & takes.keys():
        return _audio_in_text(model, takes) if "input_ids" in takes else _audio(model.config, min(audio))
    return _text()


def _ids(tokens: int) -> Tensor:
    return torch.randint(3, VOCABULARY - 8, (2, tokens), generator=torch.Generator().manual_seed(0))


def _mask(length: int) -> Tensor:
    return (torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])).long()


def _text() -> dict[str, Tensor]:
    return {"input_ids": _ids(12) * _mask(12), "attention_mask": _mask(12)}


def _audio(config: Any, name: str) -> dict[str, Tensor]:
    config = getattr(config, "encoder_config", config)
    if config.model_type == "whisper":
        return {name: torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    if config.model_type == "audio-spectrogram-transformer":
        return {name: torch.randn(2, config.max_length, config.num_mel_bins)}
    if name == "input_values":
        return {name: torch.randn(2, 6400), "attention_mask": _mask(6400)}
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    return {name: torch.randn(2, 96, bins), "attention_mask": _mask(96)}


def _images_in_text(model: Any, takes: Any) -> dict[str, Tensor]:
    images = _images(model.config, takes)
    if "input_ids" not in takes:
        return images
    if "cross_attention_mask" in takes:
        counts = [1, 1]
    elif getattr(model.config, "image_token_id", None) is None:
        counts = [0, 0]
    else:
        owner = model if hasattr(model, "get_image_features") else model.model
        counts = _token_counts(owner.get_image_features(**images, return_dict=True).pooler_output)
    inputs = _prompts(counts, takes)
    if "cross_attention_mask" in takes:
        inputs["cross_attention_mask"] = (
            inputs["attention_mask"][..., None, None] * images["aspect_ratio_mask"][:, None]
        )
    return inputs | images


def _audio_in_text(model: Any, takes: Any) -> dict[str, Tensor]:
    """For the towers that are like Whisper's encoder."""
    config = model.config.audio_config
    frames = 2 * getattr(config, "max_source_positions", 48)
    clips = {"input_features": torch.randn(2, config.num_mel_bins, frames)}
    clips |= {name: _mask(frames) for name in {"feature_attention_mask", "input_features_mask"} & takes.keys()}
    if "feature_attention_mask" in takes:
        counts = (_mask(frames).sum(1) // 4).tolist()
    else:
        counts = _token_counts(model.model.get_audio_features(**clips, return_dict=True).pooler_output)
    return _prompts(counts, takes) | clips


def _token_counts(features: Any) -> list[int]:
    return [each[..., 0].numel() for each in (features.chunk(2) if isinstance(features, Tensor) else features)]


def _prompts(counts: list[int], takes: Any) -> dict[str, Tensor]:
    """Two prompts, padded on the left, with that many tokens that stand for an image or a clip."""
    length = max(counts) + 10
    ids, mask = _ids(length), _mask(length).fliplr()
    mask[1, 2:] = 1
    for row, count in zip(ids, counts, strict=True):
        if count:
            row[-count - 5 : -4] = torch.tensor([PLACEHOLDER - 1] + [PLACEHOLDER] * count)
    inputs = {"input_ids": ids * mask, "attention_mask": mask}
    for name in {"mm_token_type_ids", "token_type_ids"} & takes.keys():
        inputs[name] = (ids == PLACEHOLDER).long()
    return inputs


def _images(config: Any, takes: Any) -> dict[str, Tensor]:
    """Two images, as the model's processor would lay them out."""
    square = 3, IMAGE_SIZE, IMAGE_SIZE
    if "image_grid_thw" in takes:
        grid = torch.tensor([[1, 8, 6], [1, 4, 4]])
        frames = getattr(config.vision_config, "temporal_patch_size", 1)
        return {"pixel_values": torch.randn(8 * 6 + 4 * 4, 3 * frames * PATCH_SIZE**2), "image_grid_thw": grid}
    if "image_position_ids" in takes:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(4)).where(_mask(24)[..., None].bool(), -1)
        return {"pixel_values": torch.rand(2, 24, 3 * PATCH_SIZE**2), "image_position_ids": places}
    if "aspect_ratio_ids" in takes:
        tiles = {"aspect_ratio_ids": torch.tensor([[6], [2]]), "aspect_ratio_mask": _mask(4)[:, None]}
        return {"pixel_values": torch.randn(2, 1, 4, *square), **tiles}
    if "pixel_attention_mask" in takes:
        seen = _mask(IMAGE_SIZE)[:, None, None].expand(2, 1, IMAGE_SIZE, IMAGE_SIZE).bool()
        return {"pixel_values": torch.randn(2, 1, *square), "pixel_attention_mask": seen}
    if "image_sizes" in takes and config.vision_config.model_type == "pixtral":
        return {"pixel_values": torch.randn(2, *square), "image_sizes": torch.tensor([[32, 32], [16, 24]])}
    if hasattr(config, "image_grid_pinpoints"):
        return {"pixel_values": torch.randn(2, 3, *square), "image_sizes": torch.tensor([[32, 64], [32, 64]])}
    return {"pixel_values": torch.randn(2, *square)}
