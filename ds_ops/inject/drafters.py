"""Reads what a user passes as a drafter, for `generate` and the `Batcher`."""

import copy
from typing import Any, NamedTuple

from ds_ops.inject.tiers import transformers_models, why_no_fused_forward
from ds_ops.loading.families import GLIDE_DRAFTER, family_of
from ds_ops.loading.family import part
from ds_ops.loading.inspection import stock_parts
from ds_ops.loading.reader import ModelReader, Unserved, check_surroundings
from ds_ops.loading.snapshot import Snapshot
from ds_ops.loading.weights import read_head
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter
from ds_ops.models.glide import GlideLlamaForCausalLM, check_fit


class _Reading(NamedTuple):
    given: Any
    model: Any  # `given`, or its copy on the target's device and in its dtype
    reader: ModelReader
    snapshot: Snapshot  # of `given`
    writes: list[int]

    def serves(self, given: Any, target: Decoder) -> bool:
        if given is not self.given or not _lies_with(target, self.model) or not self.snapshot.is_current():
            return False
        return self.model is given or _writes(given) == self.writes


class DrafterReader:
    """Remembers the last drafter, since reading a model takes as long as many rounds."""

    def __init__(self) -> None:
        self._last: _Reading | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_last": None}

    def read(self, assistant: Any, target_model: Any, target: Decoder) -> Drafter:
        """Raises `Unserved` for one that our decoder cannot run, and ValueError for one that does not fit."""
        found = transformers_models(assistant)
        if len(found) != 1:
            raise ValueError(f"assistant_model is a {type(assistant).__name__}: pass a transformers model or an engine")
        [given], last = found, target.layers[-1].mixer
        sizes = {"heads": last.heads, "kv_heads": last.keeps.kv_heads, "head_size": last.keeps.head_size}
        check_fit(given.config.get_text_config(), vocabulary=target_model.config.vocab_size, **sizes)
        reading = self._last  # read once, since another thread may bring another drafter
        if reading is None or not reading.serves(given, target):
            reading = self._last = _read(given, target)
        model, reader = reading.model, reading.reader
        try:
            decoder = reader.decoder()
            check_surroundings(model, reader.body, decoder)
        except Unserved as unserved:
            raise Unserved(f"in the drafter, {unserved}") from None
        ours, theirs = _vocabularies(model), _vocabularies(target_model)
        if ours != theirs:
            raise ValueError(
                f"the drafter's embedding and head have {ours} tokens, and the target's {theirs}: resize them"
            )
        glimpse = part(reader.body, reader.family.glimpse)
        return Drafter(decoder, read_head(model, reader.family), shifts_positions=bool(glimpse and glimpse.colossal))


def _read(given: Any, target: Decoder) -> _Reading:
    is_glide = isinstance(given, GlideLlamaForCausalLM)
    if not is_glide and (why := why_no_fused_forward(given)):
        raise Unserved(f"the drafter's {why}")
    model = given if _lies_with(target, given) else copy.deepcopy(given).to(target.device, target.dtype)
    family = GLIDE_DRAFTER if is_glide else family_of(model)
    assert family is not None
    body = family.body_of(model)
    return _Reading(given, model, ModelReader(body, family, stock_parts(body)), Snapshot(given), _writes(given))


def _lies_with(target: Decoder, model: Any) -> bool:
    return (model.device, model.dtype) == (target.device, target.dtype)


def _writes(model: Any) -> list[int]:
    return [weight._version for weight in model.parameters() if not weight.is_inference()]


def _vocabularies(model: Any) -> list[int]:
    return [len(table.weight) for table in (model.get_input_embeddings(), model.get_output_embeddings())]
