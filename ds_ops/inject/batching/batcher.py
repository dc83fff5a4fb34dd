"""`ds_ops.Batcher`: continuous batching on an engine of the fused tier."""

import logging
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from numbers import Integral
from typing import Any, Self

from tqdm import tqdm

from ds_ops.batching import sizing
from ds_ops.batching.intake import Intake
from ds_ops.batching.job import Job
from ds_ops.batching.loop import Loop
from ds_ops.batching.page_tables import PageTables
from ds_ops.batching.request import Request, Result
from ds_ops.batching.sampling import Sampling
from ds_ops.batching.scheduler import IDLE_FACTOR, Limits, Scheduler
from ds_ops.batching.settings import lacking_settings
from ds_ops.batching.speculation.entries import DrafterEntries
from ds_ops.batching.speculation.rounds import Rounds
from ds_ops.batching.speculation.settings import DraftCounts, read_drafting
from ds_ops.batching.state_tables import LEAST_SLOTS, StateTables
from ds_ops.batching.text.stream import check_tokenizer
from ds_ops.batching.worker import Worker
from ds_ops.cache.pages import PAGE_SIZE
from ds_ops.inject.batching.adapters import AdapterChoice
from ds_ops.inject.batching.text_intake import TextIntake
from ds_ops.inject.drafters import DrafterReader
from ds_ops.inject.fused.forward import FusedForward
from ds_ops.inject.fused.generate import check_model
from ds_ops.inject.tiers import fused_forward, transformers_models, why_no_fused_forward
from ds_ops.loading.families.vision_language import InnerFamily
from ds_ops.loading.family import part
from ds_ops.loading.kernels import prepare_batching_kernels
from ds_ops.loading.reader import Unserved
from ds_ops.loading.weights import read_head
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter
from ds_ops.models.linear import Head
from ds_ops.runtime.capturing import least_on_any_rank
from ds_ops.runtime.paged.drafting import page_group
from ds_ops.runtime.paged.passes import PassLimits
from ds_ops.runtime.paged.runner import PoolSize

_logger = logging.getLogger("ds_ops")


class Batcher:
    """Runs many requests together. They join and leave between steps, and share a pool of KV memory."""

    def __init__(
        self,
        engine: Any,
        tokenizer: Any = None,
        *,
        cache_tokens: int | None = None,
        prefix_cache: bool = True,
        max_running: int = 1024,
        step_tokens: int = 2048,
        drafter: Any = None,
        num_assistant_tokens: int | None = None,
        prompt_lookup_num_tokens: int | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
        cache_states: int | None = None,
    ) -> None:
        """The pool holds `cache_tokens` in every layer. A step has up to `step_tokens` while any request streams.

        A `drafter` drafts `num_assistant_tokens` in a round, or else as many as pay. Prompt lookup drafts as many as
        pay, up to `prompt_lookup_num_tokens`. `adapters` names folders of PEFT's LoRA adapters, for requests to pick.
        A model with delta nets also has room for `cache_states` recurrent states, of which each request needs one.
        """
        cache_tokens = None if cache_tokens is None else _count("cache_tokens", cache_tokens)
        max_running, step_tokens = _count("max_running", max_running), _count("step_tokens", step_tokens)
        cache_states = None if cache_states is None else _count("cache_states", cache_states, LEAST_SLOTS)
        drafting = read_drafting(drafter is not None, num_assistant_tokens, prompt_lookup_num_tokens)
        if drafting and step_tokens < (least := 2 if drafting.is_paced else drafting.most + 1):
            raise ValueError(f"step_tokens is {step_tokens}, and a round of one request needs {least}: raise it")
        if tokenizer is not None:
            check_tokenizer(tokenizer)
        if not isinstance(adapters, Mapping | None):
            raise ValueError(f"adapters is a {type(adapters).__name__}: give a dict of names and folders")
        model, forward = _fused_model(engine)
        with _refused_on_all_ranks(forward, partial(_not_fused, model)):
            decoder, head = read_model(model, forward)
        if cache_states is not None and decoder.keeps.states is None:
            raise ValueError(f"cache_states is set, and {decoder.name} has no recurrent states: leave it out")
        read_drafter = partial(_read_drafter, DrafterReader(), drafter, model)
        with _refused_on_all_ranks(forward, _unfit_drafter):
            own_drafter = read_drafter(decoder)
        with _refused_on_all_ranks(forward):
            choice = AdapterChoice(adapters or {}, model, forward.family, decoder)
        if lacking := lacking_settings(model.generation_config):
            _logger.warning("a Batcher does not apply these of the generation config: %s", ", ".join(lacking))

        context, restart_length = sizing.context_of(decoder, part(model.config, forward.family.restart_length))
        limits = Limits(max_running, step_tokens, sizing.costly_length(decoder), restart_length)
        windows = decoder.keeps.groups().windows
        pages, slots = sizing.pool_size(
            decoder, head.vocabulary, limits, context, own_drafter, bool(drafting), cache_tokens, cache_states
        )
        if cache_states is None and slots == LEAST_SLOTS < min(max_running, pages):
            _logger.warning("a Batcher has memory for %d recurrent states only: lower cache_tokens", slots)
        if forward.group is not None:
            [pages] = least_on_any_rank(forward.group, decoder.device, pages)
        drafts = drafting.most if drafting else 0
        prepare_batching_kernels(decoder, drafts, bool(choice.names.numbers))
        if own_drafter is not None:
            prepare_batching_kernels(own_drafter.decoder, drafts if own_drafter.eagle else 1)
        pass_limits = PassLimits(max_running, step_tokens * IDLE_FACTOR, step_tokens, context, restart_length, drafts)
        try:
            read = partial(read_model, model, forward)
            worker = Worker(
                model, read, read_drafter, choice.decoder, PoolSize(pages, slots), pass_limits, forward.group
            )
        except (RuntimeError, MemoryError) as error:
            needed = pages * sizing.page_bytes(decoder, own_drafter) + slots * sizing.slot_bytes(decoder)
            sizes = "cache_tokens or cache_states" if slots else "cache_tokens"
            error.add_note(f"The Batcher's pool takes {needed:,} bytes. If memory is short, lower {sizes}.")
            raise
        tables = StateTables(pages, slots, windows, prefix_cache) if slots else PageTables(pages, windows, prefix_cache)
        self._cache_tokens = pages // len(windows) * PAGE_SIZE
        intake = TextIntake if isinstance(forward.family, InnerFamily) else Intake
        self._intake = intake(model, tokenizer, head.vocabulary, context, tables, choice.names)
        self._worker, self._has_ranks = worker, forward.group is not None
        scheduler, grammars, entries = Scheduler[Job](tables, limits), self._intake.grammars, None
        if own_drafter is not None:
            is_eagle = own_drafter.eagle is not None
            entries = DrafterEntries(tables, page_group(own_drafter, decoder), is_eagle, pass_limits.tokens)
        self._rounds = drafting and Rounds(drafting, entries, scheduler, worker, grammars)
        self._loop = Loop(scheduler, worker, grammars, self._rounds) if worker.is_first else None
        self._close = weakref.finalize(self, self._loop.close if self._loop else partial(_follow_to_end, worker))

    @property
    def cache_tokens(self) -> int:
        """The size of the pool."""
        return self._cache_tokens

    @property
    def draft_counts(self) -> DraftCounts:
        """The `rounds` of all requests so far, and their `drafted` and `accepted` tokens. The first rank counts."""
        return DraftCounts() if self._rounds is None else self._rounds.counts

    def submit(self, prompt: Any, sampling: Sampling | None = None) -> Request:
        """Starts a request, from text, a list of ids or a list of chat messages. Any thread may call it."""
        if self._loop is None:
            raise RuntimeError("only the first rank takes requests: submit there, or call generate on all ranks")
        job = self._intake.job(prompt, self._intake.settings(sampling))
        self._loop.add([job])
        return Request(job.output, partial(self._cancel, job))

    def generate(self, prompts: Iterable[Any], sampling: Sampling | Sequence[Sampling] | None = None) -> list[Result]:
        """The prompts' results, in their order. `sampling` is one for all, or one for each."""
        jobs = self._intake.jobs(prompts, sampling)
        if self._loop is None:
            return self._first_ranks_results(jobs)
        outcome: list[Result] | str = "it was interrupted"
        digest = _digest(jobs) if self._has_ranks else None
        self._loop.add(jobs)
        try:
            outcome = self._results(jobs)
            return outcome
        except Exception as error:
            outcome = str(error)
            raise
        finally:
            for job in jobs:
                self._loop.cancel(job)
            if self._has_ranks:
                self._loop.between_steps(partial(self._worker.share, (digest, outcome)))

    def close(self) -> None:
        """Cancels the open requests, and frees the pool."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _cancel(self, job: Job) -> None:
        """A request holds this method, and so keeps its batcher alive."""
        assert self._loop is not None
        self._loop.cancel(job)

    def _results(self, jobs: list[Job]) -> list[Result]:
        numbers = {job.output.future: number for number, job in enumerate(jobs)}
        for future in tqdm(as_completed(numbers), total=len(jobs), unit="prompt", leave=False, disable=None):
            if error := future.exception():
                raise RuntimeError(f"prompts[{numbers[future]}] failed: {error}") from error
        return [future.result() for future in numbers]

    def _first_ranks_results(self, jobs: list[Job]) -> list[Result]:
        if (shared := self._worker.follow()) is None:
            raise RuntimeError("the first rank's Batcher has ended: call generate on all ranks, before it is closed")
        digest, outcome = shared
        if digest != _digest(jobs):
            raise ValueError("the first rank was given other prompts: pass the same ones on all ranks")
        if isinstance(outcome, str):
            raise RuntimeError(f"generate failed on the first rank: {outcome}")
        return outcome


def _count(name: str, count: Any, least: int = 1) -> int:
    if not isinstance(count, Integral) or isinstance(count, bool) or not least <= int(count) < 2**31:
        raise ValueError(f"{name} is {count!r}: give a whole number from {least} to 2^31 - 1")
    return int(count)


@contextmanager
def _refused_on_all_ranks(forward: FusedForward, message: Callable[[str], str] = str) -> Iterator[None]:
    """`Unserved` on any rank becomes a ValueError on each, with the `message` for its reason."""
    try:
        with forward.served_by_all_ranks():
            yield
    except Unserved as unserved:
        raise ValueError(message(str(unserved))) from None


def _fused_model(engine: Any) -> tuple[Any, FusedForward]:
    models = transformers_models(engine)
    if len(models) != 1 or not hasattr(models[0], "generate"):
        raise ValueError(f"a Batcher needs the engine of one causal language model, not a {type(engine).__name__}")
    [model] = models
    configs = (getattr(each, "active_peft_config", None) for each in (engine, getattr(engine, "module", None)))
    if any(getattr(config, "is_prompt_learning", False) for config in configs):  # only the wrapper knows of it
        raise ValueError(_not_fused(model, "PEFT has given it a learned prompt"))
    if (forward := fused_forward(model)) is not None:
        return model, forward
    if reason := why_no_fused_forward(model):
        raise ValueError(_not_fused(model, reason))
    raise ValueError(
        f"this {type(model).__name__} does not run on ds_ops: call ds_ops.install(), "
        "then deepspeed.init_inference(model, replace_with_kernel_inject=True)"
    )


def _not_fused(model: Any, reason: str) -> str:
    return f"a Batcher cannot run this {type(model).__name__}, because {reason}: change that, or use generate"


def _unfit_drafter(reason: str) -> str:
    return f"a Batcher cannot run this drafter, because {reason}: give another, or none"


def read_model(model: Any, forward: FusedForward) -> tuple[Decoder, Head]:
    decoder = forward.runner().decoder
    check_model(model, forward, decoder)
    return decoder, read_head(model, forward.family)


def _read_drafter(reader: DrafterReader, given: Any, model: Any, target: Decoder) -> Drafter | None:
    if given is None:
        return None
    drafter = reader.read(given, model, target)
    if target.keeps.groups().windows[page_group(drafter, target)] == 1:
        raise Unserved("the target's sliding window of one token leaves it no text to read")
    if len({layer[:2] for layer in drafter.decoder.keeps.layers}) > 1:
        raise Unserved("its layers differ in their heads")
    return drafter


def _digest(jobs: list[Job]) -> list[bytes]:
    return [sha256(job.tokens.tobytes()).digest() for job in jobs]


def _follow_to_end(worker: Worker) -> None:
    try:
        while worker.follow() is not None:
            pass
    finally:
        worker.close()
