"""What `python -m ds_ops generate` does: the lines that a DeepSpeed user would write."""

import argparse
import copy
import time
from typing import Any

import torch
import transformers

from ds_ops import inject
from ds_ops.batching.text.prompts import PromptReader
from ds_ops.commands.console import say
from ds_ops.commands.generate.source import Source, add_adapter, checked_source
from ds_ops.inject import generate_arguments
from ds_ops.inject.named_model import causal_model, drafter_model, injected
from ds_ops.loading import pretrained
from ds_ops.loading.quantized.description import stated
from ds_ops.models.embedding import check_token_ids
from ds_ops.runtime.defaults import DRAFTS

_TIMED_ROUNDS = 2


def answer(arguments: argparse.Namespace, prompt: str, sampling: dict[str, Any]) -> None:
    source = checked_source(arguments)
    tokenizer = source.tokenizer()
    inputs = _encode(tokenizer, prompt, as_chat=not arguments.no_chat_template)
    if not inputs["input_ids"].numel():
        raise ValueError("the tokenizer finds no token in the prompt: give --prompt other text")
    model = causal_model(source.model, source.dtype, arguments.weights, arguments.cache)
    check_token_ids(inputs["input_ids"], len(model.get_input_embeddings().weight))  # the attention tier does not
    untouched = _untouched(model, source) if arguments.compare else None
    engine, drafting = start(model, source, arguments)

    request = {**inputs.to(engine.device), **sampling, "max_new_tokens": arguments.max_new_tokens, "max_length": None}
    tokens = engine.generate(**request, **drafting, streamer=Printer(tokenizer))
    note_if_cut(tokens.shape[1] - inputs["input_ids"].shape[1], arguments.max_new_tokens)
    if arguments.report:
        say(f"\n{inject.report(engine)}")
    if untouched is not None:
        _compare(engine, untouched.to(engine.device), request, drafting)


class Printer(transformers.TextStreamer):
    """Writes an answer to stdout as it comes."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def start(model: Any, source: Source, arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    """The seeded engine, and the arguments with which its `generate` speculates."""
    drafter = None if arguments.drafter is None else drafter_model(arguments.drafter, source.dtype)
    engine = injected(model, source.dtype)
    add_adapter(engine.module, source)
    if isinstance(drafter, torch.nn.Module):  # not a name, so that transformers' loop can take it too
        drafter = drafter.to(engine.device)
    drafting = {} if drafter is None else {"assistant_model": drafter}
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)
        if drafting and generate_arguments.stated("num_assistant_tokens", {}, drafter, model) is None:
            drafting["num_assistant_tokens"] = DRAFTS  # rounding follows it, so it must not follow the clock
    return engine, drafting


def note_if_cut(tokens: int, limit: int) -> None:
    if tokens == limit:
        say(f"[stopped at {limit} tokens: --max-new-tokens allows more]")


def _untouched(model: Any, source: Source) -> Any:
    """A copy of a quantised model would run on ds_ops' layers, so transformers loads the checkpoint itself."""
    try:
        untouched = pretrained.model(source.model, source.dtype) if stated(model.config) else copy.deepcopy(model)
    except ValueError as error:
        raise ValueError(f"transformers alone cannot load this model: leave out --compare\n{error}") from error
    add_adapter(untouched, source)
    return untouched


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
    say(f"\n{tokens} tokens in {untouched.dtype} on {engine.device}, the best of {_TIMED_ROUNDS} runs each:")
    untouched.generate(**request)  # its warm-up; the answer was the engine's
    # In turns, so that a busy moment of the machine does not fall on one of them.
    rounds = [(_speed(engine, request | drafting), _speed(untouched, request)) for _ in range(_TIMED_ROUNDS)]
    ours, theirs = map(max, zip(*rounds, strict=True))
    say(f"  ds_ops:    {ours:7.1f} tokens a second ({ours / theirs:.2f}x)")
    say(f"  untouched: {theirs:7.1f} tokens a second")


def _speed(model: Any, request: dict[str, Any]) -> float:
    tokens, began = request["max_new_tokens"], time.perf_counter()
    model.generate(**request, min_new_tokens=tokens).cpu()  # the copy waits for a GPU
    return tokens / (time.perf_counter() - began)
