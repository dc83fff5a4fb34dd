"""compute-sanitizer finds nothing in a small case of each kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ds_ops import jit
from ds_ops.jit import recipes
from ds_ops.jit.variants import HOPPER

pytestmark = pytest.mark.skipif(
    not (torch.cuda.is_available() and shutil.which("compute-sanitizer")), reason="needs a GPU and compute-sanitizer"
)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "initcheck", "synccheck"])
def test_the_sanitizer_is_clean_on_every_kernel(tool):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
    if tool != "initcheck":  # which must see torch's kernels too, to know what they have written
        sanitizer += ["--kernel-name", "kns=ds_ops"]
    # Racecheck itself faults on that product of cuBLAS's, also in a program that never imports ds_ops.
    left_out = ["--no-cublas"] if tool == "racecheck" else []
    run = subprocess.run(
        [*sanitizer, sys.executable, "-m", "tests.kernels.small_cases", *left_out],
        cwd=Path(__file__).parents[2],
        # Without torch's pool each tensor is an allocation of its own, whose bounds memcheck knows.
        env={**os.environ, "DS_OPS_BACKEND": "cuda", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stdout[:8000]
    expected = {source.stem for source in recipes.SOURCES.rglob("*.cu")}
    if jit.capability() != HOPPER:
        expected = {name for name in expected if not name.endswith("_hopper")} - {"round_tokens"}
    assert f"launched: {' '.join(sorted(expected))}\n" in run.stdout
