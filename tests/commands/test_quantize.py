"""`python -m ds_ops quantize`, and the other commands' `--weights` and `--cache`."""

import json
import signal
from pathlib import Path

import pytest
import torch

import ds_ops
from ds_ops.__main__ import main
from ds_ops.inject.named_model import causal_model
from ds_ops.loading import pretrained
from ds_ops.server.engine import ranks
from ds_ops.server.options import Options
from tests.commands.checkpoints import answer_of, save_checkpoint, save_tokenizer
from tests.inject.both_tiers import model_of
from tests.loading.quantized.checkpoints import edit_config, edit_tensors, with_weights_of
from tests.models.twins import random_model

ANSWER = "--max-new-tokens 8 --dtype float32"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_checkpoint(tmp_path / "plain")

    def run(arguments):
        capsys.readouterr()
        return main(arguments.split()), *capsys.readouterr()

    yield run
    ds_ops.uninstall()


def int4_answer():
    rounded = with_weights_of(ds_ops.load("plain", dtype=torch.float32, weights="int4"), random_model("llama"))
    answer = answer_of(rounded, "Hello", 8)
    assert answer != answer_of(random_model("llama"), "Hello", 8)
    return answer


def test_generate_answers_alike_from_the_written_checkpoint_and_with_weights(command):
    status, printed, _ = command("quantize plain --weights int4 --out new/int4")
    assert status == 0 and printed.startswith("Wrote new/int4")
    assert all(file.is_file() for file in Path("new/int4").iterdir())
    for source in ("new/int4", "plain --weights int4 --compare", "new/int4 --drafter new/int4"):
        status, printed, said = command(f"generate {source} --prompt Hello --report {ANSWER}")
        assert (status, printed) == (0, int4_answer()) and "weights: int4" in said


def test_generate_reads_a_written_checkpoint_with_experts(command):
    (model := model_of("mixtral", vocab_size=97)).save_pretrained("moe")
    save_tokenizer("moe")
    assert command("quantize moe --weights int8 --out int8")[0] == 0
    answer = answer_of(with_weights_of(ds_ops.load("int8", dtype=torch.float32), model), "Hello", 8)
    status, printed, said = command(f"generate int8 --prompt Hello --report {ANSWER}")
    assert (status, printed) == (0, answer) and "weights: int8" in said
    edit_tensors(Path("int8"), lambda tensors: tensors.pop("model.layers.0.self_attn.q_proj.weight_scale"))
    status, _, said = command("generate int8")
    assert status == 1 and "q_proj.weight_scale is missing" in said


def test_the_quantised_experts_of_another_family_are_left_to_transformers(command, monkeypatch):
    (model := model_of("phimoe")).save_pretrained("moe")
    edit_config(Path("moe"), lambda config: config.update(quantization_config={"quant_method": "fp8"}))
    name = "model.layers.0.block_sparse_moe.experts.0.w1.weight"
    edit_tensors(Path("moe"), lambda tensors: tensors.update({name: tensors[name].to(torch.float8_e4m3fn)}))
    monkeypatch.setattr(pretrained, "model", lambda *_: model)  # it needs further packages
    assert causal_model("moe", torch.float32) is model


def test_another_scheme_is_left_to_transformers_and_named(command, monkeypatch, caplog):
    scheme = {"quant_method": "gptq", "bits": 3, "group_size": 128}
    edit_config(Path("plain"), lambda config: config.update(quantization_config=scheme))
    status, _, said = command("generate plain")
    assert status == 1 and "quantization_config.bits is 3" in said and "transformers fails too" in said
    model = random_model("llama")
    monkeypatch.setattr(pretrained, "model", lambda *_: model)  # it needs further packages
    assert causal_model("plain", torch.float32) is model and "quantization_config.bits is 3" in caplog.text


def test_the_rest_keeps_the_checkpoints_dtype(command):
    random_model("llama").bfloat16().save_pretrained("half")
    Path("out").mkdir()
    assert command("quantize half --weights fp8 --out out")[0] == 0
    assert json.loads(Path("out/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plain --out plain", "is no empty folder"),
        ("plain --out plain/config.json", "is no empty folder"),
        ("plain --out=", "--out is empty"),
        ("./absent --out out", "is no folder"),
        ("./absent --out new/folders/out", "is no folder"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(command, arguments, message):
    before = {file: file.stat().st_mtime_ns for file in Path().rglob("*")}
    status, _, said = command(f"quantize --weights fp8 {arguments}")
    assert status == 1 and message in said
    assert {file: file.stat().st_mtime_ns for file in Path().rglob("*")} == before


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing_behind(command, monkeypatch, number):
    # By then the tokenizer has been written.
    monkeypatch.setattr("ds_ops.inject.named_model.open_model", lambda *_: signal.raise_signal(number))
    assert command("quantize plain --weights fp8 --out out")[:2] == (128 + number, "")
    assert not Path("out").exists()


def test_batch_takes_weights_and_resumes_only_with_the_same(command):
    Path("in.txt").write_text("Hello\n")
    batch = f"batch plain --input in.txt --output out.jsonl --cache-tokens 64 {ANSWER}"
    assert command(f"{batch} --weights int4")[0] == 0
    assert json.loads(Path("out.jsonl").read_text())["text"] + "\n" == int4_answer()
    assert command(f"{batch} --weights int4")[0] == 0
    status, _, said = command(batch)
    assert status == 1 and "--weights, --cache" in said


def test_the_servers_engine_takes_weights(command):
    _, batcher = ranks._load(Options(model="plain", dtype="float32", weights="int4", cache_tokens=64))
    with batcher:
        [result] = batcher.generate(["Hello"], ds_ops.Sampling(max_new_tokens=8, temperature=0))
    assert result.text + "\n" == int4_answer()
    with pytest.raises(ValueError, match="weights is 'int2'"):
        Options(model="plain", weights="int2")


def test_each_command_takes_cache(command):
    status, _, said = command(f"generate plain --cache fp8 --prompt Hello --report {ANSWER}")
    assert status == 0 and "cache:  fp8" in said
    Path("in.txt").write_text("Hello\n")
    batch = f"batch plain --input in.txt --output out.jsonl --cache-tokens 64 {ANSWER}"
    assert [command(f"{batch} {option}")[0] for option in ("--cache fp8", "--cache fp8", "")] == [0, 0, 1]
    engine, batcher = ranks._load(Options(model="plain", dtype="float32", cache="fp8", cache_tokens=64))
    with batcher:
        assert ds_ops.report(engine).cache == "fp8"
