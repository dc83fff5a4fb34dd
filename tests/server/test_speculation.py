"""A server with a drafter answers as one without, though a step may bring several tokens of a sequence."""

import pytest

from tests.server import servers
from tests.server.test_completions import ENDLESS

QUESTION = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def speculating(folder, tmp_path_factory):
    log = tmp_path_factory.mktemp("speculating") / "log"
    with servers.command(folder, log, "--drafter", str(folder), "--num-assistant-tokens", "4") as running:
        yield running


@pytest.mark.parametrize("fields", [{}, {"temperature": 2, "seed": 3, "n": 2, "presence_penalty": 1}], ids=str)
def test_a_completion_has_the_same_text_and_logprobs_whole_or_streamed(server, speculating, fields):
    fields = fields | {"max_tokens": 23, "logprobs": 2}
    plain, ours = (each.complete("Once upon", ENDLESS, **fields).choices for each in (server, speculating))
    chunks = [
        choice
        for chunk in speculating.complete("Once upon", ENDLESS, stream=True, **fields)
        for choice in chunk.choices
    ]
    for theirs, whole in zip(plain, ours, strict=True):
        parts = [chunk for chunk in chunks if chunk.index == whole.index]
        assert whole.text == "".join(part.text for part in parts) == theirs.text
        expected = pytest.approx(theirs.logprobs.token_logprobs, abs=2e-4)
        assert whole.logprobs.token_logprobs == expected and len(whole.logprobs.tokens) == 23
        assert [each for part in parts if part.logprobs for each in part.logprobs.token_logprobs] == expected


def test_a_chat_ends_at_its_end_token_in_the_middle_of_a_round(server, speculating):
    plain, ours = (each.chat(QUESTION) for each in (server, speculating))
    assert ours.choices == plain.choices and ours.usage.completion_tokens == plain.usage.completion_tokens
    speculating.wait_until_idle()


def test_the_metrics_count_the_drafts(server, speculating):
    names = [f"spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")]
    speculating.wait_until_idle()
    before = [speculating.metric(name) for name in names]
    speculating.complete("a", ENDLESS, max_tokens=16)
    assert [speculating.metric(name) - earlier for name, earlier in zip(names, before, strict=True)] == [3, 12, 12]
    assert [server.metric(name) for name in names] == [0, 0, 0]
