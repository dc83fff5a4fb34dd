"""The options that several commands share."""

import argparse
import math
from collections.abc import Callable
from typing import Any, get_args

from ds_ops.jit.variants import DTYPES
from ds_ops.options import CacheFormat, WeightFormat
from ds_ops.runtime.defaults import USUAL_DRAFTS


def number(kind: Callable[[str], float], is_allowed: Callable[[float], bool], what: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if is_allowed(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return parse


count = number(int, lambda value: value >= 1, "a whole number from 1")


def add_answer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-chat-template", action="store_true", help="continue the prompt as it is, where the model has a template")
    add("--max-new-tokens", type=count, default=128, metavar="N", help="the longest answer (default: %(default)s)")
    add_dtype_option(parser)
    add_format_options(parser)


def add_dtype_option(parser: argparse.ArgumentParser) -> None:
    about = "default: float32 on a CPU; on a GPU, the model's half precision or bfloat16"
    parser.add_argument("--dtype", choices=DTYPES, help=about)


def add_format_options(parser: argparse.ArgumentParser) -> None:
    add_weights_option(parser)
    about = "the format of the KV cache (default: fp8 if the checkpoint has scales for it, else plain)"
    parser.add_argument("--cache", choices=get_args(CacheFormat), help=about)


def add_weights_option(parser: argparse.ArgumentParser, required: bool = False) -> None:
    about = "round a plain checkpoint's linear layers to this format as they load"
    parser.add_argument("--weights", choices=get_args(WeightFormat), required=required, help=about)


def add_pool_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cache-tokens", type=count, metavar="N", help="the KV pool's size (default: by the free memory)")
    about = "the recurrent states that a model with delta nets has room for (default: by the free memory)"
    add("--cache-states", type=count, metavar="N", help=about)


def add_adapter_option(parser: argparse.ArgumentParser, use: str) -> None:
    about = f"a LoRA adapter that PEFT has saved, {use}; may be repeated"
    parser.add_argument("--adapter", action="append", metavar="NAME=FOLDER", help=about)


def add_speculation_options(parser: argparse.ArgumentParser) -> None:
    """Those of a Batcher."""
    add = parser.add_argument_group("speculation", "The model still decides every token.").add_argument
    add("--drafter", metavar="MODEL", help="the name or folder of an EAGLE-3 or GLIDE drafter, or of a small model")
    about = f"the drafts of every round (default: as many as pay, up to {USUAL_DRAFTS})"
    add("--num-assistant-tokens", type=count, metavar="N", help=about)
    about = "draft up to N tokens from a request's own earlier text, in place of a drafter"
    add("--prompt-lookup-num-tokens", type=count, metavar="N", help=about)


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "sampling", "Any of the first three turns it on. Defaults: the model's."
    ).add_argument
    temperature = number(float, lambda value: 0 <= value < math.inf, "a number from 0")
    add("--temperature", type=temperature, metavar="X", help="0 is greedy search")
    add("--top-k", type=count, metavar="N", help="draw from the N likeliest tokens")
    share = number(float, lambda value: 0 < value <= 1, "a number above 0 and up to 1")
    add("--top-p", type=share, metavar="X", help="draw from the likeliest tokens that add up to X")
    seed = number(int, lambda value: 0 <= value < 2**64, "a whole number from 0 to 2^64 - 1")
    add("--seed", type=seed, metavar="N", help="the same seed gives the same answer (default: a new one each time)")


def given_sampling(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of temperature, top_k and top_p that the user has set."""
    given = {name: value for name in ("temperature", "top_k", "top_p") if (value := vars(arguments)[name]) is not None}
    if arguments.temperature == 0 and len(given) > 1:
        raise ValueError("--temperature 0 is greedy search: raise it, or leave out --top-k and --top-p")
    return given
