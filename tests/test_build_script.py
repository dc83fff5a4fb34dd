"""build.sh, beside a project that only shows how it was run. No test here installs anything."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

SHOW_ARGUMENTS = "import sys; print(sys.argv[1:])"
DEMO = ["generate", "--report", "--compare", "--max-new-tokens", "64"]

# Stands in for .venv's Python: it lacks every package, notes what pip is asked, and knows a CPU build if OFFERED is 0.
BARE_PYTHON = """#!/usr/bin/env bash
[ "$2" = pip ] && echo "${*:3}" >> "$(dirname "$0")/asked"
case "$*" in
  "- "* | *"pip show"*) exit 1 ;;
  *--dry-run*) exit "$OFFERED" ;;
esac
"""

TARGET_PIP = """
import pathlib, sys
target = pathlib.Path(sys.argv[sys.argv.index("--target") + 1])
target.mkdir(parents=True)
(target / "transformers.py").write_text("__version__ = 'fetched'")
with pathlib.Path(__file__).with_name("fetched").open("a") as notes:
    print(sys.argv[-1], file=notes)
"""

SHOW_TRANSFORMERS = """
import os, transformers
def test_it(): print(f"asked for {os.environ['DS_OPS_TEST_TRANSFORMERS']}, imported {transformers.__version__}")
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a checkout"
    for script in ("ds_ops/__main__.py", "benchmarks/attention.py"):
        write(folder / script, SHOW_ARGUMENTS)
    write(folder / "ds_ops/__init__.py", "")
    write(folder / ".venv/bin/python", BARE_PYTHON)
    write(tmp_path / "bin/python3", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    shutil.copy(Path(__file__).parent.parent / "build.sh", folder)
    require(folder, "pytest>=7")
    return folder


def require(project, requirement):
    write(project / "pyproject.toml", f'[project]\ndependencies = ["{requirement}"]\noptional-dependencies = {{}}')


def run(project, *arguments, gpu=False, cpu_build=True):
    write(project.parent / "bin/nvidia-smi", f"#!/bin/sh\nexit {int(not gpu)}\n")
    environment = {**os.environ, "VIRTUAL_ENV": "", "CONDA_PREFIX": "", "OFFERED": str(int(not cpu_build))}
    environment["PATH"] = f"{project.parent / 'bin'}:{environment['PATH']}"
    command = ["bash", project / "build.sh", *arguments]
    return subprocess.run(command, cwd=project.parent, env=environment, capture_output=True, text=True)


def installs(project):
    asked = project / ".venv/bin/asked"
    lines = asked.read_text().splitlines() if asked.exists() else []
    return [line.removeprefix("install --quiet ") for line in lines if line.startswith("install --quiet ")]


@pytest.mark.parametrize(
    ("arguments", "passed_on"),
    [
        ([], ["build"]),
        (["--arch", "9.0"], ["build", "--arch", "9.0"]),
        (["build", "--dtype", "float16"], ["build", "--dtype", "float16"]),
        (["demo", "my models/gpt2"], [*DEMO, "my models/gpt2"]),
        (["demo", "--prompt", "Hi"], [*DEMO, "HuggingFaceTB/SmolLM2-135M-Instruct", "--prompt", "Hi"]),
        (["bench", "--help"], ["--help"]),
    ],
)
def test_a_python_that_has_the_packages_is_reused_and_gets_the_arguments(project, arguments, passed_on):
    assert run(project, *arguments).stdout.strip() == str(passed_on)
    assert installs(project) == []


def test_a_failing_test_fails_the_command(project):
    write(project / "test_it.py", "def test_it(): raise ValueError")
    result = run(project, "test", "-q")
    assert result.returncode == 1 and "1 failed" in result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="torch has a CPU build of its own only for Linux")
@pytest.mark.parametrize(
    ("gpu", "cpu_build", "first"),
    [
        (True, True, []),
        (False, True, ["torch==2.13.0+cpu"]),
        (False, False, ["--no-deps --index-url https://download.pytorch.org/whl/cpu torch==2.13.0+cpu"]),
    ],
    ids=["GPU", "CPU build among pip's sources", "CPU build from PyTorch's index"],
)
def test_a_package_of_the_wrong_version_leads_to_an_install_into_the_venv(project, gpu, cpu_build, first):
    require(project, "pytest<1")
    assert run(project, "test", gpu=gpu, cpu_build=cpu_build).returncode == 0
    assert installs(project) == [*first, f"--config-settings editable_mode=compat --editable {project}[test,audio]"]


@pytest.mark.parametrize("gpu", [False, True])
def test_the_benchmark_installs_its_packages_only_where_there_is_a_gpu(project, gpu):
    require(project, "pytest<1")
    result = run(project, "bench", gpu=gpu)
    assert (result.returncode, "finds no GPU" in result.stderr) == ((0, False) if gpu else (1, True))
    assert bool(installs(project)) == gpu


@pytest.fixture
def fetched(project):
    """The file in which a stand-in for pip notes each requirement, as it makes a transformers that says "fetched"."""
    write(project / "pip.py", TARGET_PIP)
    write(project / "test_it.py", SHOW_TRANSFORMERS)
    write(project / "fetched", "")
    return project / "fetched"


def test_another_release_of_transformers_is_fetched_once_and_imported(project, fetched):
    for _ in range(2):
        assert "asked for 4.1, imported fetched" in run(project, "test-on", "4.1", "-s").stdout
    assert fetched.read_text() == "transformers==4.1.*\n"


def test_the_installed_release_of_transformers_is_not_fetched(project, fetched):
    installed = version("transformers")
    release = ".".join(installed.split(".")[:2])
    assert f"asked for {release}, imported {installed}" in run(project, "test-on", release, "-s").stdout
    assert fetched.read_text() == ""


def test_a_fetch_that_fails_runs_no_test_and_is_tried_again(project, fetched):
    write(project / "pip.py", TARGET_PIP + "sys.exit(1)")
    for _ in range(2):
        result = run(project, "test-on", "4.1", "-s")
        assert (result.returncode, result.stdout) == (1, "")
    assert fetched.read_text().split() == ["transformers==4.1.*"] * 2


@pytest.mark.parametrize("arguments", [[], ["tests/models"]])
def test_test_on_needs_a_release(project, arguments):
    result = run(project, "test-on", *arguments)
    assert result.returncode == 2 and "needs a transformers release" in result.stderr


def test_an_unknown_command_is_named_beside_the_usage(project):
    result = run(project, "tets")
    assert result.returncode == 2
    assert "no command 'tets'" in result.stderr and "usage:" in result.stderr
