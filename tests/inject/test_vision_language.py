"""Vision-language models on the fused tier, against the untouched model."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig

import ds_ops
from ds_ops.batching.text.prompts import PromptReader
from ds_ops.inject import named_model
from ds_ops.models.compat import CACHE_NAME
from ds_ops.runtime import prefill
from ds_ops.runtime.step import HiddenStep
from tests.batching.oracle import alone
from tests.batching.tokenizers import byte_level_tokenizer
from tests.loading.quantized.checkpoints import load, with_weights_of
from tests.models import twins as text_models
from tests.models.twins import assert_same_logits, inject, with_weights_in
from tests.models.vision_language import (
    AUDIO,
    EVERY_KIND,
    IMAGE,
    LARGE_GEMMA4,
    QUARTER_ROPE,
    QWENS,
    ROPE,
    VIDEO,
    assert_fused,
    assert_same_tokens,
    mixed_batch,
    prompts,
    random_model,
    twins,
)

on_every_kind = pytest.mark.parametrize("kind", EVERY_KIND)
TEXT = [5, 9, 2, 7, 7, 3, 11, 4, 8, 1, 6]


@pytest.fixture(autouse=True)
def no_gradients(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # a tower begins with a convolution
    with torch.no_grad():
        yield


def assert_same_forward(engine, untouched, inputs, **options):
    real = inputs["attention_mask"].bool()
    assert_same_logits(engine(**inputs, **options).logits[real], untouched(**inputs, **options).logits[real])


@on_every_kind
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_forward_gives_the_same_logits(device, kind, attention):
    engine, untouched = twins(kind, device, attention)
    text = prompts(kind, device, [12], [3])
    assert_same_forward(engine, untouched, {name: text[name] for name in ("input_ids", "attention_mask")})
    assert_same_forward(engine, untouched, text)
    assert_same_forward(engine, untouched, mixed_batch(kind, device))
    inputs = prompts(kind, device, [2, IMAGE])
    assert_same_forward(engine, untouched, inputs, use_cache=False, labels=inputs["input_ids"])
    assert_fused(engine)


@on_every_kind
def test_direct_steps_after_an_image_take_the_decode_step(device, kind):
    engine, untouched = twins(kind, device)
    inputs, logits = prompts(kind, device, [3, IMAGE, 4]), []
    with mock.patch.object(HiddenStep, "run", autospec=True, side_effect=HiddenStep.run) as run:
        for model in (engine, untouched):
            cache = model(**inputs, use_cache=True)[CACHE_NAME]
            steps = (torch.tensor([[token]], device=device) for token in TEXT[:3])
            logits.append([model(input_ids=ids, use_cache=True, **{CACHE_NAME: cache}).logits for ids in steps])
    assert_same_logits(*logits)
    assert run.call_count == 3
    assert_fused(engine)


@on_every_kind
def test_generate_gives_the_same_tokens_and_scores(device, kind):
    engine, untouched = twins(kind, device)
    assert_same_tokens(engine, untouched, prompts(kind, device, [2, IMAGE, 3]))
    assert_same_tokens(engine, untouched, {"input_ids": torch.tensor([TEXT], device=device)})
    inputs = mixed_batch(kind, device)
    assert_same_tokens(engine, untouched, inputs, "transformers", num_beams=2, max_new_tokens=5)
    options = {"max_new_tokens": 10, "output_logits": True, "return_dict_in_generate": True, "repetition_penalty": 1.3}
    ours, theirs = engine.generate(**inputs, **options), untouched.generate(**inputs, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_same_logits(ours.logits, theirs.logits)
    assert_fused(engine, "ds_ops")


@pytest.mark.parametrize("kind", [*QWENS, "gemma4"])
def test_videos_join_images(device, kind):
    engine, untouched = twins(kind, device)
    inputs = prompts(kind, device, [2, VIDEO, 2, IMAGE, 3], [1, VIDEO, 2])
    assert_same_forward(engine, untouched, inputs)
    assert_same_tokens(engine, untouched, inputs)


def test_gemma4_takes_audio_beside_images_but_not_in_a_batcher(device):
    engine, untouched = twins("gemma4", device)
    inputs = prompts("gemma4", device, [2, AUDIO, 2, IMAGE, 3], [1, AUDIO, 2])
    assert_same_forward(engine, untouched, inputs)
    assert_same_tokens(engine, untouched, inputs)
    sound = prompts("gemma4", device, [2, AUDIO, 3])
    with ds_ops.Batcher(engine, cache_tokens=256) as batcher:
        for prompt in (sound, sound["input_ids"][0], [{"role": "user", "content": [{"type": "input_audio"}]}]):
            with pytest.raises(ValueError, match=r"audio.*takes only text"):
                batcher.submit(prompt)
    ds_ops.quantize(engine, weights="int8")
    assert_same_forward(engine, with_weights_of(engine, untouched), inputs)


@pytest.mark.parametrize("without", [["vision_config"], ["vision_config", "audio_config"]], ids=["audio", "text"])
def test_gemma4_may_lack_its_towers(device, without):
    engine, untouched = twins("gemma4", device, without=without)
    assert_same_tokens(engine, untouched, prompts("gemma4", device, [12], [3]))
    assert "tower" not in ds_ops.report(engine).reason


@on_every_kind
@pytest.mark.parametrize("more", [[4], [1, IMAGE, 2]], ids=["text", "image"])
def test_a_later_turn_goes_on_from_the_cache(device, kind, more):
    outputs, (engine, untouched) = [], twins(kind, device)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    for model in (engine, untouched):
        inputs, turn = prompts(kind, device, [3, IMAGE, 4]), prompts(kind, device, more)
        first = model.generate(**inputs, **options)
        ids = torch.cat([first.sequences, turn["input_ids"]], 1)
        turn |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        for name in turn.keys() & {"token_type_ids", "mm_token_type_ids"}:
            turn[name] = (ids == IMAGE).long()
        if "image_grid_thw" in turn:  # the positions need the grids of both turns, and the tower only the new one's
            grids = torch.cat([inputs["image_grid_thw"], turn["image_grid_thw"]])
            axes, _ = untouched.model.get_rope_index(ids, turn["mm_token_type_ids"], image_grid_thw=grids)
            turn["position_ids"] = axes
        outputs.append(model.generate(**turn, **options, **{CACHE_NAME: first[CACHE_NAME]}).logits)
    assert_same_logits(*outputs)
    assert_fused(engine, "ds_ops")


@on_every_kind
def test_speculation_gives_the_plain_tokens(device, kind):
    engine, untouched = twins(kind, device)
    drafter, inputs = text_models.random_model("llama").to(device), mixed_batch(kind, device)
    has_states = kind.startswith("qwen3_5")  # such a model takes no tree of drafts, and is no drafter
    tree = {} if has_states else {"num_tree_tokens": 8}
    for drafting in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": drafter, **tree}):
        assert_same_tokens(engine, untouched, inputs, ours=drafting)
    if has_states:
        return
    text = {"input_ids": torch.tensor([TEXT], device=device)}
    assert_same_tokens(engine, untouched, text, ours={"assistant_model": copy.deepcopy(untouched)})
    assert ds_ops.report(engine).tokens_per_pass > 3


@pytest.mark.parametrize("kind", ["gemma3", "gemma4", *QWENS])
def test_a_prompt_in_chunks_keeps_its_images_whole(device, kind, monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 6)
    engine, untouched = twins(kind, device)
    assert_same_forward(engine, untouched, mixed_batch(kind, device), use_cache=True)
    assert_same_tokens(engine, untouched, mixed_batch(kind, device))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_vl", {"num_hidden_layers": 2}),  # image features follow the last layer too
        ("qwen3_vl", {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 4.0}}),
        ("gemma3", {"layer_types": ["sliding_attention"] * 3}),
        ("llava", {"model_type": "granite", "embedding_multiplier": 3.0, "logits_scaling": 4.0}),
        ("mistral3", {"model_type": "ministral3"}),
        ("qwen3_5", {"rope_parameters": QUARTER_ROPE | {"rope_type": "yarn", "factor": 4.0}}),
        ("gemma4", {"use_bidirectional_attention": None, "use_double_wide_mlp": True}),
        ("gemma4", LARGE_GEMMA4 | {"without": ["audio_config"]}),
    ],
)
def test_other_language_models_and_options_are_followed(device, kind, options):
    engine, untouched = twins(kind, device, **options)
    inputs = mixed_batch(kind, device)
    assert_same_forward(engine, untouched, inputs)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    assert_same_logits(engine.generate(**inputs, **options).logits, untouched.generate(**inputs, **options).logits)
    assert_fused(engine, "ds_ops")


@on_every_kind
def test_half_precision_keeps_the_error_rule(device, kind):
    picks = {"num_experts_per_tok": 4} if kind == "qwen3_5_moe" else {}  # all, since rounding may change them
    model = with_weights_in(torch.bfloat16, random_model(kind, **picks)).to(device)
    inputs = mixed_batch(kind, device)
    halves, real = inputs | {"pixel_values": inputs["pixel_values"].bfloat16()}, inputs["attention_mask"].bool()
    exact = with_weights_in(torch.float32, model)(**inputs).logits
    engine = inject(copy.deepcopy(model), device, torch.bfloat16)
    ours, theirs = ((each(**halves).logits - exact)[real].abs() for each in (engine, model))
    assert ours.max() <= 2 * theirs.max() and ours.mean() <= 1.5 * theirs.mean()
    engine.generate(**halves, max_new_tokens=4)
    assert_fused(engine, "ds_ops")


def test_a_prompt_that_ends_in_an_image_keeps_its_three_positions(device):
    engine, untouched = twins("qwen3_vl", device)
    loop = "transformers, because the prompt ends in an image"
    assert_same_tokens(engine, untouched, prompts("qwen3_vl", device, [3, IMAGE]), loop)


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("gemma3", {"sliding_window": 3}, "an image has more tokens than the sliding window"),
        ("gemma4", {"sliding_window": 3}, "an image has more tokens than the sliding window"),
        ("qwen3_vl", {"rope_parameters": ROPE | {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ("llava", {"model_type": "stablelm"}, "a language model of type 'stablelm' is not fused"),
    ],
)
def test_what_is_not_computed_runs_on_the_original_forward(device, kind, options, reason):
    engine, untouched = twins(kind, device, **options)
    inputs = mixed_batch(kind, device)
    assert torch.equal(engine.generate(**inputs, max_new_tokens=4), untouched.generate(**inputs, max_new_tokens=4))
    assert reason in str(ds_ops.report(engine))


@pytest.mark.parametrize("hidden", [(5, 3), (2, 2)])
def test_a_mask_of_the_users_own_is_honoured(device, hidden):
    engine, untouched = twins("gemma3", device)
    mask = torch.ones(1, 1, 7, 7, dtype=torch.bool, device=device).tril()
    mask[0, 0][hidden] = False
    masks = dict.fromkeys(("full_attention", "sliding_attention"), mask)
    inputs = {"input_ids": torch.tensor([TEXT[:7]], device=device), "attention_mask": masks}
    assert_same_logits(engine(**inputs).logits, untouched(**inputs).logits)
    assert "holds other masks" in str(ds_ops.report(engine))


def test_a_hook_around_the_language_model_sees_every_step(device):
    engine, untouched = twins("llava", device)
    hook = mock.Mock(return_value=None)
    engine.module.model.register_forward_hook(hook)
    assert_same_tokens(engine, untouched, mixed_batch("llava", device), "transformers, because the base model has")
    assert hook.call_count == 10


def test_a_model_that_is_compiled_in_place_reads_its_prompt_once(device):
    engine, untouched = twins("llava", device)
    engine.module.compile(backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert_same_tokens(engine, untouched, mixed_batch("llava", device), "transformers, because the model was comp")


def test_bad_input_raises_and_the_next_call_works(device):
    engine, untouched = twins("llava", device)
    inputs = mixed_batch("llava", device)
    with pytest.raises(ValueError, match="input_ids holds"):
        engine.generate(**inputs | {"input_ids": inputs["input_ids"] + 1000}, max_new_tokens=2)
    with pytest.raises(ValueError, match="do not match"):
        engine.generate(**inputs | {"pixel_values": inputs["pixel_values"][:1]}, max_new_tokens=2)
    assert_same_forward(engine, untouched, inputs)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_an_fp8_cache_takes_images(device, kind):
    model, inputs = with_weights_in(torch.float16, random_model(kind)).to(device), prompts(kind, device, [2, IMAGE, 3])
    inputs["pixel_values"] = inputs["pixel_values"].half()
    engine = inject(copy.deepcopy(model), device, torch.float16)
    ds_ops.quantize(engine, cache="fp8")
    ours, theirs = engine(**inputs).logits.float(), model(**inputs).logits.float()
    assert torch.cosine_similarity(ours, theirs, 2).min() > 0.98 and ds_ops.report(engine).cache == "fp8"
    engine.generate(**inputs, max_new_tokens=4)
    assert_fused(engine, "ds_ops")


def test_a_pickled_or_reinjected_model_stays_fused(device):
    engine, untouched = twins("qwen3_vl", device)
    again = inject(pickle.loads(pickle.dumps(engine.module)), device)
    assert_same_tokens(again, untouched, mixed_batch("qwen3_vl", device))


@on_every_kind
def test_a_batcher_takes_text_and_refuses_images(device, kind):
    engine, untouched = twins(kind, device)
    inputs = prompts(kind, device, [2, IMAGE, 3])
    chat = [{"role": "user", "content": [{"type": "image", "path": "cat.png"}, {"type": "text", "text": "Who?"}]}]
    with ds_ops.Batcher(engine, cache_tokens=256) as batcher:
        for prompt in (inputs, inputs["input_ids"][0], chat):
            with pytest.raises(ValueError, match=r"image.*takes only text"):
                batcher.submit(prompt)
        results = batcher.generate([TEXT, TEXT[:3]], ds_ops.Sampling(max_new_tokens=6))
    assert [result.tokens for result in results] == [alone(untouched, each, 6) for each in (TEXT, TEXT[:3])]
    [output] = engine.generate_batch([TEXT], GenerationConfig(max_new_tokens=6, do_sample=False)).values()
    assert output.generated_tokens == results[0].tokens
    assert_fused(engine)


def test_a_template_that_reads_only_parts_gets_the_text():
    tokenizer = byte_level_tokenizer()
    parts = "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}"
    tokenizer.chat_template = "{% for message in messages %}USER: " + parts + "{% endfor %}"
    ids = PromptReader(tokenizer, len(tokenizer), 1000).encode_chat([{"role": "user", "content": "Hello"}])
    assert tokenizer.decode(ids) == "USER: Hello"


@on_every_kind
def test_load_reads_plain_and_quantised_checkpoints(device, kind, tmp_path):
    untouched, inputs = random_model(kind), mixed_batch(kind, device)
    untouched.save_pretrained(tmp_path / "plain")
    engine = load(tmp_path / "plain", device)
    assert_same_tokens(engine, untouched.to(device), inputs, max_new_tokens=3)
    ds_ops.quantize(engine, weights="int8")
    named_model.save_quantized(str(tmp_path / "plain"), "float32", "int8", tmp_path / "int8")
    rounded = with_weights_of(engine, untouched)
    for each in (engine, load(tmp_path / "int8", device)):
        assert ds_ops.report(each).weights.startswith("int8")
        assert_same_forward(each, rounded, inputs)
        assert_fused(each)
