"""Models with an encoder of audio, images or text on the attention tier."""

import copy
import inspect
import pickle
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import ds_ops
from ds_ops.inject.attention import masks
from scripts.comparison import Outcome
from scripts.encoder_comparison import compare_encoder
from scripts.small_models import sharpened
from tests.inject.both_tiers import both_originals
from tests.inject.whispers import FRAMES, MELS, SEQ2SEQ, WHISPER, WIDTH, clips, whispers
from tests.models.twins import assert_same_logits, inject, token_ids

TOWER = {"hidden_size": WIDTH, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 32}
TEXT, VISION = TOWER | {"vocab_size": 128}, TOWER | {"image_size": 8, "patch_size": 4}
CONFIGS = {
    "whisper": WHISPER,
    "bert": TEXT,
    "vit": VISION,
    "dinov2": VISION,
    "clip": {"text_config": TEXT, "vision_config": VISION, "projection_dim": 16},
    "bart": SEQ2SEQ,
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def pair(model_type, device, original="sdpa", dtype=torch.float32):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(CONFIGS[model_type]))
    model = sharpened(AutoModel.from_config(config, attn_implementation=original))
    return inject(copy.deepcopy(model), device, dtype), model.to(device, dtype)


def inputs_of(model_type, batch, device, tokens=6):
    ids = token_ids(batch, tokens, device)
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    images = {"pixel_values": torch.randn(batch, 3, 8, 8, device=device)}
    audio = {"input_features": torch.randn(batch, MELS, FRAMES, device=device), "decoder_input_ids": ids}
    return {"whisper": audio, "vit": images, "dinov2": images, "clip": text | images}.get(model_type, text)


def shapes(output):
    return {name: tuple(value.shape) for name, value in output.items() if isinstance(value, torch.Tensor)}


# The sweep has many more. Each of these has a mask or a way of calling attention that the others lack.
@pytest.mark.parametrize(
    ("model_type", "original"),
    [
        *[(name, None) for name in ("bert", "vit", "dinov2", "clip", "bart", "qwen2_vl", "idefics3", "mllama")],
        *[(name, "eager") for name in ("bert", "wav2vec2")],
    ],
)
def test_all_attention_runs_on_the_op(device, model_type, original):
    assert compare_encoder(model_type, device, original) == Outcome("attention")


@pytest.mark.parametrize(("model_type", "original"), [("qwen2_5_vl", None), ("mistral3", "eager")])
def test_a_tower_runs_on_the_op_beside_a_fused_language_model(device, model_type, original):
    assert compare_encoder(model_type, device, original) == Outcome("fused")


def test_the_sweep_names_attention_that_passes_the_interface_by():
    assert "do not call the interface" in compare_encoder("siglip", torch.device("cpu")).note  # its pooling head


@both_originals
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"return_timestamps": True}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["greedy", "beams", "timestamps", "static"],
)
def test_whisper_generates_the_same_tokens(device, attend, original, options):
    engine, untouched = whispers(device, original)
    inputs = clips(device) | options
    assert torch.equal(engine.generate(**inputs), untouched.generate(**inputs))
    # The queries and keys of the encoder, and of the decoder's two attentions. Steps are in test_whisper_steps.py.
    lengths = {(call.args[0].shape[2], call.args[1].shape[2]) for call in attend.call_args_list}
    assert (FRAMES // 2, FRAMES // 2) in lengths
    assert len({keys for queries, keys in lengths if queries < 3}) > 1
    assert ((1, FRAMES // 2) in lengths) or "cache_implementation" not in options
    report = ds_ops.report(engine)
    assert (report.layers, report.unserved) == (6, {})


@both_originals
@pytest.mark.parametrize("beams", [1, 2])
def test_word_timestamps_are_the_same_and_leave_whisper_on_the_op(device, attend, original, beams):
    engine, untouched = whispers(device, original)
    monitor = mock.Mock()
    inputs = clips(device) | {"return_token_timestamps": True, "return_dict_in_generate": True, "num_beams": beams}
    ours, theirs = engine.generate(**inputs, monitor_progress=monitor), untouched.generate(**inputs)
    assert theirs["token_timestamps"].any()
    for name in ("sequences", "token_timestamps", "cross_attentions"):
        assert_same_logits(ours[name], theirs[name])
    assert (attend.called, monitor.called) == (True, True)
    report = ds_ops.report(engine)
    assert (report.layers, report.unserved, engine.config._attn_implementation) == (6, {}, f"ds_ops_{original}")


def test_word_timestamps_come_with_all_weights_if_these_are_asked_for(device):
    engine, untouched = whispers(device)
    flags = dict.fromkeys(["return_token_timestamps", "return_dict_in_generate", "output_attentions"], True)
    ours, theirs = (model.generate(**clips(device), **flags) for model in (engine, untouched))
    for name in ("encoder_attentions", "decoder_attentions", "cross_attentions"):
        assert_same_logits(ours[name], theirs[name])
    report = ds_ops.report(engine)
    assert (report.layers, list(report.unserved)) == (6, ["output_attentions is set"])


def test_whisper_stays_on_the_op_after_a_call_that_fails(device):
    engine, _ = whispers(device)
    with pytest.raises(ValueError, match="max_target_positions"):
        engine.generate(**clips(device), return_token_timestamps=True, max_new_tokens=1000)
    assert ds_ops.report(engine).layers == 6


def test_copies_of_an_injected_whisper_use_their_own_weights_and_can_be_injected_again(device):
    engine, untouched = whispers(device)
    copies = [copy.deepcopy(engine.module), pickle.loads(pickle.dumps(engine.module))]
    for parameter in engine.parameters():
        parameter.zero_()
    inputs = clips(device) | {"return_token_timestamps": True}
    expected = untouched.generate(**inputs)
    for model in (copies[0], inject(copies[1], device)):
        assert_same_logits(model.generate(**inputs), expected)
        assert ds_ops.report(model).layers == 6
        assert inspect.signature(model.get_encoder().forward) == inspect.signature(untouched.get_encoder().forward)


@both_originals
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("model_type", ["whisper", "bert", "bart"])
def test_a_padding_mask_may_be_longer_than_the_keys(device, monkeypatch, model_type, original, use_cache):
    engine, untouched = pair(model_type, device, original)
    inputs = inputs_of(model_type, 2, device) | {"use_cache": use_cache}
    name = "decoder_attention_mask" if model_type == "whisper" else "attention_mask"
    mask = torch.tensor([[1, 1, 1, 1, 1, 1, 1, 0, 1], [1, 0, 1, 1, 0, 0, 0, 1, 1]], device=device)
    monkeypatch.setattr(masks, "_build", None)
    assert_same_logits(engine(**inputs | {name: mask})[0], untouched(**inputs | {name: mask[:, :6]})[0])
    assert ds_ops.report(engine).unserved == {}


def test_a_dense_mask_may_be_longer_than_the_keys(device):
    engine, untouched = pair("bert", device)
    ids, mask = token_ids(2, 6, device), torch.randn(2, 1, 6, 9, device=device)
    assert_same_logits(engine(ids, mask)[0], untouched(ids, mask[..., :6].contiguous())[0])


@both_originals
@pytest.mark.parametrize("model_type", CONFIGS)
def test_an_empty_batch_gives_empty_results(device, model_type, original):
    engine, untouched = pair(model_type, device, original)
    of_three = shapes(untouched(**inputs_of(model_type, 3, device)))
    expected = {name: tuple(0 if size == 3 else size for size in shape) for name, shape in of_three.items()}
    assert shapes(engine(**inputs_of(model_type, 0, device))) == expected


@pytest.mark.parametrize(("batch", "frames"), [(0, FRAMES), (2, 0), (0, 0)])
def test_whispers_encoder_takes_no_clips_or_no_frames(device, batch, frames):
    engine, _ = pair("whisper", device)
    features, shape = torch.zeros(batch, MELS, frames, device=device), (batch, frames // 2, WIDTH)
    output = engine.encoder(features, output_hidden_states=True)
    assert [states.shape for states in (output.last_hidden_state, *output.hidden_states)] == [shape] * 4
    assert [states.shape for states in engine.encoder(input_features=features, return_dict=False)] == [shape]
    decoded = engine(features, decoder_input_ids=token_ids(batch, 3, device)).last_hidden_state
    assert decoded.shape == (batch, 3, WIDTH)
    assert decoded.isfinite().all()


def test_an_encoder_takes_no_tokens(device):
    engine, _ = pair("bart", device)
    assert engine.encoder(**inputs_of("bart", 2, device, tokens=0)).last_hidden_state.shape == (2, 0, WIDTH)


@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=["upcast norm", "half-precision cache"])
@pytest.mark.parametrize("upcast", ["q", "qk"])
def test_float32_activations_are_cast_for_half_precision_values(device, attend, weights, upcast):
    engine, _ = pair("whisper", device, dtype=weights)
    layer, generator = engine.encoder.layers[0].self_attn, torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 5, 64, generator=generator).to(device, torch.bfloat16)
    attention = ALL_ATTENTION_FUNCTIONS[engine.config._attn_implementation]
    output, _ = attention(layer, q.float(), k.float() if "k" in upcast else k, v, None)
    assert [tensor.dtype for tensor in attend.call_args.args[:3]] == [torch.bfloat16] * 3
    assert (output.dtype, ds_ops.report(engine).unserved) == (weights, {})
    expected = (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()
    # The weights and the result are each rounded to bfloat16.
    assert (output.transpose(1, 2) - expected).abs().max() <= 2 * 2**-8 * v.abs().max()


def test_a_half_precision_engine_takes_float32_inputs_where_the_untouched_model_does(device):
    for model_type, autocast in (("vit", False), ("whisper", True)):
        engine, untouched = pair(model_type, device, dtype=torch.bfloat16)
        _, in_float32 = pair(model_type, device)
        inputs = inputs_of(model_type, 2, device)
        exact = in_float32(**inputs)[0]
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            ours, theirs = engine(**inputs)[0], untouched(**inputs)[0]
        assert (ours.dtype, ds_ops.report(engine).unserved) == (theirs.dtype, {})
        assert (ours - exact).abs().mean() <= 1.5 * (theirs - exact).abs().mean()
