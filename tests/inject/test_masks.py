"""A lazy mask is transformers' mask to whatever reads it."""

import itertools

import pytest
import torch
from transformers import masking_utils

from ds_ops.inject.attention.masks import LazyMask, make_mask

PATTERNS = {
    "causal": masking_utils.causal_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(3),
    "bidirectional": masking_utils.bidirectional_mask_function,
    "window on both sides": masking_utils.sliding_window_bidirectional_mask_function(2),
}


def mask_arguments(function, tokens=6, keys=6, past=0, dropped=0, padded=True, may_skip=False):
    padding = torch.arange(past + tokens) >= torch.tensor([[0], [4]])
    return {
        "batch_size": 2,
        "q_length": tokens,
        "kv_length": keys,
        "q_offset": past,
        "kv_offset": dropped,
        "mask_function": function,
        "attention_mask": padding if padded else None,
        "allow_is_causal_skip": may_skip,
        "dtype": torch.bfloat16,
    }


@pytest.mark.parametrize("original", ["sdpa", "eager"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_it_equals_the_original_mask(original, pattern):
    for case in itertools.product([1, 5], [4, 5, 9], [0, 4], [0, 2], [False, True], [False, True]):
        arguments = mask_arguments(PATTERNS[pattern], *case)
        ours = make_mask(original, **arguments)
        theirs = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[original](**arguments)
        if original == "eager" and isinstance(ours, LazyMask):
            masked = (theirs != 0).all(-1)
            assert torch.equal(ours.band.masked_rows, masked) if masked.any() else ours.band.masked_rows is None, case
        torch.testing.assert_close(ours if ours is None else ours.clone(), theirs, rtol=0, atol=0, msg=str(case))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_it_is_built_only_once_an_element_is_read(pattern):
    mask = make_mask("eager", **mask_arguments(PATTERNS[pattern])).contiguous()
    assert (mask.shape, mask.dtype, mask.band is None) == ((2, 1, 6, 6), torch.bfloat16, False)
    assert (mask[0, 0, 0, 0], mask.band) == (0, None)


def test_a_window_with_anything_more_is_dense():
    function = masking_utils.and_masks(PATTERNS["window"], lambda batch, head, query, key: key != 1)
    assert not isinstance(make_mask("sdpa", **mask_arguments(function)), LazyMask)
