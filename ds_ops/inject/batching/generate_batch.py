"""The `generate_batch` of a model on the fused tier: a Batcher runs it where it can, else transformers' manager."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from heapq import nlargest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ds_ops.batching import sizing
from ds_ops.batching.sampling import Sampling
from ds_ops.batching.scheduler import Limits
from ds_ops.cache import memory
from ds_ops.cache.pages import PAGE_SIZE, pages_for
from ds_ops.inject.attention.continuous_batching import layer_tally
from ds_ops.inject.batching.batcher import Batcher, read_model
from ds_ops.inject.batching.call_settings import BatchSettings, ignored_settings, read_batch_settings
from ds_ops.inject.batching.outputs import TimedRequest, wait_for
from ds_ops.inject.fused.call import MANAGERS_CACHE
from ds_ops.inject.fused.forward import FusedForward
from ds_ops.inject.fused.generate import FusedGenerate
from ds_ops.inject.fused.own_loop import LastCall
from ds_ops.inject.tally import Tally
from ds_ops.inject.wrapping import StandIn
from ds_ops.loading.family import part
from ds_ops.loading.patches import is_stock
from ds_ops.loading.reader import Unserved
from ds_ops.models.compat import BATCH_RETURNS_CHILDREN
from ds_ops.models.decoder import Decoder

_logger = logging.getLogger("ds_ops")

_DEFAULTS: Any = Batcher.__init__.__kwdefaults__
_USUAL_OUTPUT = 4096  # the room for a request with no limit. One that outgrows it makes others wait.


class _Size(NamedTuple):
    context: int  # the longest sequence that the model takes
    max_running: int
    cache_tokens: int


class FusedGenerateBatch(StandIn):
    """Makes a Batcher for each call, so that no memory is held between calls."""

    method = "generate_batch"

    def __init__(self, model: Any, forward: FusedForward) -> None:
        super().__init__(model)
        self._forward = forward
        self._ignored = Tally("generate_batch ignores a setting")

    def attach(self) -> None:
        """A `generate_batch` that the user has set stays."""
        vars(self.model).setdefault("generate_batch", self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.by_name(args, kwargs)
        if arguments is None or not arguments.get("inputs") or not is_stock(type(self.model).generate_batch):
            return self.original(*args, **kwargs)
        self.model.eval()  # as transformers' manager does
        for name in ignored_settings(self.model, arguments):
            cure = "pass a generation_config, or use generate" if name in arguments else "use generate or a Batcher"
            self._ignored.warn(f"transformers' own drops {name}: {cure}")
        try:
            with self._forward.served_by_all_ranks():
                decoder, head = read_model(self.model, self._forward)
                settings = read_batch_settings(self.model, arguments, head.vocabulary)
                size = self._size(decoder, head.vocabulary, settings, [len(prompt) for prompt in arguments["inputs"]])
        except Unserved as unserved:
            self._count(str(unserved))
        else:
            self._note("ds_ops, on a Batcher")
            return self._on_batcher(arguments, settings, size)
        return self.original(*args, **kwargs)

    def _size(self, decoder: Decoder, vocabulary: int, settings: BatchSettings, prompts: list[int]) -> _Size:
        """The pool holds what can run at once, and no more than the Batcher's default or the call's config allows."""
        batching, most_new = settings.batching, settings.sampling.max_new_tokens
        context, _ = sizing.context_of(decoder, part(self.model.config, self._forward.family.restart_length))
        limits = Limits(_DEFAULTS["max_running"], _DEFAULTS["step_tokens"], sizing.costly_length(decoder))
        groups = len(decoder.keeps.groups().windows)
        room = sizing.pool_size(decoder, vocabulary, limits, context).pages // groups * PAGE_SIZE
        longest = max(prompts) + (most_new or 1)
        if longest > context:
            raise Unserved(f"a prompt with max_new_tokens may pass the model's context of {context} tokens")
        if longest > room:
            raise Unserved("a prompt with max_new_tokens may outgrow the free memory")

        running = min(len(prompts) * settings.sequences, batching.max_requests_per_batch or limits.max_running)
        lengths = [min(prompt + (most_new or _USUAL_OUTPUT), context) for prompt in prompts] * settings.sequences
        # The scheduler admits a request only if a page is left for each one that runs.
        tokens = sum(pages_for(length) + 1 for length in nlargest(running, lengths)) * PAGE_SIZE
        if most_new is None:
            tokens = max(tokens, context)
        if batching.num_blocks is not None:
            tokens = min(tokens, batching.num_blocks * (getattr(batching, "page_size", None) or batching.block_size))
        if batching.max_memory_percent is not None:
            allowed = int(memory.free_bytes(decoder.device) * batching.max_memory_percent)
            tokens = min(tokens, allowed // (groups * sizing.page_bytes(decoder)) * PAGE_SIZE)
        return _Size(context, running, min(max(tokens, longest), room))

    def _on_batcher(self, arguments: dict[str, Any], settings: BatchSettings, size: _Size) -> dict[str, Any]:
        """The first rank runs the requests. The others follow it as they close their Batcher, and get its outputs."""
        group, requests = self._forward.group, {}
        batcher = Batcher(
            self.model,
            cache_tokens=size.cache_tokens,
            prefix_cache=settings.batching.allow_block_sharing,
            max_running=size.max_running,
        )
        with batcher:
            if group is None or dist.get_rank(group) == 0:
                longest, is_timed = min(size.context, batcher.cache_tokens), bool(arguments.get("record_timestamps"))
                for key, prompt, sampling in _requests(arguments["inputs"], settings, longest):
                    requests[key] = TimedRequest(batcher, prompt, sampling, is_timed)
                wait_for(list(requests.values()), bool(arguments.get("progress_bar")))
        shared = [{key: request.generation_output(key) for key, request in requests.items()}]
        if group is not None:
            dist.broadcast_object_list(shared, group=group, group_src=0, device=self.model.device)
        if failed := {key: output.error for key, output in shared[0].items() if output.error is not None}:
            _logger.error("generate_batch failed for %s, first because %s", list(failed), next(iter(failed.values())))
        return shared[0]

    def _count(self, reason: str) -> None:
        self._note(f"transformers, because {reason}")
        self._forward.tally.count(reason)
        self._forward.tally.skip_warning(MANAGERS_CACHE)  # which only follows from this reason
        if self._forward.obstacle() and (tally := layer_tally(self.model)):  # `report` then shows the layers' counts
            tally.count(reason)

    def _note(self, loop: str) -> None:
        if isinstance(generate := vars(self.model).get("generate"), FusedGenerate):
            generate.last_call = LastCall(loop)


def _requests(prompts: Any, settings: BatchSettings, longest: int) -> Iterator[tuple[str, Any, Sampling]]:
    """Each one's key, prompt and settings, in the order of transformers' result."""
    sampling, seed = settings.sampling, settings.batching.seed
    children = range(settings.sequences - 1 if BATCH_RETURNS_CHILDREN else 0)
    suffixes = [*(f"__child#{child}" for child in children), ""]
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    seeds = iter(torch.randint(2**52, (len(prompts) * len(suffixes),), generator=generator, device="cpu").tolist())
    for number, prompt in enumerate(prompts):
        most = sampling.max_new_tokens or max(longest - len(prompt), 1)
        for suffix in suffixes:
            yield f"req_{number}{suffix}", prompt, replace(sampling, max_new_tokens=most, seed=next(seeds))
