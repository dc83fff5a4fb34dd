"""Runs ds_ops' loop as transformers' `custom_generate`, on a call that transformers has prepared."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ds_ops.inject.fused.call import Unserved, read_call
from ds_ops.inject.fused.forward import FusedForward
from ds_ops.loading.family import part
from ds_ops.models.compat import CACHE_NAME, CACHE_NAMES
from ds_ops.models.decoder import Decoder
from ds_ops.models.head import Head
from ds_ops.models.kv_cache import KVCache
from ds_ops.runtime import graphs
from ds_ops.runtime.loop import Generation, Request
from ds_ops.runtime.round import Drafting
from ds_ops.runtime.settings import read_settings
from ds_ops.runtime.speculation import Speculation

_STEP_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


class LastCall(NamedTuple):
    loop: str | None = None  # which one ran, and why
    tokens_per_pass: float | None = None  # of speculation


class OwnLoop(NamedTuple):
    """One call of `generate`."""

    forward: FusedForward
    decoder: Decoder
    shelf: graphs.Shelf
    drafting: Drafting | None
    streamer: Any
    note: Callable[[LastCall], None]

    def run(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """What we do not serve goes on in transformers' loop. Its speculation needs a new start, so that raises."""
        prepared, streamer = (input_ids, logits_processor, stopping_criteria, generation_config), self.streamer
        generation = None
        try:
            generation, cache = self._read(*prepared, model_kwargs)
        except Unserved as unserved:
            if self.drafting is not None:
                raise
            self.note(LastCall(f"transformers, because {unserved}"))
        if streamer is not None:
            streamer.put(input_ids.cpu())
        if generation is None:
            return type(model)._sample(model, *prepared, streamer=streamer, **model_kwargs)

        steps: list[list[int]] = []

        def on_tokens(tokens: list[int]) -> None:
            steps.append(tokens)
            if streamer is not None:
                streamer.put(torch.tensor(tokens, device="cpu"))

        self.note(LastCall("ds_ops, which has not finished"))
        generation.run(Head.of(model, self.decoder.family), self.shelf, on_tokens)
        self.note(self._describe(generation))
        if streamer is not None:
            streamer.end()
        sequences: Any = torch.cat([input_ids, torch.tensor(steps, device=input_ids.device).t()], 1)
        if generation_config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE_NAME: cache})
        return sequences

    def _describe(self, generation: Generation) -> LastCall:
        obstacle = generation.graph_obstacle()
        unit = "token" if self.drafting is None else "round"
        how = f"with no graph, because {obstacle}" if obstacle else f"one CUDA graph a {unit}"
        if isinstance(generation, Speculation):
            return LastCall(f"ds_ops, {self.drafting}, {how}", generation.tokens_per_pass)
        return LastCall(f"ds_ops, {how}")

    def _read(
        self, ids: Tensor, processors: Any, criteria: Any, config: Any, model_kwargs: dict[str, Any]
    ) -> tuple[Generation, Any]:
        decoder, drafting, body, arguments = self.decoder, self.drafting, self.forward.model, dict(model_kwargs)
        if config.return_dict_in_generate and (name := next((n for n in _STEP_OUTPUTS if getattr(config, n)), None)):
            raise Unserved(f"{name} is set")
        cache = next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)
        if not config.use_cache or cache is None:
            raise Unserved("use_cache is off")
        if not isinstance(arguments.pop("logits_to_keep", 1), int):
            raise Unserved("logits_to_keep is a tensor")

        name = "input_ids" if arguments.get("inputs_embeds") is None else "inputs_embeds"
        prompt, mask = arguments.get(name, ids), arguments.get("attention_mask")
        length = getattr(config, "_mask_length", prompt.shape[1]) if mask is None else mask.shape[-1]
        new = length - int(cache.get_seq_length())
        if new < 1 or prompt.shape[1] not in (new, length) or {prompt.device, ids.device} != {decoder.device}:
            raise Unserved("the prompt is empty, on another device, or at odds with the mask or the cache")
        arguments[name] = prompt[:, -new:]
        if arguments.get("position_ids") is not None:
            arguments["position_ids"] = arguments["position_ids"][..., -new:]
        call = read_call(body, decoder, arguments)
        if call.inputs.key_bias is not None:
            raise Unserved("padding follows a token, which shifts ALiBi's distances")
        if isinstance(settings := read_settings(processors, criteria, config, ids, length), str):
            raise Unserved(settings)
        # transformers takes any number as a limit: 1e3, infinity, or one of NumPy or torch.
        settings = settings._replace(most_tokens=math.ceil(min(float(settings.most_tokens), sys.maxsize)))
        if drafting is not None and ids.shape[1] != length:
            raise Unserved("input_ids lacks a part of the prompt, and drafting needs it all")
        if name == "input_ids":
            decoder.check_tokens(call.inputs.tokens if drafting is None else ids)  # a drafter embeds cached ones too

        request = Request(call.inputs, KVCache.adopt(cache), settings, self.forward.first_capacity)
        generation = Generation(decoder, request) if drafting is None else Speculation(decoder, request, drafting, ids)
        restart = part(body.config, decoder.family.restart_length)
        restarts = restart is not None and call.past <= restart < length + settings.most_tokens - 1
        if not generation.keeps_its_frequencies() or (restarts and (call.past or length <= restart)):
            raise Unserved("the sequence may pass the length at which the rope changes")
        return generation, cache
