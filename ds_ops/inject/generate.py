"""The `generate` of a model on the fused tier: transformers reads the arguments, and our loop runs where it can."""

import functools
import inspect
import logging
from typing import Any, NamedTuple, cast

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMixin, GenerationMode

from ds_ops.generation.loop import Generation, Request
from ds_ops.generation.round import Drafting
from ds_ops.generation.settings import read_settings
from ds_ops.generation.speculation import Speculation
from ds_ops.inject.call import Unserved, read_call
from ds_ops.inject.drafting import DraftingReader, asks_for_drafts, without_drafts
from ds_ops.inject.forward import FusedForward
from ds_ops.inject.tensor_parallel import share_random_state
from ds_ops.models.compat import CACHE_NAME, CACHE_NAMES
from ds_ops.models.decoder import Decoder
from ds_ops.models.family import part
from ds_ops.models.head import Head, unfit_surroundings
from ds_ops.models.kv_cache import KVCache

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_POSITIONAL = [name for name, each in _SIGNATURE.parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
_UNSERVED_ARGUMENTS = ("custom_generate", "synced_gpus")
_UNSERVED_SETTINGS = ("stop_strings", "token_healing", "is_assistant", "prefill_chunk_size", "cache_implementation")
_STEP_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_STOCK_METHODS = ("generate", "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


_logger = logging.getLogger("ds_ops")


class LastCall(NamedTuple):
    loop: str | None = None  # which one ran, and why
    tokens_per_pass: float | None = None  # of speculation


def last_call(model: Any) -> LastCall:
    generate = vars(model).get("generate")
    return generate.last_call if isinstance(generate, FusedGenerate) else LastCall()


class FusedGenerate:
    """Stands in for a model's `generate`."""

    __name__ = "generate"

    def __init__(self, model: Any, forward: FusedForward, group: Any) -> None:
        self.model = model
        self._group = group  # of the ranks that share the model, or None
        self.last_call = LastCall()
        self._drafting = DraftingReader()
        self._warned: set[str] = set()
        self._forward = forward

    def attach(self) -> None:
        """A `generate` that the user has set stays."""
        if isinstance(vars(self.model).get("generate", self), FusedGenerate):
            self.model.generate = self

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.model).generate.__get__(self.model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        original = type(self.model).generate.__get__(self.model)
        arguments = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            return original(*args, **kwargs)  # for its TypeError
        if self._group is not None:
            share_random_state(self._group, self.model.device)
        if asks_for_drafts(self.model, arguments):
            return self._speculate(original, arguments)
        arguments.pop("cape", None)
        if obstacle := self._model_obstacle() or self._mode_obstacle(arguments):
            self._note_transformers_loop(obstacle)
            return original(**arguments)
        # transformers gives a custom loop no streamer, though it does stream the prompt.
        return original(
            **arguments | {"custom_generate": functools.partial(self._loop, arguments.get("streamer"), None)}
        )

    def _speculate(self, original: Any, arguments: dict[str, Any]) -> Any:
        try:
            if obstacle := self._model_obstacle():
                raise Unserved(obstacle)
            drafting = self._drafting.read(self.model, cast(Decoder, self._forward.decoder()), arguments)
            plain = without_drafts(arguments, self.model)
            if obstacle := self._mode_obstacle(plain):
                raise Unserved(obstacle)
            # The streamer gets the prompt only once it is sure that our loop runs.
            loop = functools.partial(self._loop, arguments.get("streamer"), drafting)
            return original(**plain | {"custom_generate": loop, "streamer": None})
        except Unserved as unserved:
            reason = str(unserved)
        if arguments.pop("cape", None):
            raise ValueError(
                f"cape needs ds_ops' loop, which cannot run because {reason}: change that, or leave it out"
            )
        if reason not in self._warned:
            self._warned.add(reason)
            _logger.warning("ds_ops leaves speculation to transformers, which is slower, because %s", reason)
        self._note_transformers_loop(reason)
        return original(**arguments)

    def _model_obstacle(self) -> str | None:
        model, family = self.model, self._forward.family
        if isinstance(decoder := self._forward.decoder(), str):
            return decoder
        if type(model) is not getattr(transformers, family.generating_class):
            return f"{type(model).__name__} is not transformers' {family.generating_class}"
        for name in _STOCK_METHODS:
            if not getattr(type(model), name).__module__.startswith("transformers.") or (
                name != "generate" and name in vars(model)
            ):
                return f"{name} was replaced"
        if self._forward.model.forward is not self._forward:
            return "the base model's forward was replaced"
        return unfit_surroundings(model, self._forward.model, decoder)

    def _mode_obstacle(self, arguments: dict[str, Any]) -> str | None:
        """What must be known before transformers prepares the call, since it prepares less for a custom loop."""
        if name := next((name for name in _UNSERVED_ARGUMENTS if arguments.get(name) not in (None, False)), None):
            return f"{name} was passed"
        settings = {name: value for name, value in arguments.items() if name not in _POSITIONAL}
        config, _ = self.model._prepare_generation_config(arguments.get("generation_config"), **settings)
        if (mode := config.get_generation_mode()) not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
            return f"the mode is {mode.value.replace('_', ' ')}"
        for name in _UNSERVED_SETTINGS:
            if getattr(config, name, None) not in (None, False, "dynamic"):  # that cache is the default
                return f"{name} is set"
        return None

    def _loop(
        self,
        streamer: Any,
        drafting: Drafting | None,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        prepared = input_ids, logits_processor, stopping_criteria, generation_config
        decoder, shelf = self._forward.reading()
        try:
            if isinstance(decoder, str):
                raise Unserved(decoder)
            generation, cache = self._read(decoder, drafting, *prepared, model_kwargs)
        except Unserved as unserved:
            if drafting is not None:
                raise
            self._note_transformers_loop(str(unserved))
            return type(model)._sample(model, *prepared, streamer=streamer, **model_kwargs)

        self.last_call = LastCall("ds_ops, which has not finished")
        if drafting is not None and streamer is not None:
            streamer.put(input_ids.cpu())
        steps: list[list[int]] = []

        def on_tokens(tokens: list[int]) -> None:
            steps.append(tokens)
            if streamer is not None:
                streamer.put(torch.tensor(tokens, device="cpu"))

        generation.run(Head.of(model, decoder.family), shelf, on_tokens)
        obstacle = generation.graph_obstacle()
        unit = "token" if drafting is None else "round"
        how = f"with no graph, because {obstacle}" if obstacle else f"one CUDA graph a {unit}"
        if isinstance(generation, Speculation):
            self.last_call = LastCall(f"ds_ops, {drafting}, {how}", generation.tokens_per_pass)
        else:
            self.last_call = LastCall(f"ds_ops, {how}")
        if streamer is not None:
            streamer.end()
        sequences: Any = torch.cat([input_ids, torch.tensor(steps, device=input_ids.device).t()], 1)
        if generation_config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=sequences, **{CACHE_NAME: cache})
        return sequences

    def _read(
        self,
        decoder: Decoder,
        drafting: Drafting | None,
        ids: Tensor,
        processors: Any,
        criteria: Any,
        config: Any,
        model_kwargs: dict[str, Any],
    ) -> tuple[Generation, Any]:
        arguments = dict(model_kwargs)
        if config.return_dict_in_generate and (name := next((n for n in _STEP_OUTPUTS if getattr(config, n)), None)):
            raise Unserved(f"{name} is set")
        cache = next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)
        if not config.use_cache or cache is None:
            raise Unserved("use_cache is off")
        if obstacle := KVCache.obstacle(cache, decoder):
            raise Unserved(obstacle)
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
        call = read_call(self._forward.model, decoder, arguments)
        if call.inputs.key_bias is not None:
            raise Unserved("padding follows a token, which shifts ALiBi's distances")
        if isinstance(settings := read_settings(processors, criteria, config, ids, length), str):
            raise Unserved(settings)

        if drafting is not None and ids.shape[1] != length:
            raise Unserved("input_ids lacks a part of the prompt, and drafting needs it all")

        request = Request(call.inputs, KVCache.adopt(cache), settings, self._forward.first_capacity)
        generation = Generation(decoder, request) if drafting is None else Speculation(decoder, request, drafting, ids)
        restart = part(self.model.config, decoder.family.restart_length)
        restarts = restart is not None and call.past <= restart < length + settings.most_tokens - 1
        if not generation.keeps_its_frequencies() or (restarts and (call.past or length <= restart)):
            raise Unserved("the sequence may pass the length at which the rope changes")
        return generation, cache

    def _note_transformers_loop(self, reason: str) -> None:
        self.last_call = LastCall(f"transformers, because {reason}")
