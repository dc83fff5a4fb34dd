"""torch's private names, each with the public way that stands in if a release lacks it.

The choice is made once, here, and a name is bound to torch's own object, so a call costs nothing more.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

missing: list[str] = []  # a build without CUDA lacks those of the GPU, and never calls them


def _private(path: str, public: Any = None) -> Any:
    """`torch.<path>`, or else `public`."""
    try:
        found = attrgetter(path)(torch)
    except AttributeError:
        found = None
    if found is None:
        missing.append(path)
        return public
    return found


# Shortcuts that torch.compile's own code takes. The public calls take microseconds longer.


def _stream_of(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


def _empty_on_gpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _detached_view(tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset).data


def _copy_one_by_one(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


current_gpu: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private("_C._cuda_getCurrentRawStream", _stream_of)
is_capturing: Callable[[], bool] = _private("_C._cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
empty_on_current_gpu: Callable[..., Tensor] = _private("_C._dynamo.guards._empty_strided_cuda", _empty_on_gpu)
# (tensor, shape, strides, added offset): a view that autograd does not see.
alias: Callable[..., Tensor] = _private("_C._dynamo.guards._reinterpret_tensor", _detached_view)
copy_each: Callable[..., object] = _private("_foreach_copy_", _copy_one_by_one)


# What is watching a call. Where torch cannot be asked, the answer is yes, which sends the call the slow and safe way.


def _maybe() -> bool:
    return True


def _exporting_flag() -> bool:
    return torch.compiler._is_exporting_flag


is_tracing: Callable[[], bool] = _private("_C._is_tracing", torch.jit.is_tracing)
may_autocast: Callable[[], bool] = _private("_C._is_any_autocast_enabled", _maybe)
dispatch_modes: Callable[[], int] = _private("_C._len_torch_dispatch_stack", _maybe)
may_transform: Callable[[], bool] = _private("_C._are_functorch_transforms_active", _maybe)
# The flag itself, because under torch 2.11 `is_exporting()` is true in torch.compile too.
is_exporting = torch.compiler.is_exporting if _private("compiler._is_exporting_flag") is None else _exporting_flag


# A graph's memory pool. The public `MemPool` does not serve every allocator, so without these there are no graphs.

begin_pool = _private("_C._cuda_beginAllocateCurrentThreadToPool")
end_pool = _private("_C._cuda_endAllocateToPool")
release_pool = _private("_C._cuda_releasePool")


def _lacking(*paths: str) -> str | None:
    """The reason for `report`, if any of these is missing."""
    names = ", ".join(f"torch.{path}" for path in paths if path in missing)
    return f"torch {torch.__version__} lacks {names}: upgrade ds_ops, or install an earlier torch" if names else None


WHY_ALWAYS_WATCHED = _lacking("_C._len_torch_dispatch_stack", "_C._are_functorch_transforms_active")
WHY_NO_POOLS = _lacking(
    "_C._cuda_beginAllocateCurrentThreadToPool", "_C._cuda_endAllocateToPool", "_C._cuda_releasePool"
)


# Subclasses of Tensor that hold no values of their own.


def _emptied_subclass(cls: type[Tensor], shape: Sequence[int], strides: Any = None, **kind: Any) -> Tensor:
    plain = torch.empty(shape, **kind) if strides is None else torch.empty_strided(shape, strides, **kind)
    tensor = plain.as_subclass(cls)
    plain.untyped_storage().resize_(0)
    return tensor


def _call_without_subclasses(function: Any, args: Any, kwargs: Any) -> Any:
    with _no_subclasses():
        return function(*args, **kwargs or {})


def _call_as_tensor(function: Any, args: Any, kwargs: Any) -> Any:
    return Tensor.__torch_function__(function, (), args, kwargs)


def _map_only(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(_map_only(kind, function, each) for each in tree)
    if type(tree) is dict:
        return {key: _map_only(kind, function, each) for key, each in tree.items()}
    return tree


def _any_only(kind: type, test: Callable[[Any], bool], tree: Any) -> bool:
    answers: list[bool] = []
    _map_only(kind, lambda each: answers.append(test(each)), tree)
    return any(answers)


def _written_by_schema(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    formals = operator._schema.arguments
    given = {formal.name: value for formal, value in zip(formals, args, strict=False)} | kwargs
    return [given.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write]


def _written_by_convention(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """An operator such as `add_.Tensor` writes its first argument, and outputs are given by keyword."""
    return [*(args[:1] if operator.__name__.partition(".")[0].endswith("_") else ()), *kwargs.values()]


make_wrapper_subclass: Callable[..., Any] = _private("Tensor._make_wrapper_subclass", _emptied_subclass)
# torch itself switches the default off in a class that has `__torch_dispatch__`.
no_torch_function: Any = _private("_C._disabled_torch_function_impl", vars(Tensor)["__torch_function__"])
_no_subclasses = _private("_C.DisableTorchFunctionSubclass")
call_without_subclasses = _call_without_subclasses if _no_subclasses else _call_as_tensor
tree_map_only: Callable[..., Any] = _private("utils._pytree.tree_map_only", _map_only)
tree_any_only: Callable[..., bool] = _private("utils._pytree.tree_any_only", _any_only)
written_arguments = _written_by_schema if _private("ops.aten.detach.default._schema") else _written_by_convention


# Changes to a model.


def _checksum(tensor: Tensor) -> int:
    """It reads every value and waits for the device, where torch's counter costs nothing."""
    return int(tensor.detach().double().sum().view(torch.int64))


def _hook_table(path: str, register: Callable[..., Any]) -> dict[int, Any]:
    if (table := _private(path)) is not None:
        return table
    with register(lambda *_: None) as handle:  # a handle knows the table from which it removes its hook
        return handle.hooks_dict_ref()


# A number that changes when a tensor is written to.
version_of: Callable[[Tensor], int] = attrgetter("_version") if _private("Tensor._version") else _checksum
global_forward_hooks = _hook_table("nn.modules.module._global_forward_hooks", register_module_forward_hook)
global_forward_pre_hooks = _hook_table("nn.modules.module._global_forward_pre_hooks", register_module_forward_pre_hook)
