"""Tensor parallelism: what comes before and after DeepSpeed's AutoTP splits a model.

Every rank makes each refusal, so that none is left waiting for another.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.inference.config import DeepSpeedTPConfig
from deepspeed.module_inject.auto_tp import AutoTP

from ds_ops.fallback.quantized import GROUPS
from ds_ops.loading.adapters.wrappers import wrappers_in
from ds_ops.loading.cache_scales import count_kv_heads
from ds_ops.loading.family import Family, part
from ds_ops.loading.quantized.description import stated
from ds_ops.loading.reader import Unserved
from ds_ops.runtime.capturing import is_watched, least_on_any_rank

_logger = logging.getLogger("ds_ops")


def rank_count(settings: DeepSpeedTPConfig) -> int:
    if settings.tp_size < 1:
        raise ValueError(f"ds_ops cannot honour tp_size={settings.tp_size}: it must be at least 1")
    if settings.tp_size > 1 and not settings.enabled:
        raise ValueError(f"tensor_parallel has enabled=False and tp_size={settings.tp_size}: leave out one of them")
    if (group := _given_group(settings)) is None:
        return settings.tp_size
    if not isinstance(group, dist.ProcessGroup):  # `new_group` gives a number to the ranks that it leaves out
        raise ValueError(f"tp_group is {group!r}: give each rank a ProcessGroup that it belongs to")
    if settings.tp_size not in (1, ranks := dist.get_world_size(group)):
        raise ValueError(
            f"tp_size is {settings.tp_size}, and the group that is given has {ranks} ranks: make them agree"
        )
    return ranks


def select_device(settings: DeepSpeedTPConfig) -> None:
    """Makes this rank's GPU the current one, if the settings speak of ranks and the script has not chosen one."""
    group, accelerator = _given_group(settings), get_accelerator()
    if (group is None and settings.tp_size == 1) or accelerator.device_name() == "cpu":
        return
    bound = dist.group.WORLD.bound_device_id if dist.group.WORLD else None  # the `device_id` of `init_process_group`
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    if bound is not None:
        accelerator.set_device(bound.index)
    elif accelerator.current_device() == 0 and local_rank < accelerator.device_count():
        accelerator.set_device(local_rank)


def plan(model: Any, family: Family | None, not_fused: str | None, settings: DeepSpeedTPConfig) -> DeepSpeedTPConfig:
    """The settings for AutoTP, with DeepSpeed's communication started. The model is unchanged."""
    ranks = rank_count(settings)
    refusal = f"ds_ops cannot split this {type(model).__name__} over {ranks} ranks"
    if family is None or not_fused:
        raise ValueError(
            f"{refusal}: only the fused tier runs on several, and {not_fused}. "
            "For DeepSpeed's AutoTP alone, leave out replace_with_kernel_inject"
        )
    if wrappers_in(model):
        raise ValueError(
            f"{refusal}: DeepSpeed's AutoTP has no rule for PEFT's adapters. "
            "Call merge_and_unload() first, or split the plain model and give a Batcher their folders"
        )
    if not family.has_plain_attention:
        raise ValueError(
            f"{refusal}: only layers of plain attention are split, and {family.name} has others. Run it on one rank"
        )
    if not AutoTP.supported(model):
        raise ValueError(f"{refusal}: DeepSpeed's AutoTP has no rule for {family.name}. Run it on one rank")
    kv_heads = count_kv_heads(part(family.body_of(model), family.layers)[0], family)[0]
    if ranks > kv_heads:
        raise ValueError(f"{refusal}: each needs a KV head, and the model has {kv_heads}. Use at most that many")

    grain = _grain(model, family, ranks, settings.tp_grain_size, refusal)
    if (group := _given_group(settings)) is None:
        _check_world_size(ranks, refusal)
    if family.experts_of(family.body_of(model)):
        _logger.warning("DeepSpeed's AutoTP has no rule for experts, so each rank holds and runs all of them")
    _start_deepspeed_comm()
    group = group or dist.group.WORLD
    # Without an `mpu`, DeepSpeed would make a group of its own and choose the device again. AutoTP reads `tp_group`.
    mpu = SimpleNamespace(get_model_parallel_group=lambda: group)
    return DeepSpeedTPConfig(tp_size=ranks, tp_grain_size=grain, tp_group=group, mpu=mpu)


@contextmanager
def together(settings: DeepSpeedTPConfig) -> Iterator[None]:
    """For work that may fail on one rank alone, such as reading a file. The others then raise too."""
    if settings.tp_size == 1:
        yield
        return
    faults: list[str | None] = [None] * settings.tp_size
    try:
        yield
    except Exception as error:
        dist.all_gather_object(faults, f"{type(error).__name__}: {error}", settings.tp_group)
        raise
    dist.all_gather_object(faults, None, settings.tp_group)
    for rank, fault in enumerate(faults):
        if fault:
            raise RuntimeError(f"ds_ops cannot split the model, because rank {rank} failed with {fault}")


@contextmanager
def served_by_all(group: Any, device: torch.device) -> Iterator[None]:
    """For work that may raise `Unserved` on one rank alone, as with a hook there. The others then raise it too.

    They must, since ds_ops' steps and loop make other collective calls than transformers' do.
    """
    if is_watched(device):
        yield
        return
    try:
        yield
    except Unserved:
        least_on_any_rank(group, device, False)
        raise
    if not all(least_on_any_rank(group, device, True)):
        raise Unserved("another rank cannot serve the call")


def settle(model: Any) -> None:
    """Frees what a split model holds of the other ranks' weights, and freezes it, as AutoTP has frozen its shares."""
    # DeepSpeed patches this into BLOOM, whose own forward still cannot run split. We would take it for a user's patch.
    vars(model.base_model).pop("build_alibi_tensor", None)
    for parameter in model.parameters():
        parameter.requires_grad_(False)
        if parameter.untyped_storage().nbytes() > parameter.nbytes:
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


def share_random_state(group: Any, device: torch.device) -> None:
    """Gives every rank the first one's generator, so that they sample the same tokens."""
    generators = torch.cuda if device.type == "cuda" else torch
    where = [device] if device.type == "cuda" else []
    state = generators.get_rng_state(*where).to(device)
    dist.broadcast(state, dist.get_global_rank(group, 0), group)
    generators.set_rng_state(state.cpu(), *where)


def _given_group(settings: DeepSpeedTPConfig) -> Any:
    return settings.mpu.get_model_parallel_group() if settings.mpu else settings.tp_group


def _grain(model: Any, family: Family, ranks: int, grain: int, refusal: str) -> int:
    """AutoTP splits the MLP and the head in multiples of the grain, which may leave a small model's rank nothing."""
    modules = part(family.body_of(model), family.layers).named_modules()
    ending = "." + family.mlp_output.rpartition(".")[2]  # a shared expert's output has it too
    linears = *(module for name, module in modules if name.endswith(ending)), model.get_output_embeddings()
    widths = [linear.weight.shape[1] for linear in linears if linear is not None]
    narrowest = min(filter(None, widths), default=model.get_input_embeddings().weight.shape[1])
    if grain == DeepSpeedTPConfig().tp_grain_size:
        if stated(model.config):  # a share that cuts through groups needs more scales, and slower kernels
            grain = max(grain, *GROUPS)
        while grain > max(narrowest // ranks, 1):
            grain //= 2
    if not 1 <= grain <= narrowest // ranks:
        raise ValueError(
            f"{refusal}: a layer has {narrowest} inputs, and tp_grain_size is {grain}. "
            f"Choose one from 1 to {narrowest // ranks}"
        )
    return grain


def _check_world_size(ranks: int, refusal: str) -> None:
    started = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    if started != ranks:
        raise ValueError(
            f"{refusal}: {started} {'is' if started == 1 else 'are'} running. Start the script with "
            f"`deepspeed --num_gpus {ranks}` or `torchrun --nproc-per-node {ranks}`, or pass each rank its tp_group"
        )


def _start_deepspeed_comm() -> None:
    """DeepSpeed has a layer of its own over `torch.distributed`, which a script that started only that one lacks."""
    if get_accelerator().device_name() == "cpu" and not deepspeed.comm.is_initialized():
        # It would build its shared-memory all-reduce, in silence and for minutes, and that has crashed under torchrun.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
