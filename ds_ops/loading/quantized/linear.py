"""The module of a quantised linear layer."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ds_ops.fallback import quantized
from ds_ops.fallback.quantized import Codes
from ds_ops.loading.quantized.packed import PackedModule, codes_in
from ds_ops.loading.quantized.read_only import ReadOnly
from ds_ops.loading.quantized.scheme import Scheme
from ds_ops.loading.quantized.stored import StoredLayer, compressed_tensors, read_compressed
from ds_ops.models.linear import Linear, Shard
from ds_ops.options import Projection, QuantizedWeight

_PACKED = ("codes", "scale_bits", "order", "groups")
_STORED = ("weight", "weight_packed", "weight_shape", "weight_scale", "weight_zero_point", "weight_g_idx")


class QuantizedLinear(nn.Linear, PackedModule):
    """It is stored as compressed-tensors has it. It is an `nn.Linear` because PEFT puts adapters only on those."""

    codes: Tensor
    scale_bits: Tensor  # the float32 scales as int32, which no cast of the model touches
    order: Tensor | None
    groups: Tensor | None  # `Codes.groups`, for saving
    bias: nn.Parameter | None  # type: ignore[assignment]
    _packing = ("_group", "_rows")

    def __init__(self, plain: Codes, scheme: Scheme, dtype: torch.dtype, shard: Shard | None = None) -> None:
        """With a `shard`, it has some of a layer's inputs, and sums its outputs over the ranks."""
        PackedModule.__init__(self, dtype, plain.codes.device)
        self.out_features, self.in_features = plain.codes.shape
        self.scheme = scheme._replace(has_zeros=plain.zeros is not None, has_order=plain.groups is not None)
        self.shard = shard
        self.register_parameter("bias", None)
        self._hold(plain)

    @property
    def quantized(self) -> QuantizedWeight:
        shape, scales = (self.out_features, self.in_features), self.scale_bits.view(torch.float32)
        name, rounds_tokens = self.scheme.format, self.scheme.rounds_tokens
        return QuantizedWeight(name, shape, self.codes, scales, self._group, self._rows, self.order, rounds_tokens)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that asks a linear layer for it. Only a use of its values expands it."""
        weight, dtype = self.quantized, self.like.dtype
        return ReadOnly(
            lambda: quantized.expand(weight, dtype).contiguous(), weight.shape, dtype=dtype, device=weight.device
        )

    def plain(self) -> Codes:
        return codes_in(self.scheme, self.quantized, self.groups)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        bias = None if self.bias is None else self.bias.to(x.dtype)
        tokens = x.reshape(1, x.shape[:-1].numel(), x.shape[-1]).contiguous()
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            result = _Product.apply(tokens, bias, self.quantized, self.shard)
        else:
            result = _product(tokens, bias, self.quantized, self.shard)
        return result.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{features}, bias={self.bias is not None}, {self.scheme}"

    def _hold(self, plain: Codes) -> None:
        """The buffers are new tensors, by which an engine sees that the weights have changed."""
        weight, groups = quantized.pack(plain), None if plain.groups is None else plain.groups.int()
        self._group, self._rows = weight.group, weight.scale_rows
        for name, tensor in zip(
            _PACKED, (weight.codes, weight.scales.view(torch.int32), weight.order, groups), strict=True
        ):
            self.register_buffer(name, tensor, persistent=False)

    def _stored(self) -> dict[str, Tensor]:
        return compressed_tensors(self.plain(), self.scheme, self.like.dtype)

    def _stored_among(self, names: Collection[str]) -> list[str]:
        return [name for name in _STORED if name in names]

    def _restore(self, tensors: dict[str, Tensor], prefix: str = "") -> None:
        layer = StoredLayer(prefix, tensors, (self.out_features, self.in_features), self.like.device)
        plain = read_compressed(layer, self.scheme)
        for name in layer.left:
            raise layer.fault(name, f"is no part of {self.scheme}")
        self._hold(plain)


def _product(x: Tensor, bias: Tensor | None, weight: QuantizedWeight, shard: Shard | None) -> Tensor:
    return Linear(Projection((weight,), (bias,)), shard)(x)


class _Product(torch.autograd.Function):
    """Expands the weights again for the gradient. Autograd would keep every layer's expansion until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: QuantizedWeight, shard: Shard | None) -> Tensor:
        ctx.weight = weight
        # Detached, since autograd forbids writing to a view that was made in here.
        return _product(x.detach(), None if bias is None else bias.detach(), weight, shard).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        of_bias = gradient.sum((0, 1)) if ctx.needs_input_grad[1] else None
        return gradient @ quantized.expand(ctx.weight, gradient.dtype), of_bias, None, None
