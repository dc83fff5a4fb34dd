"""A layer that keeps Megatron's modules and layouts, and attends through ds_ops.

Activations are [S, B, E] and the cache is [capacity, B, Hkv, D]. ds_ops takes any order of strides, so it reads the
projection and writes the cache where they lie.
"""

import torch
from torch import Tensor, nn

import ds_ops


class Attention(nn.Module):
    def __init__(self, hidden: int, heads: int, kv_heads: int, head_size: int, capacity: int, batch: int) -> None:
        super().__init__()
        self.group_shape = kv_heads, heads // kv_heads + 2, head_size  # a group's queries, its key, its value
        self.query_key_value = nn.Linear(hidden, (heads + 2 * kv_heads) * head_size, bias=False)
        self.wo = nn.Linear(heads * head_size, hidden, bias=False)
        # Not a buffer, so that a cast of the layer cannot round the frequencies.
        self.rotary = ds_ops.Rotary(1 / 10000 ** (torch.arange(0, head_size, 2) / head_size))
        self.cache_k = nn.Buffer(torch.zeros(capacity, batch, kv_heads, head_size), persistent=False)
        self.cache_v = nn.Buffer(torch.zeros(capacity, batch, kv_heads, head_size), persistent=False)

    def forward(self, x: Tensor, start_pos: int, masked: Tensor | None = None) -> Tensor:
        context = self.attend(self.query_key_value(x), start_pos, masked)
        return self.wo(context.flatten(2)).transpose(0, 1)

    def attend(self, mixed: Tensor, start_pos: int, masked: Tensor | None = None) -> Tensor:
        """From the projection [S, B, (H + 2 * Hkv) * D] to [B, S, H, D]. `masked` is True where a key is hidden."""
        tokens, batch, _ = mixed.shape
        if not 0 <= start_pos <= len(self.cache_k) - tokens:  # on a GPU, ds_ops could only answer with NaN
            raise ValueError(f"{tokens} tokens at {start_pos} do not fit in a cache of {len(self.cache_k)}")
        groups = mixed.transpose(0, 1).unflatten(2, self.group_shape)  # [B, S, Hkv, H / Hkv + 2, D]
        return ds_ops.attention_with_cache(
            groups[..., :-2, :].flatten(2, 3),  # a view, unless grouped heads lie at two strides: the only copy
            self.cache_k[:, :batch].permute(1, 2, 0, 3),
            self.cache_v[:, :batch].permute(1, 2, 0, 3),
            groups[..., -2, :],
            groups[..., -1, :],
            cache_lengths=torch.full((batch,), start_pos, dtype=torch.int32, device=mixed.device),
            rotary=self.rotary,
            mask=None if masked is None else ~masked,
        )


class FeedForward(nn.Module):
    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.w1 = nn.Linear(hidden, inner, bias=False)
        self.w2 = nn.Linear(inner, hidden, bias=False)
        self.w3 = nn.Linear(hidden, inner, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(nn.functional.silu(self.w1(x)) * self.w3(x))


class Layer(nn.Module):
    """Its state dict has the keys of a checkpoint's `layers.N`."""

    def __init__(self, attention: Attention, hidden: int, inner: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(hidden, eps)
        self.attention = attention
        self.ffn_norm = nn.RMSNorm(hidden, eps)
        self.feed_forward = FeedForward(hidden, inner)

    def forward(self, x: Tensor, start_pos: int, masked: Tensor | None = None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), start_pos, masked)
        return x + self.feed_forward(self.ffn_norm(x))


@torch.no_grad()
def main() -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.manual_seed(0)
    hidden, prompt, total, batch = 256, 40, 48, 2
    for name, kv_heads in (("multi-head", 4), ("grouped", 2)):
        attention = Attention(hidden, heads=4, kv_heads=kv_heads, head_size=64, capacity=64, batch=batch)
        layer = Layer(attention, hidden, inner=512).to(device, dtype)
        x = torch.randn(total, batch, hidden).to(device, dtype)
        steps = [layer(x[:prompt], 0), *(layer(x[at : at + 1], at) for at in range(prompt, total))]
        difference = (torch.cat(steps) - layer(x, 0)).abs().max()
        print(f"{name}, {dtype} on {device}: a prompt and {total - prompt} steps are {difference:.1e} from one pass")


if __name__ == "__main__":
    main()
