"""The fused tier: the `forward` of an injected model."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ds_ops.cache.dynamic import KVCache
from ds_ops.cache.store import ScratchStore
from ds_ops.inject import empty
from ds_ops.inject.fused.call import Call, read_call
from ds_ops.inject.fused.merged_prompt import hand_over_if_awaited
from ds_ops.inject.parallel.tensor_parallel import served_by_all
from ds_ops.inject.tally import Tally
from ds_ops.inject.wrapping import StandIn
from ds_ops.loading.families import named_family
from ds_ops.loading.family import Family, part
from ds_ops.loading.reader import ModelReader, Unserved
from ds_ops.loading.weights import read_shard
from ds_ops.models.compat import CACHE_NAME
from ds_ops.runtime.runner import Runner


class DecoderForward(StandIn):
    """Keeps a runner for a model without its head, which follows each change of the model. The modules stay."""

    method = "forward"

    def __init__(self, model: Any, family: Family, stock: dict[str, type], first_slots: int) -> None:
        super().__init__(model)
        self.family = family
        self._stock, self._first_slots = stock, first_slots
        self._reader: ModelReader | None = None
        self._runner: Runner | None = None

    @property
    def stock(self) -> dict[str, type]:
        """The parts that the model should have. Those of a split model are AutoTP's."""
        return self._stock

    def attach(self) -> None:
        self.model.forward = self
        self.model._apply = self._apply
        self.obstacle()  # reads the model now, so that the first call need not

    def runner(self) -> Runner:
        """For the model as it is now. Raises `Unserved` if the decoder cannot compute that."""
        reader = self._reader = self._reader or ModelReader(self.model, self.family, self._stock)
        runner = self._runner
        try:
            decoder = reader.decoder()
        except Unserved:
            self._runner = None
            raise
        if runner is None or runner.decoder is not decoder:
            runner = self._runner = Runner(decoder, self._first_slots)
        return runner

    def obstacle(self) -> str | None:
        """Why there is no runner."""
        try:
            self.runner()
        except Unserved as unserved:
            return str(unserved)
        return None

    def release(self) -> None:
        self._reader = self._runner = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reader": None, "_runner": None}  # a copy of the model has other weights

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A family is known by its identity, and the entry of an older release may lack fields.
        family = named_family(state["family"].name)
        if "first_capacity" in state:  # release 0.1.0 pickled it
            state |= {"_first_slots": state.pop("first_capacity"), "group": None}
        vars(self).update(state, family=family, _reader=None, _runner=None)

    def _serve(self, runner: Runner, call: Call, cache: Any) -> Any:
        """The model's output. `cache` is the one in it: the call's own, or one that holds that."""
        batch, decoder = call.batch, runner.decoder
        ids, (sequences, tokens) = batch.tokens, batch.tokens.shape[:2]
        # In a GPU's decode step the check's wait would leave the device idle, and a bad id gives its row NaN.
        may_wait = not ids.is_cuda or ((tokens > 1 or not call.past) and not torch.cuda.is_current_stream_capturing())
        if ids.dim() == 2 and may_wait:
            decoder.embedding.check_tokens(ids)
        if call.cache is None:
            hidden = decoder(batch, ScratchStore(decoder.keeps, sequences, tokens))
        else:
            own, length = KVCache.adopt(call.cache), call.past + tokens
            workspace = own.open(decoder.keeps, sequences, length, runner.first_capacity(sequences, length))
            hidden = runner.forward(batch, workspace)
            own.commit(workspace, length)
        output = part(self.model, self.family.output)(last_hidden_state=hidden, **{CACHE_NAME: cache})
        return output.to_tuple() if call.returns_dict is False else output

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Lets go of the weights before `to` and its kin move them, so that their old memory is freed at once."""
        self.release()
        return type(self.model)._apply(self.model, *args, **kwargs)


class FusedForward(DecoderForward):
    """A call runs on the decoder, or else on the original forward, and is then counted with its reason."""

    def __init__(self, model: Any, family: Family, stock: dict[str, type], first_slots: int, group: Any) -> None:
        super().__init__(model, family, stock, first_slots)
        self.group = group  # of the ranks that share the model, or None
        self.tally = Tally("ds_ops leaves calls to the model's own modules, which are slower")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            self.tally.was_traced = True
            return type(self.model).forward(self.model, *args, **kwargs)
        if (arguments := self.by_name(args, kwargs)) is None:
            return self.original(*args, **kwargs)  # for its TypeError
        hand_over_if_awaited(self.model, arguments)
        try:
            with self.served_by_all_ranks():
                runner = self.runner()
                call = read_call(self.model, self.family, runner.decoder, arguments)
        except Unserved as unserved:
            self._check_original_runs(str(unserved))
            self.tally.count(str(unserved))
        else:
            return self._serve(runner, call, call.cache)
        return empty.forward(self.model, self.original, *args, **kwargs)

    def served_by_all_ranks(self) -> AbstractContextManager[None]:
        return nullcontext() if self.group is None else served_by_all(self.group, self.model.device)

    def _check_original_runs(self, reason: str) -> None:
        family = self.family
        if not family.runs_split and read_shard(part(part(self.model, family.layers)[0], family.attention_output)):
            raise ValueError(
                f"this call needs the original forward, because {reason}, and that of {family.name} does not run on "
                "several ranks: change the call, or use one rank"
            ) from None
