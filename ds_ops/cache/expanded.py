"""What transformers and the user see of an FP8 cache: ordinary keys and values, in the model's dtype."""

from typing import Any

import torch
from torch import Tensor

from ds_ops.fallback.fp8_cache import from_codes
from ds_ops.torch_compat import call_without_subclasses, make_wrapper_subclass, tree_map_only

_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_cuda", "is_cpu", "requires_grad")
_METADATA = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__}
_METADATA |= {getattr(Tensor, name).__get__ for name in _PROPERTIES}


class ExpandedView(Tensor):
    """Stands for codes [B, Hkv, T, D] times their scale, and becomes that tensor for whatever reads or writes it."""

    codes: Tensor | None  # None once it is expanded, since it may then have been edited
    scale: Tensor
    _dense: Tensor

    @staticmethod
    def __new__(cls, codes: Tensor, scale: Tensor, dtype: torch.dtype) -> "ExpandedView":
        view = make_wrapper_subclass(cls, codes.shape, dtype=dtype, device=codes.device)
        view.codes, view.scale = codes, scale
        return view

    def dense(self) -> Tensor:
        if self.codes is not None:
            self._dense, self.codes = self.copy(), None
        return self._dense

    def copy(self) -> Tensor:
        """Its values in memory of their own. The view stays as small as it is."""
        with torch.inference_mode(False):  # so that it can be written in either mode
            if self.codes is None:
                return self._dense.clone()
            return from_codes(self.codes, self.scale, torch.float32).to(self.dtype)

    # At this level `tolist`, `data_ptr` and their kin are seen too, which never reach the dispatcher.
    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _METADATA:
            return cls.__torch_dispatch__(function, types, args, kwargs)
        return call_without_subclasses(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return operator(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)


def is_expanded(view: Tensor) -> bool:
    """Whether a view of a workspace has come to hold values of its own."""
    return isinstance(view, ExpandedView) and view.codes is None


def values_of(view: Tensor) -> Tensor:
    """For reading once, which need not expand the view for good."""
    return view.copy() if isinstance(view, ExpandedView) else view.detach()
