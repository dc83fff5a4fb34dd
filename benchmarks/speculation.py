"""Times speculation: what it costs on models with random weights, and with --target what trained drafters gain.

Prints the tables, and writes them with the JSON to a folder. docs/performance.md has the method.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import deepspeed
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

import ds_ops  # noqa: E402
from benchmarks import runs, timing  # noqa: E402
from benchmarks.generate import MODELS, Workload, build, seconds, time_steps  # noqa: E402
from benchmarks.serve_rows import Figure  # noqa: E402

ROUNDS = {
    "5 drafts": {"num_assistant_tokens": 5},
    "5 drafts, CaPE": {"num_assistant_tokens": 5, "cape": True},
    "a tree of 32, 5 deep": {"num_assistant_tokens": 5, "num_tree_tokens": 32},
}
WAYS = {"default": {}, "a tree of 8": {"num_tree_tokens": 8}, "5 drafts": ROUNDS["5 drafts"]}
LOOKUP = {"prompt_lookup_num_tokens": 15}
DRAFTER_SIZES = {  # with the outputs of the head
    "llama8b": {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "draft_vocab_size": 32000},
    "smollm360m": {"hidden_size": 960, "intermediate_size": 2560, "num_attention_heads": 15, "draft_vocab_size": 16384},
}
NEW_TOKENS, LOSING_TOKENS = 192, 128
PROMPTS = [
    "Why do leaves change colour in the autumn?",
    "Write a Python function that merges two sorted lists.",
    "Give me a recipe for a quick vegetable soup.",
    "A train covers 180 km in two and a half hours. What is its mean speed? Show your steps.",
    "Write a polite email that asks my landlord to repair the heating.",
    "What were the main causes of the fall of the Western Roman Empire?",
    "Tell a short story about a lighthouse keeper and a lost whale.",
    "Compare electric cars with petrol cars for a family that lives in a city.",
    "How does a hash table work, and when is it slow?",
    "Plan a weekend in Lisbon on a small budget.",
    "Explain to a child how vaccines protect us.",
    "Write an SQL query that finds the three customers who spent the most last year.",
    "I cannot fall asleep at night. What could I change?",
    "What is inflation, and how do central banks respond to it?",
    "Write a poem about the first snow.",
    "List the steps of repairing a flat bicycle tyre.",
]
# Requests whose answers repeat much of a given text.
_LETTER = (
    "Dear neighbours, the water will be turned off on Tuesday between nine and noon, while the pipes in the cellar are "
    "replaced. Please fill some bottles on Monday evening, and do not start a washing machine that morning. The "
    "workers will need the back door, so move your bicycles to the yard. If the water is brown afterwards, let it run "
    "for a few minutes. Should anything leak in your flat, call the caretaker at once. We are sorry for the trouble."
)
_CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        totals[order["customer"]] = totals.get(order["customer"], 0) + order["price"] * order["count"]
    best = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return [name for name, total in best if total > 100]"""
_RULES = """1. Members may borrow up to six books for three weeks.
2. A loan can be renewed twice, unless someone else has reserved the book.
3. Late books cost ten cents a day, up to five euros each.
4. Children under twelve need a parent's signature to join.
5. Food and drink are not allowed in the reading room.
6. Lost cards must be reported at the front desk."""
EDITS = [
    f"Write this letter again, with Thursday in place of Tuesday:\n\n{_LETTER}",
    f"Correct the spelling, and change nothing else:\n\n{_LETTER.replace('water', 'watter').replace('door', 'dor')}",
    f"Rename the variable totals to spending in this function:\n\n```python\n{_CODE}\n```",
    f"Add a docstring to this function:\n\n```python\n{_CODE}\n```",
    f"Repeat these rules word for word:\n\n{_RULES}",
    f"Change the limit to eight books, and give me the whole list again:\n\n{_RULES}",
]


def inject(model: Any) -> Any:
    ds_ops.install()
    return deepspeed.init_inference(model, dtype=torch.bfloat16, replace_with_kernel_inject=True)


def random_drafter(name: str, **changes: Any) -> Any:
    target, sizes = MODELS[name], DRAFTER_SIZES[name] | changes
    large = {f"large_{size}": getattr(target, size) for size in ("hidden_size", "num_attention_heads")}
    kv_heads = sizes["num_attention_heads"] * target.num_key_value_heads // target.num_attention_heads
    config = ds_ops.GlideLlamaConfig(
        num_hidden_layers=1, num_key_value_heads=kv_heads, vocab_size=target.vocab_size, **sizes, **large
    )
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def rounds(name: str) -> list[dict[str, Any]]:
    """With random weights, since a round's time does not depend on what it accepts."""
    engine, drafter, rows = inject(build(name)), random_drafter(name), []
    for workload in (Workload(name), Workload(name, 4)):
        step = time_steps(engine, workload)["ms"]
        ways = {way: {"assistant_model": drafter, **options} for way, options in ROUNDS.items()}
        whole = random_drafter(name, draft_vocab_size=None)
        ways["5 drafts, a whole head"] = {"assistant_model": whole, **ROUNDS["5 drafts"]}
        for way, options in ways.items():
            token = time_steps(engine, workload, **options)["ms"]
            report = ds_ops.report(engine)
            assert "CUDA graph a round" in (report.loop or "") and report.tokens_per_pass
            rows.append({"label": f"{workload.label}, {way}", "ms": token * report.tokens_per_pass, "step_ms": step})
    return rows


def losses(name: str) -> list[dict[str, Any]]:
    """Whole calls at default settings, with a drafter that never agrees."""
    engine, drafter, rows = inject(build(name)), random_drafter(name), []
    for workload in (Workload(name), Workload(name, 16)):
        plain, drafting = (
            statistics.median([seconds(engine, workload, LOSING_TOKENS, **options) for _ in range(4)][1:])
            for options in ({}, {"assistant_model": drafter})
        )
        figure = Figure(f"{workload.label}, against plain", plain / drafting, "x", "at least 0.9")
        rows.append(figure._asdict())
    return rows


def gains(target: str, drafters: list[str]) -> list[dict[str, Any]]:
    engine = inject(transformers.AutoModelForCausalLM.from_pretrained(target))
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)

    def encode(texts: list[str]) -> list[Any]:
        if tokenizer.chat_template:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        return [tokenizer(text, return_tensors="pt").to("cuda") for text in texts]

    def row(label: str, prompts: list[Any], **options: Any) -> dict[str, Any]:
        options |= {"max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.eos_token_id}
        for inputs in prompts[:3]:  # each number of drafts is captured and timed when it is first used
            engine.generate(**inputs, **options)
        torch.manual_seed(0)
        tokens, passes, elapsed = 0, 0.0, 0.0
        for inputs in prompts:
            start = time.perf_counter()
            count = engine.generate(**inputs, **options).shape[1] - inputs["input_ids"].shape[1]
            elapsed += time.perf_counter() - start
            tokens += count
            passes += (count - 1) / (ds_ops.report(engine).tokens_per_pass or 1)
        return {"label": label, "tokens_per_s": tokens / elapsed, "tokens_per_pass": (tokens - len(prompts)) / passes}

    ways: dict[str, dict[str, Any]] = {"prompt lookup": LOOKUP}
    for folder in drafters:
        ways |= {f"{Path(folder).name}, {way}": {"assistant_model": folder, **options} for way, options in WAYS.items()}
    greedy, sampled, rows = {"do_sample": False}, {"do_sample": True, "temperature": 0.7}, []
    parts = ("greedy", PROMPTS, greedy, ways), ("sampled", PROMPTS, sampled, ways)
    for mode, texts, choice, own in (*parts, ("edits", EDITS, greedy, {"prompt lookup": LOOKUP})):
        measured = [
            row(f"{mode}, {way}", encode(texts), **choice, **each) for way, each in {"plain": {}, **own}.items()
        ]
        rows += [each | {"ratio": each["tokens_per_s"] / measured[0]["tokens_per_s"]} for each in measured]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="./build.sh bench-speculate", description=__doc__)
    parser.add_argument("--target", help="a real model's name or folder")
    parser.add_argument("--drafters", nargs="+", default=[], help="folders that train-drafter has written for it")
    parser.add_argument(
        "--shapes", nargs="*", choices=DRAFTER_SIZES, default=list(DRAFTER_SIZES), help="(default: all)"
    )
    arguments = runs.begin(parser)
    if arguments.drafters and not arguments.target:
        parser.error("--drafters needs --target")
    parts = {
        "speculation rounds": [row for name in arguments.shapes for row in rounds(name)],
        "speculation losses": [row for name in arguments.shapes for row in losses(name)],
    }
    parts = {part: rows for part, rows in parts.items() if rows}
    if arguments.target:
        parts["speculation gains"] = gains(arguments.target, arguments.drafters)
    runs.end("speculation", {"limits": timing.hardware_limits(), "parts": parts}, arguments, "transformers")


if __name__ == "__main__":
    main()
