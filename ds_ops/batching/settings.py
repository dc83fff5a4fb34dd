"""Checks a `Sampling`, and fills in what it leaves out."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ds_ops.batching.adapters import AdapterNames
from ds_ops.batching.sampling import Sampling
from ds_ops.options import Choice

MOST_TOP_LOGPROBS = 128
_NO_ADAPTERS = AdapterNames({}, {})
_LEAST_TEMPERATURE = 1e-6  # a lower one is greedy, since its scores might overflow
_LARGEST = 1e6  # of a penalty, a bias or a temperature, for the same reason
# What a generation config may hold that would change `generate`'s tokens, with the value that changes nothing.
_LACKING = {
    **dict.fromkeys(("num_beams", "typical_p", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "min_length", "penalty_alpha"), 0),
    **dict.fromkeys(("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "top_h"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("watermarking_config", "max_time", "dola_layers"), None),
}


class Settings(NamedTuple):
    """A `Sampling` that is complete and sound."""

    most_tokens: int | None  # None for as many as `most_length`, the context and the pool allow
    most_length: int | None
    least_tokens: int
    choice: Choice  # without the seed and the penalty
    seed: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    bias: tuple[np.ndarray, np.ndarray] | None  # tokens and amounts
    stop: tuple[str, ...]
    end_tokens: frozenset[int]
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: str | None
    regex: str | None
    adapter: int  # its number; 0 for the model as it is
    # The server alone sets the rest.
    lark: str | None = None  # a grammar in llguidance's own notation
    cache_salt: bytes = b""  # a cached prefix is shared only among equal salts
    shown_tokens: frozenset[int] = frozenset()  # special tokens whose names are part of the text
    keeps_stop: bool = False  # whether the text ends with its stop string or token

    @property
    def has_grammar(self) -> bool:
        return self.json_schema is not None or self.regex is not None or self.lark is not None


def lacking_settings(config: Any) -> list[str]:
    """The names of those in a generation config that no `Sampling` can follow."""
    return settings_in_effect(config, _LACKING)


def settings_in_effect(config: Any, neutrals: Mapping[str, Any]) -> list[str]:
    """The names of those that the config sets to other than the value that changes nothing."""
    return [name for name, neutral in neutrals.items() if getattr(config, name, None) not in (None, neutral, [])]


def end_tokens_of(config: Any, vocabulary: int) -> list[int]:
    tokens = np.ravel([] if config.eos_token_id is None else config.eos_token_id).tolist()
    return [token for token in tokens if 0 <= token < vocabulary]


def chat_end_tokens(config: Any, tokenizer: Any, vocabulary: int) -> list[int] | None:
    """An `eos_token_id` with the tokenizer's too, since a generation config may lack the token that closes a turn."""
    return sorted({*end_tokens_of(config, vocabulary), tokenizer.eos_token_id} - {None}) or None


def read_settings(
    sampling: Sampling | None, config: Any, vocabulary: int, adapters: AdapterNames = _NO_ADAPTERS
) -> Settings:
    """`config` is the model's generation config. Raises ValueError."""
    if not isinstance(sampling := Sampling() if sampling is None else sampling, Sampling):
        raise ValueError(f"the settings are a {type(sampling).__name__}: pass a ds_ops.Sampling")
    if not isinstance(sampling.ignore_eos, bool):
        raise ValueError(f"ignore_eos is {sampling.ignore_eos!r}: give True or False")
    read = _Reader(sampling, config, vocabulary)
    most, least = read.whole_number("max_new_tokens", 1), read.whole_number("min_new_tokens", 0) or 0
    if most is not None and least > most:
        if sampling.min_new_tokens is not None and sampling.max_new_tokens is not None:
            raise ValueError(f"min_new_tokens is {least}, above max_new_tokens of {most}: lower it")
        most, least = (least, least) if sampling.max_new_tokens is None else (most, most)
    factor, amount = "a number from 1e-6 to 1e6", "a number from -1e6 to 1e6"
    model_ends = [] if sampling.ignore_eos else end_tokens_of(config, vocabulary)
    json_schema, regex = read.grammar()
    return Settings(
        most_tokens=most,
        most_length=config.max_length if most is None else None,
        least_tokens=least,
        choice=read.choice(),
        seed=read.whole_number("seed", None),
        repetition_penalty=read.number("repetition_penalty", 1, lambda x: 1 / _LARGEST <= x <= _LARGEST, factor),
        presence_penalty=read.number("presence_penalty", 0, lambda x: abs(x) <= _LARGEST, amount),
        frequency_penalty=read.number("frequency_penalty", 0, lambda x: abs(x) <= _LARGEST, amount),
        bias=read.bias(),
        stop=read.stop(),
        end_tokens=frozenset(model_ends + read.tokens("stop_token_ids", sampling.stop_token_ids)),
        logprobs=read.top_count("logprobs"),
        prompt_logprobs=read.top_count("prompt_logprobs"),
        json_schema=json_schema,
        regex=regex,
        adapter=adapters.number_of(sampling.adapter),
    )


class _Reader(NamedTuple):
    sampling: Sampling
    config: Any
    vocabulary: int

    def value(self, name: str, config_name: str | None = None) -> tuple[Any, str]:
        """With the name that an error should give it."""
        if (own := getattr(self.sampling, name)) is not None:
            return own, name
        return getattr(self.config, config_name or name, None), f"the generation config's {config_name or name}"

    def number(self, name: str, default: float, is_allowed: Callable[[float], bool], allowed: str) -> float:
        value, name = self.value(name)
        if value is not None and not (_is_a(Real, value) and is_allowed(value)):
            raise ValueError(f"{name} is {value!r}: give {allowed}")
        return float(default if value is None else value)

    def whole_number(self, name: str, least: int | None) -> int | None:
        value, name = self.value(name)
        if value is not None and not (_is_a(Integral, value) and (least is None or value >= least)):
            raise ValueError(f"{name} is {value!r}: give a whole number{'' if least is None else f' from {least}'}")
        return None if value is None else int(value)

    def choice(self) -> Choice:
        sampling = self.sampling
        temperature = self.number("temperature", 1, lambda x: 0 <= x <= _LARGEST, "a number from 0 to 1e6")
        top_k = min(self.whole_number("top_k", 0) or 0, self.vocabulary)
        top_p = self.number("top_p", 1, lambda x: 0 < x <= 1, "a number above 0 and up to 1")
        min_p = self.number("min_p", 0, lambda x: 0 <= x <= 1, "a number from 0 to 1")
        is_asked = any(x is not None for x in (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p))
        if not (is_asked or self.config.do_sample) or temperature < _LEAST_TEMPERATURE:
            return Choice()
        return Choice(samples=True, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)

    def top_count(self, name: str) -> int | None:
        value = getattr(self.sampling, name)
        if value is None or isinstance(value, bool):
            return 0 if value else None
        if not (_is_a(Integral, value) and 0 <= value <= MOST_TOP_LOGPROBS):
            raise ValueError(f"{name} is {value!r}: give how many likely tokens to list, 0 to {MOST_TOP_LOGPROBS}")
        return min(int(value), self.vocabulary)

    def tokens(self, name: str, tokens: Any) -> list[int]:
        if tokens is not None and (not isinstance(tokens, Collection) or isinstance(tokens, str | bytes)):
            raise ValueError(f"{name} is {tokens!r}: give a list of token ids")
        tokens = [] if tokens is None else list(tokens)
        for token in tokens:
            if not (_is_a(Integral, token) and 0 <= token < self.vocabulary):
                raise ValueError(f"{name} holds {token!r}: give token ids from 0 to {self.vocabulary - 1}")
        return [int(token) for token in tokens]

    def bias(self) -> tuple[np.ndarray, np.ndarray] | None:
        bias = {} if self.sampling.logit_bias is None else self.sampling.logit_bias
        if not isinstance(bias, Mapping):
            raise ValueError(f"logit_bias is a {type(bias).__name__}: give a dict from token ids to numbers")
        for token, amount in bias.items():
            if not (_is_a(Real, amount) and (abs(amount) <= _LARGEST or amount == -math.inf)):
                raise ValueError(f"logit_bias[{token!r}] is {amount!r}: give a number from -1e6 to 1e6, or -inf")
        tokens = self.tokens("logit_bias", bias.keys())
        return (np.array(tokens, np.int32), np.array(list(bias.values()), np.float32)) if tokens else None

    def stop(self) -> tuple[str, ...]:
        stop, name = self.value("stop", "stop_strings")
        strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
        if not isinstance(strings, Collection) or not all(isinstance(each, str) and each for each in strings):
            raise ValueError(f"{name} is {stop!r}: give a string or a list of strings, none of them empty")
        return tuple(strings)

    def grammar(self) -> tuple[str | None, str | None]:
        schema, regex = self.sampling.json_schema, self.sampling.regex
        if schema is not None and regex is not None:
            raise ValueError("json_schema and regex are both given: leave out one of them")
        if not isinstance(regex, str | None):
            raise ValueError(f"regex is a {type(regex).__name__}: give the pattern as a string")
        if isinstance(schema, str | None):
            return schema, regex
        try:
            return json.dumps(schema, allow_nan=False), None
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is no JSON ({error}): give a dict, or its JSON text") from None


def _is_a(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
