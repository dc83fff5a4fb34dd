"""`python -m ds_ops generate`: its arguments. What is slow to import waits until it runs."""

import argparse
import io
import re
import sys
from contextlib import redirect_stdout
from typing import Any

from ds_ops.commands import options

ABOUT = "inject a causal language model through DeepSpeed, and stream its answer to a prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The answer goes to stdout, and all else to stderr."
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name or folder")
    add(
        "--prompt",
        default="Explain why the sky is blue.",
        metavar="TEXT",
        help='- reads stdin (default: "%(default)s")',
    )
    options.add_answer_options(parser)
    add(
        "--drafter",
        metavar="MODEL",
        help="an EAGLE-3 or GLIDE drafter or a small model to speculate with, by name or folder",
    )
    add("--report", action="store_true", help="say afterwards what was replaced, which path ran, and why")
    add("--compare", action="store_true", help="time it beside the untouched model, which takes as much memory again")
    add("--c", dest="compare", action="store_true", help=argparse.SUPPRESS)  # an abbreviation that --cache would spoil
    options.add_sampling_options(parser)


def run(arguments: argparse.Namespace) -> int:
    sampling = _sampling(arguments)
    prompt = _read_stdin() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise ValueError("the prompt is empty: give --prompt some text")
    if re.search("[\0\ud800-\udfff]", prompt):  # UTF-16 has NULs, and bytes that do not decode become surrogates
        raise ValueError("the prompt is not UTF-8 text: convert it, or save its file as UTF-8")
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to the stdout that it is imported with
        from ds_ops.commands.answer import answer
        from ds_ops.inject.named_model import failures_explained
    with failures_explained("take a smaller model, a --dtype of half precision, or fewer tokens"):
        answer(arguments, prompt, sampling)
    return 0


def _read_stdin() -> str:
    """The text without what an editor adds to it: a BOM, CRs, and blank lines at either end."""
    text = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), encoding="utf-8", errors="surrogateescape")
    lines = [line.removeprefix("\ufeff") for line in text]  # files that were joined have a BOM each
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "".join(lines[filled[0] : filled[-1] + 1]).removesuffix("\n") if filled else ""


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    given = options.given_sampling(arguments)
    return {"do_sample": False} if arguments.temperature == 0 else given and {"do_sample": True, **given}
