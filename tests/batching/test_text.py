"""TextStream, against the tokenizer's decoding of the whole."""

import gc
import time
import weakref
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from ds_ops.batching.text.stream import TextStream, check_tokenizer
from tests.batching.tokenizers import byte_fallback_tokenizer, byte_level_tokenizer

WORDS = ["a", "b", " ", "\n", " the", " cat", "é", "日本", "語", "🙂", "𝄞", "\ufffd"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=12).map("".join)


@pytest.fixture(scope="module", params=[byte_level_tokenizer, byte_fallback_tokenizer])
def tokenizer(request):
    return request.param()


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def decode(tokenizer, tokens):
    return tokenizer.decode(tokens, skip_special_tokens=True)


def spell(tokenizer, text):
    """The tokens of `text` in the middle of a line, where no tokenizer puts a space before it."""
    return encode(tokenizer, "~" + text)[len(encode(tokenizer, "~")) :]


def start(tokenizer, *stop):
    return TextStream(tokenizer, encode(tokenizer, "Hello"), stop)


def push_all(stream, tokens, may_stop=True):
    return "".join(stream.push(token, may_stop) for token in tokens)


def of_names(names, decoder):
    backend = Tokenizer(models.WordLevel({name: token for token, name in enumerate(names)}, names[0]))
    backend.decoder = decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend)


# A first token that holds U+FFFD keeps its space, which the tokenizer would strip.
@given(text=TEXTS.filter(lambda text: not text.lstrip().startswith("\ufffd")), data=st.data())
def test_the_text_continues_a_prompt_that_is_cut_anywhere(tokenizer, text, data):
    tokens = tokenizer.encode(text)
    silent = st.sampled_from([tokenizer.eos_token_id, len(tokenizer) + 5])
    for _ in range(data.draw(st.integers(0, 3))):
        position = data.draw(st.integers(0, len(tokens)))
        tokens[position:position] = [data.draw(silent)] * data.draw(st.integers(1, 9))
    cut = data.draw(st.integers(0, len(tokens)))
    whole = decode(tokenizer, tokens)
    from_the_start = push_all(TextStream(tokenizer, [], ()), tokens[:cut])

    continuation = push_all(TextStream(tokenizer, array("i", tokens[:cut]), ()), tokens[cut:])

    assert push_all(TextStream(tokenizer, [], ()), tokens) == whole
    assert whole.startswith(from_the_start)
    if "\ufffd" not in text:  # one that the prompt begins counts as the prompt's
        assert from_the_start + continuation == whole


@given(tokens=st.lists(st.integers(0, 360), max_size=30), cut=st.integers(0, 30))
def test_any_byte_level_tokens_give_what_the_tokenizer_decodes(tokens, cut):
    tokenizer = byte_level_tokenizer()
    prompt, answer = tokens[:cut], tokens[cut:] + encode(tokenizer, ".")
    text = push_all(TextStream(tokenizer, prompt, ()), answer)
    whole, before = decode(tokenizer, prompt + answer), decode(tokenizer, prompt)
    assert whole in (before + text, before.removesuffix("\ufffd") + text)


@given(data=st.lists(st.sampled_from([b"a", b" ", b"\xff", b"\x80", b"\xe6", b"\xf0\x9f", "é".encode()])).map(b"".join))
def test_invalid_fallback_bytes_spoil_only_themselves(data):
    tokenizer = byte_fallback_tokenizer()
    tokens = tokenizer.convert_tokens_to_ids([*(f"<0x{byte:02X}>" for byte in data), "▁the"])
    assert push_all(start(tokenizer), tokens) == (data + b" the").decode(errors="replace")


def test_a_character_that_is_never_completed_is_dropped_at_either_end(tokenizer):
    cut_character = spell(tokenizer, "𝄞")[:-1]
    stream = TextStream(tokenizer, encode(tokenizer, "Hello") + cut_character, ())
    assert push_all(stream, spell(tokenizer, " the") + cut_character) + stream.flush() == " the"


@given(text=TEXTS, stop=st.lists(TEXTS.map(lambda text: text[:4]).filter(bool), max_size=3), data=st.data())
def test_the_text_ends_before_the_first_stop_string_and_holds_back_no_more_than_it_must(tokenizer, text, stop, data):
    tokens = spell(tokenizer, text)
    unstoppable = data.draw(st.integers(0, len(tokens)))
    plain, stream = start(tokenizer), start(tokenizer, *stop)
    written = shown = ""
    for index, token in enumerate(tokens):
        before, written = len(written), written + plain.push(token)
        shown += stream.push(token, may_stop=index >= unstoppable)
        found = [at for at in range(len(written)) for s in stop if written.startswith(s, at) and at + len(s) > before]
        if found and index >= unstoppable:
            assert stream.stopped
            assert shown + push_all(stream, tokens) + stream.flush() == written[: min(found)]
            return
        doubtful = [at for at in range(len(written)) for s in stop if s[:-1].startswith(written[at:])]
        assert not stream.stopped
        assert shown == written[: min(doubtful, default=len(written))]
    assert shown + stream.flush() == text


def test_a_stop_string_ends_the_text_in_a_token_that_also_begins_a_character():
    tokenizer = of_names(["a", "b.æ"], decoders.ByteLevel())
    stream = TextStream(tokenizer, [0], (".",))
    assert (stream.push(1), stream.stopped) == ("b", True)


def test_a_stop_string_does_not_begin_in_the_prompt(tokenizer):
    assert push_all(start(tokenizer, "o the"), spell(tokenizer, " the")) == " the"


def test_an_empty_stop_string_is_refused(tokenizer):
    with pytest.raises(ValueError, match="stop string is empty"):
        start(tokenizer, "")


@pytest.mark.parametrize("run", ["special", "unknown", "invalid", "replacement"])
def test_a_long_run_of_tokens_without_finished_text_takes_linear_time(tokenizer, run):
    tokens = {
        "special": [tokenizer.eos_token_id],
        "unknown": [len(tokenizer)],
        "invalid": spell(tokenizer, "𝄞")[:1],
        "replacement": spell(tokenizer, "\ufffd"),
    }[run]
    begun = time.process_time()
    push_all(start(tokenizer, "stop"), tokens * 30_000)
    assert time.process_time() - begun < 2  # DecodeStream alone takes a minute


@pytest.mark.parametrize(
    ("names", "decoder"),
    [
        (["a", "▁b", "▁", "▁\ufffd"], decoders.Metaspace()),
        (["a", "##b", ".", "c"], decoders.WordPiece()),
        (["a", "b</w>", "c", "d</w>"], decoders.BPEDecoder()),
        (["a", "b", "c", "d"], None),
    ],
)
def test_other_decoders_are_served(names, decoder):
    tokenizer, tokens = of_names(names, decoder), [0, 1, 2, 2, 3, 1, 0]
    assert "a" + push_all(TextStream(tokenizer, tokens[:1], ()), tokens[1:]) == decode(tokenizer, tokens)


def test_a_decoder_that_rewrites_earlier_text_does_not_raise():
    tokenizer = of_names(["x", "a", "b"], decoders.Sequence([decoders.Fuse(), decoders.Replace("ab", "CDE")]))
    assert push_all(TextStream(tokenizer, [0], ()), [1, 2, 0]) == "abx"


def test_a_token_that_is_added_later_has_text():
    tokenizer = byte_level_tokenizer()
    token = len(tokenizer)
    assert start(tokenizer).push(token) == ""
    tokenizer.add_tokens(["<think>"])
    assert start(tokenizer).push(token) == "<think>"


def test_the_tokenizer_is_not_kept_alive():
    tokenizer = byte_level_tokenizer()
    check_tokenizer(tokenizer)
    reference = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("make", [lambda: "gpt2", ByT5Tokenizer, lambda: byte_level_tokenizer().backend_tokenizer])
def test_what_is_no_fast_transformers_tokenizer_is_refused(make):
    with pytest.raises(ValueError, match=r"AutoTokenizer\.from_pretrained"):
        check_tokenizer(make())


def test_a_tokenizer_without_text_is_refused():
    with pytest.raises(ValueError, match="no token for ordinary text"):
        check_tokenizer(of_names([" "], None))


def test_a_decoder_in_python_is_refused():
    tokenizer = byte_level_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Decoder.custom(object())
    with pytest.raises(ValueError, match="written in Python"):
        check_tokenizer(tokenizer)
