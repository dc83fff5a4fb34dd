"""How the target's samples begin: a chat model makes up a request, and any other the first words of a document."""

import random
import re
from functools import cached_property, partial
from itertools import takewhile

import torch

from ds_ops.training.target import Target

_OWN_TOKENS = 24  # of an opening, drawn at temperature 1 for variety
# A chat model completes one of these to a request.
_STARTS = (
    *("What is", "What are", "What would", "Why do", "Why is", "How do I", "How does", "How can", "How many"),
    *("Who was", "Which", "When did", "Where can", "Is it", "Can you", "Could you explain", "Explain", "Explain why"),
    *("Describe", "Compare", "List", "Suggest", "Give me", "Tell me about", "Help me", "I am", "I need", "My"),
    *("Write a", "Write a story about", "Write an email to", "Write a Python function that", "Create", "Solve"),
)
# Left to itself it keeps to a few subjects. So a word of its vocabulary follows one of these.
_STARTS_BEFORE_A_WORD = (
    *("What should I know about", "What is the history of", "What is the difference between", "How does", "Why do"),
    *("What are the benefits of", "Explain", "Describe the", "Tell me about", "Give me some advice on", "Discuss the"),
    *("Write an essay on", "Write a story about the", "Write a letter about", "Write a program for", "Summarize the"),
    *("Give me some ideas for", "Teach me about", "I have a problem with my", "How can I improve my", "Calculate the"),
)
_SHARE_WITH_A_WORD = 0.5
_WORDS = 8192  # the first in the vocabulary, which as a rule are the commonest
_MARK = "\ue000"  # stands for the request in a rendered chat


class Openings:
    def __init__(self, target: Target, length: int) -> None:
        """For sequences of `length` tokens."""
        self._target, self._own_tokens = target, min(_OWN_TOKENS, length // 4)

    def draw(self, count: int, seed: int) -> list[list[int]]:
        """The target's part comes from torch's generator."""
        tokenizer = self._target.tokenizer
        is_chat = tokenizer is not None and tokenizer.chat_template
        return self._chats(count, random.Random(seed)) if is_chat else self._texts(count)

    def _texts(self, count: int) -> list[list[int]]:
        """They start as a document does, or with any token where the model has none for that."""
        config, vocabulary = self._target.model.config, self._target.head.vocabulary
        marks = [token for token in (config.bos_token_id, config.eos_token_id) if token in range(vocabulary)]
        starts = [marks[:1]] * count if marks else torch.randint(vocabulary, (count, 1)).tolist()
        return [start + rest for start, rest in zip(starts, self._continue(starts), strict=True)]

    def _chats(self, count: int, chance: random.Random) -> list[list[int]]:
        tokenizer = self._target.tokenizer
        encode = partial(tokenizer, add_special_tokens=False)
        decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        before, after = self._around_a_request()
        specials = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}

        starts = [before + self._start(chance) for _ in range(count)]
        prompts, chats = encode(starts)["input_ids"], []
        for start, prompt, rest in zip(starts, prompts, self._continue(prompts), strict=True):
            words = [*takewhile(lambda token: token not in specials, rest)]
            # With the token before them, since a tokenizer may drop the space that a text begins with.
            text = decode(prompt[-1:] + words)[len(decode(prompt[-1:])) :]
            chats.append(start + re.split(r"(?<=[.?!])\s|\n", text)[0] + after)  # the first sentence
        return encode(chats)["input_ids"]

    def _around_a_request(self) -> tuple[str, str]:
        chat = [{"role": "user", "content": _MARK}]
        try:
            rendered = self._target.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the target's chat template refuses a lone request ({error}): give --data") from None
        before, found, after = rendered.partition(_MARK)
        if not found:
            raise ValueError("the target's chat template leaves out a request's text: give --data")
        return before, after

    def _start(self, chance: random.Random) -> str:
        if self._words and chance.random() < _SHARE_WITH_A_WORD:
            return f"{chance.choice(_STARTS_BEFORE_A_WORD)} {chance.choice(self._words)}"
        return chance.choice(_STARTS)

    @cached_property
    def _words(self) -> list[str]:
        """Tokens that begin a word, which byte-level BPE and SentencePiece each mark in their own way."""
        ids = self._target.tokenizer.get_vocab()
        words = [token for token in ids if re.fullmatch("[\u0120\u2581][A-Za-z][a-z]{4,}", token)]
        return [word[1:] for word in sorted(words, key=ids.get)[:_WORDS]]

    def _continue(self, prompts: list[list[int]]) -> list[list[int]]:
        return self._target.sample(prompts, self._own_tokens, 1.0).tolist()
