"""Whisper's decode steps on our decoder, which makes each a CUDA graph. All other calls keep the model's modules."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import EncoderDecoderCache
from transformers.models.whisper.modeling_whisper import WhisperDecoder

from ds_ops import ops
from ds_ops.cache.store import FixedStore, KeysAndValues
from ds_ops.inject import empty
from ds_ops.inject.fused.call import read_call
from ds_ops.inject.fused.forward import DecoderForward
from ds_ops.loading.families import WHISPER_DECODER
from ds_ops.loading.inspection import stock_parts
from ds_ops.loading.reader import Unserved
from ds_ops.models.batch import Source
from ds_ops.models.compat import CACHE_NAME, CACHE_NAMES
from ds_ops.models.decoder import Decoder


class WhisperSteps(DecoderForward):
    """Stands in for the decoder's `forward`, and serves one token that follows a filled `EncoderDecoderCache`."""

    passed_on: str | None = None  # why the last decode step ran the modules
    _fitting: tuple[int, list[weakref.ref[Any]]] = (0, [])  # the last batch size, decoder, keys and values that fitted

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = next((name for name in CACHE_NAMES if kwargs.get(name) is not None), CACHE_NAME)
        if not args and not torch.compiler.is_compiling() and _is_step(kwargs.get("input_ids"), kwargs.get(name)):
            try:
                return self._step(dict(kwargs), name)
            except Unserved as unserved:
                self.passed_on = str(unserved)
        return empty.forward(self.model, self.original, *args, **kwargs)

    def _step(self, arguments: dict[str, Any], name: str) -> Any:
        cache = arguments[name]
        if type(cache) is not EncoderDecoderCache or arguments.pop("encoder_hidden_states", None) is None:
            raise Unserved("there is no EncoderDecoderCache, or no encoder's states")
        if not ops.unwatched():
            raise Unserved("a tracer or a dispatch mode is at work")
        runner = self.runner()
        try:
            call = read_call(self.model, self.family, runner.decoder, arguments | {name: cache.self_attention_cache})
        except ValueError as error:  # the modules take more forms of a mask, and have their own errors
            raise Unserved(str(error)) from None
        if not (encoded := self._encoded(cache, runner.decoder, len(call.batch.tokens))):
            raise Unserved("the cache lacks dense keys and values of the encoder's states")
        self.passed_on = None
        batch = call.batch._replace(source=Source(FixedStore(encoded), encoded[0][0].shape[2]))
        return self._serve(runner, call._replace(batch=batch), cache)

    def _encoded(self, cache: Any, decoder: Decoder, batch: int) -> list[KeysAndValues] | None:
        """Each layer's keys and values of the encoder's states, if they are all there, and as the kernel takes them."""
        layers = cache.cross_attention_cache.layers[: len(decoder.layers)]
        if len(layers) < len(decoder.layers) or not all(map(cache.is_updated.get, range(len(layers)))):
            return None
        pairs = [(layer.keys, layer.values) for layer in layers]
        parts = [decoder, *(each for pair in pairs for each in pair)]
        known_batch, known = self._fitting
        if batch != known_batch or not all(each() is part for each, part in zip(known, parts, strict=True)):
            if not _fit(parts[1:], decoder, batch):
                return None
            self._fitting = batch, list(map(weakref.ref, parts))
        return pairs

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_fitting": WhisperSteps._fitting}


def attach(model: Any) -> None:
    """For each of Whisper's decoders in a model on the attention tier, unless the user has replaced its `forward`."""
    for decoder in decoders(model):
        if getattr(getattr(decoder.forward, "__wrapped__", None), "__func__", None) is WhisperDecoder.forward:
            WhisperSteps(decoder, WHISPER_DECODER, stock_parts(decoder), decoder.max_target_positions).attach()


def describe(model: Any) -> list[str]:
    lines = []
    for module in model.modules():
        if isinstance(steps := vars(module).get("forward"), WhisperSteps):
            why = steps.obstacle() or steps.passed_on
            lines.append(
                f"its decode steps keep them too, with ds_ops' attention, because {why}"
                if why
                else "decode steps run on ds_ops' decoder"
            )
    return lines


def decoders(model: Any) -> list[WhisperDecoder]:
    return [module for module in model.modules() if type(module) is WhisperDecoder]


def _is_step(ids: Any, cache: Any) -> bool:
    return isinstance(ids, Tensor) and ids.shape[1:] == (1,) and cache is not None and bool(cache.get_seq_length())


def _fit(tensors: list[Any], decoder: Decoder, batch: int) -> bool:
    heads, head_size, _ = decoder.keeps.layers[0]
    wanted = (batch, heads, tensors[0].shape[-2], head_size), decoder.dtype, decoder.device, False, 0
    return all(
        (each.shape, each.dtype, each.device, each.requires_grad, each.data_ptr() % 16) == wanted
        and each.is_contiguous()
        and each.numel()
        for each in tensors
    )
