"""Whisper's decode steps run on the decoder, and give what its modules give."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
from transformers.models.whisper.modeling_whisper import WhisperDecoderLayer

import ds_ops
from ds_ops.models.compat import CACHE_NAME
from ds_ops.ops import kernels
from ds_ops.runtime import graphs
from tests.inject.whispers import MELS, clips, whispers
from tests.models.twins import assert_same_logits, inject, left_padded, with_weights_in


@torch.no_grad()
def stepwise_logits(model, device, seed=0, lengths=(12, 12), dtype=torch.float32):
    features = torch.randn(len(lengths), MELS, 40, generator=torch.Generator().manual_seed(seed)).to(device, dtype)
    encoded, (ids, mask) = model.get_encoder()(features), left_padded(lengths, device).values()
    logits, cache = [], None
    for start, stop in [(0, 6), *((token, token + 1) for token in range(6, 12))]:
        inputs = {"decoder_input_ids": ids[:, start:stop], "decoder_attention_mask": mask[:, :stop]}
        output = model(encoder_outputs=encoded, **inputs, **{CACHE_NAME: cache})
        logits.append(output.logits[:, -1])
        cache = output[CACHE_NAME]
    return torch.stack(logits)


@pytest.fixture
def layer_calls():
    with mock.patch.object(WhisperDecoderLayer, "__call__", autospec=True, wraps=None) as spy:
        spy.side_effect = torch.nn.Module.__call__
        yield spy


def test_steps_of_any_clips_and_padding_leave_the_modules_to_the_prompt(device, layer_calls):
    engine, untouched = whispers(device)
    with mock.patch.object(graphs, "capture", wraps=graphs.capture) as capture:
        for seed, lengths in enumerate([(12, 12), (12, 12), (12, 8), (12,)]):
            expected = stepwise_logits(untouched, device, seed, lengths)
            layer_calls.reset_mock()
            assert_same_logits(stepwise_logits(engine, device, seed, lengths), expected)
            assert layer_calls.call_count == 2
    assert capture.call_count == (3 if device.type == "cuda" else 0)
    report = ds_ops.report(engine)
    assert (report.tier, report.layers, report.unserved) == ("attention", 6, {})
    assert report.reason.endswith("decode steps run on ds_ops' decoder")


def test_half_precision_is_as_accurate_as_the_modules(device):
    _, model = whispers(device)
    rounded, before = with_weights_in(torch.bfloat16, model), Counter(kernels.launches)
    engine = inject(copy.deepcopy(model), device, torch.bfloat16)
    exact = stepwise_logits(with_weights_in(torch.float64, rounded), device, dtype=torch.float64)
    ours, theirs = (
        (stepwise_logits(each, device, dtype=torch.bfloat16) - exact).abs().mean() for each in (engine, rounded)
    )
    assert ours <= 1.5 * theirs
    assert device.type == "cpu" or {"decode", "project"} <= set(kernels.launches - before)


def test_a_hook_or_word_timestamps_move_the_steps_to_the_modules_while_they_last(device):
    engine, untouched = whispers(device)
    hooks = [
        each.model.decoder.layers[1].fc1.register_forward_hook(lambda *call: 2 * call[2])
        for each in (engine, untouched)
    ]
    assert_same_logits(stepwise_logits(engine, device), stepwise_logits(untouched, device))
    assert (
        "keep them too, with ds_ops' attention, because layers.1.fc1 has a forward hook" in ds_ops.report(engine).reason
    )
    hooks[0].remove()
    engine.generate(**clips(device), return_token_timestamps=True)
    assert "keep them too, with ds_ops' attention, because output_attentions is set" in ds_ops.report(engine).reason
    engine.generate(**clips(device))
    assert ds_ops.report(engine).reason.endswith("decode steps run on ds_ops' decoder")


def test_the_weights_save_and_load_as_before(device, tmp_path):
    engine, untouched = whispers(device)
    engine.save_pretrained(tmp_path)
    torch.testing.assert_close(
        type(untouched).from_pretrained(tmp_path).to(device).state_dict(), untouched.state_dict()
    )
    untouched.model.decoder.layers[0].self_attn.v_proj.bias.data += 1
    engine.load_state_dict(untouched.state_dict())
    assert_same_logits(stepwise_logits(engine, device), stepwise_logits(untouched, device))
