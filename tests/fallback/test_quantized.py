"""The layout of quantised weights keeps every value, and keeps them small."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from ds_ops.fallback import quantized
from tests.ops.quantized import SCHEMES, random_codes, values_of


@settings(max_examples=200)
@given(
    st.sampled_from(["fp8", "int8", "int4"]),
    st.sampled_from([None, 1, 64, 128, 256]),
    st.sampled_from([None, 16, 32, 48, 64, 96, 128, 256]),
    st.integers(1, 300),
    st.one_of(st.integers(1, 600), st.sampled_from([128, 256, 512])),
    st.sampled_from(["in order", "stated", "scattered", "uneven"]),
    st.booleans(),
)
def test_any_blocks_and_groups_keep_their_values(name, rows, width, outputs, inputs, arrangement, has_zeros):
    torch.manual_seed(0)
    groups = torch.arange(inputs) // (width or inputs)
    scattered, uneven = groups[torch.randperm(inputs)], groups[torch.randint(inputs, (inputs,))]
    groups = {"in order": None, "stated": groups, "scattered": scattered, "uneven": uneven}[arrangement]
    plain = random_codes((name, rows, width, has_zeros and name == "int4"), outputs, inputs, groups=groups)
    weight, values, x = quantized.pack(plain), values_of(plain), torch.randn(3, inputs)
    assert weight.shape == (outputs, inputs)
    assert torch.equal(quantized.expand(weight, torch.float32), values.float())
    assert torch.equal(values_of(quantized.unpack(weight)), values)
    torch.testing.assert_close(quantized.linear(x, weight, None), (x.double() @ values.T).float())


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("is_scattered", [False, True])
def test_a_weight_takes_its_bits_and_a_word_for_each_group(scheme, is_scattered):
    name, rows, width, _ = SCHEMES[scheme]
    groups = torch.randperm(512) // width if is_scattered and width else None
    weight = quantized.pack(random_codes(scheme, 256, 512, groups=groups))
    assert weight.codes.nbytes == 256 * 512 // (2 if name == "int4" else 1)
    assert weight.scales.numel() == 256 // (rows or 1) * (512 // (width or (128 if name == "int4" else 512)))
    assert (weight.order is None) == (groups is None)


@pytest.mark.parametrize("scheme", ["fp8 block", "int4 g128"])
def test_a_product_never_expands_the_whole_matrix(scheme):
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                self.nbytes = max(self.nbytes, result.nbytes)
            return result

    plain, x, bias = random_codes(scheme, 8000, 1024), torch.randn(2, 1024), torch.randn(8000)
    weight = quantized.pack(plain)
    with Largest() as largest:
        result = quantized.linear(x, weight, bias)
    assert largest.nbytes < weight.codes.nbytes / 2
    torch.testing.assert_close(result, (x.double() @ values_of(plain).T + bias).float())
