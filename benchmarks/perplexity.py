"""Measures a checkpoint's perplexity on a text, plain and rounded to each format. It runs on a CPU too."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

import ds_ops

FORMATS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "FP8": {"weights": "fp8"},
    "int8": {"weights": "int8"},
    "int4": {"weights": "int4"},
}


def windows_of(model: str, text: str, count: int, tokens: int) -> Tensor:
    """[count, tokens], spread evenly over the text."""
    ids = torch.tensor(AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, verbose=False).input_ids)
    if len(ids) < count * tokens:
        raise SystemExit(f"the text has {len(ids)} tokens, and {count * tokens} are needed: lower --windows")
    return ids.unfold(0, tokens, len(ids) // count)[:count]


@torch.no_grad()
def losses_of(engine: Any, windows: Tensor) -> Tensor:
    """Each window's mean loss, in nats a token."""
    return torch.tensor([engine(ids, labels=ids, use_cache=True).loss for ids in windows.to(engine.device)[:, None]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a plain model's name or folder")
    add("--text", type=Path, help="a UTF-8 file (default: the language reference that comes with Python)")
    add("--windows", type=int, default=32, help="how many stretches of the text are scored (default: %(default)s)")
    add("--tokens", type=int, default=512, help="the length of each (default: %(default)s)")
    arguments = parser.parse_args()
    if min(arguments.windows, arguments.tokens) < 2:
        parser.error("--windows and --tokens must be at least 2")
    text = arguments.text.read_text("utf-8") if arguments.text else "\n".join(dict.fromkeys(topics.values()))
    windows = windows_of(arguments.model, text, arguments.windows, arguments.tokens)

    lines, plain = (
        ["| Format | Perplexity | Change | Its standard error | Weights, MB |", "|---|--:|--:|--:|--:|"],
        None,
    )
    for name, settings in FORMATS.items():
        engine = ds_ops.load(arguments.model, dtype=torch.bfloat16, **settings)
        losses = losses_of(engine, windows)
        plain = losses if plain is None else plain
        change, error = math.expm1((losses - plain).mean()), (losses - plain).std() / len(losses) ** 0.5
        size = sum(tensor.nbytes for tensor in (*engine.parameters(), *engine.buffers())) / 1e6
        lines.append(f"| {name} | {losses.mean().exp():.2f} | {change:+.1%} | {error:.1%} | {size:,.0f} |")
        engine.destroy()
        del engine
    print("\n".join(lines))


if __name__ == "__main__":
    main()
