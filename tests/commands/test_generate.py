"""`python -m ds_ops generate`, on tiny checkpoints."""

import io
import json
import re
import shutil
import sys

import huggingface_hub.constants
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ds_ops
from ds_ops.__main__ import main
from tests.commands.checkpoints import CHARACTERS, answer_of, save_checkpoint, save_tokenizer
from tests.models.twins import VOCABULARY, random_model

TEMPLATE = "{% for m in messages %}Q:{{ m.content }}{% endfor %}{% if add_generation_prompt %} A:{% endif %}"
PATH = "cuda" if torch.cuda.is_available() else "fallback"


@pytest.fixture(scope="module")
def untouched():
    return random_model("llama")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my models")
    save_checkpoint(folder / "plain")
    save_checkpoint(folder / "chat", chat_template=TEMPLATE)
    save_checkpoint(folder / "bad-template", chat_template="{{ raise_exception('no users') }}")
    save_checkpoint(folder / "other-tokenizer", characters=[*(f"<{n}>" for n in range(100)), *CHARACTERS])
    save_checkpoint(folder / "gpt2", "gpt2")
    for family in ("llama", "gpt2"):
        random_model(family).save_pretrained(folder / f"bare-{family}")
    shutil.copytree(folder / "plain", folder / "no-weights", ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(folder / "no-weights", folder / "cut-weights")
    (folder / "cut-weights" / "model.safetensors").write_bytes((folder / "plain/model.safetensors").read_bytes()[:9999])
    shutil.copytree(folder / "no-weights", folder / "no-head")
    random_model("llama").model.save_pretrained(folder / "no-head")
    mamba = AutoConfig.for_model("mamba", vocab_size=VOCABULARY, hidden_size=8, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(mamba).save_pretrained(folder / "mamba")
    save_tokenizer(folder / "mamba")
    random_model("llama", vocab_size=50).save_pretrained(folder / "small-vocabulary")
    AutoConfig.for_model("bart").save_pretrained(folder / "bart")
    AutoConfig.for_model("bert").save_pretrained(folder / "bert")
    (folder / "empty").mkdir()

    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 1, "vocab_size": VOCABULARY}
    target = {"large_hidden_size": 96, "large_num_attention_heads": 4, "large_head_dim": 64}
    config = ds_ops.GlideLlamaConfig(num_hidden_layers=1, **sizes, **target)
    ds_ops.GlideLlamaForCausalLM(config).save_pretrained(folder / "glide")
    shutil.copytree(folder / "glide", folder / "glide-named-llama")
    stored = json.loads((folder / "glide/config.json").read_text())
    (folder / "glide-named-llama/config.json").write_text(json.dumps(stored | {"model_type": "llama"}))
    return folder


@pytest.fixture
def generate(files, monkeypatch, capsys):
    monkeypatch.chdir(files)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def run(arguments, base="--prompt Hello --max-new-tokens 12 --dtype float32"):
        capsys.readouterr()
        status = main(["generate", *base.split(), *arguments.split()])
        return status, *capsys.readouterr()

    yield run
    ds_ops.uninstall()


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        ("plain", "Hello"),
        ("chat", "Q:Hello A:"),
        ("chat --no-chat-template", "Hello"),
        ("plain --prompt -", "two\nlines"),
        ("plain --temperature 0", "Hello"),
        ("plain --top-k 1", "Hello"),
        ("plain --top-p 0.001", "Hello"),
    ],
)
def test_stdout_is_the_untouched_models_answer_alone(generate, untouched, monkeypatch, arguments, prompt):
    monkeypatch.setattr(sys, "stdin", io.StringIO("two\nlines\n"))
    status, printed, said = generate(arguments)
    assert (status, printed) == (0, answer_of(untouched, prompt, 12))
    assert "stopped at 12 tokens" in said


@pytest.mark.parametrize(("drafter", "kind"), [("chat", "Llama"), ("glide", "GLIDE"), ("glide-named-llama", "GLIDE")])
def test_a_drafter_speculates_and_changes_no_token(generate, untouched, drafter, kind):
    status, printed, said = generate(f"plain --drafter {drafter} --report")
    assert (status, printed) == (0, answer_of(untouched, "Hello", 12))
    assert re.search(rf"(?i)loop: +ds_ops, with .* {kind}.* drafter", said)


def test_a_seed_repeats_a_sample(generate):
    first, same, other = (generate(f"plain --temperature 2 --seed {seed}")[1] for seed in (1, 1, 2))
    assert first == same != other


def test_the_demos_options_add_the_report_and_both_speeds(generate):
    status, _, said = generate("plain --report --compare --max-new-tokens 4", base="")
    assert status == 0 and f"path:   {PATH}" in said and "original forward" not in said
    assert f"4 tokens in torch.{'bfloat16' if PATH == 'cuda' else 'float32'}" in said
    assert re.search(r"ds_ops: +[\d.]+ tokens a second .*\n +untouched: +[\d.]+ tokens a second", said)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./absent", "is no folder"),
        ("absent/", "is no folder"),
        ("plain/config.json", "is no folder"),
        ("nobody/nothing", "check the name and the network"),
        ("empty", "has no config.json"),
        ("no-weights", "cannot load the weights of no-weights"),
        ("cut-weights", "cannot load the weights of cut-weights"),
        ("no-head", "lacks 1 of a LlamaForCausalLM's weights, such as lm_head.weight"),
        ("bare-llama", "tokenizer"),
        ("bare-gpt2", "tokenizer"),
        ("other-tokenizer", "give it its own tokenizer"),
        ("bad-template", "(no users): try --no-chat-template"),
        ("bart", "is an encoder-decoder model"),
        ("bert", "is an encoder, which only fills in masks"),
        ("mamba", "cannot inject this MambaForCausalLM"),
        (f"gpt2 --prompt {'a' * 129}", "shorten the prompt"),
        ("plain --drafter empty", "has no config.json"),
        ("plain --drafter small-vocabulary", "50"),
        ("plain --prompt=", "the prompt is empty"),
        ("plain --prompt \N{SNOWMAN}", "finds no token"),
        ("plain --prompt caf\udce9", "not UTF-8"),
        ("plain --temperature 0 --top-k 5", "leave out --top-k"),
    ],
    ids=lambda text: ascii(text)[1:-1][:40],
)
def test_a_mistake_is_named_and_nothing_is_answered(generate, arguments, message):
    status, printed, said = generate(arguments)
    assert (status, printed) == (1, "")
    assert message in said[said.index("error: ") :]


def test_a_lack_of_memory_has_its_cure(generate, monkeypatch):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("deepspeed.init_inference", full)
    status, _, said = generate("plain")
    assert status == 1 and "error: out of memory: take a smaller model" in said
