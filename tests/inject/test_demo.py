"""examples/demo.py, run as a script."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ds_ops
from tests.models.twins import CHECKPOINT


@pytest.fixture
def demo(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["demo.py", *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")

    verbosity = transformers.logging.get_verbosity()
    yield run
    transformers.logging.set_verbosity(verbosity)
    ds_ops.uninstall()


def test_the_demo_prints_an_answer_the_report_and_both_speeds(demo, capsys):
    demo(CHECKPOINT, "--prompt", "Once upon a", "--max-new-tokens", 4)
    printed = capsys.readouterr().out
    assert re.search(r"(?s)> Once upon a\s+\w+.*\nds_ops in ", printed)
    assert f"path:   {'cuda' if torch.cuda.is_available() else 'fallback'}" in printed
    assert "original forward" not in printed
    assert re.search(r"ds_ops: +[\d.]+ tokens a second .*\n +untouched: +[\d.]+ tokens a second", printed)


def test_a_folder_without_a_model_ends_with_a_message(demo, tmp_path):
    with pytest.raises(SystemExit, match=r"cannot load .* give the name or folder"):
        demo(tmp_path)


def test_an_unsupported_model_ends_with_a_message(demo, tmp_path):
    config = AutoConfig.for_model("mamba", vocab_size=16, hidden_size=8, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(CHECKPOINT).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="cannot inject this MambaForCausalLM"):
        demo(tmp_path)
