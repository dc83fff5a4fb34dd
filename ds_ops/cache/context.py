"""DeepSpeed's InferenceContext: a workspace and the count of its tokens."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ds_ops.cache import static_shapes
from ds_ops.cache.ledger import Ledger
from ds_ops.cache.workspace import KeysAndValues, Layout, Workspace, check_sizes
from ds_ops.ops import Rotary


class InferenceContext:
    """Owns a KV workspace and counts its tokens.

    `Instance()` is the global context that DeepSpeed's API expects. One made with the constructor shares nothing
    with any other.
    """

    def __init__(self) -> None:
        self.workspace: Workspace | None = None
        self.ledger = Ledger()
        self.plans: dict[Hashable, Any] = {}  # what the op classes have worked out for calls of each signature
        self._dtype: torch.dtype | None = None
        self._rotaries: dict[tuple[int, float, torch.device | str | None], Rotary] = {}

    @classmethod
    def Instance(cls) -> "InferenceContext":
        return _GLOBAL_CONTEXT

    @property
    def tokens(self) -> int:
        """How many tokens of each sequence are stored. After a call with `token_idx`, this waits for the device."""
        return self.ledger.tokens

    def gen_workspace(
        self,
        num_layers: int,
        num_heads: int,
        batch_size: int,
        prompt_len: int,
        hidden_dim: int,
        mp_size: int,
        external_cache: bool,
        elem_dtype: torch.dtype | None,
        rank: int,
        max_out_tokens: int,
        min_out_tokens: int,
    ) -> bool:
        """Starts over with an empty workspace of fixed size; `max_out_tokens` includes the prompt.

        A layer takes its memory at its first call, which also gives Hkv and D. So the arguments that describe the
        model, the rank and the prompt change nothing, and a model with an `external_cache` never takes any.
        """
        check_sizes(num_layers=num_layers, batch_size=batch_size, max_out_tokens=max_out_tokens)
        if max_out_tokens < min_out_tokens:
            raise ValueError(
                f"max_out_tokens must be at least min_out_tokens, {min_out_tokens}, and is {max_out_tokens}"
            )
        self.workspace = Workspace(num_layers, batch_size, max_out_tokens)
        self.ledger = Ledger()
        self._dtype = elem_dtype
        return True

    def release_workspace(self) -> None:
        """Frees the memory and keeps the sizes. The sequences are lost, so the next call must start new ones."""
        if self.workspace is not None:
            self.workspace.release()
        self.plans.clear()  # they hold scratch memory
        self.ledger.forget_contents()

    def retake_workspace(self) -> bool:
        """Always succeeds: each layer takes its memory again at its next call."""
        return True

    def get_max_tokens_num(self) -> int | None:
        return None if self.workspace is None else self.workspace.capacity

    def get_kv_cache(self) -> list[KeysAndValues] | None:
        """Each layer's whole keys and values, or None while no memory is taken. An unused layer has no slots."""
        if self.workspace is None:
            return None
        layers = [self.workspace.stored(layer) for layer in range(self.workspace.layers)]
        used = next((pair for pair in layers if pair is not None), None)
        if used is None:
            return None
        return [pair or (used[0][:, :, :0], used[1][:, :, :0]) for pair in layers]

    def current_tokens(self) -> int:
        """The number of the next token, counting from 1: S + 1 once a prompt of S has passed the last layer."""
        return self.ledger.current_tokens()

    def reset_tokens(self, initial_tokens: int = 1) -> None:
        """Sets `current_tokens()`: the default forgets every token, and a larger number keeps the earlier ones."""
        if initial_tokens < 0:
            raise ValueError(f"initial_tokens must be at least 0, and is {initial_tokens}")
        if self.workspace is not None and initial_tokens - 1 > self.workspace.capacity:
            raise ValueError(
                f"the KV workspace holds {self.workspace.capacity} tokens, so initial_tokens must be at most "
                f"{self.workspace.capacity + 1}, and is {initial_tokens}"
            )
        self.ledger.reset(max(operator.index(initial_tokens) - 1, 0))

    def advance_tokens(self) -> None:
        """Counts the tokens that `update_cache` has stored since the last advance; with none, counts one."""
        self.ledger.advance()

    def get_rotary(self, rotary_dim: int, rope_theta: float, device: torch.device | str | None = None) -> Rotary:
        """The plain rotary embedding of the first `rotary_dim` channels, made once for each device."""
        rotary = self._rotaries.get((rotary_dim, rope_theta, device))
        if rotary is None:
            if rotary_dim < 2 or rotary_dim % 2:
                raise ValueError(f"rotary_dim must be a positive multiple of 2, and is {rotary_dim}")
            if not rope_theta > 0:
                raise ValueError(f"rope_theta must be above 0, and is {rope_theta}")
            exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float64, device=device) / rotary_dim
            rotary = self._rotaries[rotary_dim, rope_theta, device] = Rotary((rope_theta**-exponents).float())
        return rotary

    def update_cache(
        self, layer_id: int, token_idx: Tensor | None, is_prompt: bool, bat_0213_key: Tensor, bat_0213_value: Tensor
    ) -> KeysAndValues:
        """Stores new keys and values [B, Hkv, S, D], and returns the layer's [B, Hkv, T, D].

        Call `advance_tokens` after the last layer. With `token_idx`, T is the capacity.
        """
        key, value = bat_0213_key.detach(), bat_0213_value.detach()
        if key.dim() != 4 or key.numel() == 0:
            raise ValueError(f"bat_0213_key must be [B, Hkv, S, D] and not empty, and is {list(key.shape)}")
        if (value.shape, value.dtype, value.device) != (key.shape, key.dtype, key.device):
            raise ValueError(
                f"bat_0213_value must be like bat_0213_key, {key.dtype} {list(key.shape)} on {key.device}, "
                f"and is {value.dtype} {list(value.shape)} on {value.device}"
            )
        k = key.transpose(1, 2)
        workspace, slots = self.make_room(layer_id, layer_id + 1, k, is_prompt, token_idx)
        views = workspace.views(layer_id, slots, k)
        for cache, new in zip(views, (key, value), strict=True):
            if token_idx is None:
                cache[:, :, slots - new.shape[2] :] = new
            else:
                static_shapes.store(cache, new, token_idx, is_prompt)
        self.ledger.record(layer_id, len(key), slots, is_prompt, token_idx)
        return views

    def make_room(
        self, layer_id: int, num_layers: int, k: Tensor | Layout, is_prompt: bool, token_idx: Tensor | None
    ) -> tuple[Workspace, int]:
        """Checks that new keys `k` [B, S, Hkv, D] may be stored, and gives the workspace and T. For the op classes."""
        workspace = self.require_workspace()
        batch, slots, _, _ = k.shape
        if not 0 <= layer_id < num_layers:
            raise ValueError(f"layer_id must be at least 0 and below num_layers, {num_layers}, and is {layer_id}")
        if self._dtype is not None and k.dtype != self._dtype:
            raise TypeError(
                f"the KV workspace was allocated for {self._dtype}, and this call brings {k.dtype}: "
                "give WorkspaceOp a config of the same dtype"
            )
        earlier = None
        if token_idx is not None:
            static_shapes.check_token_idx(token_idx, k, workspace.capacity, is_prompt)
        elif not is_prompt:
            earlier = self.ledger.tokens
            slots += earlier
        workspace.check_fits(batch, slots, num_layers)
        if not is_prompt:
            self.ledger.check_holds(layer_id, batch, earlier)
        return workspace, slots if token_idx is None else workspace.capacity

    def require_workspace(self) -> Workspace:
        if self.workspace is None:
            raise RuntimeError("there is no KV workspace: call WorkspaceOp.allocate_workspace first")
        return self.workspace

    def __getstate__(self) -> dict[str, Any]:
        # A plan holds a loaded kernel, which cannot be copied.
        return vars(self) | {"plans": {}}


_GLOBAL_CONTEXT = InferenceContext()
