"""The masks of the attention tier: transformers' own, but not built until something other than our op reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ds_ops.torch_compat import make_wrapper_subclass, no_torch_function, tree_map_only

# transformers composes a mask from closures, which are known by their code.
_BOTH = masking_utils.and_masks().__code__
_WINDOW_BEHIND = masking_utils.sliding_window_overlay(1).__code__
_WINDOW_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__


class Band(NamedTuple):
    """A mask as the op takes it, in memory that is linear in the tokens."""

    causal: bool
    window: int | None
    key_count: int  # the keys that the op is given; a static cache has empty slots after them
    padding: Tensor | None = None  # bool [B, 1, 1, key_count]
    masked_rows: Tensor | None = None  # bool [B, 1, S]: the queries that see no key; only for eager attention


class LazyMask(Tensor):
    """Stands for a mask [B, 1, S, T], and becomes it for any operator that reads or writes its elements."""

    band: Band | None  # None once the mask is built, since it may then have been edited
    _built: Tensor

    @staticmethod
    def __new__(cls, band: Band | None, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "LazyMask":
        mask = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        mask.band = band
        return mask

    @property
    def dense(self) -> Tensor:
        if self.band is not None:
            self._built, self.band = _build(self.band, self.shape, self.dtype, self.device), None
        return self._built

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda mask: mask.dense, (args, kwargs or {}))
        return operator(*args, **kwargs)

    # As the input of a compiled layer, or of a compiled `forward` under `generate`, it is its dense tensor.
    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: None, shape: Any, strides: Any) -> "LazyMask":
        dense = tensors["dense"]
        mask = LazyMask(None, shape, dense.dtype, dense.device)
        mask._built = dense
        return mask


def make_mask(original: str, **arguments: Any) -> Tensor | None:
    """What the mask function of `original`, "sdpa" or "eager", returns for these arguments, or a `LazyMask` for it."""
    stock = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[original]
    if is_tracing(arguments.get("attention_mask")) or stock not in (masking_utils.sdpa_mask, masking_utils.eager_mask):
        return stock(**arguments)
    pattern = _read_pattern(arguments.get("mask_function", masking_utils.causal_mask_function))
    tokens, key_count = arguments["q_length"], arguments["kv_length"]
    # With a static cache, one query's mask is a key mask already, and the step may be compiled or captured.
    if pattern is None or (tokens == 1 and pattern[0] and not arguments.get("allow_is_causal_skip", True)):
        return stock(**arguments)

    causal, window = pattern
    if causal or window is not None:
        # The op aligns the last query with the last key.
        reach = int(arguments.get("q_offset", 0)) + tokens - int(arguments.get("kv_offset", 0))
        if not (tokens <= reach <= key_count if causal else reach == key_count):
            return stock(**arguments)
        key_count = reach

    # With a pattern that hides nothing, sdpa's mask is a view of the padding, or None wherever the real one is None.
    arguments["mask_function"] = _every_key
    if original == "eager":
        arguments["allow_is_causal_skip"] = False
    keys = masking_utils.sdpa_mask(**arguments)
    if keys is None:
        return None
    band, padding = Band(causal, window, key_count), keys[:, :, :1, :key_count]
    if arguments.get("attention_mask") is not None and not padding.all():
        masked_rows = _masked_rows(band, padding, tokens) if original == "eager" else None
        band = band._replace(padding=padding, masked_rows=masked_rows)
    dtype = torch.bool if original == "sdpa" else arguments.get("dtype", torch.float32)
    return LazyMask(band, keys.shape, dtype, keys.device)


def cut(mask: Any, key_count: int) -> Any:
    """A 4-D mask without its columns past the last key, which come from a padding mask that is too long."""
    if not isinstance(mask, Tensor) or len(shape := mask.shape) != 4 or shape[3] <= key_count:
        return mask
    band = mask.band if isinstance(mask, LazyMask) and not torch.compiler.is_compiling() else None
    if band is None or (band.key_count > key_count and (band.causal or band.window)):
        return mask[..., :key_count]
    if band.key_count > key_count:
        padding = None if band.padding is None else band.padding[..., :key_count]
        band = band._replace(key_count=key_count, padding=padding)
    return LazyMask(band, torch.Size((*shape[:3], key_count)), mask.dtype, mask.device)


def _read_pattern(function: Callable[..., Any]) -> tuple[bool, int | None] | None:
    """Whether a mask function is causal, and its window as the op counts it. None for any other kind of mask."""
    if function is masking_utils.causal_mask_function:
        return True, None
    if function is masking_utils.bidirectional_mask_function:
        return False, None
    if getattr(function, "__code__", None) is not _BOTH or len(parts := _enclosed(function)) != 2:
        return None
    overlay, base = parts
    code = getattr(overlay, "__code__", None)
    if code is _WINDOW_BEHIND and base is masking_utils.causal_mask_function:
        causal, window = True, _enclosed(overlay)
    elif code is _WINDOW_AROUND and base is masking_utils.bidirectional_mask_function:
        causal, window = False, _enclosed(overlay) + 1
    else:
        return None
    return (causal, window) if isinstance(window, int) and window > 0 else None


def _enclosed(function: Any) -> Any:
    [cell] = function.__closure__
    return cell.cell_contents


def _every_key(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return torch.ones_like(key, dtype=torch.bool)


def _masked_rows(band: Band, padding: Tensor, tokens: int) -> Tensor | None:
    keys_before = torch.nn.functional.pad(padding[:, :, 0].cumsum(-1), (1, 0))
    queries = torch.arange(band.key_count - tokens, band.key_count, device=padding.device)
    reach = band.window or band.key_count + tokens
    first, end = (queries - reach + 1).clamp(min=0), (queries + (1 if band.causal else reach)).clamp(max=band.key_count)
    masked_rows = keys_before[..., first] == keys_before[..., end]
    return masked_rows if masked_rows.any() else None


def _build(band: Band, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    _, _, tokens, slots = shape
    queries = torch.arange(band.key_count - tokens, band.key_count, device=device)
    keys = torch.arange(slots, device=device)
    seen = torch.ones(shape, dtype=torch.bool, device=device)
    if band.causal:
        seen &= keys <= queries[:, None]
    if band.window is not None:
        seen &= (keys > queries[:, None] - band.window) & (keys < queries[:, None] + band.window)
    if band.padding is not None:
        seen[..., : band.key_count] &= band.padding
    if dtype is torch.bool:
        return seen
    return torch.zeros(shape, dtype=dtype, device=device).masked_fill(~seen, torch.finfo(dtype).min)
