"""The `weight` of a quantised layer. Many models read it at every call, only for its dtype or its device."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from ds_ops.torch_compat import (
    make_wrapper_subclass,
    no_torch_function,
    tree_any_only,
    tree_map_only,
    written_arguments,
)


class ReadOnly(Tensor):
    """Its values are made for each use. A write to it or to a view of it would be lost with them, and is refused."""

    make: Callable[[], Tensor]
    __torch_function__ = no_torch_function

    def __new__(cls, make: Callable[[], Tensor], shape: Sequence[int], **layout: Any) -> Self:
        tensor = make_wrapper_subclass(cls, shape, **layout)
        tensor.make = make
        return tensor

    def _view(self, tensor: Tensor, make: Callable[[], Tensor] | None = None) -> Self:
        layout = {"strides": tensor.stride(), "dtype": tensor.dtype, "device": tensor.device}
        with torch.inference_mode(self.is_inference()):  # a view shares its base's version counter, if there is one
            return type(self)(make or (lambda: tensor), tensor.shape, **layout)

    def _refuse_write(*_: Any) -> NoReturn:
        raise RuntimeError("a quantised layer's weight cannot be written to: change the plain model, then round it")

    __setitem__ = _refuse_write
    data = property(Tensor.detach, _refuse_write)  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def tolist(self) -> Any:
        return self.make().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.make().numpy(force=force)
        array.setflags(write=False)
        return array

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:
            return args[0]._view(args[0], args[0].make)
        kwargs = kwargs or {}
        if tree_any_only(cls, lambda _: True, written_arguments(function, args, kwargs)):
            cls._refuse_write()
        plain_args, plain_kwargs = tree_map_only(cls, lambda tensor: tensor.make(), (args, kwargs))
        result = function(*plain_args, **plain_kwargs)
        if not function.is_view or not isinstance(args[0], cls):
            return result
        # Some such ops, as `to`, may copy after all.
        storage = plain_args[0].untyped_storage()
        return tree_map_only(
            Tensor, lambda each: args[0]._view(each) if each.untyped_storage() is storage else each, result
        )
