"""Whether a decoder's pass may be a graph and with how many rows, and how all ranks capture it together."""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ds_ops import ops
from ds_ops.models.decoder import Decoder
from ds_ops.runtime import graphs
from ds_ops.torch_compat import WHY_ALWAYS_WATCHED

EXACT_ROWS = 8  # a batch up to this size gets no dummy rows, since each would slow the projection kernel down
CAPTURE_ATTEMPTS = 3

_logger = logging.getLogger("ds_ops")


def graph_rows(sequences: int, device: torch.device) -> int:
    """The batch size whose graph serves this many: at most 7 rows or an eighth more."""
    if device.type != "cuda" or sequences <= EXACT_ROWS:
        return sequences
    power_of_two = 2 ** (sequences.bit_length() - 1)  # the largest that is not above `sequences`
    unit = max(EXACT_ROWS, power_of_two // 8)
    return -(-sequences // unit) * unit


def graph_obstacle(decoder: Decoder) -> str | None:
    """Why this decoder's steps cannot be a graph at present."""
    sizes, is_fp8 = {layer.head_size for layer in decoder.keeps.layers}, decoder.keeps.scales is not None
    if not all(ops.on_kernels(decoder.device, size, is_fp8) for size in sizes):
        return "the fallback runs"
    for layer in decoder.layers:
        if obstacle := layer.mixer.graph_obstacle or layer.mlp.graph_obstacle:
            return obstacle
    if decoder.shard is not None and not _uses_nccl(decoder):
        return "only NCCL's all-reduce can be captured"
    if is_watched(decoder.device):
        return WHY_ALWAYS_WATCHED or "a capture or a dispatch mode is under way"
    return graphs.obstacle()


def is_watched(device: torch.device) -> bool:
    """Whether a tracer, a dispatch mode or the caller's own capture has to see each launch."""
    return not ops.unwatched() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def least_on_any_rank(group: Any, device: torch.device, *values: int) -> list[int]:
    least = torch.tensor(values, dtype=torch.int32, device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN, group)
    return least.tolist()


def least_among_replayers(decoder: Decoder, *values: int) -> list[int]:
    """NCCL needs all ranks to replay a graph, or none."""
    if decoder.shard is None or not _uses_nccl(decoder):
        return list(values)
    return least_on_any_rank(decoder.shard.group, decoder.device, *values)


class CaptureFailed(Exception):
    """As when another thread synchronizes the GPU. That costs only speed."""


def capture_on_all_ranks(
    forward: Callable[[], Tensor],
    decoder: Decoder,
    obstacle: Callable[[], str | None],
    beside: graphs.Graph | None = None,
) -> graphs.Graph:
    """The graph of a pass that has just run. If any rank has none, all raise `CaptureFailed`."""
    graph, failure, shard = None, "the capture failed on another rank", decoder.shard
    try:
        if not obstacle():  # asked again, because the pass may have missed a kernel
            graph = graphs.capture(forward, decoder.device, shard and shard.group, beside)
    except RuntimeError as error:
        failure = f"the capture failed: {str(error).splitlines()[0]}"
        _logger.warning("ds_ops runs a step without a graph, which is slower, because %s", failure)
        if isinstance(error, torch.OutOfMemoryError):  # a capture cannot draw on the allocator's cache
            torch.cuda.empty_cache()
    if not all(least_among_replayers(decoder, graph is not None)) or graph is None:
        raise CaptureFailed(failure)
    return graph


def _uses_nccl(decoder: Decoder) -> bool:
    return (
        decoder.shard is not None and decoder.device.type == "cuda" and "nccl" in dist.get_backend(decoder.shard.group)
    )
