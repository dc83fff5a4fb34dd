"""`python -m ds_ops generate --chat`, and `generate` with an adapter, on tiny checkpoints."""

import io
import json
import signal
import sys

import huggingface_hub.constants
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import ds_ops
from ds_ops.__main__ import main
from ds_ops.commands.generate import chat, source
from tests.commands.checkpoints import answer_of, save_checkpoint, save_tokenizer
from tests.models.adapters import saved, with_adapter
from tests.models.twins import VOCABULARY, random_model

TOKENS = 6
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
# Like the templates that drop the thoughts of earlier turns.
REWRITING = "{% for m in messages %}{{ m.role[0] }}:{{ m.content if m.role == 'user' else '' }};{% endfor %}a:"
MESSAGES = ["Hello there", "Why?", "Go on"]


@pytest.fixture
def generate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def run(arguments, piped=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped), "latin-1", newline="\n"))
        capsys.readouterr()
        status = main(["generate", "--max-new-tokens", str(TOKENS), "--dtype", "float32", *arguments.split()])
        return status, *capsys.readouterr()

    yield run
    ds_ops.uninstall()


@pytest.fixture
def reused(monkeypatch):
    """The tokens that each turn has found in the cache."""
    counts, take = [], chat.Conversation._take_cache

    def noting(conversation, prompt):
        cache = take(conversation, prompt)
        counts.append(0 if cache is None else cache.get_seq_length())
        return cache

    monkeypatch.setattr(chat.Conversation, "_take_cache", noting)
    return counts


def save_model(folder, family, template=TEMPLATE):
    """It never writes <end>, which an answer's text would not show."""
    if family == "stablelm":  # of the attention tier
        sizes = {"hidden_size": 128, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = AutoConfig.for_model(
            family, vocab_size=VOCABULARY, num_hidden_layers=2, initializer_range=0.1, **sizes
        )
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).eval()
    else:
        model = random_model(family)
    model.lm_head.weight.data[0] = 0
    model.save_pretrained(folder)
    save_tokenizer(folder, chat_template=template)
    return model


def transcript(model, messages, keeps_answers=True, lengths=()):
    """What the untouched model answers when it reads each turn's whole prompt."""
    history, printed = "", ""
    for message, tokens in zip(messages, [*lengths, *[TOKENS] * len(messages)], strict=False):
        answer = answer_of(model, history := f"{history}u:{message};a:", tokens)
        history, printed = f"{history}{answer[:-1] * keeps_answers};", printed + answer
    return printed


FIRST_PROMPT = len("u:Hello there;a:")
FIRST_TURN = FIRST_PROMPT + TOKENS - 1  # the last token has not been through the model


@pytest.mark.parametrize(
    ("family", "flags", "rewrites", "cached"),
    [
        ("llama", "--seed 1 --top-k 1", False, FIRST_TURN),
        ("llama", "--drafter drafter", True, FIRST_PROMPT),
        ("mistral", "", False, FIRST_TURN),
        ("mistral", "", True, 0),
        ("qwen3_5_text", "", False, FIRST_TURN),
        ("qwen3_5_text", "", True, 0),
        ("deepseek_v3", "", True, FIRST_PROMPT),
        ("stablelm", "", True, FIRST_PROMPT),
        ("stablelm", "--drafter drafter", False, 0),
    ],
)
def test_turns_reuse_the_cache_where_they_can_and_answer_as_without_it(
    generate, reused, tmp_path, family, flags, rewrites, cached
):
    model = save_model(tmp_path / "model", family, REWRITING if rewrites else TEMPLATE)
    save_model(tmp_path / "drafter", "llama")
    status, printed, _ = generate(f"model --chat {flags}", "\n".join(MESSAGES).encode())
    assert (status, printed) == (0, transcript(model, MESSAGES, keeps_answers=not rewrites))
    assert reused[:2] == [0, cached]


def test_a_prompt_is_the_first_message_and_an_editors_marks_change_nothing(generate, tmp_path):
    model = save_model(tmp_path / "model", "llama")
    status, printed, said = generate("model --chat --prompt Hi --report", "\ufeffWhy?\r\n\r\n \r\nGo on\r\n".encode())
    assert (status, printed) == (0, transcript(model, ["Hi", "Why?", "Go on"]))
    assert "path:" in said
    assert generate("model --chat")[:2] == (0, "")
    assert "not UTF-8" in generate("model --chat", "Why?".encode("utf-16"))[2]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_ctrl_c_ends_an_answer_and_the_chat_goes_on_from_what_was_printed(generate, tmp_path, monkeypatch, family):
    model, put, printers = save_model(tmp_path / "model", family), chat._TurnPrinter.put, {}

    def interrupting(printer, value):
        put(printer, value)
        printers[printer] = None
        if len(printers) == 2 and len(printer.tokens) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(chat._TurnPrinter, "put", interrupting)
    status, printed, said = generate("model --chat", "\n".join(MESSAGES).encode())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (status, printed) == (0, transcript(model, MESSAGES, lengths=[TOKENS, 3]))
    assert said.count("[interrupted]") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [("", "has no chat template"), ("--compare", "leave out either"), ("--no-chat-template", "leave out either")],
)
def test_a_chat_that_cannot_be_is_refused_before_the_weights_load(generate, tmp_path, flags, message):
    save_checkpoint(tmp_path / "model")
    (tmp_path / "model/model.safetensors").unlink()
    status, printed, said = generate(f"model --chat {flags}", b"Hello")
    assert (status, printed) == (1, "") and message in said


def save_adapter(folder, model, base="model", **options):
    saved(model, folder, **options)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": base}))


def test_an_adapter_is_a_flag_or_the_model_and_may_bring_its_template(generate, tmp_path):
    model = save_checkpoint(tmp_path / "model")
    save_adapter(tmp_path / "adapter", model)
    adapted = with_adapter(model, tmp_path / "adapter")
    answer = answer_of(adapted, "Hello", TOKENS)
    assert answer != answer_of(model, "Hello", TOKENS)
    for arguments in ("model --adapter adapter --compare", "adapter"):
        status, printed, said = generate(f"{arguments} --prompt Hello --report")
        assert (status, printed) == (0, answer) and "tier:   fused" in said
    assert generate("adapter --weights int8")[0] == 0
    (tmp_path / "adapter/chat_template.jinja").write_text(TEMPLATE)
    assert generate("adapter --chat", b"Hello")[:2] == (0, transcript(adapted, ["Hello"]))


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_an_adapter_that_cannot_be_used_is_named(generate, tmp_path, monkeypatch):
    model = save_checkpoint(tmp_path / "model")
    save_adapter(tmp_path / "nameless", model, base=None)
    save_adapter(tmp_path / "moved", model, base="./absent")
    save_adapter(tmp_path / "narrow", random_model("llama", hidden_size=64))
    save_adapter(tmp_path / "deep", random_model("llama", num_hidden_layers=3))
    faults = {
        "model --adapter absent": "lacks adapter_config.json",
        "nameless": "does not name its model: give it as MODEL, with --adapter nameless",
        "moved": "is not at ./absent",
        "moved --adapter deep": "is an adapter already",
        **dict.fromkeys(("narrow", "deep"), "does not fit model"),
    }
    for arguments, message in faults.items():
        status, printed, said = generate(arguments)
        assert (status, printed) == (1, "") and message in said, arguments
    monkeypatch.setattr(source, "find_spec", lambda _: None)
    assert "pip install peft" in generate("deep")[2]
