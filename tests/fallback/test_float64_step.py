"""A float32 step works in float64 where that is cheap, so that its error does not depend on the machine's BLAS."""

import pytest
import torch

import ds_ops
from tests import oracle
from tests.ops.harness import FP32, Target


@pytest.mark.parametrize("tokens", [1, 2, 16])
def test_a_short_float32_step_is_rounded_only_once(tokens):
    torch.manual_seed(0)
    q, k, v = Target(torch.device("cpu"), None).qkv(tokens, 40, dtype=FP32)
    exact = oracle.attention(q.double(), k, v, causal=True)
    assert torch.equal(ds_ops.attention(q, k, v, causal=True), exact.float())
