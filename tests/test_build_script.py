"""build.sh, beside a project that only shows how it was run. No test here installs anything."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parent.parent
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

QUICK_AND_SLOW = """
import os, pytest
def note(kind):
    release = os.environ.get("DS_OPS_TEST_TRANSFORMERS", "installed")
    print(f"<{os.path.basename(os.path.dirname(__file__))} {kind} {release}>")
    assert os.environ.get("FAILS_ON") != release
def test_quick(): note("quick")
@pytest.mark.slow
def test_slow(): note("slow")
"""

SHOW_WORKERS = """
def pytest_sessionstart(session): print(f"<{len(session.config.option.tx)} workers>")
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "a checkout"
    benchmarks = (f"benchmarks/{name}.py" for name in ("attention", "families", "mixers", "serve", "server", "weights"))
    for script in ("ds_ops/__main__.py", *benchmarks):
        write(folder / script, SHOW_ARGUMENTS)
    write(folder / "ds_ops/__init__.py", "")
    write(folder / ".venv/bin/python", BARE_PYTHON)
    write(tmp_path / "bin/python3", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    for file in ("build.sh", "tests/selection.py", "tests/__init__.py"):
        write(folder / file, (CHECKOUT / file).read_text())
    require(folder, "pytest>=7")
    return folder


def require(project, requirement):
    write(project / "pyproject.toml", f'[project]\ndependencies = ["{requirement}"]\noptional-dependencies = {{}}')


def run(project, *arguments, gpu=False, cpu_build=True, options="-n0"):
    write(project.parent / "bin/nvidia-smi", f"#!/bin/sh\nexit {int(not gpu)}\n")
    environment = {**os.environ, "VIRTUAL_ENV": "", "CONDA_PREFIX": "", "OFFERED": str(int(not cpu_build))}
    environment["PATH"] = f"{project.parent / 'bin'}:{environment['PATH']}"
    # Other packages' plugins take seconds to import.
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": f"-p xdist.plugin {options}"}
    for name in ("DS_OPS_TEST_TRANSFORMERS", "DS_OPS_TEST_EXTRAS"):
        environment.pop(name, None)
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
        (["serve", "--port", "0"], ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--port", "0"]),
        (["bench-http", "--only", "rate"], ["--only", "rate"]),
        (["bench", "--help"], ["--help"]),
        (["bench-families", "--no-peers"], ["--no-peers"]),
        (["bench-mixers", "--only", "delta"], ["--only", "delta"]),
        (["bench-weights", "--only", "steps"], ["--only", "steps"]),
        (["bench-serve", "--only", "mixed"], ["--only", "mixed"]),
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
    assert installs(project) == [
        *first,
        f"--config-settings editable_mode=compat --editable {project}[test,audio,serve]",
    ]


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


@pytest.fixture
def ran(project):
    """Runs `build.sh test` on a quick and a slow test in each of two folders, and says which of them ran."""
    write(project / "pip.py", TARGET_PIP)
    for folder in ("models", "ops"):
        write(project / f"tests/{folder}/test_{folder}.py", QUICK_AND_SLOW)
    # So that the oldest release is not the installed one, whichever that is.
    write(project / "build.sh", re.sub("(?m)^(oldest_transformers)=.*", r"\1=4.1", (project / "build.sh").read_text()))

    def test(arguments):
        result = run(project, "test", "-s", "--tb=no", *arguments.split())
        return result.returncode, re.findall("<(.*?)>", result.stdout), "slow were left out" in result.stdout

    return test


@pytest.mark.parametrize(
    ("arguments", "tests", "says_so"),
    [
        ("", ["models quick", "ops quick"], True),
        ("tests/ops", ["ops quick"], True),
        ("tests/ops/test_ops.py", ["ops quick", "ops slow"], False),
        ("tests/models tests/ops/test_ops.py::test_slow", ["models quick", "ops slow"], True),
        ("-m slow", ["models slow", "ops slow"], False),
    ],
)
def test_slow_tests_are_left_out_unless_they_are_asked_for(ran, arguments, tests, says_so):
    assert ran(arguments) == (0, [f"{test} installed" for test in tests], says_so)


@pytest.mark.parametrize(("fails_on", "status"), [("neither", 0), ("installed", 1), ("4.1", 1)])
def test_all_runs_every_test_and_then_the_model_tests_on_the_oldest_release(ran, monkeypatch, fails_on, status):
    monkeypatch.setenv("FAILS_ON", fails_on)
    installed = [f"{folder} {kind} installed" for folder in ("models", "ops") for kind in ("quick", "slow")]
    assert ran("--all") == (status, [*installed, "models quick 4.1", "models slow 4.1"], False)


def test_all_passes_if_the_arguments_choose_no_model_test(ran):
    assert ran("-k test_ops.py --all") == (0, ["ops quick installed", "ops slow installed"], False)


@pytest.mark.parametrize(
    ("arguments", "workers"), [("", None), ("-n 5", 5), ("-s", 0), ("--pdb", 0), ("test_it.py::test_it", 0)]
)
def test_each_core_gets_a_worker_unless_the_caller_says_otherwise(project, arguments, workers):
    write(project / "conftest.py", SHOW_WORKERS)
    write(project / "test_it.py", "def test_it(): pass")
    if workers is None:
        workers = cores if (cores := len(os.sched_getaffinity(0))) > 1 else 0
    assert f"<{workers} workers>" in run(project, "test", "--collect-only", *arguments.split(), options="").stdout


@pytest.mark.parametrize("arguments", [[], ["tests/models"]])
def test_test_on_needs_a_release(project, arguments):
    result = run(project, "test-on", *arguments)
    assert result.returncode == 2 and "needs a transformers release" in result.stderr


def test_an_unknown_command_is_named_beside_the_usage(project):
    result = run(project, "tets")
    assert result.returncode == 2
    assert "no command 'tets'" in result.stderr and "usage:" in result.stderr
