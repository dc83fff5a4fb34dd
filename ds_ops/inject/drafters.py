"""Reads what a user passes as a drafter, for `generate` and the `Batcher`."""

import copy
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ds_ops.inject.tiers import fused_forward, transformers_models, why_no_fused_forward
from ds_ops.loading.eagle.checkpoint import checkpoint_of, is_speculator, open_checkpoint
from ds_ops.loading.eagle.drafter import read_eagle
from ds_ops.loading.families import GLIDE_DRAFTER, family_of
from ds_ops.loading.family import part
from ds_ops.loading.glimpse import check_glimpse, with_split_glimpse
from ds_ops.loading.inspection import stock_parts
from ds_ops.loading.reader import ModelReader, Unserved, check_surroundings
from ds_ops.loading.snapshot import Snapshot
from ds_ops.loading.weights import read_head, read_linear, read_shard
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import Drafter, check_fit
from ds_ops.models.glide import GlideLlamaForCausalLM, check_draft_vocabulary, describe_glimpse
from ds_ops.models.linear import Head
from ds_ops.torch_compat import version_of


class _Loaded(NamedTuple):
    """A drafter whose weights nobody else holds."""

    source: Any  # its name, or a model of `speculators` with the versions of its weights
    by_target: WeakKeyDictionary[Decoder, Drafter]  # it goes with its target, whose embedding it may hold


class _Reading:
    """A model of the user's, which may change between calls."""

    def __init__(self, given: Any, target: Decoder) -> None:
        is_glide = isinstance(given, GlideLlamaForCausalLM)
        if not is_glide and (why := why_no_fused_forward(given)):
            raise Unserved(f"the drafter's {why}")
        _check_ranks(given, target)
        self._given = given
        self._model = model = (
            given if _lies_with(target, given) else copy.deepcopy(given).to(target.device, target.dtype)
        )
        family = GLIDE_DRAFTER if is_glide else family_of(model)
        assert family is not None
        body = family.body_of(model)
        forward = fused_forward(body)
        self._reader = ModelReader(body, family, stock_parts(body) if forward is None else forward.stock)
        self._snapshot, self._shard = Snapshot(given), target.shard
        has_copies = model is not given or (is_glide and target.shard is not None)
        self._copied = list(given.parameters()) if has_copies else []  # a write to one of these is a change
        self._vocabulary = None
        if is_glide and given.draft_vocabulary is not None:
            check_draft_vocabulary(given)
            self._vocabulary = given.draft_vocabulary.to(target.device, torch.int32)
            self._copied.append(given.draft_vocabulary)
        self._writes = _writes(self._copied)
        self._fitted: tuple[Decoder, Decoder] | None = None  # a graph knows a decoder by its identity

    def serves(self, given: Any, target: Decoder) -> bool:
        if given is not self._given or target.shard is not self._shard or not _lies_with(target, self._model):
            return False
        return self._snapshot.is_current() and _writes(self._copied) == self._writes

    def drafter(self, target_model: Any, target: Decoder) -> Drafter:
        model, reader = self._model, self._reader
        try:
            decoder = reader.decoder()
            check_surroundings(model, reader.body, decoder)
            if decoder.keeps.states or decoder.keeps.rotary_size:
                kept = "recurrent states" if decoder.keeps.states else "latents"
                raise Unserved(f"{decoder.name} keeps {kept}, which ds_ops takes back in a target only")
            fitted = self._fitted
            if fitted is None or fitted[0] is not decoder:
                own = with_split_glimpse(decoder, target)
                fitted = self._fitted = decoder, own if own.output_projection else replace(own, final_norm=None)
        except Unserved as unserved:
            raise Unserved(f"in the drafter, {unserved}") from None
        ours, theirs = _vocabularies(model), _vocabularies(target_model)
        if ours != (theirs if self._vocabulary is None else [theirs[0], len(self._vocabulary)]):
            raise ValueError(
                f"the drafter's embedding and head have {ours} tokens, and the target's {theirs}: resize them"
            )
        glimpse = part(reader.body, reader.family.glimpse)
        head = read_head(model, reader.family)
        head_norm = None if decoder.output_projection else decoder.final_norm  # which there takes no launch
        return Drafter(fitted[1], head, self._vocabulary, head_norm, bool(glimpse and glimpse.colossal))


class DrafterReader:
    """Remembers the last drafter, since reading a model takes as long as many rounds."""

    def __init__(self) -> None:
        self._last: _Reading | _Loaded | None = None

    def read(self, assistant: Any, target_model: Any, target: Decoder) -> Drafter:
        """From a model, an engine, or the name or folder of a checkpoint.

        Raises `Unserved` for one that our decoder cannot run, and ValueError for one that does not fit.
        """
        last = self._last  # read once, since another thread may bring another drafter
        is_name = isinstance(assistant, str | os.PathLike)
        if is_name or is_speculator(assistant):
            source = os.fspath(assistant) if is_name else (assistant, _writes(assistant.state_dict().values()))
            if not isinstance(last, _Loaded) or last.source != source or target not in last.by_target:
                last = self._last = None  # which may free the last one
                last = self._last = _Loaded(source, WeakKeyDictionary({target: _load(assistant, target_model, target)}))
            return last.by_target[target]
        found = transformers_models(assistant)
        if len(found) != 1:
            raise ValueError(
                f"the drafter is of type {type(assistant).__name__}: pass a transformers model or an engine, "
                "or the name or folder of a checkpoint"
            )
        [given] = found
        _check_fit(given, target_model, target)
        if not isinstance(last, _Reading) or not last.serves(given, target):
            last = self._last = _Reading(given, target)
        return last.drafter(target_model, target)


def _load(assistant: Any, target_model: Any, target: Decoder) -> Drafter:
    from ds_ops.inject.named_model import drafter_model  # which imports the engine, and so this module

    if is_speculator(assistant):
        checkpoint = checkpoint_of(assistant)
    elif isinstance(model := drafter_model(os.fspath(assistant), target.dtype), str):
        checkpoint = open_checkpoint(model)
    else:
        _check_fit(model, target_model, target)
        return _Reading(model.to(target.device), target).drafter(target_model, target)
    return read_eagle(checkpoint, target, Head(read_linear(target_model.get_output_embeddings()), None))


def _check_fit(model: Any, target_model: Any, target: Decoder) -> None:
    vocabularies = (each.config.get_text_config().vocab_size for each in (model, target_model))
    check_fit("the drafter", "a vocabulary of {} tokens", *vocabularies)
    if isinstance(model, GlideLlamaForCausalLM) and (glimpse := describe_glimpse(model.config)):
        check_glimpse(glimpse, target)


def _check_ranks(model: Any, target: Decoder) -> None:
    """A split drafter waits for its ranks in each pass, and only the target's are sure to make the same passes."""
    if (shard := next(filter(None, map(read_shard, model.modules())), None)) is None:
        return
    ours = dist.get_process_group_ranks(shard.group)
    theirs = [dist.get_rank()] if target.shard is None else dist.get_process_group_ranks(target.shard.group)
    if ours != theirs or not _lies_with(target, model):
        raise ValueError(
            f"the drafter is split over ranks {ours} in {model.dtype} on {model.device}, and the target runs on ranks "
            f"{theirs} in {target.dtype} on {target.device}: inject both alike, or pass a drafter that is not split"
        )


def _lies_with(target: Decoder, model: Any) -> bool:
    return (model.device, model.dtype) == (target.device, target.dtype)


def _writes(tensors: Iterable[torch.Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in tensors if not tensor.is_inference()]


def _vocabularies(model: Any) -> list[int]:
    return [len(table.weight) for table in (model.get_input_embeddings(), model.get_output_embeddings())]
