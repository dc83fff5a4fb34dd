"""The server on a model with recurrent states."""

from tests.batching.oracle import alone, random_prompt
from tests.models.twins import random_model
from tests.server import models, servers


def test_several_choices_and_a_repeated_prompt_get_the_untouched_text(device):
    tokenizer, prompt = models.qwen_tokenizer(), random_prompt(90)
    untouched = random_model("qwen3_5_text", vocab_size=len(tokenizer))
    expected = tokenizer.decode(alone(untouched, prompt, 4), skip_special_tokens=True)
    with servers.in_threads(untouched, tokenizer, device, cache_tokens=512) as server:
        first, second = server.complete(prompt, max_tokens=4), server.complete(prompt, max_tokens=4, n=3)
        server.wait_until_idle()
    assert [choice.text for choice in (*first.choices, *second.choices)] == [expected] * 4
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 80]
