"""CUDA attention and KV-cache kernels behind DeepSpeed's kernel injection."""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ds_ops.batching.sampling import Sampling
    from ds_ops.cache import InferenceContext
    from ds_ops.inject import install, report, uninstall
    from ds_ops.inject.batching.batcher import Batcher
    from ds_ops.inject.parallel.sequence_parallel import SequenceParallelAttention
    from ds_ops.inject.quantizing import load, quantize
    from ds_ops.models.glide import GlideInput, GlideLlamaConfig, GlideLlamaForCausalLM
    from ds_ops.models.megatron import from_megatron
    from ds_ops.models.vision import VisionAttention
    from ds_ops.op_binding import SoftmaxContextOp, SoftmaxOp, WorkspaceOp
    from ds_ops.ops import Rotary, attention, attention_with_cache

__all__ = [
    "Batcher",
    "GlideInput",
    "GlideLlamaConfig",
    "GlideLlamaForCausalLM",
    "InferenceContext",
    "Rotary",
    "Sampling",
    "SequenceParallelAttention",
    "SoftmaxContextOp",
    "SoftmaxOp",
    "VisionAttention",
    "WorkspaceOp",
    "attention",
    "attention_with_cache",
    "from_megatron",
    "install",
    "load",
    "quantize",
    "report",
    "uninstall",
]

# Each name is imported at its first use, because deepspeed and transformers take seconds to import.
_MODULES = {
    "Batcher": "inject.batching.batcher",
    "GlideInput": "models.glide",
    "GlideLlamaConfig": "models.glide",
    "GlideLlamaForCausalLM": "models.glide",
    "InferenceContext": "cache",
    "Rotary": "ops",
    "Sampling": "batching.sampling",
    "SequenceParallelAttention": "inject.parallel.sequence_parallel",
    "SoftmaxContextOp": "op_binding",
    "SoftmaxOp": "op_binding",
    "VisionAttention": "models.vision",
    "WorkspaceOp": "op_binding",
    "attention": "ops",
    "attention_with_cache": "ops",
    "from_megatron": "models.megatron",
    "install": "inject",
    "load": "inject.quantizing",
    "quantize": "inject.quantizing",
    "report": "inject",
    "uninstall": "inject",
}


def _import(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


if not TYPE_CHECKING:  # a checker that saw it would accept any misspelt name
    __getattr__ = _import


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _is_console_script() -> bool:
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "ds-ops"


def _is_command() -> bool:
    """`python -m ds_ops` imports this package while argv[0] is still "-m"."""
    if sys.argv[:1] == ["-m"]:
        return sys.orig_argv[-len(sys.argv) :][:1] in (["ds_ops"], ["-mds_ops"])
    return _is_console_script()


# A command's --help should not wait for a compiler, and the script that it runs must start before torch is imported.
if not _is_command():
    from ds_ops import jit

    jit.preload()
