"""How long a sequence may be, and how many pages the pool gets."""

import math
from bisect import bisect_left

from ds_ops.batching.scheduler import IDLE_FACTOR, Limits
from ds_ops.batching.state_tables import LEAST_SLOTS
from ds_ops.cache import memory
from ds_ops.cache.pages import PAGE_SIZE, pages_for
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter
from ds_ops.runtime.paged import drafting
from ds_ops.runtime.paged.passes import ROUND_TOKENS
from ds_ops.runtime.paged.runner import PoolSize
from ds_ops.runtime.paged.scores import SCORED_ROWS

_UNSTATED_CONTEXT = 2**17  # of a model that names none, as BLOOM
_GPU_SHARE, _CPU_SHARE = 0.9, 0.25  # of the free memory
_USUAL_CPU_BYTES = 2**31
_MOST_TOKENS = 2**24  # more would only lengthen the host's lists
_SLOTS_OF_A_SEQUENCE, _SPARE_SLOTS = 3, 16  # its own state, and those that are kept of its prompt and of its output


def context_of(decoder: Decoder, restart_length: int | None) -> tuple[int, int | None]:
    """The longest sequence, and the length past which one takes another rope.

    Stored keys cannot follow a rope that changes. So only a family that restarts there may pass that length.
    """
    positions = decoder.embedding.position_range
    context = positions.stop if positions else decoder.keeps.context or _UNSTATED_CONTEXT

    def steady_up_to(shortest: int) -> int:
        def changes(length: int) -> bool:
            return not all(rope.is_steady(shortest, length) for rope in decoder.ropes.values())

        return shortest - 1 + bisect_left(range(shortest, context + 1), True, key=changes)

    steady = steady_up_to(1)
    return (steady_up_to(steady + 1), steady) if steady == restart_length and steady < context else (steady, None)


def costly_length(decoder: Decoder) -> int:
    """The keys at which a token's attention takes as many operations as its projections."""
    weights = sum(layer.mixer_branch.token_weights + layer.mlp.token_weights for layer in decoder.layers)
    recurrent = decoder.keeps.states.layers if decoder.keeps.states else ()
    widths = (
        layer.mixer_branch.output.inputs for number, layer in enumerate(decoder.layers) if number not in recurrent
    )
    return max(weights // (2 * sum(widths)), 1)


def page_bytes(decoder: Decoder, drafter: Drafter | None = None) -> int:
    drafters = 0 if drafter is None else drafting.token_bytes(drafter)
    return (decoder.keeps.groups().size * max(decoder.keeps.token_bytes()) + drafters) * PAGE_SIZE


def slot_bytes(decoder: Decoder) -> int:
    """Of one sequence's recurrent states."""
    return decoder.keeps.states.slot_bytes(decoder.dtype) if decoder.keeps.states else 0


def pool_size(
    decoder: Decoder,
    vocabulary: int,
    limits: Limits,
    context: int,
    drafter: Drafter | None = None,
    has_rounds: bool = False,
    cache_tokens: int | None = None,
    cache_states: int | None = None,
) -> PoolSize:
    """By default most of a GPU's free memory, a little of a CPU's, and no more than the running sequences could fill.

    Recurrent states get up to half of that.
    """
    free, groups = memory.free_bytes(decoder.device), len(decoder.keeps.groups().windows)
    one_sequence, page = pages_for(context) * groups, page_bytes(decoder, drafter)
    pages = None if cache_tokens is None else pages_for(cache_tokens) * groups
    if decoder.device.type == "cuda":
        rows = max(limits.max_running, ROUND_TOKENS if has_rounds else 0)
        working = _working_bytes(decoder, vocabulary, limits, rows) + _drafting_bytes(drafter, vocabulary, limits)
        if has_rounds and (states := decoder.keeps.states):
            working += 2 * ROUND_TOKENS * len(states.layers) * decoder.net_width * decoder.dtype.itemsize
        room = max(free * _GPU_SHARE - working, free * _CPU_SHARE)
    else:
        room = min(free * _CPU_SHARE, max(_USUAL_CPU_BYTES, one_sequence * page))
    slots, slot = 0, slot_bytes(decoder)
    if slot:
        share = min(room / 2, room - (pages or 0) * page)
        useful = min(_SLOTS_OF_A_SEQUENCE * limits.max_running + _SPARE_SLOTS, math.inf if pages is None else 2 * pages)
        slots = cache_states or max(int(min(share // slot, useful)), LEAST_SLOTS)
    most = min(limits.max_running * one_sequence, pages_for(_MOST_TOKENS) * groups)
    return PoolSize(pages or max(min(int(room - slots * slot) // page, most), groups), slots)


def _working_bytes(decoder: Decoder, vocabulary: int, limits: Limits, rows: int) -> int:
    """Roughly the most that a step needs beside the pool: a pass's temporaries, eager and captured, and the scores."""
    widest = max(layer.mlp.inner_width + layer.mixer_branch.input.outputs for layer in decoder.layers)
    token = 3 * widest * decoder.dtype.itemsize
    scores = vocabulary * (16 * rows + 8 * SCORED_ROWS)
    return token * limits.step_tokens * (IDLE_FACTOR + 2) + 2 * _expanded_bytes(decoder) + scores


def _drafting_bytes(drafter: Drafter | None, vocabulary: int, limits: Limits) -> int:
    """What a drafter holds throughout: the scores in its graphs, and the states that it taps from a pass."""
    if drafter is None:
        return 0
    tapped = drafter.eagle.merger.inputs * drafter.decoder.dtype.itemsize if drafter.eagle else 0
    return 8 * vocabulary * min(limits.max_running, ROUND_TOKENS // 2) + tapped * limits.step_tokens * IDLE_FACTOR


def _expanded_bytes(decoder: Decoder) -> int:
    """Of the largest quantised projection, which a pass of many tokens writes out in full."""
    inputs = (each.projection for layer in decoder.layers for each in (layer.mixer_branch.input, *layer.mlp.linears))
    counts = (sum(math.prod(weight.shape) for weight in each.weights) for each in inputs if each.is_quantized)
    return max(counts, default=0) * decoder.dtype.itemsize
