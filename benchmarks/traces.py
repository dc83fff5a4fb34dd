"""What the serving benchmark runs: model shapes, request traces, a tokenizer, and the hardware's limit for a trace."""

import random
import string
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import tokenizers
import torch
import transformers

TEMPERATURE = 0.6
_QWEN3 = {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
MODELS = {
    "qwen3-8b": transformers.Qwen3Config(
        hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_attention_heads=32, **_QWEN3
    ),
    "qwen3-0.6b": transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        tie_word_embeddings=True,
        **_QWEN3,
    ),
}

Length = int | tuple[int, int]  # fixed, or drawn from the least to the most


class Request(NamedTuple):
    prompt: list[int]
    output: int  # how many tokens it makes, since none ends early


class Trace(NamedTuple):
    """Requests that all arrive at once."""

    count: int
    prompt: Length
    output: Length
    prefix: int = 0  # tokens that all prompts begin with, before their own

    def requests(self, shift: int = 0) -> list[Request]:
        """The lengths are always the same. `shift` is added to each id, so that two runs share no cached prefix."""
        draw = random.Random(0)

        def length(stated: Length) -> int:
            return stated if isinstance(stated, int) else draw.randint(*stated)

        def tokens(count: int) -> list[int]:
            return [shift + draw.randrange(10, 10000) for _ in range(count)]

        prefix = tokens(self.prefix)
        return [Request(prefix + tokens(length(self.prompt)), length(self.output)) for _ in range(self.count)]


TRACES = {
    "mixed": Trace(256, (100, 1024), (100, 1024)),
    "short": Trace(1024, 128, 128),
    "long": Trace(128, (1024, 1920), 128),
    "shared": Trace(256, 128, 128, prefix=4096),
}


def check_lengths(requests: Iterable[Request], outputs: Iterable[Sized]) -> None:
    for number, (request, tokens) in enumerate(zip(requests, outputs, strict=True)):
        if len(tokens) != request.output:
            raise RuntimeError(f"request {number} made {len(tokens)} tokens, and the trace asks for {request.output}")


def limit_seconds(config: Any, requests: list[Request], limits: dict[str, float]) -> float:
    """The longer of the products and the weights' reads, and then attention. No prefix counts as shared."""
    layers, hidden, head_size = config.num_hidden_layers, config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * head_size, config.num_key_value_heads * head_size
    layer_weights = layers * hidden * (2 * (queries + keys) + 3 * config.intermediate_size)
    head_weights = hidden * config.vocab_size
    product_flops = attention_flops = cache_bytes = 0.0
    for prompt, output in requests:
        product_flops += 2 * (layer_weights * (len(prompt) + output - 1) + head_weights * output)
        attention_flops += 2 * layers * queries * len(prompt) ** 2
        cache_bytes += 4 * layers * keys * (len(prompt) + output / 2) * (output - 1)
    weight_bytes = 2 * (layer_weights + head_weights) * max(request.output for request in requests)
    flop_rate, read_rate = 1e12 * limits["matmul_tflop_per_s"], 1e12 * limits["read_tb_per_s"]
    projections = max(product_flops / flop_rate, weight_bytes / read_rate)
    return projections + attention_flops / flop_rate + cache_bytes / read_rate


def random_model(name: str, device: str = "cuda", shapes: Mapping[str, Any] = MODELS, **options: Any) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(shapes[name], dtype=torch.bfloat16, **options)
    model.generation_config.eos_token_id = None
    return model.eval()


def byte_level_tokenizer(size: int) -> Any:
    """Every byte, an end token, and made-up words, a few of them with digits and punctuation."""
    spelling = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    names, draw = dict.fromkeys(sorted(spelling.alphabet())), random.Random(0)
    while len(names) < size - 1:
        [letters] = draw.choices([string.ascii_lowercase, string.digits, string.punctuation], [95, 1, 4])
        word = draw.choice(["", " "]) + "".join(draw.choices(letters, k=draw.randint(2, 8)))
        names[spelling.pre_tokenize_str(word)[0][0]] = None
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = spelling, tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>")
