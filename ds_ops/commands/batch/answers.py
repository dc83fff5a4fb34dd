"""Loads the model, and runs the prompts that the output lacks through a Batcher."""

import argparse
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from tqdm import tqdm

from ds_ops.batching.adapters import read_adapter_flags
from ds_ops.batching.request import Request, Result
from ds_ops.batching.sampling import Sampling, derived_seed
from ds_ops.batching.speculation.settings import KEYWORDS
from ds_ops.commands.batch import records
from ds_ops.commands.batch.input_file import InputFile
from ds_ops.commands.batch.output_file import OutputFile
from ds_ops.commands.batch.prompt import Prompt
from ds_ops.commands.console import say
from ds_ops.inject.batching.adapters import check_folders
from ds_ops.inject.batching.batcher import Batcher
from ds_ops.inject.named_model import causal_model, causal_model_dtype, check_drafter, injected
from ds_ops.loading import pretrained
from ds_ops.training import signals

# Requests that are submitted and not yet written. It is many times what a Batcher runs at once, so that the later
# ones keep it busy while a slow one holds up the writing.
WINDOW = 16384


class _Submission(NamedTuple):
    prompt: Prompt
    content: str | list[Any]  # text may have become a chat
    sampling: Sampling


def answer_the_rest(
    arguments: argparse.Namespace, defaults: dict[str, Any], prompts: InputFile, output: OutputFile
) -> None:
    dtype = causal_model_dtype(arguments.model, arguments.dtype)
    if arguments.drafter is not None:
        check_drafter(arguments.drafter)
    check_folders(adapters := read_adapter_flags(arguments.adapter))
    tokenizer = pretrained.tokenizer(arguments.model)
    engine = injected(causal_model(arguments.model, dtype, arguments.weights, arguments.cache), dtype)
    text_is_chat, written = bool(tokenizer.chat_template) and not arguments.no_chat_template, output.records

    def submissions() -> Iterator[_Submission]:
        for index, prompt in islice(enumerate(prompts), written, None):
            is_chat = text_is_chat and isinstance(prompt.content, str)
            content = [{"role": "user", "content": prompt.content}] if is_chat else prompt.content
            seed = None if arguments.seed is None else derived_seed(arguments.seed, index)  # so equal prompts differ
            settings: dict[str, Any] = defaults | {"seed": seed} | prompt.settings
            yield _Submission(prompt, content, Sampling(**settings))

    settings = {name: vars(arguments)[name] for name in ("cache_tokens", "cache_states", *KEYWORDS)}
    with Batcher(engine, tokenizer, adapters=adapters, **settings) as batcher, signals.handled_by(signals.stop):
        with _progress(submissions(), desc="checking", total=len(prompts) - written, delay=2, leave=False) as each:
            _check(batcher, each, prompts)
        _write(_outcomes(batcher, submissions()), output, len(prompts))
        if (counts := batcher.draft_counts).drafted:
            say(f"The model accepted {counts.accepted:,} of {counts.drafted:,} drafted tokens.")


def _check(batcher: Batcher, submissions: Iterable[_Submission], prompts: InputFile) -> None:
    """Finds a line that `submit` would refuse now, and not hours into the run."""
    intake = batcher._intake
    for prompt, content, sampling in submissions:
        try:
            intake.job(content, intake.settings(sampling))
        except ValueError as error:
            is_templates_fault = content is not prompt.content and "chat template" in str(error)
            hint = " (--no-chat-template keeps text from becoming a message)" if is_templates_fault else ""
            raise prompts.error_at(prompt.line, f"{error}{hint}") from error


def _outcomes(batcher: Batcher, submissions: Iterable[_Submission]) -> Iterator[tuple[Prompt, Result | RuntimeError]]:
    """In the input's order, each as soon as it and all before it have ended."""
    window: deque[tuple[Prompt, Request]] = deque()

    def oldest() -> tuple[Prompt, Result | RuntimeError]:
        prompt, request = window.popleft()
        try:
            return prompt, request.result()
        except RuntimeError as error:
            batcher.generate([])  # raises if the whole Batcher has stopped, which is no fault of this prompt
            return prompt, error

    for prompt, content, sampling in submissions:
        window.append((prompt, batcher.submit(content, sampling)))
        while window and (len(window) == WINDOW or _has_ended(window[0][1])):
            yield oldest()
    while window:
        yield oldest()


def _has_ended(request: Request) -> bool:
    try:
        request.result(timeout=0)
    except TimeoutError:
        return False
    except RuntimeError:
        pass
    return True


def _write(outcomes: Iterable[tuple[Prompt, Result | RuntimeError]], output: OutputFile, total: int) -> None:
    start, earlier, prompt_tokens, new_tokens = time.perf_counter(), output.records, 0, 0
    with _progress(total=total, initial=earlier, smoothing=0, miniters=1) as bar:
        for prompt, outcome in outcomes:
            if isinstance(outcome, Result):
                output.write(prompt, records.result_fields(outcome))
                prompt_tokens += outcome.prompt_tokens
                new_tokens += len(outcome.tokens)
            else:
                output.write(prompt, records.failure_fields(outcome))
            bar.update()
    seconds = time.perf_counter() - start
    say(
        f"Wrote {total - earlier:,} of {total:,} results in {seconds:,.1f} s: {prompt_tokens:,} prompt tokens and "
        f"{new_tokens:,} new tokens, at {new_tokens / seconds:,.1f} new tokens a second."
    )


def _progress(items: Iterable[Any] | None = None, **options: Any) -> Any:
    interval = 0.1 if sys.stderr.isatty() else 10  # seconds; a log should stay short
    return tqdm(items, unit="prompt", mininterval=interval, **options)
