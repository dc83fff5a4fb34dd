"""What the fallback allocates and computes, counted on the meta device. tests/ops checks its results."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ds_ops import fallback
from ds_ops.options import Operands, Options, Rotation

MB = 2**20


class Costs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest_bytes = 0
        self.multiplications = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and op._schema.returns[0].alias_info is None:
            self.largest_bytes = max(self.largest_bytes, result.nbytes)
        if op is torch.ops.aten.baddbmm_.default:
            self.multiplications += result.numel() * args[1].shape[2]
        return result


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def costs_of_prefill(tokens, heads, kv_heads, **options):
    q, k = empty(1, tokens, heads, 64), empty(1, tokens, kv_heads, 64)
    with Costs() as costs:
        fallback.attend(q, k, k, Options(1.0, **options), None, None)
    return costs


@pytest.mark.parametrize(("tokens", "heads"), [(32_768, 4), (3000, 64)])
def test_no_temporary_of_a_long_prefill_exceeds_64_mb(tokens, heads):
    assert 32 * MB < costs_of_prefill(tokens, heads, heads, causal=True).largest_bytes <= 64 * MB


@pytest.mark.parametrize(("options", "share"), [({"causal": True}, 0.55), ({"causal": True, "window": 128}, 0.13)])
def test_keys_outside_a_chunks_band_are_skipped(options, share):
    everything = costs_of_prefill(2048, 2, 2).multiplications
    assert everything == 2 * (2 * 2048 * 2048 * 64)
    assert costs_of_prefill(2048, 2, 2, **options).multiplications < share * everything


def test_a_decode_step_neither_copies_nor_repeats_the_cache():
    q, new = empty(2, 1, 8, 64), empty(2, 1, 2, 64)
    k_cache, v_cache = (empty(2, 2, 4096, 64)[:, :, :3000] for _ in "kv")
    with Costs() as costs:
        fallback.attend_cached(Operands(q, k_cache, v_cache, new, new), Rotation(empty(32)), Options(1.0, causal=True))
    assert costs.largest_bytes == empty(2, 8, 1, 3000).nbytes


def test_a_paged_step_does_not_pad_short_sequences_to_a_long_one():
    lengths = torch.tensor([20] * 150 + [4000] + [20] * 150, dtype=torch.int32)
    q, new, pool = torch.zeros(301, 1, 2, 64), torch.zeros(301, 1, 2, 64), torch.zeros(2, 300, 2, 16, 64)
    table = torch.arange(251, dtype=torch.int32).expand(301, -1)
    with Costs() as costs:
        fallback.attend_cached(Operands(q, *pool, new, new, lengths), None, Options(1.0, True, block_table=table))
    assert costs.largest_bytes <= 4 * MB
    assert costs.multiplications < 3 * (2 * 2 * 64 * lengths.sum())


def test_lengths_on_another_device_are_never_read_by_the_host():
    """A meta tensor has no values, so reading one would raise."""
    q, new, lengths = empty(2, 3, 8, 64), empty(2, 3, 2, 64), empty(2, dtype=torch.int32)
    options = Options(1.0, True, 9, 30.0, empty(2, 8), empty(2, 1, 1, 50, dtype=torch.bool), empty(2, 8, 1, 50))
    caches = empty(2, 2, 50, 64), empty(2, 2, 50, 64)
    assert (
        fallback.attend_cached(Operands(q, *caches, new, new, lengths), Rotation(empty(32)), options).shape == q.shape
    )
