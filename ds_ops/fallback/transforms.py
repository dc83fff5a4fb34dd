"""The layout changes around the matrix products, under DeepSpeed's names: "0213" swaps tokens and heads."""

import torch
from torch import Tensor


def transform_0213(x: Tensor) -> Tensor:
    """[B, S, H, D] as [B, H, S, D], or back."""
    return x.transpose(1, 2)


def bias_add_transform_0213(
    input: Tensor, bias: Tensor | None, num_heads: int, trans_count: int, perform_bias: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits [B, S, trans_count * H * D] into Q, K and V, each [B, H, S, D]. A count of 1 gives zeros for K and V."""
    if trans_count not in (1, 3):
        raise ValueError(f"trans_count must be 1 (Q alone) or 3 (Q, K and V), not {trans_count}")
    if input.dim() != 3 or num_heads < 1 or input.shape[2] % (trans_count * num_heads):
        raise ValueError(
            f"input must be [B, S, {trans_count} x {num_heads} x D] for trans_count={trans_count} and "
            f"num_heads={num_heads}, not {list(input.shape)}"
        )
    width = input.shape[2]
    if perform_bias:
        if bias is None or bias.shape[-1:] != (width,):
            found = None if bias is None else list(bias.shape)
            raise ValueError(f"with perform_bias, bias must be [{width}], as wide as input, not {found}")
        input = input + bias
    heads = transform_0213(input.unflatten(2, (trans_count * num_heads, width // (trans_count * num_heads))))
    if trans_count == 1:
        return heads, torch.zeros_like(heads), torch.zeros_like(heads)
    q, k, v = heads.chunk(3, dim=1)
    return q, k, v


def transform4d_0213(x: Tensor, seq_length: int) -> Tensor:
    """[B, H, S * D] as [B, S, H, D]."""
    if x.dim() != 3 or seq_length < 1 or x.shape[2] % seq_length:
        raise ValueError(f"x must be [B, H, {seq_length} x D] for seq_length={seq_length}, not {list(x.shape)}")
    batch, heads, width = x.shape
    return transform_0213(x.view(batch, heads, seq_length, width // seq_length))
