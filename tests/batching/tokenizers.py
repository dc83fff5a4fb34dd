"""Small tokenizers, built in memory. Each call gives a new one, which a test may change."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

CHAT_TOKENS = ["<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role + '\n' + message.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
_CORPUS = [
    "Hello world, the cat sat on the mat and then the other cat said hello to the world.\n\n",
    'Once upon a time there was a user and an assistant: {"name": "Ann", "age": 31, "ok": true}',
    "a é a è a ü 日本 a 語 a 🙂 a 🙃 \ufffd",
]


def byte_level_tokenizer():
    """Like Qwen's: 352 tokens, no BOS, and <|im_end|> as EOS. Some tokens end in the middle of a character."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_byte_level_json()),
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )


def byte_fallback_tokenizer():
    """Like Llama 2's: 361 tokens, <s> as BOS and </s> as EOS. It spells a rare character with tokens like <0xE6>."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_byte_fallback_json()),
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template="{{ bos_token }}" + CHAT_TEMPLATE,
    )


@cache
def _byte_level_json():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=349, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_CORPUS, trainer)
    backend.add_special_tokens(["<|endoftext|>", *CHAT_TOKENS])
    return backend.to_str()


@cache
def _byte_fallback_json():
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    learner.train_from_iterator([*_CORPUS[:2], "é \ufffd"], trainers.BpeTrainer(vocab_size=100, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    special = ["<unk>", "<s>", "</s>"]
    names = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {name: token for token, name in enumerate(names)}
    merges = [tuple(pair) for pair in learned["merges"]]

    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens([*special, *CHAT_TOKENS])
    return backend.to_str()
