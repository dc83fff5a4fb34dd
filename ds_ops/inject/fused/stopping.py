"""The stopping criteria that the choice of a token does not cover: stop strings, `max_time` and the caller's own."""

from typing import Any

import torch
from torch import Tensor
from transformers import generation as g

from ds_ops.inject.generate_arguments import stated, without
from ds_ops.runtime.capturing import least_on_any_rank

_IN_THE_CHOICE = (g.EosTokenCriteria, g.MaxLengthCriteria)
_ON_THE_HOST = (g.StopStringCriteria, g.MaxTimeCriteria)


def with_stop_strings_as_criterion(arguments: dict[str, Any], model: Any) -> dict[str, Any]:
    """transformers drops the tokenizer of a call with a custom loop, and then cannot make this criterion itself."""
    strings, tokenizer = stated("stop_strings", arguments, model), arguments.get("tokenizer")
    if strings is None or tokenizer is None:  # transformers asks for a missing tokenizer
        return arguments
    criteria = g.StoppingCriteriaList(arguments.get("stopping_criteria") or ())
    if not any(type(criterion) is g.StopStringCriteria for criterion in criteria):  # the caller's takes precedence
        criteria.insert(0, g.StopStringCriteria(tokenizer, strings))
    return without("stop_strings", arguments | {"stopping_criteria": criteria}, model)


def extra_criteria(criteria: Any) -> list[Any]:
    return [criterion for criterion in criteria if type(criterion) not in _IN_THE_CHOICE]


def ranks_may_disagree(criteria: list[Any], group: Any, device: torch.device) -> bool:
    """Whether any rank has a criterion that may depend on more than the tokens. Every rank must ask."""
    if group is None:
        return False
    only_stop_strings = all(type(criterion) is g.StopStringCriteria for criterion in criteria)
    return not all(least_on_any_rank(group, device, only_stop_strings))


class Stopping:
    """Calls the criteria after each step. Those of transformers run on the host, and so never wait for the device."""

    def __init__(self, criteria: list[Any], prompt_ids: Tensor, group: Any) -> None:
        """With a `group`, a row stops on all of its ranks as soon as it stops on one."""
        self._on_host = g.StoppingCriteriaList(each for each in criteria if type(each) in _ON_THE_HOST)
        self._on_device = g.StoppingCriteriaList(each for each in criteria if type(each) not in _ON_THE_HOST)
        self._group, self._device = group, prompt_ids.device
        self._lookback = max((getattr(each, "maximum_token_len", 1) for each in self._on_host), default=1)
        self._last_ids = prompt_ids[:, -self._lookback :].cpu()

    @property
    def needs_device_ids(self) -> bool:
        return bool(self._on_device)

    def stopped_rows(self, tokens: list[int], ids: Tensor, scores: Any) -> set[int]:
        """`tokens` are the newest ones. `ids` must end with them if `needs_device_ids`."""
        verdicts = []
        if self._on_host:
            newest = torch.tensor(tokens, device="cpu")[:, None]
            self._last_ids = torch.cat([self._last_ids, newest], 1)[:, -self._lookback :]
            verdicts.append(self._on_host(self._last_ids, None).tolist())
        if self._on_device:
            verdicts.append(self._on_device(ids, scores).tolist())
        rows = range(len(tokens))
        goes_on: list[int] = [not any(verdict[row] for verdict in verdicts) for row in rows]
        if self._group is not None:
            goes_on = least_on_any_rank(self._group, self._device, *goes_on)
        return {row for row in rows if not goes_on[row]}
