"""Which slots of a workspace hold tokens."""

import copy
from typing import Any

import torch
from torch import Tensor


class Ledger:
    """Counts the tokens that have passed every layer, and knows how much of each layer was written.

    A pass takes new tokens through the layers: `record` after each layer, `advance` after the last. Where a pass
    ends at a `token_idx`, the count stays on the device, and is read only by whoever asks for `tokens`. The host
    cannot see a CUDA graph's replays, so they are counted only while the last call that it made had a `token_idx`.
    """

    def __init__(self) -> None:
        self._tokens: int | Tensor = 0
        self._device_tokens: Tensor | None = None
        self._written: dict[int, tuple[int, int]] = {}  # layer: rows, slots
        self._pass_end: int | Tensor | None = None
        self._in_prompt = False

    @property
    def tokens(self) -> int:
        return int(self._tokens)

    def current_tokens(self) -> int:
        """DeepSpeed's count: a prompt's length while it passes the layers, else one more than `tokens`."""
        if self._in_prompt and self._pass_end is not None:
            return int(self._pass_end)
        return self.tokens + 1

    def reset(self, tokens: int) -> None:
        self._tokens, self._pass_end, self._in_prompt = tokens, None, False

    def forget_contents(self) -> None:
        """Keeps the count, so that going on with the lost sequences is refused and does not start new ones."""
        self._written.clear()

    def check_holds(self, layer: int, rows: int, tokens: int | None) -> None:
        """Raises unless the layer holds `tokens` tokens of `rows` sequences. None is a count that the host lacks."""
        if self._in_prompt:
            raise RuntimeError("the last prompt has not passed the last layer: finish it, or start a new prompt")
        if tokens == 0:
            return
        written_rows, written_slots = self._written.get(layer, (0, 0))
        if not written_slots or (tokens is not None and not 0 <= tokens <= written_slots):
            raise RuntimeError(
                f"layer {layer} holds {written_slots} tokens, and this call goes on from "
                f"{'token_idx' if tokens is None else tokens}: start with a prompt (is_prompt=True)"
            )
        if rows > written_rows:
            raise RuntimeError(
                f"layer {layer} holds {written_rows} sequences, and this call goes on with {rows}: "
                "start with a prompt (is_prompt=True), or call repeat_kv_cache"
            )

    def record(self, layer: int, rows: int, slots: int, is_prompt: bool, token_idx: Tensor | None) -> None:
        """Notes that the layer now holds `rows` sequences in its first `slots` slots."""
        if is_prompt and not self._in_prompt:
            self._written.clear()
            self._tokens, self._in_prompt = 0, True
        self._written[layer] = rows, slots
        self._pass_end = slots if token_idx is None else token_idx

    def record_rows(self, rows: int) -> None:
        self._written = {layer: (rows, slots) for layer, (_, slots) in self._written.items()}

    def written_layers(self) -> list[int]:
        return list(self._written)

    def advance(self) -> None:
        """Ends a pass and counts its tokens; with no pass under way, counts one token."""
        end = self._pass_end
        if end is None:
            end = self.tokens + 1
        self._tokens = end if isinstance(end, int) else self._copy_on_device(end)
        self._pass_end, self._in_prompt = None, False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ledger":
        twin = Ledger()
        # A count copied under torch.inference_mode could not be written outside it.
        with torch.inference_mode(False):
            vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _copy_on_device(self, token_idx: Tensor) -> Tensor:
        # Always the same tensor, so that each replay of a captured step updates the count.
        if self._device_tokens is None or self._device_tokens.device != token_idx.device:
            with torch.inference_mode(False):
                self._device_tokens = torch.empty((), dtype=torch.int64, device=token_idx.device)
        return self._device_tokens.copy_(token_idx.reshape(()))
