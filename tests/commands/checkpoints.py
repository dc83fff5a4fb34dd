"""A tiny checkpoint with a tokenizer, and what the untouched model answers."""

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.models.twins import random_model

CHARACTERS = ["<end>", "\n", *map(chr, range(32, 127))]


def save_tokenizer(folder, characters=CHARACTERS, **options):
    letters = Tokenizer(models.BPE({character: index for index, character in enumerate(characters)}, []))
    letters.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="<end>", **options).save_pretrained(folder)


def save_checkpoint(folder, family="llama", **options):
    model = random_model(family)
    model.save_pretrained(folder)
    save_tokenizer(folder, **options)
    return model


def answer_of(model, prompt, tokens):
    ids = model.lm_head.weight.new_tensor([[CHARACTERS.index(character) for character in prompt]]).long()
    answer = model.generate(ids, max_new_tokens=tokens, do_sample=False)[0, len(prompt) :]
    return "".join(CHARACTERS[token] for token in answer if token) + "\n"
