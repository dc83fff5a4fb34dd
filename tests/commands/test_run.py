"""`python -m ds_ops run` beside plain `python`, alone and under the launchers."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import ds_ops

RUN = ["-m", "ds_ops", "run"]
ENVIRONMENT = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(ds_ops.__file__).parents[1]), os.environ.get("PYTHONPATH")])),
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
}

SURROUNDINGS = """
import atexit, logging, pickle, signal, sys
import neighbour
class Mine: pass
atexit.register(lambda: print(pickle.loads(pickle.dumps(Mine())).__class__))
print(__name__, __file__, __spec__, __package__, sorted(globals()), sys.argv, sys.path[0], sys.stdin.read())
print(signal.getsignal(signal.SIGINT), logging.root.handlers, {"torch", "deepspeed"} & set(sys.modules))
"""
ENDINGS = {
    "surroundings": (SURROUNDINGS, 0),
    "a status": ("raise SystemExit(7)", 7),
    "a message": ("import sys; sys.exit('no luck')", 1),
    "an exception": ("def fail(): raise ValueError('no luck')\nfail()", 1),
    "an exception for its own hook": ("import sys; sys.excepthook = lambda *e: print(e[2].tb_lineno)\n1 / 0", 1),
    "a syntax error": ("x = = 1", 1),
    "ctrl-c": ("import signal; signal.raise_signal(signal.SIGINT)", -signal.SIGINT),
    "a signal": ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
}

# Each rank writes what it saw. The layer could not be made on a CPU without ds_ops.
LAYER = """
import json, os, pathlib, sys
import torch
from deepspeed.ops.transformer.inference import DeepSpeedInferenceConfig, DeepSpeedTransformerInference
from deepspeed.inference.engine import InferenceEngine
layer = DeepSpeedTransformerInference(DeepSpeedInferenceConfig(64, heads=1, dtype=torch.float32))
layer(torch.ones(1, 5, 64))
ours = sys.modules["ds_ops"]
seen = [sys.argv, ours.InferenceContext.Instance().tokens, "ds_ops" in InferenceEngine.__init__.__code__.co_filename]
pathlib.Path(f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(seen))
sys.exit(int(sys.argv[-1]))
"""


def python(folder, *words):
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=os.environ | ENVIRONMENT, input="in", capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


def seen_by(folder, rank):
    return json.loads((folder / f"rank{rank}.json").read_text())


@pytest.mark.parametrize("name", ENDINGS)
def test_a_script_runs_and_ends_as_under_plain_python(tmp_path, name):
    source, status = ENDINGS[name]
    (tmp_path / "my code").mkdir()
    (tmp_path / "my code" / "neighbour.py").touch()
    (tmp_path / "my code" / "script.py").write_text(source)
    words = "my code/script.py", "--help", "--", "run", "--local_rank=3", ""
    plain = python(tmp_path, *words)
    assert plain[0] == status
    assert python(tmp_path, *RUN, *words) == plain


@pytest.mark.parametrize("flag", ["--local_rank=1", "--local-rank=1"])
def test_a_launchers_rank_goes_to_the_script(tmp_path, flag):
    (tmp_path / "script.py").write_text("import sys; print(*sys.argv)")
    assert python(tmp_path, "-m", "ds_ops", flag, "run", "script.py", "-x") == (0, f"script.py {flag} -x\n", "")


def test_a_missing_script_is_named(tmp_path):
    said = "error: the script gone.py cannot be read (No such file or directory): name a Python file\n"
    assert python(tmp_path, *RUN, "gone.py") == (2, "", said)


@pytest.mark.slow
def test_a_script_may_import_and_install_ds_ops_itself(tmp_path):
    (tmp_path / "script.py").write_text(f"import ds_ops; ds_ops.install()\n{LAYER}")
    status, _, said = python(tmp_path, *RUN, "script.py", "0")
    assert status == 0, said
    assert seen_by(tmp_path, 0) == [["script.py", "0"], 5, True]


@pytest.mark.slow
def test_the_deepspeed_launcher_passes_on_its_rank_and_gets_the_status(tmp_path):
    (tmp_path / "script.py").write_text(LAYER)
    launcher = "-m", "deepspeed.launcher.runner", "--hostfile", "none", "--num_gpus", "1", "--module"
    status, printed, said = python(tmp_path, *launcher, "ds_ops", "run", "script.py", "--help", "7")
    assert status == 7, printed + said
    assert seen_by(tmp_path, 0) == [["script.py", "--local_rank=0", "--help", "7"], 5, True]


@pytest.mark.slow
def test_torchrun_runs_the_script_on_each_rank(tmp_path):
    (tmp_path / "script.py").write_text(LAYER)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"
    status, _, said = python(tmp_path, *launcher, *RUN, "script.py", "--help", "0")
    assert status == 0, said
    assert seen_by(tmp_path, 0) == seen_by(tmp_path, 1) == [["script.py", "--help", "0"], 5, True]
