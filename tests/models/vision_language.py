"""Small random vision-language models, and prompts as their processors would give them."""

import copy

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import ds_ops
from tests.models.twins import VOCABULARY, inject

IMAGE, VIDEO, START, END = range(VOCABULARY - 4, VOCABULARY)
WINDOW = 8
_TEXT = {
    **{"vocab_size": VOCABULARY, "num_hidden_layers": 3, "hidden_size": 128, "intermediate_size": 96},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128, "initializer_range": 0.1},
    **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": False},
}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_TOWER = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1, "patch_size": 2}
_SQUARE = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 128}
_QWEN_TOKENS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
_CONFIGS = {
    "gemma3": (
        _SLIDING | {"head_dim": 32, "query_pre_attn_scalar": 20, "final_logit_softcapping": 2.0},
        _SQUARE | {"vision_use_head": False},
        {"image_token_index": IMAGE, "mm_tokens_per_image": 4},
    ),
    "mistral3": (
        {"model_type": "mistral", "head_dim": 32, "sliding_window": WINDOW},
        _SQUARE | {"model_type": "pixtral", "head_dim": 32},
        {"image_token_index": IMAGE},
    ),
    "llava": ({"model_type": "llama"}, _SQUARE | {"patch_size": 4}, {"image_token_index": IMAGE}),
    "qwen2_5_vl": (
        _SLIDING | {"use_sliding_window": True, "rope_parameters": ROPE},
        _QWEN_TOWER | {"window_size": 8, "fullatt_block_indexes": [1]},
        _QWEN_TOKENS,
    ),
    "qwen3_vl": (
        {"head_dim": 32, "rope_parameters": ROPE},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
        _QWEN_TOKENS,
    ),
}
KINDS = list(_CONFIGS)
QWENS = KINDS[-2:]


def random_model(kind, attention=None, **text_options):
    text, vision, rest = copy.deepcopy(_CONFIGS[kind])
    parts = {"text_config": _TEXT | text | copy.deepcopy(text_options), "vision_config": vision}
    config = AutoConfig.for_model(kind, **parts, **rest, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or "projector" in name or "lm_head" in name:  # Gemma's projector starts at zero
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def twins(kind, device, attention=None, **text_options):
    """An engine and the untouched model, in float32."""
    model = random_model(kind, attention, **text_options)
    return inject(copy.deepcopy(model), device), model.to(device)


def prompts(kind, device, *rows):
    """A row lists its pieces: a number of text tokens, `IMAGE` or `VIDEO`. Short rows are padded on the left."""
    draw, is_qwen = torch.Generator().manual_seed(0), kind in QWENS
    between_frames = [END, START] if kind == "qwen3_vl" else []
    placeholders = {
        IMAGE: [START, *[IMAGE] * (6 if is_qwen else 4)],
        VIDEO: [START, *[VIDEO] * 6, *between_frames, *[VIDEO] * 6],
    }

    def tokens(piece):
        return placeholders.get(piece) or torch.randint(1, IMAGE, (piece,), generator=draw).tolist()

    lists = [[token for piece in row for token in tokens(piece)] for row in rows]
    ids = torch.tensor([[0] * (max(map(len, lists)) - len(row)) + row for row in lists])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    images, videos = (sum(row.count(piece) for row in rows) for piece in (IMAGE, VIDEO))
    if is_qwen:
        inputs["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO)
    elif kind == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    if images:
        inputs["pixel_values"] = torch.randn((24 * images, 24) if is_qwen else (images, 3, 8, 8), generator=draw)
        if is_qwen:
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 6]] * images)
        elif kind == "mistral3":
            inputs["image_sizes"] = torch.tensor([[8, 8]] * images)
    if videos:
        inputs["pixel_values_videos"] = torch.randn(48 * videos, 24, generator=draw)
        inputs["video_grid_thw"] = torch.tensor([[2, 6, 4]] * videos)
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def mixed_batch(kind, device):
    """Two images, one and none, in rows that are longer than the window."""
    return prompts(kind, device, [3, IMAGE, 2, IMAGE, 5], [1, IMAGE, 4], [11])


def assert_fused(engine, loop=None):
    """The language model's layers and the tower's two have run on ds_ops, and so has any `loop`."""
    report, layers = ds_ops.report(engine), engine.module.config.text_config.num_hidden_layers + 2
    assert (report.tier, report.layers, report.unserved) == ("fused", layers, {})
    assert report.path == ("cuda" if engine.device.type == "cuda" else "fallback")
    if loop is not None:
        assert report.loop.startswith(loop), report.loop
        assert loop != "ds_ops" or report.path == "fallback" or "one CUDA graph" in report.loop


def assert_same_tokens(engine, untouched, inputs, loop="ds_ops", ours=None, **options):
    options = {"max_new_tokens": 10} | inputs | options
    assert engine.generate(**options, **ours or {}).tolist() == untouched.generate(**options).tolist()
    assert_fused(engine, loop)
