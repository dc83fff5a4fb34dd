"""How a benchmark's run begins and ends."""

import argparse
import json
import os
import subprocess
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import plots, tables

ROOT = Path(__file__).resolve().parent.parent


class Failures:
    """Lets a run go on after a row has failed, so that the other rows are not lost."""

    def __init__(self) -> None:
        self._labels: list[str] = []

    @contextmanager
    def noting(self, label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            print(f"{label}: failed with {type(error).__name__}", flush=True)
            self._labels.append(label)

    def exit_if_any(self) -> None:
        if self._labels:
            raise SystemExit(f"these rows failed: {'; '.join(self._labels)}")


def begin(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parses the benchmark's own arguments and the common ones, and makes sure that it can run."""
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "bench", help="the folder (default: build/bench)")
    parser.add_argument("--commit", help="the commit to record, where the sources are not a git checkout")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark times CUDA kernels, and torch finds no GPU: run it on a machine with one")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"--out {arguments.out} cannot be made ({error.strerror}): name another folder") from None
    os.environ["DS_OPS_BACKEND"] = "cuda"  # a fallback must never be timed under our name
    return arguments


def end(name: str, results: dict[str, Any], arguments: argparse.Namespace, *packages: str) -> None:
    """Prints and writes the results, with the versions of torch and of the other packages that took part."""
    versions = {"torch": torch.__version__, "CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    for package in packages:
        versions[package] = next((found.version for found in metadata.distributions(name=package)), "unknown")
    commit = arguments.commit or _checked_out_commit()
    stand_in = os.environ.get("DS_OPS_TEST_GPU")
    device = torch.cuda.get_device_name() + (f" with DS_OPS_TEST_GPU={stand_in}" if stand_in else "")
    results = {"device": device, "versions": versions, "commit": commit, **results}
    (arguments.out / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
    text = tables.render(results)
    (arguments.out / f"{name}.md").write_text(text, encoding="utf-8")
    plots.draw(results, arguments.out)
    print(f"{text}\nThe JSON, these tables and the plots are in {arguments.out}")


def _checked_out_commit() -> str:
    try:
        described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    except OSError:
        return "unknown"
    return described.stdout.strip() or "unknown"
