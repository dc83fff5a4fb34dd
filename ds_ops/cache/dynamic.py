"""transformers' dynamic cache, with its keys and values in a workspace."""

import copy
from typing import Any, cast

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ds_ops.cache import recurrent_layers
from ds_ops.cache.expanded import ExpandedView, is_expanded
from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.cache.recurrent_layers import is_recurrent
from ds_ops.cache.store import KeysAndValues, StoreSpec

_OWN_FIELDS = ("_workspace", "_views")


class KVCache(DynamicCache):
    """A `DynamicCache` whose layers hold views of a workspace of its own, so that a step appends in place.

    The layers are the truth. Whatever gives them other tensors (transformers' `update` or `crop`, a user's edit) works
    as on any `DynamicCache`, and the next step copies those tensors to a new workspace. So a step writes only slots
    that no view has ever shown. A sliding layer shows the tokens that transformers' would, and the workspace has a slot
    for each earlier one too.

    Of an FP8 workspace the layers hold an `ExpandedView`. One that has been read or written counts as another tensor.

    The layers of delta nets hold their states, of which a pass takes a copy. They may lie between the others.
    """

    layers: list[Any]
    _workspace: GrowingWorkspace
    _views: list[KeysAndValues]  # what the layers were last given

    @staticmethod
    def obstacle(cache: object, spec: StoreSpec) -> str | None:
        """Why `adopt` cannot take this cache."""
        if not isinstance(cache, DynamicCache) or type(cache) not in (DynamicCache, KVCache):
            return f"the cache is a {type(cache).__name__}, not a DynamicCache"
        if cache.offloading:
            return "the cache is offloaded"
        windows = [layer.window for layer in spec.layers]
        layers, recurrent = _with_keys(cache), [index for index, each in enumerate(cache.layers) if is_recurrent(each)]
        has_layers = len(layers) <= len(windows) and all(map(_can_serve, layers, windows))
        if not has_layers or tuple(recurrent) != (spec.states.layers if spec.states else ()):
            return "the cache's layers are not those of this model"
        lengths = {int(layer.get_seq_length()) for layer in layers} | ({0} if len(layers) < len(windows) else set())
        if len(lengths) > 1:
            return "the cache's layers differ in length"
        is_ours = isinstance(cache, KVCache) and bool(recurrent) and cache._shows_its_views()
        return recurrent_layers.obstacle(_with_states(cache), lengths.pop(), reads_counts=not is_ours)

    @classmethod
    def adopt(cls, cache: DynamicCache) -> "KVCache":
        """Turns the cache itself into a `KVCache`: `generate` and other callers expect their object to be filled."""
        cache.__class__ = cls
        return cast(KVCache, cache)

    def check_fits(self, spec: StoreSpec, batch: int) -> None:
        """Raises unless what the cache holds could be the past of this batch in this model."""
        if not self.get_seq_length():
            return
        if spec.states is not None:
            recurrent_layers.check_fits(_with_states(self), spec.states, batch, spec.dtype, spec.device)
        if self._lies_in_workspace(spec, batch):
            return
        for layer, (kv_heads, head_size, _) in zip(_with_keys(self), spec.layers, strict=True):
            keys, needed = layer.keys, (batch, kv_heads, head_size, spec.dtype, spec.device)
            if (held := (*keys.shape[:2], keys.shape[3], keys.dtype, keys.device)) != needed:
                form = "{} sequences with {} KV heads of size {} in {} on {}"
                raise ValueError(
                    f"the cache holds {form.format(*held)}, and this call needs {form.format(*needed)}: "
                    "start a new cache"
                )

    def open(self, spec: StoreSpec, batch: int, tokens: int, wanted: int) -> GrowingWorkspace:
        """A workspace that holds the cache's tokens, with room for `tokens` in all, or if it is new for `wanted`.

        What is written there joins the cache only with `commit`, so until then an error has changed nothing.
        """
        past = self.get_seq_length()
        states = recurrent_layers.read(_with_states(self), spec.states) if past and spec.states else None
        if past and self._lies_in_workspace(spec, batch):
            self._workspace.states = states
            self._workspace.reserve(tokens)
            return self._workspace
        for name in _OWN_FIELDS:  # frees the old workspace first, if no layer shows it any more
            vars(self).pop(name, None)
        workspace = GrowingWorkspace(spec, batch, tokens, wanted, states)
        for index, layer in enumerate(_with_keys(self) if past else ()):
            workspace.write(index, past, layer.keys, layer.values)
        return workspace

    def commit(self, workspace: GrowingWorkspace, tokens: int) -> None:
        """Makes the workspace's first `tokens` the contents. Its recurrent states must be those after them."""
        past, spec, states = self.get_seq_length(), workspace.spec.states, workspace.states
        self.layers += [DynamicLayer() for _ in range(workspace.layers - len(_with_keys(self)))]
        firsts = [_first_shown(layer, past, tokens) for layer in _with_keys(self)]
        views = [workspace.shown(index, first, tokens) for index, first in enumerate(firsts)]
        fields = recurrent_layers.fields_for(_with_states(self), spec, states, tokens) if spec and states else []
        workspace.drop_kept_states()
        try:
            self._show(workspace, views, fields, tokens)
        except KeyboardInterrupt:  # it must not leave some layers longer than others
            self._show(workspace, views, fields, tokens)
            raise

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if layer_idx < len(self.layers) and is_recurrent(self.layers[layer_idx]):  # its own count is on the device
            return int(_with_keys(self)[0].get_seq_length())
        return int(super().get_seq_length(layer_idx))  # some releases crop by a tensor, which a sliding layer keeps

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self._shows_its_views() and len(beam_idx) == self._workspace.batch:
            self._workspace.reorder(beam_idx)
            self._workspace.states = None
            for layer in _with_states(self):
                layer.reorder_cache(beam_idx)
        else:
            super().reorder_cache(beam_idx)

    def __copy__(self) -> DynamicCache:
        plain = DynamicCache.__new__(DynamicCache)
        vars(plain).update((name, value) for name, value in vars(self).items() if name not in _OWN_FIELDS)
        return plain

    def __deepcopy__(self, memo: dict[int, Any]) -> DynamicCache:
        # Left to itself, deepcopy would copy all the memory that a view lies in.
        for layer in self.layers:
            memo.update((id(vars(layer)[name]), own) for name, own in _copies_of_views(layer).items())
        return copy.deepcopy(copy.copy(self), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saves a plain `DynamicCache` that holds its tokens alone, and loads without ds_ops."""
        layers = [copy.copy(layer) for layer in self.layers]
        for layer in layers:
            vars(layer).update(_copies_of_views(layer))
        return DynamicCache, (), vars(copy.copy(self)) | {"layers": layers}

    def _show(
        self, workspace: GrowingWorkspace, views: list[KeysAndValues], fields: list[dict[str, Any]], tokens: int
    ) -> None:
        for layer, own in zip(_with_states(self), fields, strict=True):
            vars(layer).update(own)
        for layer, (keys, values) in zip(_with_keys(self), views, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = tokens
        self._workspace, self._views = workspace, views
        workspace.notify(self._follow)

    def _follow(self, index: int) -> None:
        """Lets go of a layer's old memory once the workspace has moved it."""
        layer = _with_keys(self)[index]
        tokens = int(layer.get_seq_length())
        self._views[index] = self._workspace.shown(index, tokens - layer.keys.shape[2], tokens)
        layer.keys, layer.values = self._views[index]

    def _lies_in_workspace(self, spec: StoreSpec, batch: int) -> bool:
        return self._shows_its_views() and (self._workspace.spec, self._workspace.batch) == (spec, batch)

    def _shows_its_views(self) -> bool:
        views = vars(self).get("_views", ())  # a cache that was just adopted or loaded has none
        return 0 < len(views) == len(layers := _with_keys(self)) and all(
            layer.keys is keys and layer.values is values and not (is_expanded(keys) or is_expanded(values))
            for layer, (keys, values) in zip(layers, views, strict=True)
        )


def is_dummy(layer: object) -> bool:
    """Later releases have an empty layer for each that attends to an earlier one's keys."""
    return type(layer).__name__ == "DummyLayer"


def _with_keys(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if not (is_recurrent(layer) or is_dummy(layer))]


def _with_states(cache: Any) -> list[Any]:
    return list(filter(is_recurrent, cache.layers))


def _can_serve(layer: Any, window: int | None) -> bool:
    """Whether a cache layer holds each token that a model layer with this window attends to."""
    if type(layer) is not DynamicSlidingWindowLayer or window is None or layer.sliding_window != window:
        return type(layer) is DynamicLayer
    tokens = layer.get_seq_length()
    return not tokens or min(tokens, window - 1) <= cast(Tensor, layer.keys).shape[2] <= tokens


def _first_shown(layer: Any, past: int, tokens: int) -> int:
    """The first token that transformers' layer would hold, after growing from `past` tokens to `tokens`."""
    if not layer.is_sliding:
        return 0
    if layer.record_past:
        return past - layer.keys.shape[2] if past else 0
    return max(tokens - layer.sliding_window + 1, 0)


def _copies_of_views(layer: Any) -> dict[str, Any]:
    """Plain copies of those of a cache layer's tensors that lie in other or more memory than they show."""
    copies: dict[str, Any] = {}
    for name, value in vars(layer).items():
        if isinstance(value, ExpandedView):
            copies[name] = value.copy()
        elif isinstance(value, Tensor) and value.untyped_storage().nbytes() > value.nbytes:
            copies[name] = value.clone()
        elif isinstance(value, dict) and isinstance(value.get(0), Tensor):  # a recurrent layer's states
            copies[name] = {number: state.clone() for number, state in value.items()}
    return copies
