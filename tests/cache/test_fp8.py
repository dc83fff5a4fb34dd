"""A model with an FP8 cache computes what the untouched model does with a cache that rounds."""

import copy
import io

import pytest
import torch
from transformers import DynamicCache

import ds_ops
from ds_ops import jit
from ds_ops.cache.store import PagedStore
from ds_ops.loading.cache_scales import set_cache_scales
from ds_ops.loading.families import WHISPER_DECODER, family_of
from ds_ops.models.compat import CACHE_NAME
from ds_ops.options import FP8
from tests.batching.oracle import random_prompt
from tests.models.twins import (
    assert_ran_on_ds_ops,
    assert_same_logits,
    decoder_of,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    token_ids,
)
from tests.runtime.test_speculation import akin, glide

GREEDY = {"max_new_tokens": 16, "do_sample": False}
# For two KV heads. The least of them saturates.
SCALES = [(torch.tensor([0.003, 0.37]), 0.11), ([1.7], torch.tensor([0.05, 3.0]).view(2, 1, 1))]


def rounded(x, scale):
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device).view(-1, 1, 1)
    return (x / scale).clamp(-448, 448).to(FP8).float() * scale


class RoundingCache(DynamicCache):
    """Where float32 cannot tell which way a value rounds, it takes the one that `ours` holds."""

    def __init__(self, scales=SCALES, ours=None):
        super().__init__()
        self.scales, self.ours = scales, copy.deepcopy(ours)

    def update(self, keys, values, layer, *args, **kwargs):
        start, new = self.get_seq_length(layer), []
        for name, x, scale in zip(("keys", "values"), (keys, values), self.scales[layer], strict=True):
            new.append(rounded(x, scale))
            if self.ours is not None:
                held = getattr(self.ours.layers[layer], name)[:, :, start : start + x.shape[2]]
                is_tie = (held == rounded(x - 1e-4, scale)) | (held == rounded(x + 1e-4, scale))
                new[-1] = torch.where(is_tie, held, new[-1])
        return super().update(*new, layer, *args, **kwargs)


def give_scales(model, scales=SCALES):
    family = family_of(model)
    set_cache_scales(family.body_of(model), family, scales)


def pair(device, family="llama", scales=SCALES, dtype=torch.float32):
    """An engine whose workspace has to grow, and the untouched model."""
    model = random_model(family)
    engine = inject(copy.deepcopy(model), device, dtype, max_out_tokens=8)
    give_scales(engine.module, scales)
    return engine, model.to(device)


def expected_tokens(untouched, inputs, **options):
    return untouched.generate(**inputs, **GREEDY | options, **{CACHE_NAME: RoundingCache()}).tolist()


def filled(engine, ids):
    cache = DynamicCache()
    stepwise_logits(engine, ids, [ids.shape[1]], cache=cache)
    return cache


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3", "gpt_neox", "opt", "bloom"])
def test_logits_are_those_of_a_cache_that_rounds(device, family):
    scales = [(1.0, 1.0)] * 2 if family == "bloom" else SCALES
    engine, untouched = pair(device, family, None if family == "bloom" else scales)
    ids, steps, cache = token_ids(2, 44, device), [20, 1, 1, 3, 19], DynamicCache()
    ours = stepwise_logits(engine, ids, steps, cache=cache)
    assert_same_logits(ours, stepwise_logits(untouched, ids, steps, cache=RoundingCache(scales, cache)))
    assert (ours - stepwise_logits(untouched, ids, steps)).abs().max() > 0.01
    assert_ran_on_ds_ops(engine)


@torch.no_grad()
def test_a_call_without_a_cache_rounds_too(device):
    engine, _ = pair(device)
    ids = token_ids(2, 20, device)
    assert_same_logits(engine(ids, use_cache=False).logits, engine(ids, use_cache=True).logits)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_padded_batch_generates_the_tokens_of_a_cache_that_rounds(device, family, options):
    engine, untouched = pair(device, family)
    inputs = left_padded([15, 3, 9], device)
    assert engine.generate(**inputs, **GREEDY | options).tolist() == expected_tokens(untouched, inputs, **options)
    assert_ran_on_ds_ops(engine)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_in_half_precision_a_graph_of_steps_follows_a_cache_that_rounds(device, dtype):
    """The reference attends to the very codes that the engine stored, so it rounds nothing another way."""
    engine, untouched = pair(device, dtype=dtype)
    ids = token_ids(3, 140, device)
    output = engine.generate(ids, **GREEDY, return_dict_in_generate=True, output_logits=True)
    assert device.type != "cuda" or "CUDA graph" in ds_ops.report(engine).loop
    stored = [(layer.keys.float(), layer.values.float()) for layer in output.past_key_values.layers]

    class Stored(DynamicCache):
        def update(self, keys, values, layer, *args, **kwargs):
            for ours, exact, scale in zip(stored[layer], (keys, values), SCALES[layer], strict=True):
                assert (ours - rounded(exact, scale)).norm() < 0.05 * ours.norm()
            return super().update(*stored[layer], layer, *args, **kwargs)

    expected = stepwise_logits(untouched, output.sequences[:, :-1], [155], cache=Stored())[:, 139:]
    assert (torch.stack(output.logits, 1) - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("source", ["cape", "fp8 drafter", "glide", "lookup"])
def test_speculation_changes_no_token(device, source):
    engine, untouched = pair(device)
    inputs, drafter = left_padded([15, 3, 9], device), glide() if source == "glide" else akin(untouched)
    if source == "fp8 drafter":
        give_scales(drafter, None)
    drafting = {"prompt_lookup_num_tokens": 3} if source == "lookup" else {"assistant_model": drafter, "cape": True}
    assert engine.generate(**inputs, **GREEDY, **drafting).tolist() == expected_tokens(untouched, inputs)
    assert ds_ops.report(engine).loop.startswith("ds_ops, with ")


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_batcher_gives_each_request_its_tokens_also_from_a_cached_prefix(device, family):
    engine, untouched = pair(device, family)
    prompts = [random_prompt(length) for length in (40, 3, 21)]
    expected = [
        expected_tokens(untouched, {"input_ids": torch.tensor([prompt], device=device)})[0][len(prompt) :]
        for prompt in prompts
    ]
    with ds_ops.Batcher(engine, cache_tokens=512, step_tokens=24) as batcher:
        for _ in range(2):
            results = batcher.generate(prompts, ds_ops.Sampling(max_new_tokens=16, temperature=0))
            assert [result.tokens for result in results] == expected
    assert results[0].cached_tokens


def test_a_head_size_that_an_fp8_cache_takes_off_the_kernels_leaves_no_trace(device, monkeypatch):
    if device.type != "cuda":
        pytest.skip("a CPU has no kernels")
    model, inputs = random_model("llama", head_dim=72), left_padded([15, 3], device)
    engine = inject(copy.deepcopy(model), device, torch.float32)
    with pytest.raises(jit.Unavailable, match="head size is 72"):
        ds_ops.quantize(engine, weights="int8", cache="fp8")
    assert (ds_ops.report(engine).cache, ds_ops.report(engine).weights) == (None, None)
    monkeypatch.delenv("DS_OPS_BACKEND")
    ds_ops.quantize(engine, cache="fp8")
    expected = model.to(device).generate(**inputs, **GREEDY, **{CACHE_NAME: RoundingCache([(1.0, 1.0)] * 2)})
    assert torch.equal(engine.generate(**inputs, **GREEDY), expected)
    assert "on an FP8 cache the kernels take multiples of 16" in ds_ops.report(engine).reason
    ds_ops.quantize(engine, cache="plain")
    engine.generate(**inputs, **GREEDY)
    assert "CUDA graph" in ds_ops.report(engine).loop


def test_every_store_takes_a_byte_for_a_value(device):
    engine, _ = pair(device, dtype=torch.bfloat16)
    spec, cache = decoder_of(engine).keeps, filled(engine, token_ids(2, 5, device))
    assert (spec.format, spec.token_bytes()) == ("fp8", [2 * 2 * 64] * 2)
    assert {x.dtype for store in (cache._workspace, PagedStore(spec, 3)) for x in store.caches(1)} == {FP8}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("way", ["read", "deepcopy", "save", "crop"])
def test_a_cache_shows_ordinary_tensors_and_goes_on_from_them_as_from_its_own(device, way, dtype):
    engine, _ = pair(device, dtype=dtype)
    ids = token_ids(2, 12, device)
    expected, cache = stepwise_logits(engine, ids, [9, 3])[:, 9:], filled(engine, ids[:, :9])
    if way == "deepcopy":
        cache = copy.deepcopy(cache)
    elif way == "save":
        torch.save(cache, file := io.BytesIO())
        assert b"ds_ops" not in file.getvalue()
        cache = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    elif way == "crop":
        stepwise_logits(engine, ids[:, :2], [2], cache=cache)
        cache.crop(-2)
    keys = cache.layers[1].keys
    assert (keys.dtype, keys.shape, len(keys.tolist())) == (dtype, (2, 2, 9, 64), 2)
    assert torch.equal(keys, rounded(keys.float(), SCALES[1][0]).to(dtype))
    assert torch.equal(stepwise_logits(engine, ids[:, 9:], [3], cache=cache), expected)


def test_steps_and_copies_expand_nothing_and_keep_the_workspace(device):
    engine, _ = pair(device)
    cache = filled(engine, token_ids(2, 5, device))
    workspace = cache._workspace
    copy.deepcopy(cache)
    cache.reorder_cache(torch.tensor([1, 0], device=device))
    stepwise_logits(engine, token_ids(2, 9, device), [1, 8], cache=cache)
    assert cache._workspace is workspace


def test_an_edit_of_a_cache_counts_and_what_was_handed_out_stays(device):
    engine, _ = pair(device)
    ids = token_ids(2, 9, device)
    cache = filled(engine, ids)
    plain, kept = copy.deepcopy(cache), cache.layers[1].keys
    before = plain.layers[1].keys.clone()
    for each in (cache, plain):
        each.layers[0].values[:, :, 3].zero_()
        each.reorder_cache(torch.tensor([1, 0], device=device))
    assert torch.equal(*(stepwise_logits(engine, ids, [9], cache=each) for each in (cache, plain)))
    assert torch.equal(kept, before)


@torch.no_grad()
def test_the_original_forward_reads_the_rounded_past_and_the_next_step_rounds_what_it_added(device):
    engine, untouched = pair(device)
    ids = token_ids(2, 9, device)
    cache = filled(engine, ids)
    expected = untouched(ids[:, :2], **{CACHE_NAME: copy.deepcopy(cache)}).logits
    assert_same_logits(engine(ids[:, :2], output_hidden_states=True, **{CACHE_NAME: cache}).logits, expected)
    added = cache.layers[0].values.clone()
    engine(ids[:, :1], **{CACHE_NAME: cache})
    assert torch.equal(cache.layers[0].values[:, :, :11], rounded(added, SCALES[0][1]))


def test_scales_are_saved_with_the_state_dict_and_followed_when_it_is_loaded(device):
    (engine, _), (other, _) = pair(device), pair(device, scales=[([1, 1], 1), (1, [1, 1])])
    state, ids = engine.module.state_dict(), token_ids(2, 9, device)
    assert state["model.layers.0.self_attn.k_scale"].shape == (2, 1, 1)
    assert state["model.layers.0.self_attn.v_scale"].shape == (1,)
    other.generate(ids, **GREEDY)
    other.module.load_state_dict(state)
    assert torch.equal(other.generate(ids, **GREEDY), engine.generate(ids, **GREEDY))
    assert decoder_of(other).keeps == decoder_of(engine).keeps


def test_scales_outlast_a_cast(device):
    engine, _ = pair(device)
    engine.module.to(torch.bfloat16)
    scales = decoder_of(engine).keeps.scales.layers[0].keys
    torch.testing.assert_close(scales.cpu(), SCALES[0][0], rtol=2**-8, atol=0)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ([(1, 1)], "for each of the model's 2 layers"),
        ([(1, 1), (1, [1, 2, 3])], r"layers.1.self_attn.v_scale is \[3\], and the layer has 2 KV heads"),
        ([(1, 1), (0, 1)], "layers.1.self_attn.k_scale holds 0.0"),
        ([(1, 1), (1, torch.nan)], "v_scale holds nan"),
        ([(1, 1), (1, None)], "v_scale is missing"),
    ],
)
def test_bad_scales_are_refused_with_nothing_changed(scales, message):
    model = random_model("llama")
    with pytest.raises(ValueError, match=message):
        give_scales(model, scales)
    assert not any("_scale" in name for name in model.state_dict())


def test_a_scale_that_was_removed_and_a_model_with_cross_attention_are_refused(device):
    engine, _ = pair(device)
    del engine.module.model.layers[1].self_attn.k_scale
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.k_scale is missing"):
        engine.generate(token_ids(1, 3, device), **GREEDY)
    with pytest.raises(ValueError, match="Whisper has cross-attention"):
        set_cache_scales(None, WHISPER_DECODER, None)
