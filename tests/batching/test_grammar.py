"""Grammars, against Python's re and json."""

import json
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llguidance
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from ds_ops.batching.text.grammar import Grammars
from tests.batching.tokenizers import byte_fallback_tokenizer, byte_level_tokenizer

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["name", "age", "flags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=[byte_level_tokenizer, byte_fallback_tokenizer])
def tokenizer(request):
    return request.param()


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, len(tokenizer), [tokenizer.eos_token_id])


def allowed(grammars, grammar):
    return np.flatnonzero(np.unpackbits(grammars.masks([grammar]).view(np.uint8), bitorder="little")).tolist()


def spell(tokenizer, text):
    """The tokens of `text` in the middle of a line, where no tokenizer puts a space before it."""
    return tokenizer.encode("~" + text)[len(tokenizer.encode("~")) :]


def text_of(tokenizer, tokens):
    return tokenizer.decode(tokenizer.encode("~") + tokens, skip_special_tokens=True)[1:]


def after(grammar, tokens):
    for token in tokens:
        grammar.accept(token)
    return grammar


def random_text(tokenizer, grammars, grammar, seed):
    choose, tokens = random.Random(seed).choice, []
    while tokenizer.eos_token_id not in tokens:
        choices = allowed(grammars, grammar)
        assert grammar.is_complete == (choices == [tokenizer.eos_token_id])
        assert len(tokens) < 400
        tokens.append(choose(choices))
        grammar.accept(tokens[-1])
    assert grammar.is_complete
    return text_of(tokenizer, tokens)


@pytest.mark.parametrize(
    "regex", [r"\d{3}-\w{2}", "(yes|no)( the cat)?", "[日本🙂é]{1,3}", 'a/b\n"\\\\', "^.{2}$", "a*"]
)
@settings(max_examples=15)
@given(seed=st.integers())
def test_any_walk_through_the_masks_matches_the_regex(tokenizer, grammars, regex, seed):
    assert re.fullmatch(regex, random_text(tokenizer, grammars, grammars.compile(None, regex), seed), re.ASCII)


@settings(max_examples=30)
@given(seed=st.integers())
def test_any_walk_through_the_masks_fits_the_schema(tokenizer, grammars, seed):
    person = json.loads(random_text(tokenizer, grammars, grammars.compile(json.dumps(PERSON), None), seed))
    assert list(person) == PERSON["required"]
    assert len(person["name"]) <= 4 and 0 <= person["age"] <= 120
    assert len(person["flags"]) <= 2 and all(isinstance(flag, bool) for flag in person["flags"])


def test_every_token_that_can_lead_to_a_match_is_allowed(tokenizer, grammars):
    texts = {token: text_of(tokenizer, [token]) for token in range(len(tokenizer))}
    expected = [token for token, text in texts.items() if text and " the cat".startswith(text)]
    assert allowed(grammars, grammars.compile(None, " the cat")) == expected


@pytest.mark.parametrize("layout", [{}, {"indent": 4}, {"separators": (",", ":")}])
@pytest.mark.parametrize("schema", [PERSON, {}, True])
def test_json_may_be_laid_out_in_the_usual_ways(tokenizer, grammars, layout, schema):
    text = json.dumps({"name": "日本", "age": 31, "flags": [True]}, ensure_ascii=False, **layout)
    assert after(grammars.compile(json.dumps(schema), None), spell(tokenizer, text)).is_complete


@pytest.mark.parametrize("text", ["", "{", '{"a"', '{"a":', '{"a":1', '{"a":[1,', "{}"])
@pytest.mark.parametrize("blank", [" ", "\n", "\t", "\r", "\n "])
def test_json_cannot_run_on_in_whitespace(tokenizer, grammars, text, blank):
    grammar = after(grammars.compile("{}", None), spell(tokenizer, text))
    with pytest.raises(RuntimeError):
        after(grammar, spell(tokenizer, blank) * 22)


@pytest.mark.parametrize("vocabulary", [288, 300, 384, 1000])
@pytest.mark.parametrize("ends", [[], [0], [95, 287], [299, 999]])
def test_masks_have_the_models_width_and_end_tokens(tokenizer, grammars, vocabulary, ends):
    ends = [token for token in ends if token < vocabulary]
    text_tokens = {token for token in allowed(grammars, grammars.compile(None, ".+")) if token < vocabulary} - {*ends}
    resized = Grammars(tokenizer, vocabulary, ends)
    grammar = resized.compile(None, ".+")
    masks = resized.masks([grammar])
    assert (masks.shape, masks.dtype) == ((1, -(-vocabulary // 32)), np.int32)
    assert resized.masks([]).shape == (0, masks.shape[1])
    assert allowed(resized, grammar) == sorted(text_tokens)
    assert allowed(resized, after(grammar, spell(tokenizer, "#"))) == sorted(text_tokens | {*ends})
    for end in ends:
        assert after(resized.compile(None, ".+"), [*spell(tokenizer, "#"), end]).is_complete


def test_a_tokenizer_needs_no_special_token():
    backend = Tokenizer(models.BPE({"a": 0, "b": 1}, []))
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    grammars = Grammars(tokenizer, 2, [])
    grammar = grammars.compile(None, "b")
    assert allowed(grammars, grammar) == [1]
    assert after(grammar, [1]).is_complete
    assert len(tokenizer) == 2


def test_requests_from_many_threads_each_get_their_own_row(tokenizer):
    grammars = Grammars(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    with ThreadPoolExecutor(4) as pool:
        batch = list(pool.map(lambda _: grammars.compile(None, "0123456789"), range(40)))
    for row, grammar in enumerate(batch):
        after(grammar, spell(tokenizer, "0123456789"[: row % 10]))
    for row, mask in enumerate(grammars.masks(batch)):
        (token,) = spell(tokenizer, str(row % 10))
        assert mask[token // 32] >> token % 32 & 1
        assert (mask == grammars.masks([batch[row]])[0]).all()


def test_a_grammar_is_not_compiled_again_for_every_request(grammars, monkeypatch):
    for _ in range(16):
        grammars.compile(json.dumps(PERSON), None)
    monkeypatch.delattr(llguidance, "LLMatcher")
    grammars.compile(json.dumps(PERSON), None)


def test_a_token_that_is_not_allowed_fails_that_request_alone(tokenizer, grammars):
    for token in (*spell(tokenizer, "b"), *tokenizer.all_special_ids, len(tokenizer)):
        grammar, neighbour = grammars.compile(None, "a"), grammars.compile(None, "a")
        for attempt in (token, tokenizer.eos_token_id):
            with pytest.raises(RuntimeError, match=f"fails at token {attempt}: ."):
                grammar.accept(attempt)
        assert not grammar.is_complete
        assert after(neighbour, spell(tokenizer, "a")).is_complete


@pytest.fixture
def cramped(tokenizer, monkeypatch):
    monkeypatch.setattr(llguidance, "LLParserLimits", partial(llguidance.LLParserLimits, max_lexer_states=150))
    return Grammars(tokenizer, len(tokenizer), [tokenizer.eos_token_id])


def test_an_error_in_a_mask_is_raised_by_the_next_accept(tokenizer, cramped):
    grammar = cramped.compile(None, "#{1,500}")
    with pytest.raises(RuntimeError, match="too many states"):
        for _ in range(400):
            grammar.accept(min(allowed(cramped, grammar), key=lambda token: token == tokenizer.eos_token_id))
    assert not grammar.is_complete


def test_requests_do_not_exhaust_each_others_lexer(tokenizer, cramped):
    regex = "[#%]*#[#%]{12}"  # thousands of states, of which one request visits a few
    batch, choose = [cramped.compile(None, regex) for _ in range(200)], random.Random(0).choice
    for _ in range(14):
        for grammar, mask in zip(batch, cramped.masks(batch), strict=True):
            (token,) = spell(tokenizer, choose("#%"))
            assert mask[token // 32] >> token % 32 & 1
            grammar.accept(token)


@pytest.mark.parametrize(
    ("schema", "regex", "cause"),
    [
        (None, None, "exactly one"),
        ("{}", "a", "exactly one"),
        (None, "(", "unclosed group"),
        (None, r"(a)\1", "backreferences"),
        (None, "(?=a)", "look-around"),
        (None, r"a[^\s\S]", "matches no text"),
        (None, "", "matches no text"),
        (None, "a\\", "escapes nothing"),
        (None, "\ud800", "surrogate"),
        ("{", None, "Expecting property name"),
        ("[]", None, "is a JSON object"),
        ("false", None, "is a JSON object"),
        pytest.param("[" * 100_000, None, "recursion", id="deep"),
        ('{"minimum": NaN}', None, "not JSON compliant"),
        ('{"type": "word"}', None, "Invalid type"),
        ('{"type": "integer", "minimum": 3, "maximum": 2}', None, "Unsatisfiable"),
        ('{"$ref": "#"}', None, "matches no text"),
        ('{"$ref": "#/$defs/absent"}', None, "absent"),
        ('{"type": "array", "uniqueItems": true}', None, "uniqueItems"),
        ('{"type": "string", "format": "poem"}', None, "poem"),
        ('{"oneOf": [{"type": "integer"}, {"type": "number"}]}', None, "oneOf"),
        ('{"properties": {"a": {"anyOf": [{"minlength": 3}]}}}', None, "'minlength' is no keyword"),
        ('{"x-guidance": {"lenient": true}}', None, "x-guidance"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(grammars, schema, regex, cause):
    with pytest.raises(ValueError, match=cause):
        grammars.compile(schema, regex)


def test_annotations_and_the_names_of_properties_are_not_taken_for_keywords(grammars):
    schema = {"title": "A", "x-note": 1, "properties": {"colour": {"default": {"hue": 1}, "description": "B"}}}
    grammars.compile(json.dumps(schema), None)


def test_a_grammar_needs_a_tokenizer_whose_tokens_are_bytes():
    words = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")))
    for tokenizer, cause in ((None, "needs a tokenizer"), (words, "byte-level or byte-fallback")):
        with pytest.raises(ValueError, match=cause):
            Grammars(tokenizer, 10, []).compile(None, "a")


def test_llguidance_is_not_loaded_before_the_first_grammar():
    program = "import runpy, sys; runpy.run_path(sys.argv[1])['Grammars'](None, 9, []); print(*sys.modules)"
    command = [sys.executable, "-c", program, sys.modules[Grammars.__module__].__file__]
    assert "llguidance" not in subprocess.check_output(command, text=True).split()
