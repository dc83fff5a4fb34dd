"""What `import ds_ops` offers, and what its distributions carry."""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import ds_ops

CHECKOUT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", ds_ops.__all__)
def test_a_public_name_is_listed_and_resolves(name):
    assert name in dir(ds_ops)
    assert getattr(ds_ops, name).__name__ == name


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'atention'"):
        _ = ds_ops.atention


def python(code, folder):
    run = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout


def shipped_files(folder):
    return {
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def test_a_wheel_made_from_the_sdist_has_every_source_and_runs_outside_the_checkout(tmp_path, monkeypatch):
    project, site = tmp_path / "project", tmp_path / "site"
    for folder in ("ds_ops", "csrc"):
        shutil.copytree(CHECKOUT / folder, project / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (CHECKOUT / "setup.py", CHECKOUT / "pyproject.toml", *CHECKOUT.glob("*.md")):
        shutil.copy(file, project)

    python("from setuptools import build_meta; build_meta.build_sdist('..')", project)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:
        sdist.extractall(tmp_path, filter="data")
    python("from setuptools import build_meta; build_meta.build_wheel('..')", *tmp_path.glob("ds_ops-*/"))
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(site)

    expected = shipped_files(project / "ds_ops") | {f"csrc/{name}" for name in shipped_files(project / "csrc")}
    assert shipped_files(site / "ds_ops") == expected >= {"py.typed", "csrc/bindings/module.cpp"}

    monkeypatch.setenv("DS_OPS_BACKEND", "fallback")
    code = """
import sys, torch, ds_ops
one_key = torch.full((1, 1, 1, 8), 3.0)
print(ds_ops.jit.recipes.SOURCES)
print(ds_ops.attention(one_key, one_key, one_key).mean().item())
print({"deepspeed", "transformers"} & {*sys.modules})
"""
    assert python(code, site).splitlines() == [str(site.resolve() / "ds_ops" / "csrc"), "3.0", "set()"]
