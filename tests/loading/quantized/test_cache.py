"""How a model gets an FP8 cache: from its checkpoint's scales, or from `cache=`."""

import pytest
import torch
from transformers import AutoConfig, DynamicCache

import ds_ops
from tests.cache.test_fp8 import RoundingCache
from tests.inject.both_tiers import model_of
from tests.loading.quantized.checkpoints import edit_tensors, load, save_quantized
from tests.loading.quantized.test_reading import assert_same_model, on_meta
from tests.models.twins import assert_same_logits, inject, random_model, stepwise_logits, token_ids

CPU = torch.device("cpu")
ONES = [(1.0, 1.0)] * 2
SCALES = {
    "tensor": torch.tensor([0.003, 0.11, 1.7, 0.05]).view(2, 2, 1),
    "attn_head": torch.tensor([0.003, 0.37, 0.11, 0.9, 1.7, 0.02, 0.05, 3.0]).view(2, 2, 2, 1, 1),
}
K_SCALE = "model.layers.1.self_attn.k_scale"


def save_calibrated(folder, strategy="tensor", model=None):
    scheme = {"num_bits": 8, "type": "float", "strategy": strategy}
    untouched = save_quantized(folder, "compressed fp8 tensor", model, kv_cache_scheme=scheme)
    scales = {
        f"model.layers.{layer}.self_attn.{name}": scale.clone()
        for layer, pair in enumerate(SCALES[strategy])
        for name, scale in zip(("k_scale", "v_scale"), pair, strict=True)
    }
    edit_tensors(folder, lambda tensors: tensors.update(scales))
    return untouched


def assert_rounds_its_cache(engine, untouched, scales):
    ids, steps, cache = token_ids(2, 14, CPU), [10, 1, 3], DynamicCache()
    ours = stepwise_logits(engine, ids, steps, cache=cache)
    assert_same_logits(ours, stepwise_logits(untouched, ids, steps, cache=RoundingCache(scales, cache)))
    assert (ours - stepwise_logits(untouched, ids, steps)).abs().max() > 0.01
    assert ds_ops.report(engine).cache == "fp8"


@pytest.mark.parametrize("strategy", SCALES)
def test_a_checkpoints_scales_are_used_and_saved(tmp_path, strategy):
    untouched = save_calibrated(tmp_path, strategy)
    engine = load(tmp_path, CPU)
    engine.save_pretrained(tmp_path / "again")
    assert engine.config.quantization_config["kv_cache_scheme"]["strategy"] == strategy
    filled = inject(on_meta(AutoConfig.from_pretrained(tmp_path)), CPU, checkpoint=tmp_path)
    for each in (engine, filled, load(tmp_path, CPU, cache="fp8"), load(tmp_path / "again", CPU)):
        assert_rounds_its_cache(each, untouched, SCALES[strategy])


def test_a_plain_cache_drops_the_scales(tmp_path):
    untouched = save_calibrated(tmp_path)
    (engine := load(tmp_path, CPU, cache="plain")).save_pretrained(tmp_path / "again")
    for each in (engine, load(tmp_path / "again", CPU)):
        assert_same_model(each, untouched)
        assert ds_ops.report(each).cache is None


def test_plain_weights_take_an_fp8_cache_and_give_it_up(tmp_path):
    (untouched := random_model("llama")).save_pretrained(tmp_path)
    assert_same_model(engine := load(tmp_path, CPU), untouched)
    ds_ops.quantize(engine, cache="fp8")
    engine.save_pretrained(tmp_path / "again")
    for each in (engine, load(tmp_path, CPU, cache="fp8"), load(tmp_path / "again", CPU)):
        assert_rounds_its_cache(each, untouched, ONES)
    ds_ops.quantize(engine, cache="plain")
    assert_same_model(engine, untouched)
    assert not hasattr(engine.config, "quantization_config")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop(K_SCALE), "layers.1.self_attn.k_scale is missing"),
        (lambda tensors: tensors.update({K_SCALE: torch.ones(3)}), "k_scale is .3., and the layer has 2 KV heads"),
        (lambda tensors: tensors[K_SCALE].zero_(), "k_scale holds 0.0"),
        (lambda tensors: tensors.update({K_SCALE.replace("scale", "zero_point"): torch.ones(1)}), "is not zero"),
    ],
)
def test_a_bad_scale_is_refused_by_name_and_changes_nothing(tmp_path, spoil, message):
    save_calibrated(tmp_path)
    edit_tensors(tmp_path, spoil)
    model = on_meta(AutoConfig.from_pretrained(tmp_path))
    with pytest.raises(ValueError, match=message):
        inject(model, CPU, checkpoint=tmp_path)
    assert all(tensor.is_meta for tensor in model.state_dict().values())


def test_the_attention_tier_refuses_an_fp8_cache_and_says_that_it_leaves_scales_unused(tmp_path, caplog):
    untouched = save_calibrated(tmp_path, model=model_of("jais2"))
    assert_same_model(engine := load(tmp_path, CPU), untouched, "attention")
    assert "cache scales are not used" in caplog.text
    for attempt in (lambda: ds_ops.quantize(engine, cache="fp8"), lambda: load(tmp_path, CPU, cache="fp8")):
        with pytest.raises(ValueError, match=r"has an FP8 cache.*leave out cache"):
            attempt()


def test_an_unknown_format_is_refused_before_any_weight_is_rounded():
    engine = inject(random_model("llama"), CPU)
    with pytest.raises(ValueError, match="cache is 'int8': give 'fp8' or 'plain'"):
        ds_ops.quantize(engine, weights="int8", cache="int8")
    assert ds_ops.report(engine).weights is None
