"""A stack of attention layers on the op classes, beside a record of what they should have stored."""

import functools
import math
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch
from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig

from ds_ops import InferenceContext, SoftmaxContextOp, WorkspaceOp
from ds_ops.ops import kernels
from tests import oracle

LAYERS = 2


def usual_dtype(device):
    """The sharpest on the fallback; on a GPU, the one whose kernel variants other tests have compiled."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@contextmanager
def on_the_kernels(expected):
    before = kernels.launches.total()
    yield
    assert (kernels.launches.total() > before) == expected


class History(NamedTuple):
    """A layer's tokens as they came: unrotated k and v [B, T, Hkv, D], and their positions [B, T]."""

    k: torch.Tensor
    v: torch.Tensor
    positions: torch.Tensor


class Rig:
    """Checks each call against the float64 oracle, and keeps NaN in every slot that holds no token."""

    def __init__(self, device, *, dtype=None, heads=4, num_kv=2, head_size=64, batch=4, capacity=40, **settings):
        torch.manual_seed(0)
        self.device, self.dtype = device, dtype or usual_dtype(device)
        self.heads, self.num_kv, self.head_size = heads, num_kv, head_size
        self.kv_heads = num_kv if num_kv > 0 else heads
        self.batch, self.capacity = batch, capacity
        self.config = DeepSpeedInferenceConfig(heads * head_size, heads=heads, dtype=self.dtype, **settings)
        self.context = InferenceContext()
        self.op = SoftmaxContextOp(self.config, context=self.context)
        self.workspace = WorkspaceOp(self.config, context=self.context)
        self.allocate()

    def allocate(self):
        hidden = self.config.hidden_size
        self.workspace.allocate_workspace(hidden, self.heads, 1, self.batch, LAYERS, 1, False, 0, self.capacity, 1)
        self.histories = None

    @property
    def rows(self):
        return self.histories[0].k.shape[0] if self.histories else 0

    @property
    def tokens(self):
        return self.histories[0].k.shape[1] if self.histories else 0

    def noise(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def qkv(self, rows, tokens):
        return self.noise(rows, tokens, (self.heads + 2 * self.kv_heads) * self.head_size)

    def index(self, count):
        return torch.tensor([count], device=self.device)

    def call(self, query_key_value, **changes):
        """One unchecked call, with the keywords that DeepSpeed's attention layer passes."""
        arguments = {
            "attn_mask": None,
            "heads": self.heads,
            "num_kv": self.num_kv,
            "norm_factor": self.head_size**-0.25,
            "no_masking": False,
            "layer_id": 0,
            "num_layers": LAYERS,
            "alibi": None,
            "is_prompt": False,
            "token_idx": None,
            "position_ids": None,
        }
        return self.op(query_key_value=query_key_value, **(arguments | changes))

    def prompt(self, rows, tokens, **arguments):
        self.step(rows, tokens, is_prompt=True, **arguments)

    def append(self, tokens=1, rows=None, **arguments):
        self.step(rows or self.rows, tokens, is_prompt=False, **arguments)

    def step(self, rows, tokens, *, rules=None, padding=0, between=None, **arguments):
        """Takes new tokens through every layer, and checks all that comes back.

        `rules` are the oracle's options that the arguments should amount to. `padding` tokens of NaN follow the real
        ones. `between` is called before the last layer.
        """
        histories = []
        for layer in range(LAYERS):
            if between and layer == LAYERS - 1:
                between()
            qkv = self.qkv(rows, tokens + padding)
            qkv[:, tokens:] = math.nan
            with on_the_kernels(self.device.type == "cuda"):
                context, keys, values = self.call(qkv, layer_id=layer, **arguments)
            assert context.shape == (rows, tokens + padding, self.heads * self.head_size)
            histories.append(self.check(layer, qkv[:, :tokens], (context[:, :tokens], keys, values), rules, arguments))
        self.remember(histories)

    def check(self, layer, qkv, returned, rules, arguments):
        """Compares one call's results with the oracle, and gives the layer's new history."""
        rows, tokens, _ = qkv.shape
        widths = [count * self.head_size for count in (self.heads, self.kv_heads, self.kv_heads)]
        q, k, v = (x.unflatten(2, (-1, self.head_size)) for x in qkv.split(widths, 2))
        earlier = 0 if arguments["is_prompt"] else self.tokens
        positions = arguments.get("position_ids")
        if positions is None:
            positions = torch.arange(earlier, earlier + tokens, device=self.device)[None]
        positions = positions[:, :tokens].long().expand(rows, tokens)
        history = History(k, v, positions)
        if earlier:
            pairs = zip(self.histories[layer], history, strict=True)
            history = History(*(torch.cat([old[:rows], new], 1) for old, new in pairs))

        config = self.config
        options = {
            "scale": arguments.get("norm_factor", self.head_size**-0.25) ** 2,
            "causal": config.triangular_masking,
            "window": config.window_size if config.local_attention else None,
            **(rules or {}),
        }

        @functools.cache
        def expected_keys(dtype):
            return self._rotate(history.k.to(dtype), history.positions)

        def expected_context(dtype):
            rotated = self._rotate(q.to(dtype), positions)
            return oracle.attention(rotated, expected_keys(dtype), history.v, **options).flatten(2)

        context, keys, values = returned
        total = earlier + tokens
        slots = total if arguments.get("token_idx") is None else self.capacity
        assert keys.shape == values.shape == (rows, self.kv_heads, slots, self.head_size)
        assert [keys.data_ptr(), values.data_ptr()] == [x.data_ptr() for x in self.context.get_kv_cache()[layer]]
        assert context.dtype == keys.dtype == self.dtype
        assert torch.equal(values[:, :, :total].transpose(1, 2), history.v)
        oracle.assert_accurate(keys[:, :, :total].transpose(1, 2), expected_keys, f"layer {layer}'s keys")
        oracle.assert_accurate(context, expected_context, f"layer {layer}'s context")
        return history

    def remember(self, histories):
        self.histories = histories
        assert self.context.current_tokens() == self.tokens + 1
        for pair in self.context.get_kv_cache():
            for tensor in pair:
                tensor[self.rows :] = math.nan
                tensor[:, :, self.tokens :] = math.nan

    def crop(self, tokens):
        self.context.reset_tokens(tokens + 1)
        self.remember([History(*(x[:, :tokens] for x in history)) for history in self.histories])

    def repeat(self, source_rows, repeats):
        returned = self.workspace.repeat_kv_cache(source_rows, repeats)
        sources = [row for row in range(source_rows) for _ in range(repeats)]
        self.remember([History(*(x[sources] for x in history)) for history in self.histories])
        return returned

    def stored_bytes(self):
        """A copy of the cache in which NaN equals itself."""
        return [tensor.clone().view(torch.uint8) for pair in self.context.get_kv_cache() or () for tensor in pair]

    @contextmanager
    def cache_unchanged(self):
        before = self.stored_bytes()
        yield
        assert all(torch.equal(*pair) for pair in zip(before, self.stored_bytes(), strict=True))

    @contextmanager
    def refuses(self, message):
        """Expects an error that leaves the cache and the count as they were."""
        count = self.context.current_tokens()
        with self.cache_unchanged(), pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            yield
        assert self.context.current_tokens() == count

    def _rotate(self, x, positions):
        config = self.config
        if config.rotary_dim <= 0 or not (config.rotate_half or config.rotate_every_two):
            return x
        inv_freq = [config.rope_theta ** (-channel / config.rotary_dim) for channel in range(0, config.rotary_dim, 2)]
        return oracle.rotate(x, positions, torch.tensor(inv_freq), interleaved=not config.rotate_half)
