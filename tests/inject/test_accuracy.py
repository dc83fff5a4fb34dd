"""A real checkpoint is right, half precision is as accurate as transformers' own, and on a GPU our kernels run."""

import copy
import os

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from ds_ops.ops import kernels
from tests.models.twins import (
    CHECKPOINT,
    EVERY_FAMILY,
    EVERY_PICK,
    assert_ran_on_ds_ops,
    inject,
    left_padded,
    random_model,
    stepwise_logits,
    with_weights_in,
)

PROMPTS = [
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, wrote the weather in his book, and then "
    "sat by the window to watch the fishing boats come home. One night in November, when the wind had been rising "
    "since noon, he counted them twice and found that one was missing, so he put on his coat and went down to the",
    "Water boils at a lower temperature on a mountain than it does by the sea, because the air above it presses less "
    "hard. That is why it takes longer to cook an egg there, and why climbers carry a",
]
DECODE_STEPS = 24
OTHER_CHECKPOINTS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"]


def load(name):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS, padding=True, return_token_type_ids=False, return_tensors="pt")
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), dict(inputs)


@pytest.fixture(scope="module")
def checkpoint():
    return load(CHECKPOINT)


def on(device, checkpoint):
    model, inputs = checkpoint
    return copy.deepcopy(model).to(device), {name: tensor.to(device) for name, tensor in inputs.items()}


def assert_as_accurate_as_transformers(model, inputs, dtype, padded):
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    if not padded:
        ids, mask = ids[mask.all(1)], mask[mask.all(1)]
    engine, prompt = inject(copy.deepcopy(model), ids.device, dtype), ids.shape[1] - DECODE_STEPS
    exact = stepwise_logits(model, ids, [ids.shape[1]], mask)
    ours, theirs = (
        stepwise_logits(each, ids, [prompt] + [1] * DECODE_STEPS, mask).float()
        for each in (engine, with_weights_in(dtype, model))
    )
    assert_ran_on_ds_ops(engine)
    for phase, span in (("prefill", slice(prompt)), ("decode", slice(prompt, None))):
        our_error, their_error = ((logits - exact)[:, span][mask[:, span].bool()].abs() for logits in (ours, theirs))
        for measure in (torch.max, torch.mean):
            errors = measure(our_error).item(), measure(their_error).item()
            print(f"{dtype} {phase}, {measure.__name__} error: ds_ops {errors[0]:.5f}, transformers {errors[1]:.5f}")
            assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize(
    "name",
    [CHECKPOINT, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_CHECKPOINTS)],
    ids=os.path.basename,
)
def test_a_checkpoint_generates_the_untouched_tokens_in_a_padded_batch(device, name):
    if name != CHECKPOINT and "DS_OPS_TEST_MODEL" in os.environ:
        pytest.skip("DS_OPS_TEST_MODEL names the only checkpoint to use")
    model, inputs = load(name)
    inputs, count = {key: tensor.to(device) for key, tensor in inputs.items()}, 64
    engine = inject(model, device)
    tokens = engine.generate(**inputs, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    # The untouched model would have generated them if it chooses each after those before it. One pass shows that.
    untouched = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, count - 1), value=1)
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = untouched(tokens[:, :-1], attention_mask=mask, position_ids=positions, logits_to_keep=count).logits
    logits[..., untouched.generation_config.eos_token_id] = -torch.inf
    assert tokens.tolist() == torch.cat([inputs["input_ids"], logits.argmax(2)], 1).tolist()
    assert_ran_on_ds_ops(engine)


def test_an_engine_stands_in_for_the_model_of_a_pipeline(device):
    generator = pipeline("text-generation", CHECKPOINT, dtype=torch.float32, device=device)
    expected = generator(PROMPTS[1], do_sample=False, max_new_tokens=8)
    generator.model = inject(generator.model, device)
    assert generator(PROMPTS[1], do_sample=False, max_new_tokens=8) == expected
    assert_ran_on_ds_ops(generator.model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("padded", [False, True])
def test_a_checkpoint_in_half_precision_errs_at_most_twice_as_much_as_transformers(device, checkpoint, dtype, padded):
    assert_as_accurate_as_transformers(*on(device, checkpoint), dtype, padded)


@pytest.mark.parametrize("family", EVERY_FAMILY)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_family_in_half_precision_errs_at_most_twice_as_much_as_transformers(device, family, dtype):
    inputs = left_padded([30, 64, 50], device)
    assert_as_accurate_as_transformers(
        random_model(family, **EVERY_PICK.get(family, {})).to(device), inputs, dtype, padded=True
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_profile_of_generate_shows_our_kernels_and_no_other_attention(checkpoint, monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "cuda")
    model, inputs = on(torch.device("cuda"), checkpoint)
    engine, tokens = inject(model, torch.device("cuda"), torch.bfloat16), 4
    request = {**inputs, "do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens}
    engine.generate(**request)
    before = kernels.launches.copy()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        engine.generate(**request)
        torch.cuda.synchronize()
    events = profiler.events()
    ours = [event.name for event in events if event.device_type.name == "CUDA" and "ds_ops::" in event.name]
    print(*sorted(set(ours)), sep="\n")
    assert any("prefill" in name for name in ours)
    assert any("decode" in name for name in ours)
    launched, layers = kernels.launches - before, model.config.num_hidden_layers
    assert launched["prefill_hopper"] + launched["prefill_portable"] == layers
    assert sum("decode" in name for name in ours) == layers * (tokens - 1)
    others = {event.name.lower() for event in events} - {name.lower() for name in ours}
    foreign = ("scaled_dot_product", "sdpa", "flash", "fmha", "cudnn", "softmax")
    assert [name for name in others if any(word in name for word in foreign)] == []
    assert_ran_on_ds_ops(engine)
