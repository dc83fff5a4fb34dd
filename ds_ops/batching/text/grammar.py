"""Holds a request's text to a JSON schema or a regular expression, with llguidance."""

import itertools
import json
import os
import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_CACHED_MATCHERS = 512
_MOST_THREADS = 16
_WHITESPACE = r"\x20|\n[\x20\t]{0,20}"  # between two pieces of JSON: one space, or a new line and its indent
# Otherwise llguidance allows only its own tokenisation of fixed text, which may need a token that the model lacks.
_LARK_OPTIONS = '%llguidance {"no_forcing": true}'

_KEYWORDS_WITH_SCHEMAS = {
    "additionalItems", "additionalProperties", "allOf", "anyOf", "contains", "else", "if", "items", "not", "oneOf",
    "prefixItems", "propertyNames", "then", "unevaluatedItems", "unevaluatedProperties",
}  # fmt: skip
_KEYWORDS_WITH_NAMED_SCHEMAS = {"$defs", "definitions", "dependentSchemas", "patternProperties", "properties"}
_OTHER_KEYWORDS = {
    "$anchor", "$comment", "$dynamicAnchor", "$dynamicRef", "$id", "$recursiveAnchor", "$recursiveRef", "$ref",
    "$schema", "const", "contentEncoding", "contentMediaType", "default", "dependencies", "dependentRequired",
    "deprecated", "description", "discriminator", "enum", "example", "examples", "exclusiveMaximum",
    "exclusiveMinimum", "format", "id", "maxContains", "maxItems", "maxLength", "maxProperties", "maximum",
    "minContains", "minItems", "minLength", "minProperties", "minimum", "multipleOf", "pattern", "readOnly",
    "required", "title", "type", "uniqueItems", "writeOnly",
}  # fmt: skip


class Grammar:
    """One request's place in its grammar. It belongs to one thread at a time."""

    def __init__(self, compiler: "_Compiler", source: str, matcher: Any, lane: int) -> None:
        self._compiler = compiler
        self._source = source
        self._matcher = matcher
        self._lane = lane
        self._accepted: list[int] = []
        self._shares_lexer = True

    @property
    def is_complete(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def accept(self, token: int) -> None:
        """Moves past `token`. Raises RuntimeError if it is not allowed, or if the last mask could not be computed."""
        matched = self._compiler.matcher_tokens.get(token, token)
        if not self._consume(matched) and not (self._recover() and self._consume(matched)):
            raise RuntimeError(f"the grammar fails at token {token}: {self._matcher.get_error().strip()}")
        self._accepted.append(matched)

    def _fork(self) -> "Grammar":
        """A copy for trying tokens. It never starts over, so its errors leave this one as it is."""
        fork = Grammar(self._compiler, self._source, self._matcher.deep_copy(), self._lane)
        fork._shares_lexer = False
        return fork

    def _try(self, token: int) -> bool:
        """Moves a fork past a token that its mask allows. False if nothing can follow."""
        return self._consume(self._compiler.matcher_tokens.get(token, token)) and not self._matcher.is_stopped()

    def _consume(self, token: int) -> bool:
        return self._matcher.consume_token(token) and not self._matcher.is_error()  # in error, an end token passes

    def _recover(self) -> bool:
        """Starts over with a lexer of its own, once: another request may have exhausted the shared one."""
        if not self._shares_lexer:
            return False
        self._shares_lexer = False
        self._compiler.prototype.cache_clear()
        self._matcher = self._compiler.new_matcher(self._source)
        return self._matcher.consume_tokens(self._accepted) if self._accepted else True


class Grammars:
    """Compiles grammars, and computes their masks, for a model that has `vocabulary` logits."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._end_tokens = sorted({token for token in end_tokens if 0 <= token < vocabulary})
        self._lock = threading.Lock()
        self._compiler: _Compiler | None = None

    def compile(self, json_schema: str | None, regex: str | None, lark: str | None = None) -> Grammar:
        """A new request's grammar, from one of the three. It is safe from any thread."""
        if [json_schema, regex, lark].count(None) != 2:
            raise ValueError("a grammar is either a JSON schema or a regex: give exactly one of json_schema and regex")
        compiler = self._get_compiler()
        lane = next(compiler.lanes)
        source, prototype = compiler.prototype(json_schema, regex, lark, lane)
        return Grammar(compiler, source, prototype.deep_copy(), lane)

    def masks(self, grammars: Sequence[Grammar]) -> NDArray[np.int32]:
        """[n, ceil(vocabulary / 32)], with bit t % 32 of word t // 32 set where token t is allowed.

        A grammar that is complete or in error allows the end tokens alone, which is nothing if the model has none.
        """
        if not grammars:
            return np.empty((0, _words(self._vocabulary)), np.int32)
        compiler = self._get_compiler()
        # Each thread takes a run of this list, and so seldom waits for another lane's lexer.
        rows = sorted(range(len(grammars)), key=lambda row: grammars[row]._lane)
        masks = compiler.masks([(grammars[row]._matcher, row) for row in rows])
        for row, grammar in enumerate(grammars):
            if grammar._matcher.is_error() and grammar._recover():
                masks[row] = compiler.masks([(grammar._matcher, 0)])[0]
        return masks

    def masks_along(self, grammars: Sequence[Grammar], chains: Sequence[list[int]]) -> list[list[NDArray[np.int32]]]:
        """For each grammar its mask, and the one after each token of its chain for as long as it can go on.

        The grammars stay where they are.
        """
        masks, forks = [[mask] for mask in self.masks(grammars)], dict[int, Grammar]()
        following = list(range(len(grammars)))
        for place in range(max(map(len, chains), default=0)):
            following = [row for row in following if place < len(chains[row])]
            following = [row for row in following if _allows(masks[row][-1], chains[row][place])]
            forks = {row: forks.get(row) or grammars[row]._fork() for row in following}
            forks = {row: fork for row, fork in forks.items() if fork._try(chains[row][place])}
            after = zip(forks, self.masks(list(forks.values())), strict=True)
            sound = {row: mask for row, mask in after if not forks[row]._matcher.is_error()}
            following = list(sound)
            for row, mask in sound.items():
                masks[row].append(mask)
        return masks

    def _get_compiler(self) -> "_Compiler":
        with self._lock:
            if self._compiler is None:
                self._compiler = _Compiler(self._tokenizer, self._vocabulary, self._end_tokens)
            return self._compiler


class _Compiler:
    """llguidance's view of the model's vocabulary, and the matchers that requests are copied from.

    Copies of a matcher share its lexer, which makes them cheap and keeps it warm, but only one thread can use it at a
    time. So a grammar has one prototype in each of as many lanes as there are threads.
    """

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: list[int]) -> None:
        import llguidance
        import llguidance.numpy

        if tokenizer is None:
            raise ValueError("a grammar needs a tokenizer: give the Batcher the model's own")
        self._llguidance = llguidance
        self._vocabulary = vocabulary
        self._end_tokens = end_tokens
        # llguidance needs an end token that the tokenizer has. The model's may be none such, so they get a stand-in.
        backend, self._stand_in = _with_special_token(tokenizer.backend_tokenizer)
        self._width = max(vocabulary, backend.get_vocab_size())
        # Unless it is an end token itself, the stand-in's own id maps to one that no matcher accepts.
        self.matcher_tokens = {self._stand_in: self._width} | dict.fromkeys(end_tokens, self._stand_in)
        try:
            self._tokenizer = llguidance.LLTokenizer(backend.to_str(), n_vocab=self._width, eos_token=self._stand_in)
        except ValueError as error:
            raise ValueError(
                f"grammars need a byte-level or byte-fallback tokenizer ({error}): leave out json_schema and regex"
            ) from error
        self._limits = llguidance.LLParserLimits(verbose_errors=False)
        threads = min(os.cpu_count() or 1, _MOST_THREADS)
        self._executor = llguidance.LLExecutor(threads)
        self.lanes = itertools.cycle(range(threads))
        self.prototype = lru_cache(_CACHED_MATCHERS)(self._new_prototype)

    def new_matcher(self, source: str) -> Any:
        return self._llguidance.LLMatcher(self._tokenizer, source, log_level=0, limits=self._limits)

    def masks(self, matchers_and_rows: list[tuple[Any, int]]) -> NDArray[np.int32]:
        """The matchers' masks, at the model's width and with the model's end tokens."""
        masks = np.empty((len(matchers_and_rows), _words(self._width)), np.int32)
        self._llguidance.numpy.fill_next_token_bitmask_par(self._executor, matchers_and_rows, masks)
        bits = masks.view(np.uint32)
        may_end = bits[:, self._stand_in // 32] >> self._stand_in % 32 & 1
        for token in (self._stand_in, *self._end_tokens):
            bits[:, token // 32] &= ~np.uint32(1 << token % 32)
        for token in self._end_tokens:
            bits[:, token // 32] |= may_end << token % 32
        if used_bits := self._vocabulary % 32:
            bits[:, self._vocabulary // 32] &= (1 << used_bits) - 1
        return np.ascontiguousarray(masks[:, : _words(self._vocabulary)])

    def _new_prototype(
        self, json_schema: str | None, regex: str | None, lark: str | None, lane: int
    ) -> tuple[str, Any]:
        name = "grammar" if lark is not None else "regex" if json_schema is None else "json_schema"
        try:
            if lark is None:
                lark = f"start: {regex_rule(regex or '') if json_schema is None else schema_rule(json_schema)}"
            source = f"{_LARK_OPTIONS}\n{lark}"
            matcher = self.new_matcher(source)
            self._check(matcher)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the {name} cannot be used: correct or simplify it. The cause: {error}") from None
        return source, matcher

    def _check(self, matcher: Any) -> None:
        if fault := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise ValueError(fault.strip())
        probe = matcher.deep_copy()
        allowed = sum(word.bit_count() for word in self.masks([(probe, 0)]).view(np.uint32)[0].tolist())
        if probe.is_error() and "NoExtension" not in probe.get_error():
            raise ValueError(probe.get_error().strip())
        if probe.is_error() or allowed == (len(self._end_tokens) if probe.is_accepting() else 0):
            raise ValueError("it matches no text that the model can write")


def regex_rule(regex: str) -> str:
    """The right side of a Lark rule that matches the regex."""
    import llguidance

    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance lets this pass
        raise ValueError("it ends in a backslash that escapes nothing")
    return f"/{llguidance.regex_to_lark(regex, use_ascii='dw')}/"  # \d and \w as in a schema's patterns


def schema_rule(text: str) -> str:
    """The same for a JSON schema."""
    schema = json.loads(text)
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError('a schema is a JSON object, such as {"type": "object"}')
    _check_keywords(schema)
    options = {"x-guidance": {"whitespace_pattern": _WHITESPACE}}
    return f"%json {json.dumps(schema | options, allow_nan=False)}"


def _check_keywords(schema: Any) -> None:
    """llguidance refuses the keywords that it does not support, but skips those that it does not know."""
    if isinstance(schema, list):
        for item in schema:
            _check_keywords(item)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword in _KEYWORDS_WITH_SCHEMAS:
                _check_keywords(value)
            elif keyword in _KEYWORDS_WITH_NAMED_SCHEMAS:
                _check_keywords(list(value.values()) if isinstance(value, dict) else None)
            elif keyword == "x-guidance":
                raise ValueError("x-guidance could switch off parts of the schema, and is not supported")
            elif keyword not in _OTHER_KEYWORDS and not keyword.startswith("x-"):
                raise ValueError(f"{keyword!r} is no keyword of JSON Schema (a note of your own begins with 'x-')")


def _with_special_token(backend: Tokenizer) -> tuple[Tokenizer, int]:
    """`backend` and one of its special tokens, or a copy with such a token if it has none."""
    if special := [index for index, token in backend.get_added_tokens_decoder().items() if token.special]:
        return backend, min(special)
    extended = Tokenizer.from_str(backend.to_str())
    extended.add_special_tokens(["<|end of grammar|>"])
    return _with_special_token(extended)


def _allows(mask: NDArray[np.int32], token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def _words(tokens: int) -> int:
    return -(-tokens // 32)
