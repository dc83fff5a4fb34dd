"""The layer: its projections, its call of the op, and its share of the heads on each rank."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from ds_ops import fallback, ops
from ds_ops.models.vision import trainable
from ds_ops.models.vision.inputs import read_angles, read_bounds
from ds_ops.ops.checks import check_rank
from ds_ops.options import Operands, Options

_logger = logging.getLogger("ds_ops")


class VisionAttention(nn.Module):
    """`qkv_proj`, attention with no cache and no causal mask, and `proj`: from [B, S, E] to [B, S, E].

    Args:
        projection_size: H x D.
        use_qkv_parallel: `qkv_proj` gives all of Q, then K, then V. Otherwise it gives [H, 3, D].
        quant_config: must be None.
        dropout: of the attention weights, in training mode.
        use_context_forward, flatten_batch: with either, `cu_seqlens` cuts the B x S tokens into images. With neither,
            its differences are the valid lengths of the B rows.
        use_full_precision_softmax: the softmax is in float32 either way.
        prefix: names the layer in messages.
        rotary_interleaved: the rotary embedding pairs adjacent channels, not halves.
        process_group: its ranks split the heads. Each takes the whole input, and gives the whole output.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        projection_size: int,
        use_qkv_parallel: bool,
        quant_config: Any = None,
        dropout: float = 0.0,
        use_context_forward: bool = True,
        use_full_precision_softmax: bool = False,
        flatten_batch: bool = False,
        prefix: str = "",
        *,
        rotary_interleaved: bool = False,
        process_group: Any = None,
    ) -> None:
        super().__init__()
        self._name = prefix or type(self).__name__
        rank, ranks = (0, 1) if process_group is None else (process_group.rank(), process_group.size())
        if quant_config is not None:
            raise ValueError(f"{self._name} does not quantise: leave quant_config out")
        if min(embed_dim, num_heads, projection_size) < 1 or projection_size % num_heads:
            raise ValueError(
                f"{self._name} has embed_dim={embed_dim}, num_heads={num_heads} and projection_size={projection_size}: "
                "each must be at least 1, and projection_size a multiple of num_heads"
            )
        if not 0 <= dropout <= 1:
            raise ValueError(f"{self._name} has dropout={dropout}, and it must be from 0 to 1")
        if ranks > num_heads:
            raise ValueError(f"{self._name} cannot split {num_heads} heads over {ranks} ranks: use at most that many")

        self.num_heads, self.head_size = num_heads, projection_size // num_heads
        self.use_qkv_parallel = use_qkv_parallel
        self.dropout = dropout
        self.packs_images = use_context_forward or flatten_batch
        self.rotary_interleaved = rotary_interleaved
        self.process_group = process_group if ranks > 1 else None
        self._own_heads = slice(-(-num_heads * rank // ranks), -(-num_heads * (rank + 1) // ranks))
        self._has_warned = False

        # Whole at first, so that a seed gives the same layer on any number of ranks.
        self.qkv_proj, self.proj = nn.Linear(embed_dim, 3 * projection_size), nn.Linear(projection_size, embed_dim)
        if ranks > 1:
            for name, parameter in self.named_parameters():
                parameter.data = self._share_of(name, parameter.data).clone(memory_format=torch.contiguous_format)
            self.qkv_proj.out_features, self.proj.in_features = len(self.qkv_proj.weight), self.proj.weight.shape[1]

    def forward(
        self,
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        rotary_pos_emb: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Takes angles [S, R/2], [B x S, R/2] or [B, S, R/2], and a mask [B, 1, S, S] in place of `cu_seqlens`."""
        check_rank("x", x, "B, S, E", 3)
        if x.shape[2] != self.qkv_proj.in_features:
            raise ValueError(f"x is {list(x.shape)}, and {self._name} has embed_dim={self.qkv_proj.in_features}")
        if attention_mask is not None:
            check_rank("attention_mask", attention_mask, "B, 1, S, S", 4)
        angles = None if rotary_pos_emb is None else read_angles(rotary_pos_emb, x, self.head_size)
        bounds = None
        if cu_seqlens is not None and attention_mask is None:
            bounds = read_bounds(cu_seqlens, x, self.packs_images)

        qkv = self.qkv_proj(x)
        heads = self._own_heads.stop - self._own_heads.start
        layout, axis = ((3, heads, self.head_size), 2) if self.use_qkv_parallel else ((heads, 3, self.head_size), 3)
        q, k, v = qkv.unflatten(2, layout).unbind(axis)
        is_training = self.training and (self.dropout or qkv.requires_grad)
        if angles is not None:
            rotate = fallback.turn if is_training else ops.rotate
            q, k = (rotate(each, angles, interleaved=self.rotary_interleaved) for each in (q, k))
        if is_training:
            self._note_training()
            context = trainable.attend(q, k, v, bounds, attention_mask, self.packs_images, self.dropout)
        else:
            context = self._attend(q, k, v, bounds, attention_mask)

        if self.process_group is None:
            return self.proj(context.flatten(2))
        output = F.linear(context.flatten(2), self.proj.weight, None if self._own_heads.start else self.proj.bias)
        dist.all_reduce(output.detach(), group=self.process_group)
        return output

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, mask: Tensor | None) -> Tensor:
        if bounds is None or not q.numel():
            return ops.attention(q, k, v, mask=mask)
        if self.packs_images:
            packed = (each.flatten(0, 1) for each in (q, k, v))
            return ops.attention(*packed, cu_seqlens_q=bounds, cu_seqlens_k=bounds).view(q.shape)
        keys, values, options = k.transpose(1, 2), v.transpose(1, 2), Options(self.head_size**-0.5)
        return ops.attend_cached(Operands(q, keys, values, None, None, bounds.diff()), None, options)

    def _note_training(self) -> None:
        if self.process_group is not None:
            raise RuntimeError(f"{self._name} does not train on several ranks: call eval()")
        if not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "%s runs torch's attention, which is slower, because it is training: call eval()", self._name
            )

    def _share_of(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of a parameter of the whole layer."""
        if name == "proj.weight":
            return whole.unflatten(1, (self.num_heads, -1))[:, self._own_heads].flatten(1)
        if name.startswith("qkv_proj."):
            parts = 3 if self.use_qkv_parallel else 1
            return whole.unflatten(0, (parts, self.num_heads, -1))[:, self._own_heads].flatten(0, 2)
        return whole

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        """Takes the whole layer's weights too, beside this rank's own."""
        width, embed_dim = self.num_heads * self.head_size, self.qkv_proj.in_features
        shapes = {
            "qkv_proj.weight": (3 * width, embed_dim),
            "qkv_proj.bias": (3 * width,),
            "proj.weight": (embed_dim, width),
        }
        for name, shape in shapes.items():
            if self.process_group is not None and getattr(state_dict.get(prefix + name), "shape", None) == shape:
                state_dict[prefix + name] = self._share_of(name, state_dict[prefix + name])
        super()._load_from_state_dict(state_dict, prefix, *arguments)
