"""What the commands of `python -m ds_ops` share: arguments, exit statuses and signals."""

import os
import signal
import sys
from importlib import metadata

import pytest

from ds_ops.__main__ import main
from ds_ops.commands import parser
from tests.jit.conftest import sandbox as sandbox
from tests.jit.sandbox import PATIENCE, finish, needs_cxx

DS_OPS = [sys.executable, "-m", "ds_ops"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: command"),
        ("compile", "invalid choice"),
        ("build --arch 7.5", "'7.5' is not a compute capability of 8.0 or later"),
        ("build --arch 8.0,sm_90", "'sm_90' is not a compute capability"),
        ("build --dtype int8", "'int8' is none of float16, bfloat16, float32"),
        ("build --head-size 60", "'60' is not a multiple of 8 from 8 to 512"),
        ("build --head-size 520", "'520' is not a multiple of 8 from 8 to 512"),
        ("build --head-size 64,", "'' is not a multiple of 8"),
        ("build --features window", "'window' is none of softcap, alibi, tree, paged"),
        ("run", "required: SCRIPT\n"),
        ("generate", "required: MODEL"),
        ("generate m --max-new-tokens 0", "'0' is not a whole number from 1"),
        ("generate m --top-k 1.5", "'1.5' is not a whole number from 1"),
        ("generate m --temperature nan", "'nan' is not a number from 0"),
        ("generate m --top-p 90", "'90' is not a number above 0 and up to 1"),
        ("generate m --seed -1", "'-1' is not a whole number from 0"),
        ("generate m --dtype int8", "invalid choice"),
        ("generate m --weights fp4", "invalid choice"),
        ("quantize m --weights fp8", "required: --out"),
        ("serve m --port 65536", "'65536' is not a port from 0 to 65535"),
        ("serve m --max-queue -1", "'-1' is not a whole number from 0"),
        ("serve m --shutdown-timeout inf", "'inf' is not a number of seconds from 0"),
    ],
)
def test_a_mistake_is_named_and_exits_with_an_error(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("command", ["", "report", "build", "generate", "serve", "quantize", "run", "train-drafter"])
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: python -m ds_ops {command}")


def test_the_version_is_that_of_the_installed_package(monkeypatch, capsys):
    monkeypatch.setattr(metadata, "version", {"ds_ops": "1.2.3"}.get)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == "ds_ops 1.2.3\n"


# For each command: its required arguments, and its released options, with a value after any that takes one.
RELEASED = {
    "build": "--arch=8.6 --dtype=float32 --head-size=8 --features=tree",
    "generate m": "--prompt=p --no-chat-template --max-new-tokens=3 --dtype=float32 --drafter=d --report --compare "
    "--temperature=2 --top-k=3 --top-p=1 --seed=3",
    "train-drafter --target m --out o": "--target=t --out=u --data=d --layers=3 --hidden-size=8 --no-glimpse "
    "--minutes=3 --steps=3 --batch-size=3 --sequence-length=3 --learning-rate=3 --seed=3 --device=cpu --save-every=3",
}


@pytest.mark.parametrize("command", RELEASED)
def test_a_new_option_spoils_no_abbreviation_of_a_released_one(command):
    def parsed(option):
        return parser().parse_args([*command.split(), option])

    options = RELEASED[command].split()
    for option in options:
        name, equals, value = option.partition("=")
        for short in (name[:length] for length in range(3, len(name))):
            if sum(other.startswith(short) for other in [*options, "--help"]) == 1:
                assert parsed(short + equals + value) == parsed(option)


@pytest.mark.parametrize("arguments", ["build", "generate m", "train-drafter --target ./m --out o"])
def test_a_misspelt_backend_is_named_first(arguments, monkeypatch, capsys):
    monkeypatch.setenv("DS_OPS_BACKEND", "gpu")
    assert main(arguments.split()) == 1
    assert capsys.readouterr().err == "error: DS_OPS_BACKEND is 'gpu': set it to auto, cuda or fallback\n"


def test_a_closed_pipe_ends_a_command_quietly(sandbox):
    process = sandbox.launch([*DS_OPS, "report"], DS_OPS_BACKEND="fallback")
    process.stdout.close()
    assert process.wait(PATIENCE) == 128 + signal.SIGPIPE
    assert "BrokenPipe" not in process.stderr.read()


@needs_cxx
def test_ctrl_c_ends_a_build_with_no_traceback(sandbox):
    sandbox.hold.touch()
    process = sandbox.launch([*DS_OPS, "build", "--arch", "8.0"])
    sandbox.wait_until(sandbox.compiled)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    said = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == -signal.SIGINT
    assert " for sm_80\n" in said and "Traceback" not in said


def test_ctrl_c_during_the_import_of_torch_shows_no_traceback(sandbox):
    (sandbox.site / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    process = sandbox.launch([*DS_OPS, "--help"])
    assert (*process.communicate(timeout=PATIENCE), process.returncode) == ("", "", -signal.SIGINT)


@needs_cxx
def test_another_module_that_is_run_with_dash_m_still_builds_at_import(sandbox):
    (sandbox.site / "theirs").mkdir()
    (sandbox.site / "theirs" / "__init__.py").write_text("import ds_ops")
    (sandbox.site / "theirs" / "__main__.py").touch()
    paths = {"PYTHONPATH": str(sandbox.folder / "small torch")}
    (message,) = finish(sandbox.launch([sys.executable, "-m", "theirs", "ds_ops"], **paths))[1]
    assert "compiling the extension" in message
