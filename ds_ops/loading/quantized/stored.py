"""A layer's tensors in each format of checkpoint. N counts its outputs, K its inputs, and G its groups.

A ValueError names the tensor that is wrong. In a packed word the first code has the lowest bits.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops.fallback.quantized import BITS, CODE_DTYPES, USUAL_ZERO, Codes
from ds_ops.loading.quantized.scheme import Scheme

_FLOATS = torch.float16, torch.bfloat16, torch.float32
_INDICES = torch.int32, torch.int64
_WORDS = (torch.int32,)
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # the one that holds each of a word's outputs
_INT8_ZERO = 128  # of packed 8-bit codes, which have no sign
_CURE = "fetch or write the checkpoint again, and keep its own quantization_config"
# ds_ops rounds no activation with a stored scale.
_ACTIVATION_SCALES = ("input_scale", "input_zero_point", "output_scale", "output_zero_point", "activation_scale")


class StoredLayer:
    """Hands out the tensors of a layer of [N, K], checked and copied to a device. `left` has those not yet taken."""

    def __init__(self, prefix: str, tensors: dict[str, Tensor], shape: tuple[int, int], device: torch.device) -> None:
        self.left = {name: tensor for name, tensor in tensors.items() if name not in _ACTIVATION_SCALES}
        self.shape, self._prefix, self._device = shape, prefix, device

    def take(
        self, name: str, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], index: int | None = None
    ) -> Tensor:
        """All of a tensor, or one `index` of its first axis."""
        if (tensor := self.left.pop(name, None)) is None:
            raise self.fault(name, "is missing")
        if tensor.dtype not in dtypes:
            raise self.fault(name, f"is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if shape == (1, 1) and tensor.numel() == 1:  # a lone scale comes with none, one or two dimensions
            tensor = tensor.reshape(shape)
        if tensor.shape != shape:
            raise self.fault(name, f"has the shape {list(tensor.shape)}, not {list(shape)}")
        tensor = tensor if index is None else tensor[index]
        # The copy is aligned, and does not change with its file.
        return tensor.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)

    def scales(self, name: str, shape: tuple[int, int]) -> Tensor:
        scales = self.take(name, _FLOATS, shape)
        if not scales.isfinite().all():
            raise self.fault(name, "holds NaN or infinity")
        return scales

    def groups(self, name: str, count: int) -> Tensor:
        groups = self.take(name, _INDICES, self.shape[1:])
        if groups.min() < 0 or groups.max() >= count:
            raise self.fault(name, f"names a group outside 0 to {count - 1}")
        return groups

    def check_all_taken(self, scheme: Scheme, has_bias: bool) -> None:
        for name, tensor in self.left.items():
            # AutoGPTQ gave a bias of zeros to the layers that have none.
            if name != "bias" or (not has_bias and tensor.any()):
                raise self.fault(name, f"is no part of this layer, whose weights are {scheme}")

    def fault(self, name: str, what: str, cure: str = _CURE) -> ValueError:
        return ValueError(f"{self._prefix}{name} {what}: {cure}")


Layout = Callable[[StoredLayer, Scheme], Codes]


def read_fp8(layer: StoredLayer, scheme: Scheme) -> Codes:
    """Of `quant_method: "fp8"`. Despite its name, `weight_scale_inv` multiplies."""
    name = "weight_scale" if "weight_scale" in layer.left else "weight_scale_inv"
    return _codes(scheme, _bytes(layer, scheme), layer.scales(name, scheme.scales_shape(*layer.shape)))


def read_compressed(layer: StoredLayer, scheme: Scheme) -> Codes:
    """Of compressed-tensors."""
    (outputs, inputs), bits = layer.shape, BITS[scheme.format]
    rows, count = scheme.scales_shape(outputs, inputs)
    if scheme.format == "int4" or (scheme.format == "int8" and "weight_packed" in layer.left):
        codes = unpacked(layer.take("weight_packed", _WORDS, (outputs, _words(inputs, bits))), bits, inputs)
        if (stated := layer.take("weight_shape", _INDICES, (2,)).tolist()) != [outputs, inputs]:
            raise layer.fault("weight_shape", f"is {stated}, not {[outputs, inputs]}")
    else:
        codes = _bytes(layer, scheme)
    groups = zeros = None
    if scheme.has_order:
        if (stored := layer.left.get("weight_scale")) is not None and stored.dim() == 2:
            count = max(count, stored.shape[1])  # a rank's share of the inputs may reach into every group
        groups = layer.groups("weight_g_idx", count)
    scales = layer.scales("weight_scale", (rows, count))
    if scheme.has_zeros:
        zeros = unpacked(layer.take("weight_zero_point", _WORDS, (_words(rows, bits), count)).t(), bits, rows).t()
    elif "weight_zero_point" in layer.left and layer.left.pop("weight_zero_point").float().any():
        raise layer.fault("weight_zero_point", "is not zero, though the scheme is symmetric")
    return _codes(scheme, codes, scales, zeros, groups)


def read_awq(layer: StoredLayer, scheme: Scheme) -> Codes:
    (outputs, inputs), (_, count) = layer.shape, scheme.scales_shape(*layer.shape)

    def by_output(name: str, rows: int) -> Tensor:
        words = layer.take(name, _WORDS, (rows, _words(outputs, 4)))
        nibbles = unpacked(words, 4, 8 * words.shape[1]).unflatten(1, (-1, 8))
        return nibbles[:, :, _AWQ_NIBBLES].flatten(1)[:, :outputs].t().contiguous()

    codes, zeros = by_output("qweight", inputs), by_output("qzeros", count)
    return _codes(scheme, codes, layer.scales("scales", (count, outputs)).t(), zeros)


def read_gptq(layer: StoredLayer, scheme: Scheme, is_v1: bool, is_symmetric: bool) -> Codes:
    (outputs, inputs), (_, count), bits = layer.shape, scheme.scales_shape(*layer.shape), BITS[scheme.format]
    codes = unpacked(layer.take("qweight", _WORDS, (_words(inputs, bits), outputs)).t(), bits, inputs)
    words = layer.take("qzeros", _WORDS, (count, _words(outputs, bits)))
    if is_v1:  # its writers take 1 from each zero point in the whole word, so a 0 borrows from its neighbour
        words = (words.long() + (0x11111111 if bits == 4 else 0x01010101)).int()
    zeros = unpacked(words, bits, outputs).t()
    if bits == 8 and zeros.any():
        raise layer.fault("qzeros", "makes its 8-bit weights asymmetric", "give a checkpoint that was made with sym")
    # Symmetric weights that are read as the other version would all be wrong by a step.
    if is_symmetric and (zeros == USUAL_ZERO + (1 if is_v1 else -1)).all():
        cure = f"set checkpoint_format to {'gptq_v2' if is_v1 else 'gptq'!r} in config.json"
        raise layer.fault("qzeros", "is off by one throughout, as in GPTQ's other version", cure)
    scales, groups = layer.scales("scales", (count, outputs)).t(), None
    if scheme.has_order or "g_idx" in layer.left:
        groups = layer.groups("g_idx", count)
        if torch.equal(groups.long(), torch.arange(inputs, device=groups.device) // (scheme.width or inputs)):
            groups = None
    return _codes(scheme, codes, scales, zeros if bits == 4 and (zeros != USUAL_ZERO).any() else None, groups)


def compressed_tensors(plain: Codes, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
    """The inverse of `read_compressed`. The scales are in the model's `dtype`, unless that would round them."""
    bits, scales = BITS[plain.format], plain.scales.to(dtype)
    scales = scales if torch.equal(scales.float(), plain.scales) else plain.scales
    tensors = {"weight_scale": scales if scheme.rows else scales.flatten()}
    if plain.format == "fp8":
        tensors["weight"] = plain.codes
    else:
        tensors["weight_packed"] = _packed(plain.codes, bits)
        tensors["weight_shape"] = torch.tensor(plain.codes.shape, device=scales.device)
    if plain.zeros is not None:
        tensors["weight_zero_point"] = _packed(plain.zeros.t(), bits).t()
    if plain.groups is not None:
        tensors["weight_g_idx"] = plain.groups
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def _codes(
    scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None = None, groups: Tensor | None = None
) -> Codes:
    return Codes(scheme.format, codes, scales, scheme.block(*codes.shape), zeros, groups, scheme.rounds_tokens)


def _bytes(layer: StoredLayer, scheme: Scheme) -> Tensor:
    codes = layer.take("weight", (CODE_DTYPES[scheme.format],), layer.shape)
    # The two NaNs are the largest signed and unsigned bytes, which takes no memory to find.
    if scheme.format == "fp8" and (codes.view(torch.int8).max() == 127 or codes.view(torch.uint8).max() == 255):
        raise layer.fault("weight", "holds NaN")
    return codes


def _words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def unpacked(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row: nibbles as uint8, and bytes as int8, less their zero point."""
    octets = words.flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return (octets ^ _INT8_ZERO).view(torch.int8)[:, :count]
    return torch.stack((octets & 0xF, octets >> 4), 2).flatten(1)[:, :count]


def _packed(codes: Tensor, bits: int) -> Tensor:
    octets = codes.view(torch.uint8) ^ _INT8_ZERO if bits == 8 else codes
    octets = F.pad(octets, (0, -codes.shape[1] % (32 // bits)))
    if bits == 4:
        octets = octets[:, ::2] | octets[:, 1::2] << 4
    return octets.flatten().view(torch.int32).view(len(codes), -1)
