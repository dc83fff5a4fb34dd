"""DeepSpeed's layout helpers."""

import pytest
import torch

from ds_ops.fallback import bias_add_transform_0213, transform4d_0213

PROJECTION = torch.arange(2 * 5 * 36.0).view(2, 5, 36)
BIAS = torch.arange(36.0) * 1000


@pytest.mark.parametrize("perform_bias", [False, True])
def test_three_parts_are_split_into_heads_and_get_the_bias_on_request(perform_bias):
    parts = bias_add_transform_0213(PROJECTION, BIAS, 4, 3, perform_bias)
    source = PROJECTION + BIAS if perform_bias else PROJECTION
    assert [part.shape for part in parts] == [(2, 4, 5, 3)] * 3
    for index, part in enumerate(parts):
        for head in range(4):
            first = 12 * index + 3 * head
            assert torch.equal(part[:, head], source[:, :, first : first + 3])


def test_one_part_gives_zeros_for_k_and_v():
    q, k, v = bias_add_transform_0213(PROJECTION, None, 4, 1)
    assert torch.equal(q[:, 2], PROJECTION[:, :, 18:27])
    assert torch.equal(k, torch.zeros(2, 4, 5, 9))
    assert torch.equal(v, torch.zeros(2, 4, 5, 9))


def test_transform4d_puts_tokens_before_heads():
    tokens_first = transform4d_0213(PROJECTION, 4)
    assert tokens_first.shape == (2, 4, 5, 9)
    assert torch.equal(tokens_first[:, 3], PROJECTION[:, :, 27:])


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (bias_add_transform_0213, (PROJECTION, None, 4, 2), "trans_count must be 1.*not 2"),
        (bias_add_transform_0213, (PROJECTION, None, 5, 3), r"num_heads=5, not \[2, 5, 36\]"),
        (bias_add_transform_0213, (PROJECTION[0], None, 4, 3), r"input must be.*not \[5, 36\]"),
        (bias_add_transform_0213, (PROJECTION, None, 4, 3, True), r"bias must be \[36\].*not None"),
        (bias_add_transform_0213, (PROJECTION, BIAS[:12], 4, 3, True), r"bias must be \[36\].*not \[12\]"),
        (transform4d_0213, (PROJECTION, 5), r"seq_length=5, not \[2, 5, 36\]"),
    ],
)
def test_bad_shapes_are_refused(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)
