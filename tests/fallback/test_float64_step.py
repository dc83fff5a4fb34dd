"""A float32 decode step on a GPU works in float64. Here a CPU does the same."""

import pytest
import torch

from ds_ops.fallback import attention
from tests.ops.harness import FP32, Target, check_cached


@pytest.mark.parametrize("lengths", [[200, 200, 200], [0, 63, 200]], ids=str)
@pytest.mark.parametrize("every_option", [False, True])
def test_a_step_in_float64_is_accurate_and_gives_float32(monkeypatch, lengths, every_option):
    monkeypatch.setattr(attention, "_working_dtype", lambda _: torch.float64)
    torch.manual_seed(0)
    target = Target(torch.device("cpu"), None)
    step, options = target.step(1, lengths, dtype=FP32), {}
    if every_option:
        terms = {"mask": target.keep(3, 1, 1, 201), "key_bias": target.randn(3, 4, 1, 201, dtype=FP32)}
        options = {"window": 150, "softcap": 3.0, "alibi_slopes": target.slopes(3, 4), **terms}
    check_cached(target, *step, lengths, causal=True, **options)
