"""`python -m ds_ops train-drafter`, on a tiny target."""

import functools
import json
import os
import re
import shutil
import signal
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, T5Config

from ds_ops.__main__ import main
from ds_ops.loading import pretrained
from ds_ops.training import checksums, samples, vocabulary
from ds_ops.training.folder import claim
from ds_ops.training.hyperparameters import Settings, flag
from ds_ops.training.learner import Learner
from ds_ops.training.openings import Openings
from ds_ops.training.run import train
from ds_ops.training.samples import SampleCorpus
from ds_ops.training.target import load_target
from tests.models.twins import inject, left_padded, random_model
from tests.runtime.test_speculation import speculated

TEXT = "".join(f"{number} times {number} is {number * number}.\n" for number in range(60))
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, context in (("chat", 80), ("bare", 32)):  # short, since samples fill it
        random_model("llama", eos_token_id=0, max_position_embeddings=context).save_pretrained(folder / name)
    characters = Tokenizer(
        models.BPE({token: i for i, token in enumerate(["<end>", "\n", *map(chr, range(32, 127))])}, [])
    )
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder / "chat")
    for name, template in (("strict", "{{ raise_exception('system first') }}"), ("deaf", "hello")):
        (shutil.copytree(folder / "chat", folder / name) / "chat_template.jinja").write_text(template)
    broken = random_model("llama")
    broken.model.save_pretrained(folder / "headless")
    broken.model.norm.weight.data[0] = torch.nan
    broken.save_pretrained(folder / "nan")
    random_model("qwen3_5_text").save_pretrained(folder / "delta")
    T5Config().save_pretrained(folder / "t5")
    (folder / "text.txt").write_text(TEXT)
    (folder / "other.txt").write_text(TEXT + "more")
    (folder / "short.txt").write_text("short")
    (folder / "tool.jsonl").write_text('{"text": "a"}\n{"messages": [{"role": "tool", "content": "b"}]}')
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def load_once():
    """A target is frozen, so runs can share it."""
    yield (cached := functools.cache(load_target))
    cached.cache_clear()


@pytest.fixture
def command(files, out, load_once, monkeypatch):
    monkeypatch.chdir(files)
    monkeypatch.setattr("ds_ops.training.run.load_target", load_once)

    def run(options="", out=out, base="--data text.txt --steps 4 --sequence-length 24 --device cpu"):
        return main(["train-drafter", "--target", "chat", "--out", str(out), *base.split(), *options.split()])

    return run


def weights(folder):
    return load_file(folder / "model.safetensors")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_it_learns_and_leaves_a_drafter_that_loads(command, device, out, capsys):
    rates = []
    for steps, folder in ((1, out.with_name("start")), (40, out)):
        assert command(f"--steps {steps} --batch-size 4 --device {device.type}", folder) == 0
        printed = capsys.readouterr()
        rates.append(float(re.search(r"acceptance rate +([\d.]+)%", printed.out)[1]))
    assert rates[1] > rates[0] + 15
    assert re.search(r"100%.*step 40, held out at step 30: .*tokens a pass", printed.err)
    assert set(contents(out)) == {"config.json", "generation_config.json", "model.safetensors", "training.json"}
    assert len({file.stat().st_mode for file in out.iterdir()}) == 1
    drafter = AutoModelForCausalLM.from_pretrained(out)
    assert (drafter.config.format_version, drafter.config.large_num_key_value_heads) == (1, 2)
    assert drafter.model.layers[0].cross_attn.o_proj.weight.any()

    before = contents(out)
    assert command(f"--steps 40 --batch-size 4 --device {device.type}") == 0
    assert (capsys.readouterr().out, contents(out)) == (printed.out, before)


@pytest.mark.parametrize("head", ["", "--vocabulary-size 80"])
def test_a_trained_drafter_gives_the_plain_tokens_in_fewer_passes(command, device, out, monkeypatch, head):
    monkeypatch.setitem(samples._MOST_ROWS, "cpu", 240)  # in one draw, as on a GPU
    options = f"--target bare --steps 60 --batch-size 16 --sequence-length 32 --device {device.type}"
    assert command(options, base=head) == 0
    untouched, drafter = (AutoModelForCausalLM.from_pretrained(folder).to(device) for folder in ("bare", out))
    engine, inputs = inject(deepcopy(untouched), device, max_out_tokens=8), left_padded([9, 2, 5, 7], device)
    gains = [
        speculated(engine, untouched, inputs, {"assistant_model": drafter, "cape": cape}, eos_token_id=None)
        for cape in (False, True)
    ]
    assert 1.1 < gains[0] < gains[1]


@pytest.mark.parametrize("data", ["--data text.txt --sequence-length 24", ""])
def test_a_small_head_learns_and_is_saved_with_its_tokens(command, device, out, data):
    rates = []
    for steps, folder in ((1, out.with_name("start")), (40, out)):
        options = f"{data} --vocabulary-size 48 --steps {steps} --batch-size 4 --device {device.type}"
        assert command(options, folder, base="") == 0
        rates.append(json.loads((folder / "training.json").read_text())["result"]["held_out"]["agreement"])
    assert rates[1] > rates[0] + 0.05
    drafter = AutoModelForCausalLM.from_pretrained(out)
    assert (drafter.config.format_version, len(drafter.lm_head.weight)) == (2, 48)
    assert drafter.draft_vocabulary[0] == 0 and drafter.draft_vocabulary[-1] >= 48  # the end token, and a choice


@pytest.mark.parametrize("target", ["chat", "bare"])
def test_without_data_it_trains_on_the_targets_samples_until_the_time_is_up(command, device, out, target):
    options = f"--target {target} --minutes 0.002 --hidden-size 136 --layers 2 --device {device.type}"
    assert command(options, base="") == 0
    result = json.loads((out / "training.json").read_text())["result"]
    assert result["seconds"] >= 0.1 and result["held_out"]["tokens"] > 100
    assert weights(out)["model.layers.1.cross_attn.q_proj.weight"].shape == (256, 136)


def test_samples_of_a_chat_model_count_from_the_answer_on(files):
    target = load_target(str(files / "chat"), torch.device("cpu"))
    rows = SampleCorpus(target, length=64, batch_size=2, held_out=4, seed=0, steps=1).held_out
    openings = {target.tokenizer.decode(ids[: counted.int().argmax() + 1]) for ids, counted in zip(*rows, strict=True)}
    assert len(openings) == 4
    assert all(re.fullmatch("u:[A-Z].*<end>a:", opening) for opening in openings)


def test_some_requests_are_about_a_word_of_the_vocabulary(files):
    target = load_target(str(files / "chat"), torch.device("cpu"))
    with mock.patch.object(type(target.tokenizer), "get_vocab", lambda _: {"\u0120zebra": 0, "\u0120a": 1, "ology": 2}):
        requests = target.tokenizer.batch_decode(Openings(target, length=8).draw(40, seed=0))
    assert 10 < sum(" zebra" in request for request in requests) < 30
    assert not any("ology" in request for request in requests)


def test_two_drafters_that_share_a_run_are_those_of_two_runs(command, out, tmp_path):
    settings = Settings(target="chat", data="text.txt", steps=4, sequence_length=24)
    train(settings, {tmp_path / "with": True, tmp_path / "without": False}, device="cpu")
    assert command() == command("--no-glimpse", tmp_path / "blind") == 0
    torch.testing.assert_close(weights(tmp_path / "with"), weights(out), rtol=0, atol=0)
    torch.testing.assert_close(weights(tmp_path / "without"), weights(tmp_path / "blind"), rtol=0, atol=0)
    assert set(weights(tmp_path / "blind")) == {name for name in weights(out) if "cross_attn" not in name}


@pytest.mark.parametrize(
    ("number", "data"),
    [
        (signal.SIGINT, "--data text.txt"),
        (signal.SIGTERM, "--target bare"),
        (signal.SIGINT, "--target bare --vocabulary-size 40"),
    ],
)
def test_a_signal_saves_the_step_that_it_falls_in_and_the_run_resumes(command, out, monkeypatch, capsys, number, data):
    base, update = f"{data} --steps 6 --sequence-length 16 --device cpu", Learner.update

    def update_with_signal(learner, seconds):
        if learner.step == 2:
            signal.raise_signal(number)
        update(learner, seconds)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "update", update_with_signal)
        assert command(base=base) == 128 + number
    assert command(base=base) == command(base=base, out=out.with_name("whole")) == 0
    assert f"Resuming {out} from step 3." in capsys.readouterr().err
    torch.testing.assert_close(weights(out), weights(out.with_name("whole")), rtol=0, atol=0)


def test_a_kill_before_any_rename_leaves_a_run_that_resumes(command, out, tmp_path, monkeypatch):
    """A copy of the folder, with its staged files, is what a kill at that moment would leave."""
    copies, replace = [], Path.replace

    def copy_then_replace(file, target):
        copies.append(shutil.copytree(out, tmp_path / str(len(copies))))
        return replace(file, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_replace)
        assert command("--steps 1 --hidden-size 16 --save-every 0") == 0
    assert len(copies) == 14
    for index, copy in enumerate(copies):
        if index >= 5:  # the first checkpoint has five files
            assert AutoModelForCausalLM.from_pretrained(copy).config.glimpse
        assert command("--steps 1 --hidden-size 16", copy) == 0
        assert contents(copy) | {"training.json": None} == contents(out) | {"training.json": None}


def test_other_settings_than_the_runs_are_refused(command, out, capsys):
    assert command() == 0
    before = contents(out)
    for options, message in [
        ("--steps 5 --seed 1", "--steps was 4, and is now 5; --seed was 0, and is now 1"),
        ("--vocabulary-size 40", "--vocabulary-size was unset, and is now 40"),
        ("--no-glimpse", "--no-glimpse was unset, and is now set"),
        ("--data other.txt", "--data was text with the checksum"),
    ]:
        assert command(options) == 1
        assert message in capsys.readouterr().err
        assert contents(out) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target ./none", "'./none' is no folder"),
        ("--target .", ". has no config.json"),
        ("--target t5", "is a 't5' model"),
        ("--target delta", "plain keys and values, which Qwen3.5 does not keep"),
        ("--target bare", "has no tokenizer"),
        ("--data none.txt", "cannot read --data none.txt"),
        ("--data short.txt", "holds only 6 tokens"),
        ("--data tool.jsonl", "line 2: the target's chat template refuses it: no tools"),
        ("--out bare", "holds config.json, and no run"),
        ("--out text.txt", "cannot serve as a folder"),
        ("--steps 0", "--steps must be positive"),
        ("--minutes 1", "give one of them"),
        ("--hidden-size 100", "multiple of 8"),
        ("--vocabulary-size 0", "--vocabulary-size must be positive"),
        ("--vocabulary-size 98", "is 98, and the target has 97 tokens"),
        ("--sequence-length 81", "context is 80"),
        ("--batch-size 100000000000", "--batch-size must be at most 65536"),
        ("--layers 1000000", "--layers must be at most 256"),
        ("--target headless", "weights, such as lm_head.weight"),
        ("--target nan", "model.norm.weight of --target nan holds NaN"),
        ("--learning-rate nan", "positive and finite"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(command, out, capsys, options, message):
    assert command(options) == 1
    assert message in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.parametrize(("target", "message"), [("strict", "(system first)"), ("deaf", "leaves out a request's text")])
def test_a_chat_template_that_cannot_open_a_sample_is_named(command, capsys, target, message):
    assert command(f"--target {target}", base="--device cpu") == 1
    assert message in capsys.readouterr().err


def test_a_finished_run_that_was_damaged_is_not_called_trained(command, out, capsys):
    assert command("--steps 1") == 0
    (out / "model.safetensors").unlink()
    assert command("--steps 1") == 1
    assert "has lost its model.safetensors" in capsys.readouterr().err
    (out / "training.json").write_text('{"settings": {}, "result": {}}')
    assert command("--steps 1") == 1
    assert "is not from train-drafter" in capsys.readouterr().err


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def interrupted(command, options="", **keywords):
    """Stops the run after its first step."""
    update = Learner.update

    def update_with_signal(learner, seconds):
        signal.raise_signal(signal.SIGINT)
        update(learner, seconds)

    with mock.patch.object(Learner, "update", update_with_signal):
        assert command(options, **keywords) == 130


def assert_refused(command, out, capsys, message, options=""):
    before = contents(out)
    capsys.readouterr()
    assert command(options) == 1
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
    assert contents(out) == before


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", cut),
        ("model.safetensors", flip_a_bit),
        ("config.json", cut),
        ("generation_config.json", cut),
        ("training.json", cut),
    ],
)
def test_a_damaged_file_of_a_finished_run_is_named(command, out, capsys, name, damage):
    assert command("--steps 1") == 0
    damage(out / name)
    assert_refused(command, out, capsys, name, "--steps 1")


@pytest.mark.parametrize("damage", [cut, flip_a_bit, lambda file: torch.save({"step": 1}, file)])
def test_a_run_does_not_resume_from_a_damaged_state(command, out, capsys, damage):
    interrupted(command)
    damage(out / "training-state.pt")
    assert_refused(command, out, capsys, "training-state.pt is damaged")


def test_a_run_does_not_resume_from_the_state_of_another(command, out, tmp_path, capsys):
    interrupted(command)
    interrupted(command, "--seed 1", out=tmp_path / "other")
    shutil.copy(tmp_path / "other" / "training-state.pt", out)
    assert_refused(command, out, capsys, "training-state.pt is from another run")


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_run_is_refused_while_its_target_has_other_weights(command, out, tmp_path, capsys, monkeypatch, is_finished):
    monkeypatch.setattr("ds_ops.training.run.load_target", load_target)
    target = shutil.copytree("chat", tmp_path / "target")
    options, original = f"--target {target}", AutoModelForCausalLM.from_pretrained("chat")
    if is_finished:
        assert command(options) == 0
    else:
        interrupted(command, options)
    tuned = deepcopy(original)
    tuned.model.layers[1].mlp.up_proj.weight.data[5, 7] += 0.01
    tuned.save_pretrained(target)
    assert_refused(command, out, capsys, "the weights of --target have changed", options)

    (target / "model.safetensors").unlink()
    original.save_pretrained(target, max_shard_size="200KB")  # the same weights in other files
    assert command(options) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_target_is_the_same_in_the_precision_of_either_device(command, tmp_path, monkeypatch, capsys, dtype):
    target = shutil.copytree("chat", tmp_path / "target")
    AutoModelForCausalLM.from_pretrained("chat", dtype=dtype).save_pretrained(target)
    interrupted(command, f"--target {target}")
    usual_dtype = pretrained.usual_dtype
    monkeypatch.setattr(pretrained, "usual_dtype", lambda config, on_gpu: usual_dtype(config, True))
    monkeypatch.setattr("ds_ops.training.run.load_target", load_target)
    assert command(f"--target {target}") == 0
    assert "from step 1." in capsys.readouterr().err


def test_a_folder_that_only_looks_empty_serves_and_keeps_what_it_held(command, out):
    (out / ".ipynb_checkpoints").mkdir(parents=True)
    files = [out / name for name in (".DS_Store", "._out", ".gitkeep", "Thumbs.db", "Desktop.ini")]
    for file in files:
        file.write_text("theirs")
    assert command("--steps 1") == 0
    assert {file.read_text() for file in files} == {"theirs"}


@pytest.fixture
def run_without_checksums(files, out):
    """Writes an unfinished run as the first release did. The pinned layout stays as it is; its numbers are random."""
    pinned = json.loads(Path(__file__).with_name("run_without_checksums.json").read_text())
    torch.manual_seed(0)
    saved = {name: 0.1 * torch.randn(shape) for name, shape in pinned["weights"].items()}
    moments = {
        index: {"step": torch.tensor(2.0), "exp_avg": torch.zeros(shape), "exp_avg_sq": torch.full(shape, 1e12)}
        for index, shape in enumerate(pinned["moments"])
    }
    optimizer = {"state": moments, "param_groups": pinned["param_groups"]}
    out.mkdir()
    torch.save({"weights": saved, "optimizer": optimizer, "step": 2, "seconds": 0.1}, out / "training-state.pt")
    save_file(saved, out / "model.safetensors", {"format": "pt"})
    (out / "config.json").write_text(json.dumps(pinned["config"]))
    settings = pinned["settings"] | {"target": str((files / "chat").resolve())}
    (out / "training.json").write_text(json.dumps({"settings": settings, "result": None}))
    return saved, {"settings": settings, "result": pinned["result"]}


def test_a_run_without_checksums_resumes_with_its_weights_and_moments(command, out, run_without_checksums, capsys):
    assert command("--hidden-size 16") == 0
    said = capsys.readouterr().err
    assert f"Resuming {out} from step 2." in said and "has no checksum of the target" in said
    # Those second moments are so large that the last two steps hardly move a weight.
    torch.testing.assert_close(weights(out), run_without_checksums[0], rtol=0, atol=1e-6)


def test_a_run_of_format_1_with_checksums_resumes_with_its_whole_head(
    command, out, run_without_checksums, load_once, monkeypatch, capsys
):
    """As the last release before small heads wrote it, whose settings lack the head's size."""
    monkeypatch.setattr(vocabulary, "_LEAST_DEFAULT", 40)
    saved, record = run_without_checksums
    checksum = checksums.of_weights(load_once("chat", torch.device("cpu")).model, torch.bfloat16)
    run = {"settings": record["settings"], "target_checksum": checksum}
    torch.save(torch.load(out / "training-state.pt") | {"run": run}, out / "training-state.pt")
    (out / "training.json").write_text(json.dumps(run | {"result": None}))

    assert_refused(command, out, capsys, "--vocabulary-size was unset", "--hidden-size 16 --vocabulary-size 40")
    interrupted(command, "--hidden-size 16")
    assert command("--hidden-size 16") == 0
    said = capsys.readouterr().err
    assert "from step 2." in said and "from step 3." in said and "has no checksum" not in said
    torch.testing.assert_close(weights(out), saved, rtol=0, atol=1e-6)
    assert json.loads((out / "config.json").read_text())["format_version"] == 1
    assert command("--hidden-size 16", out.with_name("new")) == 0
    assert len(weights(out.with_name("new"))["lm_head.weight"]) == 40


def test_a_state_without_checksums_is_still_checked_for_damage(command, out, run_without_checksums, capsys):
    flip_a_bit(out / "training-state.pt")
    assert_refused(command, out, capsys, "training-state.pt is damaged", "--hidden-size 16")


def test_a_finished_run_without_checksums_is_trained_unless_it_is_cut(command, out, run_without_checksums, capsys):
    (out / "training-state.pt").unlink()
    (out / "training.json").write_text(json.dumps(run_without_checksums[1]))
    before = contents(out)
    assert command("--hidden-size 16") == 0
    assert "is trained. On 72 held-out tokens" in capsys.readouterr().out and contents(out) == before
    cut(out / "model.safetensors")
    assert_refused(command, out, capsys, "is damaged", "--hidden-size 16")


def test_a_run_does_not_resume_on_a_target_that_has_changed_its_sizes(command, monkeypatch, capsys):
    monkeypatch.setattr(Learner, "update", lambda *_: signal.raise_signal(signal.SIGINT))
    assert command() == 130
    target = load_target("chat", torch.device("cpu"))
    target.model.config.hidden_size = 128
    monkeypatch.setattr("ds_ops.training.run.load_target", lambda *_: target)
    assert command() == 1
    assert "--target has other sizes" in capsys.readouterr().err


def test_help_names_every_setting(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train-drafter", "--help"])
    assert set(re.findall(r"--[a-z-]+", capsys.readouterr().out)) > {flag(field.name) for field in fields(Settings)}


def test_a_folder_in_use_is_refused(command, out, capsys):
    with claim(out, {}):
        assert command() == 1
    assert "another run is training" in capsys.readouterr().err


def test_weights_that_diverge_are_not_saved(command, out, capsys):
    assert command("--learning-rate 1e30") == 1
    assert "no longer finite" in capsys.readouterr().err
    assert all(weight.isfinite().all() for weight in weights(out).values())


def test_a_full_disk_keeps_the_last_checkpoint(command, out, monkeypatch, capsys):
    def fsync(_):
        if (out / "config.json").exists():
            raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert command() == 1
    assert "keeps its last checkpoint: No space left" in capsys.readouterr().err
    assert command() == 0


def test_a_target_that_ds_ops_has_quantised_trains_a_drafter(command, tmp_path, out):
    assert main(["quantize", "chat", "--weights", "int4", "--out", str(tmp_path / "small")]) == 0
    assert command(f"--target {tmp_path / 'small'}") == 0
    assert all(tensor.isfinite().all() for tensor in weights(out).values())


def test_a_tilde_that_the_shell_has_left_in_out_means_the_home_folder(command, files, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert command(out="~/drafter") == 0
    assert (tmp_path / "drafter" / "model.safetensors").exists() and not (files / "~").exists()


def test_a_closed_pipe_is_not_taken_for_a_mistake(command, monkeypatch):
    monkeypatch.setattr("ds_ops.training.run.train", mock.Mock(side_effect=BrokenPipeError))
    with open(os.devnull, "w") as stdout:
        monkeypatch.setattr("sys.stdout", stdout)
        assert command() == 128 + signal.SIGPIPE
