"""What the images in a prompt change in a pass. A decode step has none of it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Images(NamedTuple):
    """For a rectangle with one length."""

    angles: Tensor | None = None  # float32 [B or 1, S, D / 2]: M-RoPE's, in place of those of the positions
    ahead: Tensor | None = None  # int64 [B or 1, S]: how many of the tokens after it a token sees, within any window
    features: tuple[Tensor, ...] = ()  # each [image tokens, width]: what joins the stream after layer 0, 1, ...
    feature_rows: Tensor | None = None  # int64 [B, S]: each token's row in those, or -1
    ahead_needs_window: bool = False  # layers without a window stay causal
    two_way: Tensor | None = None  # the `two_way_mask`, which the decoder fills in

    def cut(self, start: int, stop: int) -> "Images":
        """Those of some of the S tokens, between two of the `bounds`."""
        angles, ahead, rows = (
            None if each is None else each[:, start:stop] for each in (self.angles, self.ahead, self.feature_rows)
        )
        ahead = ahead if ahead is not None and ahead.any() else None
        return self._replace(angles=angles, ahead=ahead, feature_rows=rows)

    def mask_for(self, window: int | None) -> Tensor | None:
        """Of a layer in which images attend both ways. It holds the order of the tokens too."""
        return None if self.ahead_needs_window and window is None else self.two_way

    def bounds(self) -> list[int] | None:
        """The numbers of tokens after which a pass may end, since none of them sees a later one. None for all."""
        if self.ahead is None:
            return None
        places = torch.arange(self.ahead.shape[1], device=self.ahead.device)
        furthest = (places + self.ahead).amax(0).cummax(0).values
        return (places[furthest == places] + 1).tolist()

    def features_after(self, layer: int) -> Tensor | None:
        """[B, S, width], with zeros for text."""
        if layer >= len(self.features) or self.feature_rows is None:
            return None
        return self.features[layer][self.feature_rows].masked_fill_(self.feature_rows[:, :, None] < 0, 0)


def two_way_mask(ahead: Tensor, past: int, padding: Tensor | None) -> Tensor:
    """bool [B or 1, 1, S, T]: the keys up to the last one that each token sees, without the `padding` [B, 1, 1, T]."""
    keys = torch.arange(past + ahead.shape[1], device=ahead.device)
    seen = keys <= (keys[past:] + ahead)[:, None, :, None]
    return seen if padding is None else seen & padding
