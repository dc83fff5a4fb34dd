"""What `python -m ds_ops generate` does: the lines that a DeepSpeed user would write."""

import argparse
import copy
import sys
import time
from typing import Any

import torch
import transformers

from ds_ops import inject
from ds_ops.batching.text.prompts import PromptReader
from ds_ops.inject import generate_arguments
from ds_ops.inject.named_model import causal_model, causal_model_dtype, check_drafter, drafter_model, injected
from ds_ops.loading import pretrained
from ds_ops.loading.quantized.description import stated
from ds_ops.models.embedding import check_token_ids
from ds_ops.runtime.defaults import DRAFTS

_TIMED_ROUNDS = 2


def answer(arguments: argparse.Namespace, prompt: str, sampling: dict[str, Any]) -> None:
    dtype = causal_model_dtype(arguments.model, arguments.dtype)
    if arguments.drafter is not None:
        check_drafter(arguments.drafter)
    tokenizer = pretrained.tokenizer(arguments.model)
    inputs = _encode(tokenizer, prompt, as_chat=not arguments.no_chat_template)
    if not inputs["input_ids"].numel():
        raise ValueError("the tokenizer finds no token in the prompt: give --prompt other text")
    model = causal_model(arguments.model, dtype, arguments.weights, arguments.cache)
    check_token_ids(inputs["input_ids"], len(model.get_input_embeddings().weight))  # the attention tier does not
    drafter = None if arguments.drafter is None else drafter_model(arguments.drafter, dtype)
    untouched = _untouched(model, arguments.model, dtype) if arguments.compare else None

    engine = injected(model, dtype)

    request = {**inputs.to(engine.device), **sampling, "max_new_tokens": arguments.max_new_tokens, "max_length": None}
    if isinstance(drafter, torch.nn.Module):  # not a name, so that transformers' loop can take it too
        drafter = drafter.to(engine.device)
    drafting = {} if drafter is None else {"assistant_model": drafter}
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
        if drafting and generate_arguments.stated("num_assistant_tokens", {}, drafter, model) is None:
            drafting["num_assistant_tokens"] = DRAFTS  # rounding follows it, so it must not follow the clock
    streamer = transformers.TextStreamer(
        tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    tokens = engine.generate(**request, **drafting, streamer=streamer)
    if tokens.shape[1] - inputs["input_ids"].shape[1] == arguments.max_new_tokens:
        _say(f"[stopped at {arguments.max_new_tokens} tokens: --max-new-tokens allows more]")
    if arguments.report:
        _say(f"\n{inject.report(engine)}")
    if untouched is not None:
        _compare(engine, untouched.to(engine.device), request, drafting)


def _untouched(model: Any, name: str, dtype: torch.dtype) -> Any:
    """A copy of a quantised model would run on ds_ops' layers, so transformers loads the checkpoint itself."""
    try:
        return pretrained.model(name, dtype) if stated(model.config) else copy.deepcopy(model)
    except ValueError as error:
        raise ValueError(f"transformers alone cannot load this model: leave out --compare\n{error}") from error


def _encode(tokenizer: Any, prompt: str, as_chat: bool) -> Any:
    if as_chat and tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        if tokenizer.is_fast and any(name in prompt for name in tokenizer.get_added_vocab()):  # they must stay text
            ids = torch.tensor([PromptReader(tokenizer, len(tokenizer))(chat).tolist()])
            return transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        try:
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is a program of the model's
            raise ValueError(f"the model's chat template fails ({error}): try --no-chat-template") from error
        return tokenizer(prompt, add_special_tokens=False, return_token_type_ids=False, return_tensors="pt")
    return tokenizer(prompt, return_token_type_ids=False, return_tensors="pt")


def _compare(engine: Any, untouched: Any, request: dict[str, Any], drafting: dict[str, Any]) -> None:
    tokens = request["max_new_tokens"]
    _say(f"\n{tokens} tokens in {untouched.dtype} on {engine.device}, the best of {_TIMED_ROUNDS} runs each:")
    untouched.generate(**request)  # its warm-up; the answer was the engine's
    # In turns, so that a busy moment of the machine does not fall on one of them.
    rounds = [(_speed(engine, request | drafting), _speed(untouched, request)) for _ in range(_TIMED_ROUNDS)]
    ours, theirs = map(max, zip(*rounds, strict=True))
    _say(f"  ds_ops:    {ours:7.1f} tokens a second ({ours / theirs:.2f}x)")
    _say(f"  untouched: {theirs:7.1f} tokens a second")


def _speed(model: Any, request: dict[str, Any]) -> float:
    tokens, start = request["max_new_tokens"], time.perf_counter()
    model.generate(**request, min_new_tokens=tokens).cpu()  # the copy waits for a GPU
    return tokens / (time.perf_counter() - start)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
