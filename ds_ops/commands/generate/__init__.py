"""`python -m ds_ops generate`: its arguments. What is slow to import waits until it runs."""

import argparse
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ds_ops.commands import options
from ds_ops.commands.console import importing_deepspeed, say
from ds_ops.failures import failures_explained

ABOUT = "inject a causal language model through DeepSpeed, and stream its answer to a prompt, or chat with it"

_USUAL_PROMPT = "Explain why the sky is blue."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The answer goes to stdout, and all else to stderr."
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's name or folder, or the folder of an adapter that names its model")
    add("--prompt", default=_USUAL_PROMPT, metavar="TEXT", help='- reads stdin (default: "%(default)s")')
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
    add("--adapter", metavar="FOLDER", help="a LoRA adapter that PEFT has saved")
    add("--chat", action="store_true", help="answer each line of stdin; Ctrl-C ends an answer, and Ctrl-D the chat")


def run(arguments: argparse.Namespace) -> int:
    sampling = _sampling(arguments)
    if arguments.chat and (arguments.compare or arguments.no_chat_template):
        other = "--compare" if arguments.compare else "--no-chat-template"
        raise ValueError(f"{other} is for a single prompt: leave out either it or --chat")
    prompt = None if arguments.chat else _checked(_read_stdin() if arguments.prompt == "-" else arguments.prompt)
    with importing_deepspeed():
        from ds_ops.commands.generate.answer import answer
        from ds_ops.commands.generate.chat import chat
    with failures_explained("take a smaller model, a --dtype of half precision, or fewer tokens"):
        if prompt is None:
            chat(arguments, _messages(arguments.prompt), sampling)
        else:
            answer(arguments, prompt, sampling)
    return 0


def _checked(prompt: str) -> str:
    if not prompt:
        raise ValueError("the prompt is empty: give --prompt some text")
    if re.search("[\0\ud800-\udfff]", prompt):  # UTF-16 has NULs, and bytes that do not decode become surrogates
        raise ValueError("the prompt is not UTF-8 text: convert it, or save its file as UTF-8")
    return prompt


def _messages(prompt: str) -> Iterator[str]:
    """The user's side of a chat: any --prompt, and then each line of stdin that is not blank."""
    if prompt is not _USUAL_PROMPT and prompt != "-":
        yield _checked(prompt)
    is_typed = sys.stdin.isatty()
    if is_typed:
        say("Ctrl-C ends an answer, and Ctrl-D ends the chat.")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape", newline=None)
    with suppress(EOFError):
        while True:
            line = (_read_typed() if is_typed else input()).removeprefix("\ufeff")
            if line.strip():
                yield _checked(line)
    if is_typed:
        print(file=sys.stderr)  # so that the shell's prompt gets a line of its own


def _read_typed() -> str:
    if not sys.stdout.isatty():  # `input` would write its mark among the answers
        print("> ", end="", file=sys.stderr, flush=True)
        return input()
    with suppress(ImportError):
        import readline  # noqa: F401  # it gives `input` line editing and a history
    return input("> ")


def _read_stdin() -> str:
    """The text without what an editor adds to it: a BOM, CRs, and blank lines at either end."""
    text = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), encoding="utf-8", errors="surrogateescape")
    lines = [line.removeprefix("\ufeff") for line in text]  # files that were joined have a BOM each
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "".join(lines[filled[0] : filled[-1] + 1]).removesuffix("\n") if filled else ""


def _sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    given = options.given_sampling(arguments)
    return {"do_sample": False} if arguments.temperature == 0 else given and {"do_sample": True, **given}
