"""The fused tier: the `forward` of an injected model."""

import inspect
import logging
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ds_ops.cache.workspace import KeysAndValues
from ds_ops.generation import graphs, step
from ds_ops.inject.call import Call, Unserved, read_call
from ds_ops.models import passes
from ds_ops.models.compat import CACHE_NAME
from ds_ops.models.decoder import Decoder
from ds_ops.models.family import Family, part
from ds_ops.models.inspection import OWN_ATTENTION, unfit_state, unknown_part
from ds_ops.models.kv_cache import KVCache
from ds_ops.models.rotary import restore_frequencies
from ds_ops.models.shards import shard_of
from ds_ops.models.snapshot import Snapshot

_logger = logging.getLogger("ds_ops")
_lock = threading.Lock()  # reading a model may move its weights


class FusedForward:
    """Stands in for the `forward` of a model without its head, and leaves the modules in place.

    A call runs on the decoder, or else on the original forward, which is counted in `unserved` with its reason.
    """

    def __init__(self, model: Any, family: Family, stock: dict[str, type], first_capacity: int) -> None:
        self.model = model
        self.family = family
        self.unserved: Counter[str] = Counter()
        self.was_traced = False
        self._warned: set[str] = set()
        self._stock = stock
        self.first_capacity = first_capacity
        self._positional = list(inspect.signature(type(model).forward).parameters)[1:]
        self._reading: tuple[Snapshot, Decoder | str, graphs.Shelf] | None = None

    def attach(self) -> None:
        self.model.forward = self
        self.model._apply = self._apply
        if isinstance(obstacle := self.decoder(), str):
            self._warn_once(obstacle)

    def decoder(self) -> Decoder | str:
        """The decoder for the model as it is now, or why there is none."""
        return self.reading()[0]

    def reading(self) -> tuple[Decoder | str, graphs.Shelf]:
        """`decoder()`, and the graphs that were captured of it."""
        reading = self._reading
        if reading is None or not reading[0].is_current():
            with _lock:
                decoder = self._read()
                reading = self._reading = Snapshot(self.model), decoder, graphs.Shelf()
        return reading[1:]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            self.was_traced = True
            return type(self.model).forward(self.model, *args, **kwargs)
        try:
            decoder, shelf = self.reading()
            if isinstance(decoder, str):
                raise Unserved(decoder)
            arguments = dict(zip(self._positional, args, strict=False), **kwargs)
            if len(arguments) != len(args) + len(kwargs):
                raise TypeError("forward got too many positional arguments, or one of them by name as well")
            call = read_call(self.model, decoder, arguments)
        except Unserved as unserved:
            self._check_original_runs(str(unserved))
            self._count(str(unserved))
        else:
            output = self.family.output(last_hidden_state=self._run(decoder, call, shelf), **{CACHE_NAME: call.cache})
            return output.to_tuple() if kwargs.get("return_dict", self.model.config.return_dict) is False else output
        return type(self.model).forward(self.model, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """transformers reads from the signature which arguments a model takes."""
        return inspect.signature(type(self.model).forward.__get__(self.model))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reading": None}  # a copy of the model has other weights

    def _run(self, decoder: Decoder, call: Call, shelf: graphs.Shelf, encoded: Sequence[KeysAndValues] = ()) -> Tensor:
        if call.cache is None:
            return passes.run_uncached(decoder, call.inputs)
        cache, (batch, tokens) = KVCache.adopt(call.cache), call.inputs.tokens.shape[:2]
        workspace = cache.reserve(decoder, batch, call.past + tokens, self.first_capacity)
        hidden = step.decode(decoder, call.inputs, workspace, call.past, shelf, encoded)
        cache.commit(workspace, call.past + tokens)
        return hidden

    def _read(self) -> Decoder | str:
        model, family = self.model, self.family
        # Before anything else, so that the original forward has exact frequencies too.
        if family.rotary and type(rotary := part(model, family.rotary)) is self._stock[family.rotary]:
            restore_frequencies(rotary)
        return unknown_part(model, family, self._stock) or unfit_state(model) or Decoder(model, family)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Lets go of the weights before `to` and its kin move them, so that their old memory is freed at once."""
        self._reading = None
        return type(self.model)._apply(self.model, *args, **kwargs)

    def _check_original_runs(self, reason: str) -> None:
        family = self.family
        if not family.runs_split and shard_of(part(part(self.model, family.layers)[0], family.attention_output)):
            raise ValueError(
                f"this call needs the original forward, because {reason}, and that of {family.name} does not run on "
                "several ranks: change the call, or use one rank"
            ) from None

    def _count(self, reason: str) -> None:
        self._warn_once(reason)
        self.unserved[reason] += 1

    def _warn_once(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            has_our_attention = self.model.config._attn_implementation.startswith(OWN_ATTENTION)
            where = "the attention tier" if has_our_attention else "the model's original forward"
            _logger.warning("ds_ops leaves calls to %s, which is slower, because %s", where, reason)
