"""lm-eval's `local-completions` against a real server, on a task in a local file."""

import json
import sys

import pytest

from tests.batching.oracle import logits_of
from tests.server import servers
from tests.server.conftest import KEY
from tests.server.models import GREETED, GREETING, TOOLS
from tests.server.servers import NAME, PATIENCE

pytestmark = pytest.mark.slow


def test_its_log_likelihoods_and_greedy_flags_are_the_untouched_models(server, folder, untouched, tokenizer, tmp_path):
    pytest.importorskip("lm_eval")
    greeting = tokenizer.apply_chat_template(GREETING, tools=TOOLS, add_generation_prompt=True, tokenize=False)
    questions = [
        {"context": "Once upon a", "choices": [" time", " cat sat on the mat", " 語"]},
        {"context": greeting + "Hello", "choices": [GREETED.removeprefix("Hello"), " there"]},
    ]
    (tmp_path / "questions.json").write_text("\n".join(map(json.dumps, questions)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "questions.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    model = f"model={NAME},base_url={server.url}/completions,tokenizer={folder},max_retries=1"
    flags = "--model_args", model, "--tasks", "local", "--include_path", tmp_path, "--output_path", tmp_path / "out"
    command = [
        sys.executable,
        "-m",
        "lm_eval",
        "--model",
        "local-completions",
        *flags,
        "--batch_size",
        "3",
        "--log_samples",
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
    with servers.running(command, tmp_path / "log", OPENAI_API_KEY=KEY, **offline) as process:
        assert process.wait(PATIENCE) == 0, (tmp_path / "log").read_text()

    [samples], greedy = (tmp_path / "out").rglob("samples_*.jsonl"), []
    for question, sample in zip(questions, map(json.loads, samples.read_text().splitlines()), strict=True):
        start = len(tokenizer.encode(question["context"]))
        for choice, (likelihood, is_greedy) in zip(question["choices"], sample["filtered_resps"], strict=True):
            tokens = tokenizer.encode(question["context"] + choice)
            rows = logits_of(untouched, tokens).log_softmax(1)[start - 1 : -1]
            assert float(likelihood) == pytest.approx(rows[range(len(rows)), tokens[start:]].sum().item(), abs=2e-3)
            greedy.append(rows.argmax(1).tolist() == tokens[start:])
            assert str(is_greedy) == str(greedy[-1])
    assert set(greedy) == {True, False}
