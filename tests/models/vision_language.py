"""Small random vision-language models, and prompts as their processors would give them."""

import copy
import inspect

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, Gemma4Model

import ds_ops
from tests.models.twins import VOCABULARY, inject

IMAGE, VIDEO, START, END = range(VOCABULARY - 4, VOCABULARY)
AUDIO = END  # which only Qwen's prompts hold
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
QUARTER_ROPE = ROPE | {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_DELTA = {
    **{"layer_types": ["linear_attention", "full_attention", "linear_attention"], "rope_parameters": QUARTER_ROPE},
    **{"head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_SHARED_EXPERT = {"num_experts": 4, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
# No published Gemma 4 has all of these: the small ones have an audio tower and no two-way attention.
_GEMMA4 = {
    **{"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": WINDOW},
    **{"head_dim": 32, "global_head_dim": 64, "num_kv_shared_layers": 2, "use_bidirectional_attention": "vision"},
    **{"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY, "final_logit_softcapping": 5.0},
}
LARGE_GEMMA4 = {
    **{"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_k_eq_v": True},
    **{"num_global_key_value_heads": 1, "enable_moe_block": True},
    **{"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
}
_GEMMA4_TOWER = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
_AUDIO_TOWER = {
    **{"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32},
    **{"subsampling_conv_channels": [8, 4], "initializer_range": 0.1},
}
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
        _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        _QWEN_TOKENS,
    ),
    "qwen3_5": (_DELTA, _QWEN3_TOWER, _QWEN_TOKENS),
    "qwen3_5_moe": (_DELTA | _SHARED_EXPERT | {"num_experts_per_tok": 2}, _QWEN3_TOWER, _QWEN_TOKENS),
    "gemma4": (
        _GEMMA4,
        _TOWER | _GEMMA4_TOWER | {"pooling_kernel_size": 2, "position_embedding_size": 8},
        {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO, "audio_config": _AUDIO_TOWER},
    ),
}
EVERY_KIND = list(_CONFIGS)
KINDS = EVERY_KIND[:5]  # those with plain attention, which several ranks can share
QWENS = [kind for kind in EVERY_KIND if kind.startswith("qwen")]


def random_model(kind, attention=None, without=(), **text_options):
    """`without` names the configs of towers that it lacks."""
    text, vision, rest = copy.deepcopy(_CONFIGS[kind])
    parts = {"text_config": _TEXT | text | copy.deepcopy(text_options), "vision_config": vision}
    config = AutoConfig.for_model(kind, **parts | rest | dict.fromkeys(without), tie_word_embeddings=False)
    if kind == "gemma4" and attention == "sdpa":
        attention = None  # the same, but for the audio tower, which refuses it
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or "projector" in name or "lm_head" in name:  # Gemma's projector starts at zero
            parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith("A_log"):  # from a head that forgets soon to one that remembers all
            parameter.data = torch.linspace(-1, -6, len(parameter))
        if name.endswith("conv1d.weight"):
            parameter.data *= 5
        if name.endswith(("q_norm.weight", "k_norm.weight")) and kind == "gemma4":
            parameter.data *= 0.4  # its scores have no scale, and would pick one key alone
    if kind == "gemma4":  # like a trained one it writes no placeholder, which transformers would embed as padding
        model.lm_head.weight.data[[IMAGE, VIDEO, AUDIO]] = 0
    return model.eval()


def twins(kind, device, attention=None, **text_options):
    """An engine and the untouched model, in float32."""
    model = random_model(kind, attention, **text_options)
    return inject(copy.deepcopy(model), device), model.to(device)


def prompts(kind, device, *rows):
    """A row lists its pieces: a number of text tokens, `IMAGE`, `VIDEO` or `AUDIO`. Rows are padded on the left."""
    draw, is_qwen = torch.Generator().manual_seed(0), kind in QWENS
    between_frames = [END, START] if kind != "qwen2_5_vl" else []
    placeholders = {
        IMAGE: [START, *[IMAGE] * (6 if is_qwen else 4)],
        VIDEO: [START, *[VIDEO] * 6, *between_frames, *[VIDEO] * 6],
    }
    if kind == "gemma4":
        placeholders |= {VIDEO: [START, *[VIDEO] * 4] * 2, AUDIO: [START, *[AUDIO] * 3]}

    def tokens(piece):
        return placeholders.get(piece) or torch.randint(1, IMAGE, (piece,), generator=draw).tolist()

    lists = [[token for piece in row for token in tokens(piece)] for row in rows]
    ids = torch.tensor([[0] * (max(map(len, lists)) - len(row)) + row for row in lists])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    images, videos = (sum(row.count(piece) for row in rows) for piece in (IMAGE, VIDEO))
    if kind == "gemma4":
        inputs["mm_token_type_ids"] = (ids == IMAGE) + 2 * (ids == VIDEO) + 3 * (ids == AUDIO)
        inputs |= _gemma4_media(images, videos, sum(row.count(AUDIO) for row in rows), draw)
        return {name: tensor.to(device) for name, tensor in inputs.items()}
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


def _gemma4_media(images, videos, sounds, draw):
    """A picture has 4 x 4 patches, and four more as padding. A video has two of them."""
    places = torch.cat([torch.cartesian_prod(torch.arange(4), torch.arange(4)), torch.full((4, 2), -1)])

    def pictures(*shape):
        return torch.rand(*shape, len(places), 12, generator=draw), places.repeat(*shape, 1, 1)

    media = {}
    if images:
        media["pixel_values"], media["image_position_ids"] = pictures(images)
    if videos:
        is_flat = "num_frames_per_video" in inspect.signature(Gemma4Model.forward).parameters  # 5.17 stacks the videos
        frames = pictures(2 * videos) if is_flat else pictures(videos, 2)
        media["pixel_values_videos"], media["video_position_ids"] = frames
        media |= {"num_frames_per_video": torch.full((videos,), 2)} if is_flat else {}
    if sounds:
        media["input_features"] = torch.randn(sounds, 16, 8, generator=draw)
        media["input_features_mask"] = (torch.arange(16) < 12).repeat(sounds, 1)
    return media


def mixed_batch(kind, device):
    """Two images, one and none, in rows that are longer than the window."""
    return prompts(kind, device, [3, IMAGE, 2, IMAGE, 5], [1, IMAGE, 4], [11])


def assert_fused(engine, loop=None):
    """The language model's layers and the tower's two have run on ds_ops, and so has any `loop`."""
    config, report = engine.module.config, ds_ops.report(engine)
    layers = config.text_config.num_hidden_layers + (2 if config.vision_config else 0)
    assert (report.tier, report.layers, report.unserved) == ("fused", layers, {})
    assert report.path == ("cuda" if engine.device.type == "cuda" else "fallback")
    if loop is not None:
        assert report.loop.startswith(loop), report.loop
        has_slow_experts = getattr(config.text_config, "num_experts", None) and engine.module.dtype is torch.float32
        assert loop != "ds_ops" or report.path == "fallback" or has_slow_experts or "one CUDA graph" in report.loop


def assert_same_tokens(engine, untouched, inputs, loop="ds_ops", ours=None, **options):
    options = {"max_new_tokens": 10} | inputs | options
    assert engine.generate(**options, **ours or {}).tolist() == untouched.generate(**options).tolist()
    assert_fused(engine, loop)
