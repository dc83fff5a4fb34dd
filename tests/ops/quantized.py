"""Random quantised matrices, and their values by the formats' own arithmetic."""

import torch

from ds_ops.fallback.quantized import Codes

# Format, the outputs and inputs that share a scale (None for all), and whether there are zero points.
SCHEMES = {
    "fp8 tensor": ("fp8", None, None, False),
    "fp8 channel": ("fp8", 1, None, False),
    "fp8 block": ("fp8", 128, 128, False),
    "int8 channel": ("int8", 1, None, False),
    "int8 g64": ("int8", 1, 64, False),
    "int4 channel": ("int4", 1, None, False),
    "int4 g128": ("int4", 1, 128, False),
    "int4 g64 zeros": ("int4", 1, 64, True),
    "int4 g32 zeros": ("int4", 1, 32, True),
}
_SPREADS = {"fp8": 100, "int8": 74, "int4": 6}


def random_codes(scheme, outputs, inputs, device="cpu", groups=None):
    """Every code occurs, and the scales differ widely, so that a neighbour's scale would show."""
    name, rows, width, has_zeros = SCHEMES.get(scheme, scheme)
    block = rows or outputs, width or inputs
    codes = torch.randint(16 if name == "int4" else 256, (outputs, inputs), dtype=torch.uint8, device=device)
    if name == "fp8":
        codes[codes % 128 == 127] = 0  # NaN
    codes = codes.view({"fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.uint8}[name])
    shape = -(-outputs // block[0]), -(-inputs // block[1])
    scales = (0.25 + 1.5 * torch.rand(shape, device=device)) / (_SPREADS[name] * inputs**0.5)
    if name == "int4":  # as checkpoints have them, some of which also make them negative
        scales = (scales * torch.randn(shape, device=device).sign()).half()
    zeros = torch.randint(16, shape, dtype=torch.uint8, device=device) if has_zeros else None
    return Codes(name, codes, scales, block, zeros, groups)


def values_of(plain):
    """In float64."""
    outputs, inputs = (torch.arange(size, device=plain.codes.device) for size in plain.codes.shape)
    where = (outputs // plain.block[0])[:, None], inputs // plain.block[1] if plain.groups is None else plain.groups
    zeros = 8 * (plain.format == "int4") if plain.zeros is None else plain.zeros[where].double()
    return (plain.codes.double() - zeros) * plain.scales[where].double()
