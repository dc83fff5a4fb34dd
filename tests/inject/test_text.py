"""What needs a tokenizer, on a real checkpoint and both tiers: streamers and pipelines."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer, TextStreamer, pipeline

import ds_ops
from tests.inject.both_tiers import on_each
from tests.models.twins import CHECKPOINT, assert_ran_on_ds_ops, inject

PROMPTS = ["The capital of France is", "One, two, three, four, five, six,"]
GREEDY = {"do_sample": False, "max_new_tokens": 8}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@pytest.fixture(scope="module")
def checkpoint():
    return AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32)


@pytest.fixture(params=["fused", "attention"])
def models(request, device, checkpoint):
    """An engine and the untouched model."""
    model = copy.deepcopy(checkpoint)
    if request.param == "attention":
        model.get_input_embeddings().register_forward_hook(lambda *_: None)
    engine = inject(model, device)
    assert ds_ops.report(engine).tier == request.param
    return engine, copy.deepcopy(checkpoint).to(device)


def encode(tokenizer, prompts, device):
    return tokenizer(prompts, padding=True, return_token_type_ids=False, return_tensors="pt").to(device)


def test_a_text_streamer_prints_the_untouched_text(device, models, tokenizer, capsys):
    def printed(model):
        capsys.readouterr()
        streamer = TextStreamer(tokenizer, skip_prompt=True)
        model.generate(**encode(tokenizer, PROMPTS[0], device), **GREEDY, streamer=streamer)
        return capsys.readouterr().out

    ours, theirs = on_each(*models, printed)
    assert ours == theirs
    assert ours.strip()
    assert_ran_on_ds_ops(models[0])


def test_an_iterator_streamer_yields_the_untouched_pieces_from_another_thread(device, models, tokenizer):
    def pieces(model):
        streamer = TextIteratorStreamer(tokenizer)
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(model.generate, **encode(tokenizer, PROMPTS[0], device), **GREEDY, streamer=streamer)
            run.add_done_callback(lambda _: streamer.on_finalized_text("never ended", stream_end=True))
            received = list(streamer)
        assert "".join(received) == tokenizer.decode(run.result()[0])
        return received

    ours, theirs = on_each(*models, pieces)
    assert ours == theirs
    assert_ran_on_ds_ops(models[0])


def test_a_pipeline_built_on_an_engine_gives_the_untouched_text_for_a_batch_and_a_chat(device, models, tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}assistant:"

    def texts(model):
        generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device=device)
        return generator(PROMPTS, batch_size=2, **GREEDY), generator([{"role": "user", "content": "Hi"}], **GREEDY)

    ours, theirs = on_each(*models, texts)
    assert ours == theirs
    assert_ran_on_ds_ops(models[0])
