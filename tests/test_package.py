"""What the distributions carry, and that an installed copy does the main job from outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from ds_ops.commands import parser
from ds_ops.jit import toolchain
from tests.commands.checkpoints import answer_of, save_checkpoint
from tests.jit.sandbox import has
from tests.server.servers import Address, wait_until

CHECKOUT = Path(__file__).parent.parent
LITTER = ("csrc/attention/decode.cu.orig", "csrc/compile_commands.json", "ds_ops/notes.txt", "tests/test_litter.py")
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"


def python(*arguments, folder, **environment):
    command = [sys.executable, *map(str, arguments)]
    run = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)) for path in paths}


def path_with(site):
    """A PYTHONPATH on which ds_ops is that of `site`."""
    others = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.pathsep.join([str(site), *(path for path in others if not Path(path, "ds_ops").exists())])


def copied_into_the_image():
    lines = (CHECKOUT / "Dockerfile").read_text().splitlines()
    return [name for line in lines if line.startswith("COPY") for name in line.split()[1:-1]]


@pytest.mark.filterwarnings("ignore:deprecated$")  # OpenAI's client says so of /v1/completions
def test_an_install_from_a_git_url_has_a_command_that_serves_outside_the_checkout(tmp_path):
    project, site, log = tmp_path / "project", tmp_path / "site", tmp_path / "log"
    if shutil.which("git") is None:
        pytest.skip("there is no git")
    project.mkdir()
    for name in copied_into_the_image():  # so that those are shown to be enough
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, project / name)
    (project / ".gitignore").write_text("__pycache__/")
    author = "-c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    for command in ("init", "add .", f"{author} commit -m all"):
        subprocess.run(["git", *command.split()], cwd=project, check=True, capture_output=True)
    python(
        "-m", "pip", "install", *OFFLINE, "--no-compile", "--target", site, f"git+{project.as_uri()}", folder=tmp_path
    )

    (tmp_path / "script.py").write_text("import sys; print('torch' in sys.modules)")
    run = python(site / "bin" / "ds-ops", "run", "script.py", folder=tmp_path, PYTHONPATH=path_with(site))
    assert run.stdout == "False\n"

    untouched = save_checkpoint(tmp_path / "model")
    command = [sys.executable, site / "bin" / "ds-ops", "serve", "model", "--port=0", "--dtype=float32"]
    command += ["--cache-tokens=64"]
    settings = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path_with(site), "DS_OPS_API_KEY": "key"}}
    with log.open("w") as said, subprocess.Popen(command, stdout=said, stderr=said, **settings) as server:
        try:
            wait_until(lambda: "/v1" in log.read_text() or server.poll() is not None)
            found = re.search(r":(\d+)/v1", log.read_text())
            assert found, log.read_text()
            completions = Address(int(found[1]), "key").client.completions
            answer = completions.create(model="model", prompt="Hello", max_tokens=5, temperature=0)
        finally:
            server.terminate()
    assert (answer.choices[0].text + "\n", server.returncode) == (answer_of(untouched, "Hello", 5), 0)


def test_the_dockerfile_builds_and_serves_with_the_same_flags_and_both_commands_take_them():
    values = {'"$MODEL"': "m", '"$ARCH"': "8.0,9.0", "$OPTIONS": "--weights fp8 --cache fp8 --drafter d", '"$@"': ""}
    text = (CHECKOUT / "Dockerfile").read_text().replace('\\"', '"')
    lines = re.findall(r'ds-ops ((?:build|serve) .*?)(?:", .*)?$', text, re.MULTILINE)
    for name, value in values.items():
        lines = [line.replace(name, value) for line in lines]
    build, serve = (parser().parse_args(shlex.split(line)) for line in lines)
    assert (build.model, build.weights) == (serve.model, serve.weights) == ("m", "fp8")


@pytest.mark.slow
def test_a_wheel_made_from_the_sdist_has_the_sources_alone_and_generates_from_a_cold_cache(tmp_path):
    project, site, cache, home = (tmp_path / name for name in ("project", "site packages", "cache", "home"))
    for folder in ("ds_ops", "csrc", "docs", "examples"):
        shutil.copytree(CHECKOUT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__"))
    packaging = {"setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "build.sh", "Dockerfile"}
    for file in packaging:
        shutil.copy(CHECKOUT / file, project)
    code, sources = ({f"{name}/{file}" for file in files_in(project / name)} for name in ("ds_ops", "csrc"))
    manual = {f"{name}/{file}" for name in ("docs", "examples") for file in files_in(project / name)}
    assert {"ds_ops/py.typed", "csrc/bindings/module.cpp"} <= code | sources
    for file in LITTER:
        (project / file).parent.mkdir(exist_ok=True)
        (project / file).touch()

    python("-c", "from setuptools import build_meta; build_meta.build_sdist('..')", folder=project)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:
        carried = {file.name.partition("/")[2] for file in sdist if file.isfile() and ".egg-info" not in file.name}
        sdist.extractall(tmp_path, filter="data")
    assert carried == code | sources | manual | packaging | {"PKG-INFO", "setup.cfg"}

    (unpacked,) = (path for path in tmp_path.glob("ds_ops-*") if path.is_dir())
    python("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", folder=unpacked)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        carried = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert carried == code | {f"ds_ops/{file}" for file in sources}

    python("-m", "pip", "install", *OFFLINE, "--no-compile", "--target", site, wheel, folder=tmp_path)
    shutil.rmtree(project)
    shutil.rmtree(unpacked)
    on_gpu = torch.cuda.is_available()
    installed = {
        "folder": home,
        "PYTHONPATH": path_with(site),
        "DS_OPS_CACHE": str(cache),
        "DS_OPS_BACKEND": "cuda" if on_gpu else "auto",
        "HF_HUB_OFFLINE": "1",
    }

    untouched = save_checkpoint(home / "model")
    options = "--prompt", "Hello", "--max-new-tokens", 12, "--dtype", "float32", "--report"
    run = python(site / "bin" / "ds-ops", "generate", "model", *options, **installed)
    assert run.stdout == answer_of(untouched, "Hello", 12)
    assert f"path:   {'cuda' if on_gpu else 'fallback'}" in run.stderr
    assert cache.exists() == on_gpu
    if on_gpu:
        assert "compiling the extension" in run.stderr and "CUDA graph" in run.stderr

    check = f"""
import sys, ds_ops
from ds_ops import jit
print(jit.recipes.SOURCES, ds_ops.attention.__name__, {{"deepspeed", "transformers"}} & {{*sys.modules}})
if {has(toolchain.nvcc)}:
    jit.libraries([jit.Variant("activate", "float16")], (8, 0))
"""
    run = python("-c", check, **installed)
    assert run.stdout == f"{site.resolve() / 'ds_ops' / 'csrc'} attention set()\n"
    assert "ds_ops" not in run.stderr
    assert len(list(cache.glob("sm_80/activate-float16-*/*/*.so"))) == has(toolchain.nvcc)
