"""The layer's attention in training. The op has neither dropout nor a backward, and torch's attention has both."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops import ops
from ds_ops.options import HIDING_TERM


def attend(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, mask: Tensor | None, packs_images: bool, dropout: float
) -> Tensor:
    """From Q, K and V [B, S, H, D], with `bounds` or a mask or neither."""

    def in_torch(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (each.transpose(-2, -3) for each in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, dropout).transpose(-2, -3)

    if bounds is not None and packs_images and q.numel():
        sizes = bounds.diff().tolist()
        # With a batch of one, since torch's fused kernels take four dimensions only.
        images = zip(*(each.flatten(0, 1)[None].split(sizes, 1) for each in (q, k, v)), strict=True)
        return torch.cat([in_torch(*image) for image in images], 1).view(q.shape)
    if bounds is not None and not packs_images:
        mask = torch.arange(q.shape[1], device=q.device) < bounds.diff().view(-1, 1, 1, 1)
    elif mask is not None and (mask := ops.as_mask(mask)).is_floating_point():
        mask = mask.masked_fill(mask <= HIDING_TERM, -torch.inf).to(q.dtype)
    return in_torch(q, k, v, mask)
