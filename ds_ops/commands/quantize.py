"""`python -m ds_ops quantize`. What is slow to import waits until the output folder has been checked."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ds_ops.commands import options
from ds_ops.commands.console import importing_deepspeed
from ds_ops.failures import failures_explained
from ds_ops.jit.variants import DTYPES
from ds_ops.training import signals

ABOUT = "round a causal language model's weights, with no calibration, and save it as compressed-tensors"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name or folder")
    add("--out", required=True, metavar="DIR", help="a new or empty folder")
    options.add_weights_option(parser, required=True)
    add("--dtype", choices=DTYPES, help="of all that is not rounded (default: the checkpoint's own)")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.out:
        raise ValueError("--out is empty: give a new or empty folder")
    out = Path(arguments.out).expanduser()
    _check_empty(out)
    with importing_deepspeed():
        from ds_ops.inject import named_model
    try:
        with (
            signals.handled_by(signals.stop),  # by default a signal would leave the unfinished files
            _filled_at_once(out) as scratch,
            failures_explained("take a smaller model, or a --dtype of half precision"),
        ):
            named_model.save_quantized(arguments.model, arguments.dtype, arguments.weights, scratch)
    except signals.Stopped as stopped:
        return 128 + stopped.number
    size = sum(file.stat().st_size for file in out.glob("*.safetensors"))
    print(f"Wrote {out}, whose weights take {size / 1e6:,.1f} MB.")
    return 0


def _check_empty(out: Path) -> None:
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"--out {out} exists and is no empty folder: give another, or remove it")


@contextmanager
def _filled_at_once(out: Path) -> Iterator[Path]:
    """Gives a folder whose files move to `out` at the end. A run that fails leaves nothing."""
    _check_empty(out)  # again, since another run may have begun during the imports
    new_folders = [folder for folder in (out, *out.parents) if not os.path.lexists(folder)]
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=out) as scratch:
            yield Path(scratch)
            # Without its config, nothing takes the folder for a checkpoint.
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == "config.json"):
                file.rename(out / file.name)
    finally:
        for folder in new_folders:
            with suppress(OSError):  # it holds the result
                folder.rmdir()
