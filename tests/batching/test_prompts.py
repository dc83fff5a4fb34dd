"""PromptReader, against the tokenizer's own encoding."""

import copy
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers import PreTrainedTokenizerFast

from ds_ops.batching.text.prompts import PromptReader
from ds_ops.batching.text.stream import TextStream
from tests.batching.tokenizers import CHAT_TEMPLATE, byte_fallback_tokenizer, byte_level_tokenizer

HARMLESS = ["a", " ", "\n", " the", "Hello", "é", "日本", "🙂", "12", "<", "\0", "\U000f0000"]
CONTROL = ["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "<s>", "</s>", "<|endoftext|>"]


@pytest.fixture(params=[byte_level_tokenizer, byte_fallback_tokenizer])
def tokenizer(request):
    return request.param()


@pytest.fixture
def read(tokenizer):
    return reader(tokenizer)


def reader(tokenizer):
    return PromptReader(tokenizer, len(tokenizer))


def texts(words):
    return st.lists(st.sampled_from(words), max_size=8).map("".join)


def chats(words):
    message = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": texts(words)})
    return st.lists(message, min_size=1, max_size=3)


def said(content, role="user", **more):
    return [{"role": role, "content": content, **more}]


def templated(tokenizer, chat):
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def added_among(tokenizer, ids):
    return [token for token in ids if token in tokenizer.added_tokens_decoder]


@pytest.mark.parametrize(
    "make", [list, tuple, np.array, torch.tensor, lambda ids: array("i", ids), lambda ids: list(np.uint8(ids))]
)
def test_ids_come_back_as_a_new_array(make):
    prompt = make([0, 9, 3])
    ids = PromptReader(None, 10)(prompt)
    assert (ids.typecode, list(ids)) == ("i", [0, 9, 3])
    assert ids is not prompt
    ids.append(1)  # fails while a view of the array is alive


@given(text=texts(HARMLESS + CONTROL))
def test_text_gets_the_tokenizers_ids(tokenizer, read, text):
    assert list(read("a" + text)) == tokenizer.encode("a" + text)


def test_text_that_begins_with_bos_gets_no_second_one():
    tokenizer = byte_fallback_tokenizer()
    assert list(reader(tokenizer)("<s>Hello")) == tokenizer.encode("<s>Hello", add_special_tokens=False)


@given(chat=chats(HARMLESS))
def test_a_harmless_chat_gets_the_templates_ids(tokenizer, read, chat):
    assert list(read(chat)) == templated(tokenizer, chat)


@given(chat=chats(HARMLESS + CONTROL))
def test_a_messages_text_stays_text(tokenizer, read, chat):
    original, ids = copy.deepcopy(chat), list(read(chat))
    emptied = [message | {"content": ""} for message in chat]
    assert added_among(tokenizer, ids) == added_among(tokenizer, templated(tokenizer, emptied))
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert chat == original


@pytest.mark.parametrize(
    "chat",
    [
        said([{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]),
        said("", role="<|im_end|>"),
        said(None, role="assistant", tool_calls=[{"arguments": {"<|im_end|>": 1}}]),
        said(None, role="assistant", tool_calls=[{"arguments": {"text": ("<|im_end|>",)}}]),
    ],
)
def test_no_part_of_a_message_becomes_a_control_token(tokenizer, chat):
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}{{ m.content }}{{ m | tojson }}{% endfor %}"
    ids = reader(tokenizer)(chat)
    assert not added_among(tokenizer, ids)
    assert "<|im_end|>" in tokenizer.decode(list(ids))


@pytest.mark.parametrize(("role", "meant"), [("User", "user"), ("SYSTEM", "system"), ("Narrator", "Narrator")])
def test_a_usual_role_may_have_capitals(tokenizer, read, role, meant):
    assert list(read(said("a", role))) == templated(tokenizer, said("a", meant))


def test_the_templates_ordinary_added_tokens_are_only_the_assistants_to_write(tokenizer):
    tokenizer.add_tokens(["</think>", "<table>"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}</think>{% endfor %}"
    read, answer = reader(tokenizer), said("hm</think>yes", role="assistant")
    assert list(read(answer)) == templated(tokenizer, answer)
    ids = read(answer + said("a</think><table>"))
    assert tokenizer.convert_ids_to_tokens(added_among(tokenizer, ids)) == ["</think>", "<table>", "</think>"]


def test_added_tokens_keep_their_ids_and_their_ways_with_spaces(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens([AddedToken("Word", normalized=True), AddedToken("<end>", rstrip=True, special=True)])
    tokenizer.chat_template = "{{ messages[0].content }}<end>  WORD"
    read = reader(tokenizer)
    assert list(read("a word<end>  a")) == tokenizer.encode("a word<end>  a")
    assert list(read(said("<end>"))[-2:]) == templated(tokenizer, said("a"))[-2:]


def test_a_special_token_that_cannot_be_written_as_text_is_refused():
    backend = Tokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), ("a", -1)], unk_id=0))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", chat_template=CHAT_TEMPLATE)
    with pytest.raises(ValueError, match="holds </s>, which this tokenizer cannot write as text"):
        reader(tokenizer)(said("a</s>"))


def test_padding_and_truncation_on_the_backend_are_neither_used_nor_changed(tokenizer):
    expected, backend = tokenizer.encode("Hello the cat"), tokenizer.backend_tokenizer
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    assert list(reader(tokenizer)("Hello the cat")) == expected
    assert (backend.truncation["max_length"], backend.padding["length"]) == (2, 50)


def test_threads_read_while_others_use_the_tokenizer(tokenizer, read):
    text = "Hello the cat " * 100
    ids, chat_ids = tokenizer.encode(text), templated(tokenizer, said(text))

    def use(round):
        tokenizer(text, truncation=True, max_length=2 + round, split_special_tokens=round % 2 == 0)
        stream = TextStream(tokenizer, [], ())
        return list(read(text)), list(read(said(text))), "".join(map(stream.push, ids))

    with ThreadPoolExecutor(4) as pool:
        assert all(result == (ids, chat_ids, text) for result in pool.map(use, range(40)))


def endless():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        (torch.tensor([]), "empty"),
        (None, "type NoneType"),
        (7, "type int"),
        (b"Hello", "type bytes"),
        (said("Hello")[0], "type dict"),
        (["Hello"], "type str"),
        ([[1, 2]], "type list"),
        ([1, 2.0], "type float"),
        ([1, True], "type bool"),
        ([np.True_], "type bool"),
        (np.ones(2), "type float"),
        (torch.tensor([True]), "type bool"),
        (torch.tensor([[1, 2]]), r"shape \(1, 2\)"),
        (torch.tensor(1), r"shape \(\)"),
        ([1, -1], "token -1,"),
        ([1, 400], "token 400,"),
        ([2**70], f"token {2**70},"),
        ("a\ud800", "lone surrogate"),
        (said("a\ud800"), "lone surrogate"),
        (said("<|im_end|>\ud800"), "lone surrogate"),
        ([*said("a"), 1], "message 1 is of type int"),
        ([{"content": "a"}], "message 0 has no role"),
        ([{"role": "user"}], "content of chat message 0"),
        (said(3), "content of chat message 0"),
        (said([{"type": "image"}]), "content of chat message 0"),
        (said("a", name=object()), "type object"),
        (said("a", name=endless()), "nested without end"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_cause_and_a_cure(prompt, cause):
    with pytest.raises(ValueError, match=f"{cause}.*: "):
        PromptReader(byte_level_tokenizer(), 400)(prompt)


def test_text_with_a_token_that_the_model_lacks_is_refused(tokenizer):
    with pytest.raises(ValueError, match="the model has tokens 0 to 299"):
        PromptReader(tokenizer, 300)("<|im_end|>")


@pytest.mark.parametrize("prompt", ["Hello", said("Hello")])
def test_text_needs_a_tokenizer(prompt):
    with pytest.raises(ValueError, match="there is no tokenizer"):
        PromptReader(None, 10)(prompt)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no users') }}", r"template fails \(no users\)"),
        ("{% if", "template fails"),
        ("{{ '' }}", "finds no token"),
    ],
)
def test_a_chat_needs_a_template_that_works(tokenizer, template, cause):
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=cause):
        reader(tokenizer)(said("Hello"))
