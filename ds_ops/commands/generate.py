"""`python -m ds_ops generate`: its arguments. What is slow to import waits until it runs."""

import argparse
import io
import math
import re
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch

from ds_ops.jit.variants import DTYPES

ABOUT = "inject a causal language model through DeepSpeed, and stream its answer to a prompt"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The answer goes to stdout, and all else to stderr."
    count = _number(int, lambda value: value >= 1, "a whole number from 1")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name or folder")
    add(
        "--prompt",
        default="Explain why the sky is blue.",
        metavar="TEXT",
        help='- reads stdin (default: "%(default)s")',
    )
    add("--no-chat-template", action="store_true", help="continue the prompt as it is, where the model has a template")
    add("--max-new-tokens", type=count, default=128, metavar="N", help="the longest answer (default: %(default)s)")
    add("--dtype", choices=DTYPES, help="default: float32 on a CPU; on a GPU, the model's half precision or bfloat16")
    add("--drafter", metavar="MODEL", help="the name or folder of a GLIDE drafter or a small model, for speculation")
    add("--report", action="store_true", help="say afterwards what was replaced, which path ran, and why")
    add("--compare", action="store_true", help="time it beside the untouched model, which takes as much memory again")

    add = parser.add_argument_group(
        "sampling", "Any of the first three turns it on. Defaults: the model's."
    ).add_argument
    temperature = _number(float, lambda value: 0 <= value < math.inf, "a number from 0")
    add("--temperature", type=temperature, metavar="X", help="0 is greedy search")
    add("--top-k", type=count, metavar="N", help="draw from the N likeliest tokens")
    share = _number(float, lambda value: 0 < value <= 1, "a number above 0 and up to 1")
    add("--top-p", type=share, metavar="X", help="draw from the likeliest tokens that add up to X")
    seed = _number(int, lambda value: 0 <= value < 2**64, "a whole number from 0 to 2^64 - 1")
    add("--seed", type=seed, metavar="N", help="the same seed gives the same answer (default: a new one each time)")


def run(arguments: argparse.Namespace) -> int:
    sampling = _sampling(arguments)
    prompt = _read_stdin() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise ValueError("the prompt is empty: give --prompt some text")
    if re.search("[\0\ud800-\udfff]", prompt):  # UTF-16 has NULs, and bytes that do not decode become surrogates
        raise ValueError("the prompt is not UTF-8 text: convert it, or save its file as UTF-8")
    with redirect_stdout(sys.stderr):  # DeepSpeed logs to the stdout that it is imported with
        from ds_ops.commands.answer import answer
    try:
        answer(arguments, prompt, sampling)
    except torch.OutOfMemoryError as error:
        cure = "take a smaller model, a --dtype of half precision, or fewer tokens"
        raise ValueError(f"out of memory: {cure}\n{error}") from error
    except RuntimeError as error:  # such as scores that overflow at a tiny temperature
        raise ValueError(error) from error
    return 0


def _read_stdin() -> str:
    """The text without what an editor adds to it: a BOM, CRs, and blank lines at either end."""
    text = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), encoding="utf-8", errors="surrogateescape")
    lines = [line.removeprefix("\ufeff") for line in text]  # files that were joined have a BOM each
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "".join(lines[filled[0] : filled[-1] + 1]).removesuffix("\n") if filled else ""


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in ("temperature", "top_k", "top_p") if (value := vars(arguments)[name]) is not None}
    if arguments.temperature != 0:
        return given and {"do_sample": True, **given}
    if len(given) > 1:
        raise ValueError("--temperature 0 is greedy search: raise it, or leave out --top-k and --top-p")
    return {"do_sample": False}


def _number(kind: Callable[[str], float], is_allowed: Callable[[float], bool], what: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if is_allowed(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return parse
