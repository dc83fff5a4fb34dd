"""Sizes past what a 32-bit offset or one axis of a grid can hold."""

from itertools import pairwise

import pytest
import torch

import ds_ops
from tests import oracle


def drawn(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


@pytest.mark.parametrize("tokens", [1, 17], ids=["decode", "prefill"])
def test_more_heads_than_a_grid_has_rows_are_accurate(device, tokens):
    torch.manual_seed(0)
    q, k, v = (drawn(device, 1, length, 66_000, 8) for length in (tokens, 2, 2))
    context, q, k, v = (each[:, :, ::97] for each in (ds_ops.attention(q, k, v), q, k, v))  # a sample, for speed
    oracle.assert_accurate(context, lambda dtype: oracle.attention(q.to(dtype), k, v))


def test_a_packed_batch_that_spans_more_than_2_to_the_31_elements_does_not_wrap(device):
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 5 GB of the GPU's memory, and leaves room for other tests")
    torch.manual_seed(0)
    bounds, token_stride = [0, 30, 100, 140], 2**24
    small = drawn(device, bounds[-1], 3, 2, 64)
    # Only the pages that hold the tokens are ever touched.
    memory = torch.empty(bounds[-1] * token_stride, dtype=torch.bfloat16, device=device)
    spread = memory.as_strided(small.shape, (token_stride, *small.stride()[1:])).copy_(small)
    starts = torch.tensor(bounds, dtype=torch.int32, device=device)
    context = ds_ops.attention(*spread.unbind(1), cu_seqlens_q=starts, cu_seqlens_k=starts, causal=True)
    del memory, spread
    torch.cuda.empty_cache()

    def reference(dtype):
        sequences = (small[None, start:end].to(dtype).unbind(2) for start, end in pairwise(bounds))
        return torch.cat([oracle.attention(*each, causal=True)[0] for each in sequences])

    oracle.assert_accurate(context, reference)
