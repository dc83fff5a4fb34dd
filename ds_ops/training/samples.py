"""The target's own samples as training text. They are drawn as the run goes, so it never runs out of new ones."""

import random
import re
from functools import partial
from itertools import takewhile

import torch

from ds_ops.training.corpus import Rows, mixed, shuffled
from ds_ops.training.target import Target

_USES = 4  # of each sample: drawing it costs more than a step on it
_OPENING_TOKENS = 24  # drawn at temperature 1, for variety
_TEMPERATURE = 0.7  # of the rest, which so lies between greedy and sampled text
_MOST_ROWS = {"cuda": 1024, "cpu": 16}  # drawn at once
# A chat model completes one of these to a request, and then answers that.
_REQUEST_STARTS = (
    *("What is", "What are", "What would", "Why do", "Why is", "How do I", "How does", "How can", "How many"),
    *("Who was", "Which", "When did", "Where can", "Is it", "Can you", "Could you explain", "Explain", "Explain why"),
    *("Describe", "Compare", "List", "Suggest", "Give me", "Tell me about", "Help me", "I am", "I need", "My"),
    *("Write a", "Write a story about", "Write an email to", "Write a Python function that", "Create", "Solve"),
)
_MARK = "\ue000"  # stands for the request in a rendered chat


class SampleCorpus:
    def __init__(
        self, target: Target, length: int, batch_size: int, held_out: int, seed: int, steps: int | None
    ) -> None:
        self._target, self._length, self._batch_size, self._seed = target, length, batch_size, seed
        at_once = _rows_at_once(target, length)
        batches = max(at_once // batch_size, 1)
        self._batches = min(batches, -(-steps // _USES)) if steps else batches
        self._drawn: tuple[int, Rows] | None = None
        self.held_out = self._draw(min(held_out, at_once), 0)

    def batch(self, step: int) -> Rows:
        epoch, index = divmod(step, self._batches)
        count, draw = self._batches * self._batch_size, 1 + epoch // _USES
        if self._drawn is None or self._drawn[0] != draw:
            self._drawn = draw, self._draw(count, draw)
        return self._drawn[1].take(shuffled(count, self._seed, epoch).view(-1, self._batch_size)[index])

    def _draw(self, count: int, draw: int) -> Rows:
        """Rows that go on past an end token, so that they are nearly full. Their openings do not count."""
        torch.manual_seed(mixed(self._seed, draw))
        tokenizer = self._target.tokenizer
        is_chat = tokenizer is not None and tokenizer.chat_template
        openings = self._chats(count, random.Random(mixed(self._seed, draw))) if is_chat else self._texts(count)
        longest, room = max(map(len, openings)), 3 * self._length // 4
        if draw == 0 and longest > room:
            raise ValueError(
                f"a chat with this target takes up to {longest} tokens before the answer: "
                f"give a --sequence-length of {2 * longest} or more"
            )
        openings = [opening[-room:] for opening in openings]  # one long request must not end a run
        lengths, new = torch.tensor([[len(opening)] for opening in openings]), self._length - min(longest, room)
        ids = torch.zeros(count, self._length, dtype=torch.int64)
        for row, opening, rest in zip(ids, openings, self._target.sample(openings, new, _TEMPERATURE), strict=True):
            row[: len(opening) + new] = torch.cat([torch.tensor(opening), rest])
        positions = torch.arange(self._length)
        return Rows(ids, (positions >= lengths - 1) & (positions < lengths + new))

    def _texts(self, count: int) -> list[list[int]]:
        """They start as a document does, or with any token where the model has none for that."""
        config, vocabulary = self._target.model.config, self._target.head.vocabulary
        marks = [token for token in (config.bos_token_id, config.eos_token_id) if token in range(vocabulary)]
        starts = [marks[:1]] * count if marks else torch.randint(vocabulary, (count, 1)).tolist()
        return [start + rest for start, rest in zip(starts, self._vary(starts), strict=True)]

    def _chats(self, count: int, chance: random.Random) -> list[list[int]]:
        tokenizer = self._target.tokenizer
        encode = partial(tokenizer, add_special_tokens=False)
        decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        chat = [{"role": "user", "content": _MARK}]
        try:
            rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the target's chat template refuses a lone request ({error}): give --data") from None
        before, found, after = rendered.partition(_MARK)
        if not found:
            raise ValueError("the target's chat template leaves out a request's text: give --data")
        specials = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}

        starts = [before + start for start in chance.choices(_REQUEST_STARTS, k=count)]
        prompts, chats = encode(starts)["input_ids"], []
        for start, prompt, rest in zip(starts, prompts, self._vary(prompts), strict=True):
            words = [*takewhile(lambda token: token not in specials, rest)]
            # With the token before them, since a tokenizer may drop the space that a text begins with.
            text = decode(prompt[-1:] + words)[len(decode(prompt[-1:])) :]
            chats.append(start + re.split(r"(?<=[.?!])\s|\n", text)[0] + after)  # the first sentence
        return encode(chats)["input_ids"]

    def _vary(self, prompts: list[list[int]]) -> list[list[int]]:
        return self._target.sample(prompts, min(_OPENING_TOKENS, self._length // 4), 1.0).tolist()


def _rows_at_once(target: Target, length: int) -> int:
    """On a GPU, their KV cache takes an eighth of the memory at most."""
    most = _MOST_ROWS[target.device.type]
    if target.device.type == "cpu":
        return most
    token = sum(target.decoder.keeps.token_bytes())
    memory = torch.cuda.get_device_properties(target.device).total_memory
    return max(min(most, memory // (8 * length * token)), 1)
