"""`python -m ds_ops generate`, on tiny checkpoints."""

import io
import json
import re
import shutil
import sys

import huggingface_hub.constants
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import ds_ops
from ds_ops.__main__ import main
from tests.commands.checkpoints import CHARACTERS, answer_of, save_checkpoint, save_tokenizer
from tests.loading.eagle_checkpoints import LAYOUTS, write_eagle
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
    save_checkpoint(folder / "template-with-bom", chat_template="\ufeff" + TEMPLATE)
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
    for layout in LAYOUTS:
        write_eagle(folder / f"eagle-{layout}", random_model("llama"), layout)
    write_eagle(folder / "eagle-narrow", random_model("llama", hidden_size=64))
    (folder / "dflash").mkdir()
    (folder / "dflash/config.json").write_text(json.dumps({"model_type": "qwen3", "dflash_config": {}}))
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
        ("chat --prompt a<end>b", "Q:a<end>b A:"),
        ("plain --temperature 0", "Hello"),
        ("plain --top-k 1", "Hello"),
        ("plain --top-p 0.001", "Hello"),
    ],
)
def test_stdout_is_the_untouched_models_answer_alone(generate, untouched, arguments, prompt):
    status, printed, said = generate(arguments)
    assert (status, printed) == (0, answer_of(untouched, prompt, 12))
    assert "stopped at 12 tokens" in said


def test_a_model_with_delta_nets_answers_also_with_a_drafter_and_refuses_glide(generate, files):
    answer = answer_of(save_checkpoint(files / "delta", "qwen3_5_text"), "Hello", 12)
    assert generate("delta")[:2] == generate("delta --drafter plain")[:2] == (0, answer)
    status, printed, said = generate("delta --drafter glide")
    assert (status, printed) == (1, "") and "a GLIDE drafter reads plain keys and values" in said


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach the tokenizer. The tiny one drops what it does not know, so an answer would not show it."""
    texts, call = [], PreTrainedTokenizerFast.__call__

    def noting(tokenizer, text, **options):
        texts.append(text)
        return call(tokenizer, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", noting)
    return texts


def pipe(monkeypatch, content):
    """As Python opens stdin where the locale is not UTF-8."""
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "latin-1", newline="\n"))


@pytest.mark.parametrize(
    "saved",
    [
        " two\n\nlines \n",
        " two\n\nlines ",
        "\ufeff two\r\n\r\nlines \r\n",
        " two\r\rlines \r",
        "\ufeff\r\n two\n\nlines \n \n\n",
        "\ufeff two\r\n\r\n\ufefflines \r\n",
    ],
    ids=["plain", "no last newline", "Windows", "CR", "blank lines", "two files joined"],
)
def test_a_prompt_on_stdin_is_read_as_people_save_it(generate, untouched, encoded, monkeypatch, saved):
    pipe(monkeypatch, saved.encode())
    assert generate("plain --prompt -")[:2] == (0, answer_of(untouched, " two\n\nlines ", 12))
    assert encoded == [" two\n\nlines "]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café".encode("cp1252"), "not UTF-8"),
        ("Hello".encode("utf-16"), "not UTF-8"),
        ("Hello".encode("utf-16-le"), "not UTF-8"),
        ("\r\n".encode("utf-8-sig"), "the prompt is empty"),
    ],
)
def test_stdin_without_usable_text_is_refused(generate, monkeypatch, content, message):
    pipe(monkeypatch, content)
    status, printed, said = generate("plain --prompt -")
    assert (status, printed) == (1, "") and message in said


def test_a_chat_templates_bom_does_not_reach_the_model(generate, encoded):
    assert generate("template-with-bom")[0] == 0
    assert encoded == ["Q:Hello A:"]


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
@pytest.mark.parametrize(("start", "cause"), [(b"\xef\xbb\xbf", "Unexpected UTF-8 BOM"), (b"// mine\n", "line 1")])
def test_an_edited_file_that_transformers_cannot_read_is_named(generate, files, tmp_path, name, start, cause):
    file = shutil.copytree(files / "plain", tmp_path / "edited") / name
    file.write_bytes(start + file.read_bytes())
    status, _, said = generate(str(file.parent))
    assert status == 1 and f"{file} cannot be read" in said and cause in said


@pytest.mark.parametrize(
    ("drafter", "kind"),
    [
        ("chat", "Llama"),
        ("glide", "GLIDE"),
        ("glide-named-llama", "GLIDE"),
        ("eagle-original", "EAGLE-3"),
        ("eagle-speculators", "EAGLE-3"),
    ],
)
def test_a_drafter_speculates_and_changes_no_token(generate, untouched, drafter, kind):
    status, printed, said = generate(f"plain --drafter {drafter} --report")
    assert (status, printed) == (0, answer_of(untouched, "Hello", 12))
    assert re.search(rf"(?i)loop: +ds_ops, with .* {kind}.* drafter", said)


def test_a_seed_fixes_the_number_of_drafts(generate):
    assert re.search("ds_ops, with 5 tokens", generate("plain --drafter plain --seed 1 --report")[2])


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
        ("other-tokenizer", "use the model's own tokenizer"),
        ("bad-template", "(no users): try --no-chat-template"),
        ("bart", "is an encoder-decoder model"),
        ("bert", "is an encoder, which only fills in masks"),
        ("mamba", "cannot inject this MambaForCausalLM"),
        (f"gpt2 --prompt {'a' * 129}", "shorten the prompt"),
        ("plain --drafter empty", "has no config.json"),
        ("plain --drafter small-vocabulary", "50"),
        ("plain --drafter eagle-narrow", "a hidden size of 64, and this one has a hidden size of 96"),
        ("no-weights --drafter dflash", "a drafter for DFlash"),
        ("no-weights --drafter bert", "is an encoder"),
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
