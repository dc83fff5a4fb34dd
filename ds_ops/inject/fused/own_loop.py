"""Runs ds_ops' loop as transformers' `custom_generate`, on a call that transformers has prepared."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from ds_ops.cache.dynamic import KVCache
from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.inject.fused.call import Call, read_call
from ds_ops.inject.fused.forward import FusedForward
from ds_ops.inject.fused.merged_prompt import language_model_arguments
from ds_ops.inject.fused.observer import STEP_OUTPUTS, StepObserver, asked_outputs
from ds_ops.inject.fused.processors import read_sampling
from ds_ops.inject.fused.stopping import Stopping, extra_criteria, ranks_may_disagree
from ds_ops.inject.rollback import cache_restored_on_error
from ds_ops.loading.families.vision_language import InnerFamily
from ds_ops.loading.family import part
from ds_ops.loading.reader import Unserved
from ds_ops.loading.weights import read_head
from ds_ops.models.compat import CACHE_NAME, given_cache
from ds_ops.runtime.rewind import rewind
from ds_ops.runtime.runner import Runner, Summary
from ds_ops.runtime.speculation.round import Drafting
from ds_ops.runtime.token_step import Request

_LAYER_OUTPUTS = ("output_attentions", "output_hidden_states")


class LastCall(NamedTuple):
    loop: str | None = None  # which one ran, and why
    tokens_per_pass: float | None = None  # of speculation


class OwnLoop(NamedTuple):
    """One call of `generate`."""

    forward: FusedForward
    runner: Runner
    drafting: Drafting | None
    streamer: Any
    note: Callable[[LastCall], None]
    has_callers_cache: bool

    def run(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """Hands a call that we do not serve to transformers' loop.

        With drafting it raises `Unserved` instead, since transformers must prepare its own speculation from the start.
        """
        prepared, streamer = (input_ids, logits_processor, stopping_criteria, generation_config), self.streamer
        request: Request | None
        try:
            with self.forward.served_by_all_ranks():
                request, cache = self._read(model, *prepared, model_kwargs)
        except Unserved as unserved:
            request = None
            if self.drafting is not None:
                raise
            self.note(LastCall(f"transformers, because {unserved}"))
        if streamer is not None:
            streamer.put(input_ids.cpu())
        if request is None:
            with cache_restored_on_error(model_kwargs):
                return type(model)._sample(model, *prepared, streamer=streamer, **model_kwargs)
        observer = self._observer(*prepared)
        is_cache_seen = self.has_callers_cache or bool(generation_config.return_dict_in_generate)
        keeps_states = is_cache_seen and self.runner.decoder.keeps.states is not None
        sequences: Any = self._generate(
            request._replace(observer=observer, keeps_states=keeps_states), cache, input_ids
        )
        if not generation_config.return_dict_in_generate:
            return sequences
        by_step: dict[str, Any] = {} if observer is None else {"scores": observer.scores, "logits": observer.logits}
        return GenerateDecoderOnlyOutput(sequences=sequences, **by_step, **{CACHE_NAME: cache})

    def _observer(self, ids: Tensor, processors: Any, criteria: Any, config: Any) -> StepObserver | None:
        """None for a call that needs only its tokens."""
        extra, group = extra_criteria(criteria), self.forward.group
        must_agree = ranks_may_disagree(extra, group, ids.device)
        if not (extra or must_agree or asked_outputs(config, STEP_OUTPUTS)):
            return None
        return StepObserver(ids, processors, config, Stopping(extra, ids, group if must_agree else None))

    def _generate(self, request: Request, cache: KVCache, input_ids: Tensor) -> Tensor:
        """After an error the cache holds all but the last token made, or is unchanged before the second one."""
        runner, streamer, prompt = self.runner, self.streamer, request.prompt
        sequences, length = len(prompt.tokens), prompt.total_length
        steps: list[list[int]] = []

        def on_tokens(tokens: list[int]) -> None:
            steps.append(tokens)
            if streamer is not None:
                streamer.put(torch.tensor(tokens, device="cpu"))

        self.note(LastCall("ds_ops, which has not finished"))
        wanted = runner.first_capacity(sequences, length, request.sampling.most_tokens)
        wanted += self.drafting.size if self.drafting else 0
        workspace = cache.open(runner.decoder.keeps, sequences, length, wanted)
        try:
            summary = runner.generate(request, workspace, on_tokens, self.drafting)
            self.note(self._describe(summary))
            if streamer is not None:
                streamer.end()
            output = torch.cat([input_ids, torch.tensor(steps, device=input_ids.device).t()], 1)
        except BaseException:
            if len(steps) > 1:
                self._commit(request, cache, workspace, steps[:-1], set())
            raise
        self._commit(request, cache, workspace, steps[:-1], summary.state_lengths)
        return output

    def _commit(
        self, request: Request, cache: KVCache, workspace: GrowingWorkspace, fed: list[list[int]], lengths: set[int]
    ) -> None:
        """Gives the cache the prompt and these tokens. Recurrent states have seen `lengths`, if that is known."""
        length = request.prompt.total_length + len(fed)
        if workspace.states is not None and not request.keeps_states:
            return  # nobody will see the cache
        if request.keeps_states and lengths != {length}:
            rewind(self.runner.decoder, request.prompt, workspace, fed)
        cache.commit(workspace, length)

    def _describe(self, summary: Summary) -> LastCall:
        unit = "token" if self.drafting is None else "round"
        how = f"with no graph, because {summary.why_no_graph}" if summary.why_no_graph else f"one CUDA graph a {unit}"
        if self.drafting is None:
            return LastCall(f"ds_ops, {how}")
        return LastCall(f"ds_ops, {self.drafting}, {how}", summary.tokens_per_pass)

    def _read(
        self, model: Any, ids: Tensor, processors: Any, criteria: Any, config: Any, model_kwargs: dict[str, Any]
    ) -> tuple[Request, Any]:
        decoder, drafting, forward, arguments = self.runner.decoder, self.drafting, self.forward, dict(model_kwargs)
        if unserved := asked_outputs(config, _LAYER_OUTPUTS if drafting is None else STEP_OUTPUTS + _LAYER_OUTPUTS):
            raise Unserved(f"{unserved[0]} is set")
        # A round runs on past a stop, and the cache of a row that has stopped must hold its padding.
        if drafting is not None and len(ids) > 1 and (extra := extra_criteria(criteria)):
            raise Unserved(f"a batch has {type(extra[0]).__name__} among its stopping criteria")
        cache = given_cache(arguments)
        if not config.use_cache or cache is None:
            raise Unserved("use_cache is off")
        if not isinstance(arguments.pop("logits_to_keep", 1), int):
            raise Unserved("logits_to_keep is a tensor")

        name = "input_ids" if arguments.get("inputs_embeds") is None else "inputs_embeds"
        prompt, mask = arguments.get(name, ids), arguments.get("attention_mask")
        length = getattr(config, "_mask_length", prompt.shape[1]) if mask is None else mask.shape[-1]
        if prompt.shape[1] == length > 0:
            _leave_last_token_out(cache, length, decoder.keeps.states is not None)
        new = length - int(cache.get_seq_length())
        if new < 1 or prompt.shape[1] not in (new, length) or {prompt.device, ids.device} != {decoder.device}:
            raise Unserved("the prompt is empty, on another device, or at odds with the mask or the cache")
        if isinstance(forward.family, InnerFamily):
            call = self._read_merged(model, ids, config, model_kwargs, new)
        else:
            arguments[name] = prompt[:, -new:]
            if arguments.get("position_ids") is not None:
                arguments["position_ids"] = arguments["position_ids"][..., -new:]
            call = read_call(forward.model, forward.family, decoder, arguments)
        if call.batch.key_bias is not None:
            raise Unserved("padding follows a token, which shifts ALiBi's distances")
        sampling = read_sampling(processors, criteria, config, ids, length)
        if drafting is not None and ids.shape[1] != length:
            raise Unserved("input_ids lacks a part of the prompt, and drafting needs it all")
        if name == "input_ids":  # a drafter embeds the cached ones too
            decoder.embedding.check_tokens(prompt[:, -new:] if drafting is None else ids)
        if self._may_change_rope(call, length, sampling.most_tokens):
            raise Unserved("the sequence may pass the length at which the rope changes")
        return Request(call.batch, read_head(model, forward.family), sampling, ids), KVCache.adopt(cache)

    def _read_merged(self, model: Any, ids: Tensor, config: Any, model_kwargs: dict[str, Any], new: int) -> Call:
        """The `new` tokens of a vision-language model's prompt, with its images."""
        decoder, body = self.runner.decoder, self.forward.model
        if (token := model.config.image_token_id) >= len(decoder.embedding.table) and (ids == token).any():
            raise Unserved("the image token lies outside the vocabulary")
        if model_kwargs.get("inputs_embeds") is None:  # first, since the model's own embedding would assert on a GPU
            decoder.embedding.check_tokens(ids[:, -new:])
        arguments = language_model_arguments(model, body, ids, config, model_kwargs)
        call = read_call(body, self.forward.family, decoder, arguments)
        if call.batch.tokens.shape[1] != new:
            raise Unserved("the prompt is at odds with the mask or the cache")
        if call.axes is not None and (call.axes[:, :, -1] != call.axes[0, :, -1]).any():
            raise Unserved("the prompt ends in an image, after which transformers keeps three positions for each token")
        return call

    def _may_change_rope(self, call: Call, length: int, most_tokens: int) -> bool:
        """Whether the rotary frequencies may change during the call. The loop keeps those of the prompt."""
        restart = part(self.forward.model.config, self.forward.family.restart_length)
        if restart is not None and call.past <= restart < length + most_tokens - 1 and (call.past or length <= restart):
            return True
        positions = call.batch.positions
        first, last = int(positions.max()) + 1, int(positions[:, -1].max())
        lengths = min(first, last + 2), max(first, last + most_tokens)
        return not all(rope.is_steady(*lengths) for rope in self.runner.decoder.ropes.values())


def _leave_last_token_out(cache: Any, length: int, has_states: bool) -> None:
    """Crops a cache that holds the whole prompt, as it may after Ctrl-C, so that a token is left to compute."""
    held = int(cache.get_seq_length())
    if held < length:
        return
    if has_states:
        raise ValueError(
            f"the cache holds {held} tokens, the prompt has only {length}, and a recurrent state cannot be cropped: "
            "pass the cached tokens and at least one more, or start a new cache"
        )
    if held > length or any(layer.keys is not None and layer.keys.shape[2] != held for layer in cache.layers):
        raise ValueError(
            f"the cache holds {held} tokens, and the prompt has only {length}: "
            "pass the cached tokens and at least one more, crop the cache, or start a new one"
        )
    cache.crop(-1)
