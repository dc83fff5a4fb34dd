"""What is read from the arguments of `generate`, and refused, before transformers prepares the call."""

import copy
import os
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Cache, GenerationConfig
from transformers.generation import GenerationMode

from ds_ops.inject.rollback import cache_restored_on_error
from ds_ops.inject.tally import Tally
from ds_ops.inject.wrapping import by_names, names_after_first
from ds_ops.loading.eagle.checkpoint import is_speculator
from ds_ops.models.compat import given_cache

PLAIN_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_ASSISTED = GenerationMode.ASSISTED_GENERATION
_DEFAULTS = GenerationConfig._get_default_generation_params()
_DRAFT_SETTINGS = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")

_dropped_drafts = Tally("ds_ops generates without drafts")


def stated(name: str, arguments: dict[str, Any], *models: Any) -> Any:
    """A setting as the call or a model states it, without transformers' default."""
    if name in arguments:
        return arguments[name]
    configs = arguments.get("generation_config"), *(getattr(model, "generation_config", None) for model in models)
    return next((value for config in configs if (value := getattr(config, name, None)) is not None), None)


def without(name: str, arguments: dict[str, Any], model: Any) -> dict[str, Any]:
    """The call with a setting switched off, wherever it was stated. The caller's generation config stays as it is."""
    arguments = dict(arguments)
    if getattr(arguments.get("generation_config"), name, None) is not None:
        arguments["generation_config"] = copy.copy(arguments["generation_config"])
        setattr(arguments["generation_config"], name, None)
    if stated(name, arguments, model) is not None:
        arguments[name] = None
    return arguments


def mode_of(model: Any, arguments: dict[str, Any]) -> GenerationMode:
    """The mode of the call as it would be with no `assistant_model`."""
    settings: Any = _Settings(model, arguments)
    return GenerationConfig.get_generation_mode(settings)


class _Settings:
    """A cheap stand-in for the `GenerationConfig` that transformers will build for the call."""

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        self._model, self._arguments = model, arguments

    def __getattr__(self, name: str) -> Any:
        value = stated(name, self._arguments, self._model)
        return _DEFAULTS.get(name) if value is None else value


def generate(model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps `generate` on the attention tier. Its signatures differ there, but the input always comes first."""
    if len(args) > 1 and (named := by_names(names_after_first(stock), args[1:], kwargs)):
        args, kwargs = args[:1], named
    check_call(model, {"inputs": args[0]} | kwargs if args else kwargs)
    check_stock_drafter(model, kwargs, "the model is not on the fused tier")
    kwargs = without_wrong_drafts(model, kwargs) or kwargs
    with cache_restored_on_error(kwargs):
        return stock(*args, **kwargs)


def check_call(model: Any, arguments: dict[str, Any]) -> None:
    """Refuses the calls on which transformers fails with an error that misleads."""
    for name in ("inputs", "input_ids", "inputs_embeds", model.main_input_name):
        if isinstance(inputs := arguments.get(name), Tensor) and inputs.dim() > 1 and not len(inputs):
            raise ValueError(f"{name} is {list(inputs.shape)}, an empty batch: give generate at least one prompt")


def check_stock_drafter(model: Any, arguments: dict[str, Any], reason: str) -> None:
    """Refuses the drafters that transformers' loop cannot take. `reason` says why ours does not run."""
    assistant = arguments.get("assistant_model")
    if isinstance(assistant, str | os.PathLike):
        what, cure = "a drafter that is given by name", "leave it out, or pass a small model that is already loaded"
    elif is_speculator(assistant):
        what, cure = "an EAGLE drafter", "or leave out assistant_model"
    elif assistant is not None and _stops_on_strings(model, arguments):  # transformers gives a drafter no tokenizer
        what, cure = "stop_strings with an assistant_model", "leave out one of them, or end on eos_token_id"
    else:
        return
    raise ValueError(f"{what} needs ds_ops' loop, which cannot run because {reason}: change that, {cure}")


def without_wrong_drafts(model: Any, arguments: dict[str, Any]) -> dict[str, Any] | None:
    """The call without speculation, if transformers' would start from a filled cache. None for any other call.

    Its loop feeds the cached tokens a second time, and gives other tokens than the model's own.
    """
    cache, has_drafter = given_cache(arguments), arguments.get("assistant_model") is not None
    if not isinstance(cache, Cache) or not (has_drafter or mode_of(model, arguments) is _ASSISTED):
        return None
    if arguments.get("custom_generate") is not None or not cache.get_seq_length():
        return None
    _dropped_drafts.count("transformers' speculation gives wrong tokens when it starts from a filled cache")
    arguments = {name: value for name, value in arguments.items() if name != "assistant_model"}
    for name in _DRAFT_SETTINGS:
        arguments = without(name, arguments, model)
    return arguments


def _stops_on_strings(model: Any, arguments: dict[str, Any]) -> bool:
    return (
        stated("stop_strings", arguments, model) is not None
        and not any(stated(name, arguments, model) for name in ("speculation_type", "custom_generate"))
        and mode_of(model, arguments) in PLAIN_MODES
    )


def check_prompt(arguments: dict[str, Any]) -> None:
    """Refuses an empty prompt. Only for text-only decoders: other models may start from audio or an image."""
    ids = arguments.get("input_ids") if arguments.get("inputs") is None else arguments["inputs"]
    if isinstance(ids, Tensor) and ids.dim() == 2 and not ids.numel() and arguments.get("inputs_embeds") is None:
        raise ValueError(f"input_ids is {list(ids.shape)}, with no tokens: begin with one, such as the BOS token")
