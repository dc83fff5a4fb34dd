"""What a call computes, in the form that the kernels and the fallback both take.

Letters, here and everywhere: B batch, S new tokens, T all keys, H query heads, Hkv KV heads, D head size.
"""

from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

# An additive term this low hides its key, so -inf and every dtype's `finfo.min` give one result.
HIDING_TERM = -65504.0
MAX_TREE_TOKENS = 64  # the bits of `Options.ancestors`
MAX_OFFERS = 8  # of a node of a `Tree`
FP8 = torch.float8_e4m3fn  # of an FP8 cache


class Operands(NamedTuple):
    """The tensors of a call that attends to a KV cache.

    `cache_lengths` counts the tokens before this call. None means that the caches are exactly T long, and that the new
    tokens go to their last S slots.
    """

    q: Tensor  # [B, S, H, D]
    k_cache: Tensor  # [B, Hkv, capacity, D]
    v_cache: Tensor
    k: Tensor | None = None  # [B, S, Hkv, D]: appended to the cache
    v: Tensor | None = None
    cache_lengths: Tensor | None = None  # int32 [B]
    # int32 [B + 1], for a ragged batch: q, k and v are [1, total, heads, D], and each sequence has the tokens between
    # two of these bounds.
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None  # the same for keys that are packed, not cached; only `attend` sets it
    place: Tensor | None = None  # int64 [2, 4]: `place_of` each cache; only `attend_placed` takes it


class CacheScales(NamedTuple):
    """An FP8 cache holds K / `keys` and V / `values`. A call attends to its own new tokens as they are stored."""

    keys: Tensor  # float32 [Hkv or 1]
    values: Tensor


class Options(NamedTuple):
    """How scores become weights: scaled, softcapped, given ALiBi, `key_bias` and `mask`, then cut to the band.

    Query i of S stands at position T - S + i. `mask` and `key_bias` hide the keys past their last dimension.
    A hidden key has no weight whatever its K holds, a key hidden from every query may hold anything in V too,
    and a query that sees no key gives zeros.

    With `ancestors` a causal call's new tokens form a tree: bit j says that a token follows from the earlier new token
    j, or is it. A token then stands right behind its parent, and of the new tokens sees its own branch alone.

    A head's sink is one more logit in its softmax, with no value. It is not scaled, softcapped, biased or hidden.

    A tuple, because a frozen dataclass takes several times as long to build, once for each decode call.
    """

    scale: float
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # float32 [B or 1, H]
    mask: Tensor | None = None  # bool, float16, bfloat16 or float32 [B or 1, H or 1, S or 1, any length]
    key_bias: Tensor | None = None  # float16, bfloat16 or float32 [B or 1, H or 1, 1, any length]
    ancestors: Tensor | None = None  # int64 [B, S]
    block_table: Tensor | None = None  # int32 [B, pages]: the caches are then [blocks, Hkv, block_size, D]
    cache_scales: CacheScales | None = None  # the caches are then FP8
    sinks: Tensor | None = None  # float16, bfloat16 or float32 [H], with any stride


class Norm(NamedTuple):
    """x / sqrt(mean(x^2) + eps) * (offset + weight) + bias, along the last axis, in float32."""

    centred: bool  # the mean is taken off first: a layer norm, not an RMS norm
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    offset: float = 0.0


class Rotation(NamedTuple):
    """A rotary embedding, and where the new tokens stand. An angle is the float32 product position x frequency."""

    inv_freq: Tensor  # float32 [R / 2], contiguous, on the queries' device
    interleaved: bool = False
    scale: float = 1.0
    positions: Tensor | None = None  # int64 [B or 1, S]; None means the queries' positions among the keys
    norms: tuple[Norm, Norm] | None = None  # of each query and each new key, before they turn


# The kernels know the named ones. Any other function runs in PyTorch.
Activation = Literal["relu", "silu", "gelu", "gelu_tanh"] | Callable[[Tensor], Tensor]


WeightFormat = Literal["fp8", "int8", "int4"]
CodeFormat = WeightFormat | Literal["mxfp4"]  # the last is read from checkpoints, and never made
CacheFormat = Literal["fp8", "plain"]


class QuantizedWeight(NamedTuple):
    """A matrix as codes times scales, laid out for the kernels. `fallback/quantized.py` makes and reads the layout.

    It is never stored, so it may change from one release to the next.
    """

    format: CodeFormat
    shape: tuple[int, int]  # outputs, inputs
    codes: Tensor  # uint8 [outputs, bytes], in whole runs of 32 inputs
    scales: Tensor  # float32 [outputs / scale_rows, inputs / group], rounded up, with any strides; or bytes
    group: int  # the inputs that share a scale: 32, 64, 128, or 0 for a whole row
    scale_rows: int = 1  # the outputs that share one: 1, or 128 for FP8 in blocks
    order: Tensor | None = None  # int32: the input that each code of a row takes. The number `inputs` is a zero
    rounds_tokens: bool = False  # with FP8 weights, many tokens may be rounded to FP8 too

    @property
    def device(self) -> torch.device:
        return self.codes.device


_Weight = TypeVar("_Weight", bound=Tensor | QuantizedWeight)


class Projection(NamedTuple, Generic[_Weight]):
    """Linear layers of one input, with their outputs side by side, and an activation.

    The weights are read where they lie, so they may be a model's own parameters. One that stands alone may also be
    the `t()` of a dense tensor, at the same speed.
    """

    weights: tuple[_Weight, ...]  # each [its outputs, inputs]
    biases: tuple[Tensor | None, ...]
    activation: Activation | None = None
    gated: bool = False  # the first half of the outputs, activated, scales the second
    is_output: bool = False  # it ends an attention or an MLP, by which the kernel plans its share of an SM
    # DeepSpeed's forms of a single weight. The kernels read them as they are, since views would cost the host too much.
    by_input: bool = False  # it is [inputs, outputs]
    gate_last: bool = False  # the second half is the one that is activated
    following: Tensor | None = None  # weights or codes that are read next, on which a kernel may start as it ends

    @property
    def is_quantized(self) -> bool:
        return QuantizedWeight in map(type, self.weights)

    def in_plain_form(self: "Projection[Tensor]") -> "Projection[Tensor]":
        """The same without those two."""
        weights, biases, activation, gated, is_output, by_input, gate_last, following = self
        if not (by_input or gate_last):
            return self
        weights = (weights[0].t(),) if by_input else weights
        if gate_last:
            weights, biases = weights[0].chunk(2)[::-1], (None, None) if biases[0] is None else biases[0].chunk(2)[::-1]
        return Projection(weights, biases, activation, gated, is_output, following=following)


class Choice(NamedTuple):
    """How the next token is chosen. The steps apply in this order, each as in transformers."""

    samples: bool = False  # else the best token is taken
    penalty: float = 1.0  # on the tokens that are marked SEEN
    temperature: float = 1.0
    top_k: int = 0  # 0 for all
    top_p: float = 1.0
    min_p: float = 0.0
    least_length: int = 0  # a shorter sequence gets no token that is marked ENDS
    pad_token: int = 0  # for the sequences that have ended
    seed: int = 0  # under 2^53. With one `Choice` for all rows and no streams, the fallback uses torch's generator


SEEN, ENDS = 1, 2
NO_TOKEN = -1  # logged for a sequence whose scores are no distribution


class Progress(NamedTuple):
    """Where B sequences stand, on the device. Choosing a token updates all but `choice`."""

    choice: Tensor  # float64 [B or 1, fields]: a `Choice` for each row, or one for all, which may be a vector
    tokens: Tensor  # int64 [B, 1]: the last ones, which have not passed the model yet
    positions: Tensor  # int64 [B, 1]: theirs
    lengths: Tensor  # int32 [B]: the tokens before them
    finished: Tensor  # bool [B]
    marks: Tensor  # uint8 [B, V]: SEEN and ENDS
    log: Tensor  # int64 [R, B] in host memory, pinned for a GPU: the last tokens, at their `lengths` modulo R
    # int32 [B], by default the rows' numbers. A row's noise depends on its seed, its stream and its length alone, so
    # rows that share those mostly draw one token from similar scores.
    streams: Tensor | None = None


VOID_ROUND = -1  # logged in place of a count, for a sequence whose round has met NaN


class Tree(NamedTuple):
    """A round's proposal for each of B sequences, on the device. It has up to N nodes, each after its parent.

    The first node, the root, is the sequence's last token. The first three fields begin with the token before that.
    """

    tokens: Tensor  # int64 [B, 1 + N]
    positions: Tensor  # int64 [B, 1 + N]
    slots: Tensor  # int32 [1 + N, B]: in the cache; negative for a dummy row
    ancestors: Tensor  # int64 [B, N], as in `Options`
    chances: Tensor  # float32 [B, N]: that the target agrees with a node's whole branch, by the drafter's estimate
    offers: Tensor  # int32 [B, N, MAX_OFFERS]: the tokens that may follow a node, the likeliest first
    offer_chances: Tensor  # float32, of that shape; negative once an offer has become a node
    history: Tensor  # int32 [B, any length]: each sequence's tokens, at their slots
    final_lengths: Tensor  # int32 [B]: no `Progress.lengths` passes these; negative for a dummy row
    path: Tensor  # int64 [B, depths]: the nodes that were accepted, filled up with the last
    rounds: Tensor  # int32 [B]: counts them
    log: Tensor  # int64 [R, B, 1 + depths] in host memory: at a round's number modulo R, a count and that many tokens


class Growth(NamedTuple):
    """What one pass of a drafter adds to a tree of `size` nodes, of which those from `first` on are new."""

    first: int
    size: int
    added: int
    offers: int  # of each node
