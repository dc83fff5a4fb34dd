"""The server on a vision-language model."""

import openai
import pytest

from tests.batching.oracle import alone
from tests.models.vision_language import IMAGE, random_model
from tests.server import models, servers


@pytest.mark.slow
def test_it_serves_text_and_refuses_images(tmp_path):
    tokenizer, prompt = models.qwen_tokenizer(), [5, 9, 2, 7]
    untouched = random_model("qwen3_vl", vocab_size=len(tokenizer))
    folder = models.save(tmp_path / "model", untouched, tokenizer)
    with servers.command(folder, tmp_path / "log", CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu") as server:
        [choice] = server.complete(prompt, max_tokens=6).choices
        assert choice.text == tokenizer.decode(alone(untouched, prompt, 6), skip_special_tokens=True)
        with pytest.raises(openai.BadRequestError, match="takes only text"):
            server.complete([*prompt, IMAGE], max_tokens=1)
        with pytest.raises(openai.BadRequestError, match=r"image|text"):
            server.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}])
