"""The `generate` of a model on the fused tier: transformers reads the arguments, and our loop runs where it can."""

import functools
from typing import Any

import transformers

from ds_ops.inject.fused.drafting import TREE_ARGUMENTS, DraftingReader, asks_for_drafts, without_drafts
from ds_ops.inject.fused.forward import FusedForward
from ds_ops.inject.fused.own_loop import LastCall, OwnLoop
from ds_ops.inject.fused.stopping import with_stop_strings_as_criterion
from ds_ops.inject.generate_arguments import (
    PLAIN_MODES,
    check_call,
    check_prompt,
    check_stock_drafter,
    mode_of,
    stated,
    without_wrong_drafts,
)
from ds_ops.inject.parallel.tensor_parallel import share_random_state
from ds_ops.inject.rollback import cache_restored_on_error
from ds_ops.inject.tally import Tally
from ds_ops.inject.wrapping import StandIn
from ds_ops.loading.families import family_of
from ds_ops.loading.patches import is_replaced, is_stock
from ds_ops.loading.reader import Unserved, check_surroundings
from ds_ops.models.compat import given_cache
from ds_ops.models.decoder import Decoder

_UNSERVED_ARGUMENTS = ("custom_generate", "synced_gpus")
_UNSERVED_SETTINGS = ("token_healing", "is_assistant", "prefill_chunk_size", "cache_implementation")
_DEFAULT_CACHES = ("dynamic", "hybrid")  # transformers reads the second as the first
_STOCK_METHODS = ("generate", "_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def last_call(model: Any) -> LastCall:
    generate = vars(model).get("generate")
    return generate.last_call if isinstance(generate, FusedGenerate) else LastCall()


def check_model(model: Any, forward: FusedForward, decoder: Decoder) -> None:
    """Raises `Unserved` unless the model's logits are those of the decoder and a `Head`."""
    family = forward.family
    if type(model) is not getattr(transformers, family.generating_class):
        raise Unserved(f"{type(model).__name__} is not transformers' {family.generating_class}")
    if family_of(model) is not family or family.body_of(model).forward is not forward:
        raise Unserved("the base model or its forward was replaced")
    check_surroundings(model, forward.model, decoder)


class FusedGenerate(StandIn):
    """Chooses between our loop and transformers'."""

    method = "generate"

    def __init__(self, model: Any, forward: FusedForward) -> None:
        super().__init__(model)
        self.last_call = LastCall()
        self._forward = forward
        self._drafting = DraftingReader()
        self._slow_drafts = Tally("ds_ops leaves speculation to transformers, which is slower")

    def attach(self) -> None:
        """A `generate` that the user has set stays."""
        vars(self.model).setdefault("generate", self)

    def release(self) -> None:
        self._drafting = DraftingReader()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._forward.group is not None:
            share_random_state(self._forward.group, self.model.device)
        if (arguments := self.by_name(args, kwargs)) is None:
            self.last_call = LastCall("transformers, because generate does not name its arguments")
            return self.original(*args, **kwargs)
        check_call(self.model, arguments)
        speculates = asks_for_drafts(self.model, arguments)
        try:
            return self._on_own_loop(arguments, speculates)
        except Unserved as unserved:
            reason = str(unserved)
        for name in TREE_ARGUMENTS:
            if arguments.pop(name, None):
                cure = "change that, or leave it out"
                raise ValueError(f"{name} needs ds_ops' loop, which cannot run because {reason}: {cure}")
        if speculates:
            check_stock_drafter(self.model, arguments, reason)
        if plain := without_wrong_drafts(self.model, arguments):
            return self(**plain)
        if speculates:
            self._slow_drafts.count(reason)
        self.last_call = LastCall(f"transformers, because {reason}")
        with cache_restored_on_error(arguments):
            return self.original(**arguments)

    def _on_own_loop(self, arguments: dict[str, Any], speculates: bool) -> Any:
        """Raises `Unserved` before it has changed or streamed anything."""
        with self._forward.served_by_all_ranks():
            runner = self._forward.runner()
            check_model(self.model, self._forward, runner.decoder)
            self._check_methods()
            if arguments.get("custom_generate") is None:
                check_prompt(arguments)
            drafting = self._drafting.read(self.model, runner.decoder, arguments) if speculates else None
            plain = without_drafts(arguments, self.model)
            self._check_mode(plain)
        plain = with_stop_strings_as_criterion(plain, self.model)
        note = functools.partial(setattr, self, "last_call")
        # transformers would stream the prompt, and then give a custom loop no streamer.
        loop = OwnLoop(
            self._forward, runner, drafting, plain.pop("streamer", None), note, given_cache(plain) is not None
        )
        return self.original(**plain | {"custom_generate": loop.run})

    def _check_methods(self) -> None:
        model = self.model
        for name in _STOCK_METHODS:
            if not is_stock(getattr(type(model), name)) or (name != "generate" and is_replaced(model, name)):
                raise Unserved(f"{name} was replaced")

    def _check_mode(self, arguments: dict[str, Any]) -> None:
        """What must be known before transformers prepares the call, since it prepares less for a custom loop."""
        for name in _UNSERVED_ARGUMENTS:
            if arguments.get(name):
                raise Unserved(f"{name} was passed")
        if (mode := mode_of(self.model, arguments)) not in PLAIN_MODES:
            raise Unserved(f"the mode is {mode.value.replace('_', ' ')}")
        for name in _UNSERVED_SETTINGS:
            value = stated(name, arguments, self.model)
            if value not in (None, False) and not (name == "cache_implementation" and value in _DEFAULT_CACHES):
                raise Unserved(f"{name} is set")
