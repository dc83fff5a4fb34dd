"""Reads transformers' logits processors and stopping criteria into what the loop takes."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import generation as g

from ds_ops.loading.reader import Unserved
from ds_ops.options import Choice
from ds_ops.runtime.sampling import Sampling

# In the order in which they must come, with the attribute that is also the field of `Choice`.
_SCORE_STEPS = {
    g.RepetitionPenaltyLogitsProcessor: "penalty",
    g.TemperatureLogitsWarper: "temperature",
    g.TopKLogitsWarper: "top_k",
    g.TopPLogitsWarper: "top_p",
    g.MinPLogitsWarper: "min_p",
}
TRUNCATIONS = (g.TopKLogitsWarper, g.TopPLogitsWarper, g.MinPLogitsWarper)
_PLAIN = {"filter_value": -math.inf, "min_tokens_to_keep": 1}


def read_sampling(processors: Any, criteria: Any, config: Any, ids: Tensor, prompt_length: int) -> Sampling:
    """Raises `Unserved` for what the loop lacks. A prompt may be longer than its ids, which the limits count."""
    ends, lengths, ids_length = [], [], ids.shape[1]
    for criterion in criteria:
        if type(criterion) is g.EosTokenCriteria:
            ends += criterion.eos_token_id.reshape(-1).tolist()
        elif type(criterion) is g.MaxLengthCriteria:
            lengths.append(criterion.max_length)
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)  # transformers' own test
    # Without a pad token, transformers pads with the first end token.
    pad = config.eos_token_id if config.pad_token_id is None else config.pad_token_id
    if not lengths or (pads and pad is None):
        raise Unserved("there is no maximum length, or no pad token")

    fields: dict[str, Any] = {
        "samples": bool(config.do_sample),
        "pad_token": int(torch.as_tensor(pad).flatten()[0]) if pads else 0,
    }
    later_steps, least = list(_SCORE_STEPS), 0
    for processor in processors:
        kind = type(processor)
        if kind in (g.MinLengthLogitsProcessor, g.MinNewTokensLengthLogitsProcessor):
            served = set(processor.eos_token_id.reshape(-1).tolist()) == set(ends) and not _truncates(fields)
            least = max(least, _least_ids(processor))
        elif served := kind in later_steps and _is_plain(processor):
            fields[_SCORE_STEPS[kind]] = getattr(processor, _SCORE_STEPS[kind])
            later_steps = later_steps[later_steps.index(kind) + 1 :]
            if (ignored := getattr(processor, "prompt_ignore_length", None)) is not None:
                ignored = torch.as_tensor(ignored, device=ids.device).view(-1, 1)
                served = bool((ignored <= ids_length).all())
                ids = ids.masked_fill(torch.arange(ids_length, device=ids.device) < ignored, -1)
        if not served:
            raise Unserved(f"{kind.__name__} is among the logits processors")
    choice = Choice(**fields, least_length=least - ids_length + prompt_length)
    if not choice.samples and choice.top_p < 1:
        raise Unserved("top-p settles the ties of a greedy search")
    # transformers takes any number as a limit: 1e3, infinity, or one of NumPy or torch.
    most = math.ceil(min(float(min(lengths) - ids_length), sys.maxsize // 2))
    return Sampling(choice, max(most, 1), frozenset(ends), ids, pads)


def _least_ids(processor: Any) -> int:
    if type(processor) is g.MinLengthLogitsProcessor:
        return processor.min_length
    return processor.prompt_length_to_skip + processor.min_new_tokens


def _truncates(fields: dict[str, Any]) -> bool:
    return any(_SCORE_STEPS[kind] in fields for kind in TRUNCATIONS)


def _is_plain(processor: Any) -> bool:
    settings = ((getattr(processor, name, plain), plain) for name, plain in _PLAIN.items())
    return all(type(value) is type(plain) and value == plain for value, plain in settings)
