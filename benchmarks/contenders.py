"""A workload's inputs, the implementations that are timed on them, and the check of their output."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import ds_ops
from benchmarks.workloads import Workload
from ds_ops.options import FP8
from tests import oracle

OURS = "ds_ops"
BYTES_IN_ROTATION = 400_000_000  # eight times an H100's L2, so that no call's input is left there from its last use
CHECKED_QUERIES = 48
TOLERANCE = 1e-2  # of the error's norm over the result's; bfloat16 rounding alone gives about 3e-3


class Inputs(NamedTuple):
    q: Tensor  # [B, S, H, D]
    k: Tensor  # [B, T, Hkv, D]; for decode a view of the cache
    v: Tensor
    new_k: Tensor | None
    new_v: Tensor | None
    pages: tuple[Tensor, Tensor, Tensor] | None = None  # a copy of k and v as paged caches, and their block table


class Problem:
    """A workload on the GPU, with enough sets of random inputs to keep L2 cold."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        _, heads, _, size = workload.heads
        self.inv_freq = 500000.0 ** -(torch.arange(0, size, 2, device="cuda") / size)
        self.rotary = ds_ops.Rotary(self.inv_freq)
        self.cache_lengths = torch.tensor(workload.lengths, device="cuda", dtype=torch.int32) - workload.new_tokens
        self.options: dict[str, Any] = {
            "causal": workload.causal,
            "window": workload.window,
            "softcap": workload.softcap,
        }
        if workload.alibi:
            self.options["alibi_slopes"] = 2 ** (-8 * torch.arange(1, heads + 1, device="cuda") / heads)
        if workload.padding is not None:
            most = int(workload.padding * workload.keys)
            padding = torch.arange(1, workload.batch + 1, device="cuda") * most // workload.batch
            self.options["mask"] = torch.arange(workload.keys, device="cuda") >= padding[:, None]
        self.scales = dict.fromkeys(("k_scale", "v_scale") if workload.fp8_cache else (), torch.ones(1, device="cuda"))
        first = self._random_inputs()
        count = min(max(-(-BYTES_IN_ROTATION // (workload.kv_bytes + first.q.nbytes)), 4), 256)
        self.inputs = [first, *(self._random_inputs() for _ in range(count - 1))]
        if workload.fp8_cache:
            self.inputs = [inputs._replace(k=inputs.k.to(FP8), v=inputs.v.to(FP8)) for inputs in self.inputs]
        if workload.page_size:
            self.inputs = [inputs._replace(pages=_paged(inputs, workload.page_size)) for inputs in self.inputs]

    def _random_inputs(self) -> Inputs:
        workload = self.workload
        (_, heads, kv_heads, size), batch, new = workload.heads, workload.batch, workload.new_tokens
        random = functools.partial(torch.randn, device="cuda", dtype=workload.dtype)
        if not new:
            q, k, v = (random(batch, workload.keys, count, size) for count in (heads, kv_heads, kv_heads))
            return Inputs(q, k, v, None, None)
        k, v = (random(batch, kv_heads, workload.capacity or workload.keys, size).transpose(1, 2) for _ in range(2))
        q, new_k, new_v = (random(batch, new, count, size) for count in (heads, kv_heads, kv_heads))
        return Inputs(q, k, v, new_k, new_v) if workload.appends else Inputs(q, k, v, None, None)

    def error(self, name: str) -> float:
        """Runs a contender, and holds its last queries of the first and the last sequence against float64."""
        inputs = self.inputs[0]
        out = CONTENDERS[name](self, inputs)
        errors = []
        for row in {0, self.workload.batch - 1}:
            exact = self._exact(inputs, row, whole_op=name == OURS and self.workload.new_tokens > 0)
            errors.append((out[row, -CHECKED_QUERIES:] - exact).norm() / exact.norm())
        return torch.stack(errors).max().item()

    def _exact(self, inputs: Inputs, row: int, whole_op: bool) -> Tensor:
        keys = self.workload.lengths[row]
        q, k, v = (
            x[row, None].double() for x in (inputs.q[:, -CHECKED_QUERIES:], inputs.k[:, :keys], inputs.v[:, :keys])
        )
        if whole_op and inputs.new_k is not None and inputs.new_v is not None:
            new = self.workload.new_tokens
            positions = torch.arange(keys - new, keys)[None]
            q = oracle.rotate(q, positions[:, -CHECKED_QUERIES:], self.inv_freq)
            k[:, -new:] = oracle.rotate(inputs.new_k[row, None].double(), positions, self.inv_freq)
            v[:, -new:] = inputs.new_v[row]
            if self.workload.fp8_cache:
                k, v = (x.to(inputs.q.dtype).to(FP8).double() for x in (k, v))
        options = dict(self.options)
        if "mask" in options:
            options["mask"] = options["mask"][row, None, None, None]
        exact: Tensor = oracle.attention(q, k, v, **options)[0]
        return exact


def _paged(inputs: Inputs, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    order = torch.randperm(len(inputs.k) * inputs.k.shape[1] // page_size, device="cuda")
    k_pages, v_pages = (x.unflatten(1, (-1, page_size)).flatten(0, 1)[order] for x in (inputs.k, inputs.v))
    table = order.argsort().int().view(len(inputs.k), -1)
    return k_pages.transpose(1, 2).contiguous(), v_pages.transpose(1, 2).contiguous(), table


def _ours(problem: Problem, inputs: Inputs) -> Tensor:
    q, k, v, new_k, new_v, pages = inputs
    if new_k is None and pages is None and not problem.scales:
        return ds_ops.attention(q, k, v, **problem.options)
    k_cache, v_cache, table = pages or (k.transpose(1, 2), v.transpose(1, 2), None)
    cache = {"cache_lengths": problem.cache_lengths, "block_table": table, **problem.scales}
    rotary = None if new_k is None else problem.rotary
    return ds_ops.attention_with_cache(q, k_cache, v_cache, new_k, new_v, rotary=rotary, **cache, **problem.options)


def _sdpa(backend: SDPBackend, problem: Problem, inputs: Inputs) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in inputs[:3])
    causal = problem.workload.causal and not problem.workload.new_tokens  # torch aligns its mask to the first key
    with sdpa_kernel(backend):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    return out.transpose(1, 2)


def _flash_attention_3(problem: Problem, inputs: Inputs) -> Tensor:
    module = importlib.import_module("fa3_fwd_interface")
    if problem.workload.new_tokens:
        out: Tensor = module.flash_attn_with_kvcache(*inputs[:3])
    else:
        out = module.flash_attn_func(*inputs[:3], causal=problem.workload.causal)
    return out


CONTENDERS: dict[str, Callable[[Problem, Inputs], Tensor]] = {
    OURS: _ours,
    "torch flash": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "cuDNN": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "FlashAttention-3": _flash_attention_3,
}


def missing_peers() -> dict[str, str]:
    """The peers that are not installed, each with the cure."""
    return {} if importlib.util.find_spec("fa3_fwd_interface") else {"FlashAttention-3": "pip install fa3-fwd"}
