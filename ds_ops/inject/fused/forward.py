"""The fused tier: the `forward` of an injected model."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from ds_ops.cache.workspace import KeysAndValues
from ds_ops.inject import empty
from ds_ops.inject.fused.call import Call, Unserved, read_call
from ds_ops.inject.tally import Tally
from ds_ops.inject.wrapping import StandIn
from ds_ops.loading.family import Family, part
from ds_ops.loading.inspection import unfit_state, unknown_part
from ds_ops.loading.snapshot import Snapshot
from ds_ops.models import passes
from ds_ops.models.compat import CACHE_NAME
from ds_ops.models.decoder import Decoder
from ds_ops.models.kv_cache import KVCache
from ds_ops.models.rotary import restore_frequencies
from ds_ops.models.shards import shard_of
from ds_ops.runtime import graphs, step

_lock = threading.Lock()  # reading a model may move its weights


class DecoderForward(StandIn):
    """Keeps a decoder for a model without its head, which follows each change of the model. The modules stay."""

    method = "forward"

    def __init__(self, model: Any, family: Family, stock: dict[str, type], first_capacity: int) -> None:
        super().__init__(model)
        self.family = family
        self.first_capacity = first_capacity
        self._stock = stock
        self._reading: tuple[Snapshot, Decoder | str, graphs.Shelf] | None = None

    def attach(self) -> Decoder | str:
        self.model.forward = self
        self.model._apply = self._apply
        return self.decoder()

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

    def release(self) -> None:
        self._reading = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reading": None}  # a copy of the model has other weights

    def _serve(
        self, decoder: Decoder, shelf: graphs.Shelf, call: Call, cache: Any, encoded: Sequence[KeysAndValues] = ()
    ) -> Any:
        """The model's output. `cache` is the one in it: the call's own, or one that holds that."""
        tokens = call.inputs.tokens
        is_prompt = tokens.shape[1] > 1 or not call.past  # in a step, the check's wait would leave the GPU idle
        if is_prompt and tokens.dim() == 2 and not (tokens.is_cuda and torch.cuda.is_current_stream_capturing()):
            decoder.check_tokens(tokens)
        if call.cache is None:
            hidden = passes.run_uncached(decoder, call.inputs)
        else:
            own, length = KVCache.adopt(call.cache), call.past + tokens.shape[1]
            workspace = own.reserve(decoder, len(tokens), length, self.first_capacity)
            hidden = step.decode(decoder, call.inputs, workspace, call.past, shelf, encoded)
            own.commit(workspace, length)
        output = self.family.output(last_hidden_state=hidden, **{CACHE_NAME: cache})
        return output.to_tuple() if call.returns_dict is False else output

    def _read(self) -> Decoder | str:
        model, family = self.model, self.family
        # Before anything else, so that the original forward has exact frequencies too.
        if family.rotary and type(rotary := part(model, family.rotary)) is self._stock[family.rotary]:
            restore_frequencies(rotary)
        return unknown_part(model, family, self._stock) or unfit_state(model) or Decoder(model, family)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Lets go of the weights before `to` and its kin move them, so that their old memory is freed at once."""
        self.release()
        return type(self.model)._apply(self.model, *args, **kwargs)


class FusedForward(DecoderForward):
    """A call runs on the decoder, or else on the original forward, and is then counted with its reason."""

    def __init__(self, model: Any, family: Family, stock: dict[str, type], first_capacity: int) -> None:
        super().__init__(model, family, stock, first_capacity)
        self.tally = Tally("ds_ops leaves calls to the model's own modules, which are slower")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            self.tally.was_traced = True
            return type(self.model).forward(self.model, *args, **kwargs)
        if (arguments := self.by_name(args, kwargs)) is None:
            return self.original(*args, **kwargs)  # for its TypeError
        try:
            decoder, shelf = self.reading()
            if isinstance(decoder, str):
                raise Unserved(decoder)
            call = read_call(self.model, decoder, arguments)
        except Unserved as unserved:
            self._check_original_runs(str(unserved))
            self.tally.count(str(unserved))
        else:
            return self._serve(decoder, shelf, call, call.cache)
        return empty.forward(self.model, self.original, *args, **kwargs)

    def _check_original_runs(self, reason: str) -> None:
        family = self.family
        if not family.runs_split and shard_of(part(part(self.model, family.layers)[0], family.attention_output)):
            raise ValueError(
                f"this call needs the original forward, because {reason}, and that of {family.name} does not run on "
                "several ranks: change the call, or use one rank"
            ) from None
