"""`python -m ds_ops batch`, on tiny checkpoints."""

import fcntl
import io
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch

import ds_ops
from ds_ops.__main__ import main
from ds_ops.batching.request import Result
from ds_ops.batching.worker import Worker
from ds_ops.commands.batch import answers, records
from ds_ops.commands.batch.output_file import OutputFile
from ds_ops.commands.batch.prompt import Prompt
from ds_ops.loading import pretrained
from tests.batching.oracle import logits_of
from tests.commands.checkpoints import CHARACTERS, answer_of, save_checkpoint, save_tokenizer
from tests.commands.test_generate import TEMPLATE
from tests.jit.sandbox import PATIENCE
from tests.models.adapters import saved, with_adapter
from tests.models.twins import random_model

PROMPTS = ["Hello", " two words ", "Why is the sea salty?", "Hello"]
TEXT = "".join(f"{prompt}\n" for prompt in PROMPTS)
TOKENS = 6
OPTIONS = f"--input in.txt --output out.jsonl --max-new-tokens {TOKENS} --dtype float32 --cache-tokens 1024"
OUTPUT = Path("out.jsonl")


@pytest.fixture(scope="module")
def untouched():
    return random_model("llama")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my models")
    save_checkpoint(folder / "plain")
    save_checkpoint(folder / "chat", chat_template=TEMPLATE)
    save_checkpoint(folder / "bad-template", chat_template="{{ raise_exception('no users') }}")
    spoilt = random_model("llama")
    spoilt.model.embed_tokens.weight.data[CHARACTERS.index("~")] = torch.nan
    for name, model in {"nan": spoilt, "retrained": random_model("llama", seed=1)}.items():
        model.save_pretrained(folder / name)
        save_tokenizer(folder / name)
    return folder


@pytest.fixture
def batch(models, tmp_path, monkeypatch, capsys):
    """Saves the input and runs the command. Gives its status and its stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def run(content, options="", model="plain"):
        Path("in.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        capsys.readouterr()
        status = main(["batch", str(models / model), *OPTIONS.split(), *options.split()])
        printed, said = capsys.readouterr()
        assert not printed
        return status, said

    yield run
    ds_ops.uninstall()


@pytest.fixture
def forbid_loading(monkeypatch):
    return lambda: monkeypatch.setattr(pretrained, "model", lambda *_: pytest.fail("the model was loaded"))


def json_lines(*lines):
    return "".join(f"{json.dumps(line)}\n" for line in lines)


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is no JSON"))


def column(key, path=OUTPUT):
    return [strict_json(line).get(key) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def expected(model, prompts, tokens=TOKENS):
    return [answer_of(model, prompt, tokens)[:-1] for prompt in prompts]


def ids_of(text):
    return [CHARACTERS.index(character) for character in text]


def keep_lines(count, more_bytes=0):
    """Cuts the output as a kill would. Gives what it held."""
    whole = OUTPUT.read_bytes()
    OUTPUT.write_bytes(whole[: sum(map(len, whole.splitlines(keepends=True)[:count])) + more_bytes])
    return whole


def test_text_lines_get_the_untouched_models_answers_in_order(batch, untouched):
    status, said = batch(TEXT)
    assert (status, column("text"), column("line")) == (0, expected(untouched, PROMPTS), [1, 2, 3, 4])
    assert (column("prompt_tokens"), column("completion_tokens")) == (list(map(len, PROMPTS)), [TOKENS] * 4)
    assert column("finish_reason") == ["length"] * 4
    assert "4/4" in said and re.search(r"Wrote 4 of 4 results .* 42 prompt tokens and 24 new .* a second.\n$", said)


def test_a_model_with_delta_nets_gives_its_untouched_answers(batch, models):
    untouched = save_checkpoint(models / "delta", "qwen3_next")
    assert batch(TEXT, model="delta")[0] == 0 and column("text") == expected(untouched, PROMPTS)


def test_a_line_picks_its_adapter_and_a_run_is_not_resumed_with_another(batch, untouched, forbid_loading):
    lines = json_lines({"prompt": "Hello", "adapter": "own"}, {"prompt": "Hello"})
    theirs = [*expected(with_adapter(untouched, saved(untouched, "a")), ["Hello"]), *expected(untouched, ["Hello"])]
    assert batch(lines, "--adapter own=a")[0] == 0 and column("text") == theirs and len(set(theirs)) == 2
    saved(untouched, "b", seed=1)
    forbid_loading()
    assert batch(lines, "--adapter own=b")[0] == 1 and column("text") == theirs
    status, said = batch(lines, "--adapter own=absent --output other.jsonl")
    assert status == 1 and "lacks adapter_config.json" in said


@pytest.mark.parametrize(("options", "text"), [("", "Q:Hi A:"), ("--no-chat-template", "Hi")])
def test_text_gets_the_chat_template_as_in_generate(batch, untouched, options, text):
    lines = {"prompt": "Hi"}, {"messages": [{"role": "user", "content": "Hi"}]}, {"prompt": ids_of("Hi")}
    assert batch(json_lines(*lines), options, "chat")[0] == 0
    assert column("text") == expected(untouched, [text, "Q:Hi A:", "Hi"])
    assert batch("Hi", f"{options} --output text.jsonl", "chat")[0] == 0
    assert column("text", "text.jsonl") == expected(untouched, [text])


def test_a_lines_settings_go_before_the_options(batch, untouched):
    [long], [short] = expected(untouched, ["Hello"], 30), expected(untouched, ["Hello"])
    lines = [
        {"prompt": "Hello", "temperature": 0, "max_new_tokens": 30, "id": 0},
        {"prompt": "Hello", "logit_bias": {str(CHARACTERS.index("z")): 1000}, "id": {"a": ["é\u2028\ud800"]}},
        {"prompt": "Hello", "top_k": 1, "max_new_tokens": None, "messages": None},
        {"prompt": "Hello", "temperature": 0, "stop": [short[2:4]]},
    ]
    assert batch(json_lines(*lines), "--temperature 5")[0] == 0
    assert column("text") == [long, "z" * TOKENS, short, short.partition(short[2:4])[0]]
    assert column("id") == [line.get("id") for line in lines] and column("finish_reason")[3] == "stop"


def test_log_probabilities_are_the_untouched_models(batch, untouched):
    assert batch(json_lines({"prompt": "Hello", "logprobs": 2, "prompt_logprobs": 0}, {"prompt": "Hello"}))[0] == 0
    asked, plain = map(strict_json, OUTPUT.read_text().splitlines())
    tokens = ids_of("Hello") + asked["tokens"]
    own = logits_of(untouched, tokens).log_softmax(1)[range(len(tokens) - 1), tokens[1:]].tolist()
    assert asked["prompt_logprobs"] + asked["logprobs"] == pytest.approx([None, *own], abs=1e-4)
    assert [(len(top), int(next(iter(top)))) for top in asked["top_logprobs"]] == [(2, each) for each in tokens[5:]]
    assert not any("logprobs" in key for key in plain)


def test_an_impossible_token_is_still_valid_json():
    result = Result([1], "a", "stop", [-math.inf], [{1: -0.5, 2: -math.inf}], [None, math.nan], None, 0, 2)
    record = strict_json(records.encode(Prompt(1, "ab", {}), "a-b-c", records.result_fields(result)))
    assert (record["logprobs"], record["top_logprobs"]) == ([-9999], [{"1": -0.5, "2": -9999}])
    assert record["prompt_logprobs"] == [None, None]


@pytest.fixture
def submitted(monkeypatch):
    """The prompts that reach the Batcher. The tiny tokenizer drops what it does not know, so no answer shows it."""
    prompts, submit = [], ds_ops.Batcher.submit

    def noting(batcher, prompt, sampling):
        prompts.append(prompt)
        return submit(batcher, prompt, sampling)

    monkeypatch.setattr(ds_ops.Batcher, "submit", noting)
    return prompts


@pytest.mark.parametrize("form", ["{}", '{{"prompt": "{}"}}'], ids=["text", "JSON"])
@pytest.mark.parametrize(
    ("saved", "numbers"),
    [("\ufeff{}\r\n{}\r\n", [1, 2]), ("\ufeff\n{}\n \t\n\n{}\n\n", [2, 5]), ("{}\r\ufeff{}", [1, 2])],
    ids=["Windows", "blank lines", "CR, and two files joined"],
)
def test_the_input_is_read_as_people_save_it(batch, submitted, form, saved, numbers):
    prompts = ["a\u2028b\fc\x85d", " é e "]
    assert batch(saved.format(*map(form.format, prompts)))[0] == 0
    assert (submitted, column("line")) == (prompts, numbers)


def test_format_text_takes_a_line_that_begins_with_a_brace(batch, untouched, monkeypatch):
    prompts = ["Hi", '{"prompt": "Hi"}']
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(prompts).encode())))
    assert batch("", "--input - --format text")[0] == 0
    assert column("text") == expected(untouched, prompts)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "Hi"', "bad JSON at column 16"),
        ('prompt": "Hi"}', "or pass --format text"),
        ('["Hi"]', "no JSON object"),
        ('{"id": ' + "[" * 100_000, "nested too deeply"),
        ('{"prompt": "Hi", "max_tokens": 3}', '"max_tokens" is unknown: did you mean "max_new_tokens"?'),
        ('{"prompt": "Hi", "seed": 1, "seed": 2}', '"seed" is given twice'),
        ('{"prompt": "Hi", "messages": []}', "exactly one"),
        ('{"id": 1}', "exactly one"),
        ('{"prompt": ""}', "is empty"),
        ('{"prompt": ["Hi"]}', "neither text nor"),
        ('{"messages": [1, 2]}', "no list of messages"),
        ('{"prompt": "Hi", "logit_bias": {"the": 1}}', 'has the key "the"'),
        ('{"prompt": "Hi", "id": NaN}', "NaN"),
        ('{"prompt": "caf\udce9"}', "not UTF-8"),
    ],
    ids=lambda text: ascii(text)[1:-1][:30],
)
def test_bad_syntax_is_named_by_its_line_before_the_model_loads(batch, forbid_loading, line, message):
    forbid_loading()
    status, said = batch(f'\n\n{line}\n{{"prompt": "Hi"}}'.encode(errors="surrogateescape"))
    assert status == 1 and said.startswith("error: in.txt, line 3: ") and message in said
    assert not OUTPUT.exists()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TEXT.encode("utf-16"), "", "line 1: this is UTF-16"),
        (TEXT.encode("utf-16-le"), "", "line 1: this is UTF-16"),
        ("\ufeff\r\n", "", "holds no prompt"),
        ('[{"prompt": "Hi"}]', "", "line 1: this is no JSON object"),
        (TEXT, "--format jsonl", "line 1: bad JSON"),
        (TEXT, "--input absent", "--input absent: No such file"),
        (TEXT, "--output absent/out", "--output absent/out: No such file"),
        (TEXT, "--output .", "no regular file"),
        (TEXT, "--output ./in.txt", "is the input itself"),
        (TEXT, "--temperature 0 --top-k 5", "leave out --top-k"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_wrong_file_or_option_is_named(batch, forbid_loading, content, options, message):
    forbid_loading()
    status, said = batch(content, options)
    assert status == 1 and message in said and not OUTPUT.exists()


def test_a_file_that_is_named_jsonl_is_never_text(batch):
    Path("in.jsonl").write_text("prompt: Hi\n")
    assert "because of its name" in batch("", "--input in.jsonl")[1]


@pytest.mark.parametrize(
    ("line", "model", "message"),
    [
        ({"prompt": "a" * 128}, "plain", "the prompt has 128 tokens"),
        ({"prompt": "Hi", "top_p": 90}, "plain", "top_p is 90"),
        ({"prompt": "Hi"}, "bad-template", "--no-chat-template"),
    ],
)
def test_a_line_that_submit_refuses_is_named_before_any_runs(batch, submitted, line, model, message):
    status, said = batch(json_lines({"prompt": [5]}) + "\n" + json_lines(line), model=model)
    assert status == 1 and "error: in.txt, line 3: " in said and message in said
    assert not submitted and not OUTPUT.exists()


def test_a_request_that_fails_gets_a_record_and_stops_no_other(batch, untouched):
    for _ in ("the run", "the same command again"):
        status, said = batch("Hello\n~\nHi\n", model="nan")
        assert status == 1 and re.search("error: 1 of 3 prompts failed.* line 2: .*NaN", said)
        first, last = expected(untouched, ["Hello", "Hi"])
        assert column("text") == [first, None, last] and column("finish_reason")[1] == "error"
        assert "NaN" in column("error")[1]


def test_a_fault_of_the_whole_batcher_is_blamed_on_no_prompt(batch, monkeypatch):
    def full(*_):
        time.sleep(0.5)  # until all are submitted
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Worker, "forward", full)
    status, said = batch(TEXT)
    assert status == 1 and "error: out of memory: lower --cache-tokens" in said and not OUTPUT.exists()


def test_a_slow_request_holds_up_no_more_than_the_window(batch, submitted, monkeypatch):
    ahead, write = [], OutputFile.write

    def noting(output, *record):
        ahead.append(len(submitted) - len(column("line")))
        write(output, *record)

    monkeypatch.setattr(OutputFile, "write", noting)
    monkeypatch.setattr(answers, "WINDOW", 5)
    assert batch(json_lines({"prompt": "slow", "max_new_tokens": 100}, *[{"prompt": "Hi"}] * 15))[0] == 0
    assert ahead[0] == max(ahead) == 5 and column("line") == list(range(1, 17))


def test_a_seed_repeats_a_resumed_run_and_equal_prompts_differ(batch):
    content, options = json_lines(*[{"prompt": "Hi"}] * 4, *[{"prompt": "Hi", "seed": 7}] * 2), "--temperature 3"
    batch(content, f"{options} --seed 1")
    first, whole = column("text"), keep_lines(2)
    assert batch(content, f"{options} --seed 1")[0] == 0 and OUTPUT.read_bytes() == whole
    batch(content, f"{options} --seed 2 --output other")
    other = column("text", "other")
    assert len({*first[:4], *other[:4]}) == 8 and len({*first[4:], *other[4:]}) == 1


@pytest.mark.parametrize(("lines", "more_bytes"), [(0, 3), (1, 0), (1, 10), (2, 30), (2, 80), (4, -1)])
def test_a_resumed_run_answers_only_what_is_missing(batch, submitted, lines, more_bytes):
    batch(TEXT)
    whole = keep_lines(lines, more_bytes)
    kept = OUTPUT.read_bytes().count(b"\n")
    submitted.clear()
    assert batch(TEXT, "--cache-tokens 512")[0] == 0
    assert (OUTPUT.read_bytes(), submitted) == (whole, PROMPTS[kept:])


def test_saving_the_input_another_way_does_not_spoil_a_resume(batch, submitted):
    options, resaved = "--temperature 3 --seed 1", "\ufeff\r\n" + TEXT.replace("\n", "\r\n" * 5)
    batch(TEXT, options)
    texts, mode = column("text"), OUTPUT.stat().st_mode
    keep_lines(2, 70)
    assert batch(resaved, options)[0] == 0 and submitted[4:] == PROMPTS[2:]
    assert (column("text"), column("line"), OUTPUT.stat().st_mode) == (texts, [2, 7, 12, 17], mode)
    assert sorted(path.name for path in Path().iterdir()) == ["in.txt", "out.jsonl"]


def test_a_finished_run_does_not_load_the_model_even_if_that_has_moved(batch, models, forbid_loading):
    batch(TEXT)
    whole, moved = OUTPUT.read_bytes(), shutil.copytree(models / "plain", Path("moved").absolute())
    forbid_loading()
    assert batch(TEXT, model=moved) == (0, "out.jsonl is complete: it has all 4 results.\n")
    assert OUTPUT.read_bytes() == whole


def test_the_output_of_another_run_is_refused_and_left_unchanged(batch, forbid_loading):
    batch(TEXT)
    keep_lines(3, 70)
    before = OUTPUT.read_bytes()
    forbid_loading()
    for arguments, message in [
        ((TEXT.replace("two", "three"),), "line 2 answers another prompt than line 2 of in.txt"),
        ((json_lines(*({"prompt": each, "top_k": 2} for each in PROMPTS)),), "line 1 answers another prompt"),
        ((TEXT.removesuffix("Hello\n") + "Bye\n",), "line 4 is no result"),
        (("Hello",), "more results than in.txt has prompts"),
        ((TEXT, "", "retrained"), "another model's"),
        ((TEXT, "", "chat"), "another model's"),
        *(((TEXT, each), "other settings") for each in ("--seed 0", "--top-k 2", "--max-new-tokens 7")),
        *(((TEXT, each), "other settings") for each in ("--dtype bfloat16", "--no-chat-template")),
    ]:
        status, said = batch(*arguments)
        assert (status, OUTPUT.read_bytes()) == (1, before) and message in said


@pytest.mark.parametrize("content", [b"my notes", b"my notes\n", b'{"line": 1, "text": "mine"}', b"\xff\xfe\n"])
def test_a_file_that_is_not_ours_is_left_unchanged(batch, content):
    OUTPUT.write_bytes(content)
    status, said = batch(TEXT)
    assert (status, OUTPUT.read_bytes()) == (1, content) and "line 1 is no result of this command" in said


@pytest.mark.parametrize("content", [TEXT, f"\n{TEXT}"], ids=["as it was", "renumbered"])
def test_the_output_is_locked_while_it_is_written(batch, monkeypatch, content):
    batch(TEXT)
    keep_lines(3)
    with OUTPUT.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing out.jsonl" in batch(content)[1] and len(column("line")) == 3

    def try_to_lock(*_):
        with OUTPUT.open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    monkeypatch.setattr(OutputFile, "write", try_to_lock)
    assert "Wrote 1 of 4" in batch(content)[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_cleanly_and_it_resumes(batch, untouched, monkeypatch, number):
    write = OutputFile.write
    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "write", lambda *record: (write(*record), signal.raise_signal(number)))
        status, said = batch(TEXT)
    assert (status, column("line")) == (128 + number, [1]) and said.endswith("The same command goes on from here.\n")
    assert batch(TEXT)[0] == 0 and column("text") == expected(untouched, PROMPTS)


@pytest.mark.slow
def test_after_kill_9_no_line_is_lost_or_doubled(batch, models, untouched, monkeypatch):
    content = json_lines(*({"prompt": PROMPTS[index % 4], "max_new_tokens": 40} for index in range(100)))
    Path("in.txt").write_text(content)
    monkeypatch.setenv("PYTHONPATH", str(Path(ds_ops.__file__).parent.parent), prepend=os.pathsep)
    command = [sys.executable, "-m", "ds_ops", "batch", models / "plain", *OPTIONS.split(), "--cache-tokens", "256"]
    with subprocess.Popen(command) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not (OUTPUT.exists() and OUTPUT.read_bytes().count(b"\n") >= 3):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL and OUTPUT.read_bytes().count(b"\n") < 100
    status, said = batch(content)
    assert status == 0 and "Resuming" in said
    assert (column("line"), column("text")) == (list(range(1, 101)), expected(untouched, PROMPTS, 40) * 25)


@pytest.mark.slow
def test_help_imports_neither_deepspeed_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "ds_ops", "batch", "--help"]
    run = subprocess.run(command, cwd=Path(ds_ops.__file__).parent.parent, capture_output=True, text=True, check=True)
    assert run.stdout.startswith("usage: python -m ds_ops batch")
    assert not re.search(r"(?m)\| +(deepspeed|transformers)$", run.stderr)


def test_a_drafter_changes_no_answer_and_its_acceptance_is_told(batch, models, untouched):
    Path("drafter").symlink_to(models / "plain")
    status, said = batch(TEXT, "--drafter drafter --num-assistant-tokens 4")
    assert (status, column("text")) == (0, expected(untouched, PROMPTS))
    assert re.search(r"accepted ([1-9]\d*) of \1 drafted tokens", said)


@pytest.mark.parametrize(
    ("options", "message"), [("--num-assistant-tokens 4", "give --drafter or"), ("--drafter ./absent", "absent")]
)
def test_a_bad_option_of_speculation_is_refused_before_the_model_loads(batch, forbid_loading, options, message):
    forbid_loading()
    status, said = batch(TEXT, options)
    assert status == 1 and message in said
