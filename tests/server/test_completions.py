"""/v1/completions of a real server, through OpenAI's client, against the untouched model."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.batching.oracle import alone, assert_greedy, logits_of, random_prompt
from tests.server import models, servers
from tests.server.models import GREETED, GREETING, TOOLS, prompt_of
from tests.server.servers import NAME

IDS = {"return_token_ids": True}
ENDLESS = IDS | {"ignore_eos": True}


@pytest.fixture
def greeting(tokenizer):
    return prompt_of(tokenizer, GREETING, tools=TOOLS)


def test_text_and_ids_and_lists_of_either_get_the_models_tokens(server, untouched, tokenizer):
    texts = ["Once upon a time", "the cat"]
    prompts = [tokenizer.encode(text) for text in texts]
    for given, count in ((texts[0], 1), (prompts[0], 1), (texts, 2), (prompts, 2)):
        reply = server.complete(given, ENDLESS)
        assert [choice.index for choice in reply.choices] == list(range(count))
        for choice, prompt in zip(reply.choices, prompts, strict=False):
            assert (choice.prompt_token_ids, choice.finish_reason) == (prompt, "length")
            assert_greedy(untouched, prompt, choice.token_ids)
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            sum(map(len, prompts[:count])),
            16 * count,
        )


def test_many_streams_at_once_each_get_their_own_tokens(server, untouched):
    def stream(prompt):
        chunks = server.complete(prompt, ENDLESS, stream=True, max_tokens=24)
        return [token for chunk in chunks for token in chunk.choices[0].token_ids]

    prompts = [random_prompt(length) for length in range(3, 60, 3)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        for prompt, tokens in zip(prompts, pool.map(stream, prompts), strict=True):
            assert len(tokens) == 24
            assert_greedy(untouched, prompt, tokens)


def test_a_stream_shows_no_half_character_and_ends_with_its_usage(server, greeting):
    *chunks, last = server.complete(greeting, stream=True, max_tokens=50, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == GREETED
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert last.choices == [] and last.usage.prompt_tokens == len(greeting)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stop", "keeps", "text"),
    [("本 wor", False, "Hello 🙂 日"), (["x", "o 🙂"], True, "Hello 🙂"), ("world!", False, GREETED)],
)
def test_a_stop_string_across_tokens_does_not_leak(server, greeting, stream, stop, keeps, text):
    reply = server.complete(greeting, {"include_stop_str_in_output": keeps}, stop=stop, stream=stream, max_tokens=50)
    assert "".join(part.choices[0].text for part in (reply if stream else [reply])) == text


def test_a_seed_repeats_and_its_choices_differ(server):
    def draw(seed, n, **fields):
        return server.complete("a", ENDLESS, n=n, seed=seed, **{"temperature": 2} | fields)

    three = [choice.token_ids for choice in draw(1, 3).choices]
    assert len(set(map(tuple, three))) == 3
    assert draw(1, 1).choices[0].token_ids == three[0] != draw(2, 1).choices[0].token_ids
    streamed = [[], [], []]
    for chunk in draw(1, 3, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert streamed == three
    assert len({tuple(choice.token_ids) for choice in draw(1, 8, temperature=openai.omit).choices}) > 1


@pytest.mark.parametrize("extra", [{"top_k": 1}, {"min_p": 1.0}, {"top_p": 1e-6}, {"top_p": 0}])
def test_each_filter_at_its_narrowest_is_greedy(server, untouched, extra):
    assert_greedy(untouched, [5, 6], server.complete([5, 6], ENDLESS | extra, temperature=5).choices[0].token_ids)


def test_bias_and_penalties_act_as_their_formulas_say(server, untouched):
    prompt, bias = random_prompt(9), {40: 9.0, 41: 8.0}
    fields = {"presence_penalty": 1.5, "frequency_penalty": 0.7, "logit_bias": {str(k): v for k, v in bias.items()}}
    tokens = server.complete(prompt, ENDLESS, max_tokens=30, **fields).choices[0].token_ids
    for place, scores in enumerate(logits_of(untouched, prompt + tokens)[len(prompt) - 1 : -1]):
        for token in {*bias, *tokens[:place]}:
            seen = tokens[:place].count(token)
            scores[token] += bias.get(token, 0) - 1.5 * bool(seen) - 0.7 * seen
        assert scores[tokens[place]] > scores.max() - 1e-3
    repeated = server.complete(prompt, IDS | {"repetition_penalty": 1.8}).choices[0].token_ids
    assert repeated == alone(untouched, prompt, 16, repetition_penalty=1.8)


def test_vllms_fields_decide_where_a_completion_ends(server, tokenizer, greeting):
    def choice(**extra):
        return server.complete(greeting, IDS | extra, max_tokens=40).choices[0]

    tokens = choice().token_ids
    assert tokens[-1] == tokenizer.eos_token_id
    assert choice(stop_token_ids=[tokens[0]]).token_ids == tokens[:1]
    assert choice(stop_token_ids=[tokens[0]]).text == ""
    assert choice(stop_token_ids=[tokens[0]], include_stop_str_in_output=True).text == tokenizer.decode(tokens[0]) != ""
    assert choice(include_stop_str_in_output=True).text == GREETED  # the end token is a special one
    assert len(choice(min_tokens=30).token_ids) >= 30
    assert choice(ignore_eos=True, skip_special_tokens=False).text.startswith(GREETED + tokenizer.eos_token)
    assert tokenizer.eos_token not in choice(ignore_eos=True).text


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_gives_the_models_log_probabilities_of_the_prompt(server, untouched, tokenizer, max_tokens):
    text = "Hello world, 語 said the cat"
    [choice] = server.complete(text, ENDLESS, echo=True, logprobs=2, max_tokens=max_tokens).choices
    tokens, logprobs = tokenizer.encode(text) + choice.token_ids, choice.logprobs
    assert choice.text.startswith(text) and len(choice.token_ids) == max_tokens
    expected = logits_of(untouched, tokens).log_softmax(1)[:-1]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    own = expected[range(len(expected)), tokens[1:]]
    assert logprobs.token_logprobs[1:] == pytest.approx(own.tolist(), abs=1e-3)
    for row, name, logprob, top in zip(
        expected, logprobs.tokens[1:], logprobs.token_logprobs[1:], logprobs.top_logprobs[1:], strict=True
    ):
        assert top[name] == logprob
        assert sorted(top.values(), reverse=True)[:2] == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)
    for name, offset in list(zip(logprobs.tokens, logprobs.text_offset, strict=True))[: len(tokens) - max_tokens]:
        assert name.startswith("bytes:") or choice.text.startswith(name, offset)


@pytest.mark.parametrize("name", ["qwen", "mistral"])
@pytest.mark.parametrize("skips", [False, True])
def test_offsets_follow_an_echo_with_special_tokens(name, skips, device):
    tokenizer = models.FORMATS[name].tokenizer()
    end = tokenizer.eos_token
    with servers.in_threads(models.untaught_model(tokenizer), tokenizer, device) as server:
        fields = {"echo": True, "logprobs": 0, "max_tokens": 0}
        [choice] = server.complete(f"a{end}b!", {"skip_special_tokens": skips}, **fields).choices
    offsets = dict(zip(map(str.strip, choice.logprobs.tokens), choice.logprobs.text_offset, strict=True))
    assert [offsets[token] for token in ("a", end, "b", "!")] == [0, 1, 1 + len(end), 2 + len(end)]


def test_vllms_prompt_logprobs_cover_a_prompt_of_many_chunks(server, untouched):
    prompt = random_prompt(1500)
    first, *rest = server.complete(prompt, {"prompt_logprobs": 1}, max_tokens=1).choices[0].prompt_logprobs
    expected = logits_of(untouched, prompt).log_softmax(1)[range(1499), prompt[1:]]
    own = [scores[str(token)]["logprob"] for token, scores in zip(prompt[1:], rest, strict=True)]
    assert first is None and own == pytest.approx(expected.tolist(), abs=5e-3)


def test_a_prefix_is_shared_only_within_its_salt_and_changes_no_token(server, untouched):
    prompt, cached = random_prompt(70, "salted"), []
    for salt in ("a", "a", "b", None, None, "b"):
        reply = server.complete(prompt, ENDLESS | {"cache_salt": salt})
        assert_greedy(untouched, prompt, reply.choices[0].token_ids)
        cached.append(reply.usage.prompt_tokens_details.cached_tokens)
    assert cached == [0, 64, 0, 0, 64, 64]


@pytest.mark.parametrize(
    ("structure", "texts"),
    [
        ({"regex": "(yes|no)!"}, {"yes!", "no!"}),
        ({"choice": ['a "b"', "c/\\d\n", "日本\x7f"]}, {'a "b"', "c/\\d\n", "日本\x7f"}),
        ({"choice": [f"label {number}" for number in range(3000)]}, {f"label {number}" for number in range(3000)}),
        ({"json": '{"enum": [1, true]}'}, {"1", "true"}),
    ],
)
def test_structured_outputs_hold_the_text(server, structure, texts):
    reply = server.complete("a", {"structured_outputs": structure}, n=8, temperature=3, seed=0, max_tokens=30)
    assert {choice.text for choice in reply.choices} <= texts


def test_guidellms_stream_has_usage_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        each.usage.completion_tokens for each in server.complete("a", ENDLESS, stream=True, stream_options=options)
    ]
    assert counts == sorted(counts) and counts[-2:] == [16, 16]


def test_the_model_is_listed_and_another_is_not_found(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve(NAME).id] == [NAME]
    with pytest.raises(openai.NotFoundError, match=f"ask for '{NAME}'"):
        server.client.completions.create(model="gpt-4", prompt="a")


def test_the_metrics_count_a_request(server):
    names = "prompt_tokens_total", "generation_tokens_total", "request_success_total", "prefix_cache_hits_total"
    timed = "time_to_first_token", "inter_token_latency", "e2e_request_latency", "request_queue_time"
    names += tuple(f"{name}_seconds_count" for name in timed)
    server.complete(random_prompt(20, "metrics"), max_tokens=1)
    server.wait_until_idle()
    before = list(map(server.metric, names))
    server.complete(random_prompt(20, "metrics"), ENDLESS, n=2, max_tokens=5)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [40, 10, 2, 32, 2, 8, 2, 2]
    assert server.metric("engine_process_resident_memory_bytes") > 0
