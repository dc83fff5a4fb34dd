"""Times speculation: what a round costs on the Llama 3 8B shape, and with --target what trained drafters gain.

Prints the tables, and writes them with the JSON to a folder. docs/performance.md has the method.
"""

import argparse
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
from benchmarks.generate import MODELS, Workload, build, time_steps  # noqa: E402

WAYS = {"5 drafts": False, "5 drafts, CaPE with 2 leaves": 2, "5 drafts, CaPE": True}
NEW_TOKENS = 192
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


def inject(model: Any) -> Any:
    ds_ops.install()
    return deepspeed.init_inference(model, dtype=torch.bfloat16, replace_with_kernel_inject=True)


def rounds() -> list[dict[str, Any]]:
    """With random weights, since a round's time does not depend on what it accepts."""
    engine, target = inject(build("llama8b")), MODELS["llama8b"]
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
    large = {f"large_{name}": getattr(target, name) for name in ("hidden_size", "num_attention_heads")}
    config = ds_ops.GlideLlamaConfig(num_hidden_layers=1, vocab_size=target.vocab_size, **sizes, **large)
    with torch.device("cuda"):
        drafter = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    rows = []
    for workload in (Workload("llama8b"), Workload("llama8b", 4)):
        step = time_steps(engine, workload)["ms"]
        for way, cape in WAYS.items():
            token = time_steps(engine, workload, assistant_model=drafter, cape=cape)["ms"]
            report = ds_ops.report(engine)
            assert "CUDA graph a round" in (report.loop or "") and report.tokens_per_pass
            rows.append({"label": f"{workload.label}, {way}", "ms": token * report.tokens_per_pass, "step_ms": step})
    return rows


def gains(target: str, drafters: list[str]) -> list[dict[str, Any]]:
    engine = inject(transformers.AutoModelForCausalLM.from_pretrained(target))
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    texts = PROMPTS
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    prompts = [tokenizer(text, return_tensors="pt").to("cuda") for text in texts]

    def row(label: str, **options: Any) -> dict[str, Any]:
        options |= {"max_new_tokens": NEW_TOKENS, "pad_token_id": tokenizer.eos_token_id}
        engine.generate(**prompts[0], **options)
        torch.manual_seed(0)
        tokens, passes, seconds = 0, 0.0, 0.0
        for inputs in prompts:
            start = time.perf_counter()
            count = engine.generate(**inputs, **options).shape[1] - inputs["input_ids"].shape[1]
            seconds += time.perf_counter() - start
            tokens += count
            passes += (count - 1) / (ds_ops.report(engine).tokens_per_pass or 1)
        return {"label": label, "tokens_per_s": tokens / seconds, "tokens_per_pass": (tokens - len(prompts)) / passes}

    ways = {"prompt lookup": {"prompt_lookup_num_tokens": 5}}
    for folder in drafters:
        drafter = ds_ops.GlideLlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to("cuda")
        name = "with the glimpse" if drafter.config.glimpse else "without the glimpse"
        ways |= {f"{name}, {way}": {"assistant_model": drafter, "cape": cape} for way, cape in WAYS.items()}
    rows = []
    for mode, choice in (("greedy", {"do_sample": False}), ("sampled", {"do_sample": True, "temperature": 0.7})):
        plain = row(f"{mode}, plain", **choice)
        measured = [plain, *(row(f"{mode}, {way}", **choice, **options) for way, options in ways.items())]
        rows += [each | {"ratio": each["tokens_per_s"] / plain["tokens_per_s"]} for each in measured]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="./build.sh bench-speculate", description=__doc__)
    parser.add_argument("--target", help="a real model's name or folder")
    parser.add_argument("--drafters", nargs="+", default=[], help="folders that train-drafter has written for it")
    arguments = runs.begin(parser)
    if arguments.drafters and not arguments.target:
        parser.error("--drafters needs --target")
    parts = {"speculation rounds": rounds()}
    if arguments.target:
        parts["speculation gains"] = gains(arguments.target, arguments.drafters)
    runs.end("speculation", {"limits": timing.hardware_limits(), "parts": parts}, arguments, "transformers")


if __name__ == "__main__":
    main()
