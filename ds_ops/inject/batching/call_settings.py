"""Reads the settings of a `generate_batch` call as transformers does, and puts them in the Batcher's terms."""

import dataclasses
from typing import Any, NamedTuple

import transformers
from torch import Tensor

from ds_ops.batching.sampling import Sampling
from ds_ops.batching.settings import end_tokens_of, lacking_settings, read_settings, settings_in_effect
from ds_ops.loading.reader import Unserved

_NAMED_ARGUMENTS = {
    "inputs", "generation_config", "continuous_batching_config", "record_timestamps", "progress_bar",
    "persistent_manager", "warmup", "max_new_tokens",
}  # fmt: skip
# What transformers' manager does not apply of a generation config, with the value that asks for nothing.
_NOT_APPLIED = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "num_beams"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("stop_strings", "max_time", "dola_layers", "prompt_lookup_num_tokens"), None),
}
_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
# Of a `ContinuousBatchingConfig`. A field that is in neither set must have its default.
_FOLLOWED_FIELDS = {
    "return_logprobs", "seed", "allow_block_sharing", "max_requests_per_batch", "max_memory_percent", "num_blocks",
    "page_size", "block_size",
}  # fmt: skip
_TUNING_FIELDS = {
    "num_sectors", "max_batch_tokens", "max_blocks_per_request", "use_async_batching", "use_cuda_graph",
    "q_padding_interval_size", "kv_padding_interval_size", "varlen_compile_config", "decode_compile_config",
    "default_compile_level", "use_default_compile_configs", "max_cached_graphs", "scheduler_type", "safety_margin",
    "auto_switch_to_flash", "cpu_offload_space", "cpu_offload_space_safety_threshold", "max_queue_size",
    "per_request_processors", "disable_nccl_graph_mixing", "cpu_group_timeout",
}  # fmt: skip


class BatchSettings(NamedTuple):
    sampling: Sampling  # with no seed, and with no `max_new_tokens` if the call has no limit
    sequences: int  # for each prompt
    batching: Any  # the `ContinuousBatchingConfig`


def read_batch_settings(model: Any, arguments: dict[str, Any], vocabulary: int) -> BatchSettings:
    """Raises `Unserved` for a setting that only transformers' manager can follow."""
    if arguments.get("persistent_manager"):
        raise Unserved("persistent_manager is set")
    if getattr(model, "_cached_continuous_batching_manager", None) is not None:
        raise Unserved("the model keeps the manager of a call with persistent_manager")
    config = _generation_config(model, arguments)
    batching = _batching_config(arguments, config)
    warping = _warping(model, config)
    if batching.return_logprobs and warping:
        raise Unserved(f"return_logprobs asks for the probabilities after {' and '.join(warping)}")
    # Every field is stated, since the Batcher takes the others from the model's config, which the call may replace.
    neutral: dict[str, Any] = {"temperature": 1 if config.do_sample else 0, "top_k": 0, "top_p": 1, "min_p": 0}
    sampling = Sampling(
        max_new_tokens=_max_new_tokens(arguments, config),
        min_new_tokens=0,
        repetition_penalty=1,
        presence_penalty=0,
        frequency_penalty=0,
        stop=(),
        stop_token_ids=end_tokens_of(config, vocabulary),
        ignore_eos=True,
        logprobs=0 if batching.return_logprobs else None,
        **neutral | warping,
    )
    try:
        read_settings(sampling, transformers.GenerationConfig(), vocabulary)
    except ValueError as error:
        raise Unserved(str(error)) from None
    return BatchSettings(sampling, config.num_return_sequences or 1, batching)


def ignored_settings(model: Any, arguments: dict[str, Any]) -> list[str]:
    """The names of those that would change `generate`'s result, and that transformers' `generate_batch` drops."""
    config = _generation_config(model, arguments)
    names = settings_in_effect(config, _NOT_APPLIED)
    if config.max_length is not None and _max_new_tokens(arguments, config) is None:
        names.append("max_length")
    for name, value in arguments.items():
        if name not in _NAMED_ARGUMENTS and name not in names and not _is_redundant(name, value, config):
            names.append(name)
    return names


def _is_redundant(name: str, value: Any, config: Any) -> bool:
    """`generate(cache_implementation="paged")` hands on its keyword arguments, beside a config that holds them."""
    if name == "input_ids":
        return config.cache_implementation == "paged"
    if name == "attention_mask" and isinstance(value, Tensor):
        return bool(value.all())
    stated = getattr(config, name, None)
    return value is None or value is stated or (isinstance(value, int | float | str | list) and value == stated)


def _generation_config(model: Any, arguments: dict[str, Any]) -> Any:
    """Unlike in `generate`, one that is passed takes nothing from the model's own."""
    return model.generation_config if arguments.get("generation_config") is None else arguments["generation_config"]


def _max_new_tokens(arguments: dict[str, Any], config: Any) -> int | None:
    return config.max_new_tokens if arguments.get("max_new_tokens") is None else arguments["max_new_tokens"]


def _batching_config(arguments: dict[str, Any], config: Any) -> Any:
    kind = transformers.ContinuousBatchingConfig
    if (batching := arguments.get("continuous_batching_config")) is None:
        held = getattr(config, "continuous_batching_config", None)
        batching = held if isinstance(held, kind) else kind()
    for field in dataclasses.fields(kind):
        if field.name not in _FOLLOWED_FIELDS | _TUNING_FIELDS and getattr(batching, field.name) != field.default:
            raise Unserved(f"{field.name} is {getattr(batching, field.name)!r}")
    return batching


def _warping(model: Any, config: Any) -> dict[str, Any]:
    """The fields of `Sampling` that stand for the processors which transformers' manager would run."""
    fields = {}
    for processor in model._get_logits_processor(config):
        kind = type(processor)
        if kind in _WARPERS:
            fields[_WARPERS[kind]] = getattr(processor, _WARPERS[kind])
        elif kind is not transformers.LogitNormalization and processor.supports_continuous_batching is not False:
            names = [name for name in lacking_settings(config) if name not in _NOT_APPLIED]
            raise Unserved(f"the Batcher lacks {', '.join(names) or kind.__name__}")
    return fields
