"""Reads what a call of `generate` asks of speculation, and its `assistant_model` into a decoder."""

import copy
from numbers import Integral
from typing import Any, NamedTuple

from ds_ops.inject.generate_arguments import stated, without
from ds_ops.inject.tiers import transformers_models, why_no_fused_forward
from ds_ops.loading.families import GLIDE_DRAFTER, family_of
from ds_ops.loading.family import part
from ds_ops.loading.inspection import stock_parts
from ds_ops.loading.reader import ModelReader, Unserved, check_surroundings
from ds_ops.loading.snapshot import Snapshot
from ds_ops.loading.weights import read_head
from ds_ops.models.decoder import Decoder
from ds_ops.models.glide import GlideLlamaForCausalLM, check_fit
from ds_ops.options import MAX_TREE_TOKENS
from ds_ops.runtime.defaults import DRAFTS, LONGEST_MATCH
from ds_ops.runtime.speculation.proposers import Drafter
from ds_ops.runtime.speculation.round import Drafting
from ds_ops.runtime.speculation.tree import LEAVES_PER_DRAFT

_UNSERVED = ("assistant_tokenizer", "assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type")


def asks_for_drafts(model: Any, arguments: dict[str, Any]) -> bool:
    cape, has_drafter = arguments.get("cape"), arguments.get("assistant_model") is not None
    if cape is not None and (not isinstance(cape, int) or cape < 0):
        raise ValueError(f"cape is {cape!r}: pass True, False, or the most leaves that a round may have")
    if cape and not has_drafter:
        raise ValueError("cape adds a drafter's runner-up tokens: it needs an assistant_model, and no prompt lookup")
    return has_drafter or stated("prompt_lookup_num_tokens", arguments, model) is not None


def without_drafts(arguments: dict[str, Any], model: Any) -> dict[str, Any]:
    """The call as transformers should prepare it for our loop."""
    plain = {name: value for name, value in arguments.items() if name not in ("assistant_model", "cape")}
    return without("prompt_lookup_num_tokens", plain, model)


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


class DraftingReader:
    """Remembers the last drafter, since reading a model takes as long as many rounds."""

    def __init__(self) -> None:
        self._last: _Reading | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"_last": None}

    def read(self, model: Any, target: Decoder, arguments: dict[str, Any]) -> Drafting:
        """Raises `Unserved` for what is left to transformers' loop, and ValueError for what is wrong."""
        assistant, cape = arguments.get("assistant_model"), arguments.get("cape")
        for name in _UNSERVED:
            if stated(name, arguments, assistant, model):
                raise Unserved(f"{name} is set")
        if target.shard is not None:
            raise Unserved("the model is split over ranks")
        if assistant is None:
            match = _count("max_matching_ngram_size", LONGEST_MATCH, arguments, model)
            drafting = Drafting(match, _count("prompt_lookup_num_tokens", DRAFTS, arguments, model))
        elif stated("prompt_lookup_num_tokens", arguments, model) is not None:
            raise Unserved("both assistant_model and prompt_lookup_num_tokens are set")
        elif stated("assistant_confidence_threshold", arguments, assistant, model):
            raise Unserved("assistant_confidence_threshold is set")
        elif stated("num_assistant_tokens_schedule", arguments, assistant, model) not in (None, "constant"):
            raise Unserved("num_assistant_tokens_schedule is not 'constant'")
        else:
            drafts = _count("num_assistant_tokens", DRAFTS, arguments, assistant, model)
            most = min(LEAVES_PER_DRAFT * drafts, MAX_TREE_TOKENS - 1 - drafts)
            leaves = most if cape is True else min(cape or 0, most)
            drafting = Drafting(self._drafter(assistant, model, target), drafts, leaves)
        if drafting.drafts >= MAX_TREE_TOKENS:
            raise Unserved(f"more than {MAX_TREE_TOKENS - 1} tokens are drafted at a time")
        return drafting

    def _drafter(self, assistant: Any, target_model: Any, target: Decoder) -> Drafter:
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


def _count(name: str, default: int, arguments: dict[str, Any], *models: Any) -> int:
    value = stated(name, arguments, *models)
    if value is not None and (not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1):
        raise ValueError(f"{name} is {value!r}: pass a whole number from 1")
    return int(value or default)
