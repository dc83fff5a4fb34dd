"""A server lists each adapter as a model, and a request's `model` picks it."""

import re

import openai
import pytest

from ds_ops.server.options import Options
from tests.batching.oracle import alone
from tests.models.adapters import saved, with_adapter
from tests.server import models, servers
from tests.server.servers import NAME


def test_each_endpoint_answers_with_the_adapter_that_it_is_asked_for(folder, tmp_path):
    untouched, tokenizer = models.taught("qwen")
    names = "first", "team/second"
    folders = {name: saved(untouched, tmp_path / f"seed={n}", n, lora_alpha=60) for n, name in enumerate(names)}
    flags = [each for name, path in folders.items() for each in ("--adapter", f"{name}={path}")]
    theirs = {NAME: untouched} | {name: with_adapter(untouched, path) for name, path in folders.items()}
    prompt, question = tokenizer.encode("Once upon"), [{"role": "user", "content": "Hello"}]
    with servers.command(folder, tmp_path / "log", *flags) as server:
        client, texts = server.client, set()
        assert [each.id for each in client.models.list()] == list(theirs)
        assert client.models.retrieve("first").parent == NAME
        for name, model in theirs.items():
            fields = {"model": name, "temperature": 0}
            extra = {"ignore_eos": True, "return_token_ids": True}
            reply = client.completions.create(prompt=prompt, max_tokens=8, extra_body=extra, **fields)
            assert (reply.model, reply.choices[0].token_ids) == (name, alone(model, prompt, 8, eos_token_id=None))
            chat = client.chat.completions.create(messages=question, max_tokens=16, **fields)
            response = client.responses.create(input=question, max_output_tokens=16, **fields)
            assert (chat.model, response.model) == (name, name)
            assert response.output_text == (chat.choices[0].message.content or "")
            texts.add(response.output_text)
            extra = {"structured_outputs": {"regex": "[0-9]{4}"}}
            assert re.fullmatch(
                "[0-9]{4}", client.completions.create(prompt="a", extra_body=extra, **fields).choices[0].text
            )
        assert len(texts) == 3
        with pytest.raises(openai.NotFoundError, match="or 'first' or"):
            client.completions.create(model="third", prompt="a")


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        *(([flag], "give NAME=FOLDER") for flag in ("folder", "=folder", "name=")),
        (["a=b", "a=c"], "twice"),
        (["base=b"], "the model's name"),
        ("a=b", "give a list"),
    ],
)
def test_a_bad_flag_is_named(flags, fault):
    with pytest.raises(ValueError, match=fault):
        Options(model="base", adapter=flags)
