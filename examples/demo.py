"""Injects a model through DeepSpeed, streams its answer, and times it beside the untouched model."""

import argparse
import copy
import logging
import sys
import time
from pathlib import Path
from typing import Any

import deepspeed
import torch
import transformers

import ds_ops

ROUNDS = 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--prompt", default="Explain why the sky is blue.", help="what the model is asked")
    parser.add_argument("--max-new-tokens", type=int, default=64, metavar="N", help="the longest answer, in tokens")
    arguments = parser.parse_args()
    if arguments.max_new_tokens < 1:
        parser.error(f"--max-new-tokens must be at least 1, and is {arguments.max_new_tokens}")
    if not arguments.prompt:
        parser.error("--prompt is empty")
    return arguments


def load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except Exception as error:  # the hub, the tokenizers and the weight formats each have errors of their own
        no_folder = name.startswith((".", "/")) and not Path(name).is_dir()
        cause = "There is no such folder." if no_folder else str(error).strip().partition("\n")[0]
        sys.exit(f"demo: cannot load {name!r}; give the name or folder of a causal language model.\n{cause}")


def encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    return tokenizer(prompt, return_token_type_ids=False, return_tensors="pt")


def tokens_a_second(model: Any, request: dict[str, Any], tokens: int) -> float:
    start = time.perf_counter()
    model.generate(**request, min_new_tokens=tokens, max_new_tokens=tokens).cpu()  # the copy waits for a GPU
    return tokens / (time.perf_counter() - start)


def demonstrate(name: str, prompt: str, tokens: int) -> None:
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model, tokenizer = load(name, dtype)
    untouched = copy.deepcopy(model)

    ds_ops.install()
    engine = deepspeed.init_inference(model, dtype=dtype, replace_with_kernel_inject=True)

    request = {**encode(tokenizer, prompt).to(engine.device), "do_sample": False}
    print(f"\n> {prompt}\n")
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    answer = engine.generate(**request, max_new_tokens=tokens, streamer=streamer)
    if answer.shape[1] - request["input_ids"].shape[1] == tokens:
        print(f"[stopped at {tokens} tokens: --max-new-tokens allows more]")
    print(f"\n{ds_ops.report(engine)}\n")

    print(f"{tokens} tokens in {dtype} on {engine.device}, the best of {ROUNDS} runs each:", flush=True)
    untouched.to(engine.device)
    untouched.generate(**request, max_new_tokens=tokens)  # its warm-up; the answer above was the engine's
    # In turns, so that a busy moment of the machine does not fall on one of them.
    rounds = [[tokens_a_second(each, request, tokens) for each in (engine, untouched)] for _ in range(ROUNDS)]
    ours, theirs = map(max, zip(*rounds, strict=True))
    print(f"  ds_ops:    {ours:7.1f} tokens a second ({ours / theirs:.2f}x)")
    print(f"  untouched: {theirs:7.1f} tokens a second")


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    logging.getLogger("DeepSpeed").setLevel(logging.WARNING)
    try:
        demonstrate(arguments.model, arguments.prompt, arguments.max_new_tokens)
    except (ValueError, RuntimeError) as error:  # a refusal, a kernel that cannot be had, or too little memory
        sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()
