"""A small model that proposes tokens, as `generate` and the `Batcher` both take it."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from ds_ops.models.decoder import Decoder
from ds_ops.models.eagle import EagleDecoder
from ds_ops.models.linear import Head
from ds_ops.options import Norm


class Drafter(NamedTuple):
    decoder: Decoder
    head: Head
    vocabulary: Tensor | None = None  # int32: the target's token for each output of a head that has only some
    head_norm: Norm | None = None  # of a decoder whose result comes before its last norm
    shifts_positions: bool = False  # ColossalAI's were made to stand further on, by the number of drafts

    @property
    def eagle(self) -> EagleDecoder | None:
        return self.decoder if isinstance(self.decoder, EagleDecoder) else None

    def logits(self, hidden: Tensor) -> Tensor:
        """From the decoder's result [B, S, width]."""
        return self.head(hidden, self.head_norm)

    def identity(self) -> Hashable:
        """All that a graph has recorded of it."""
        return self.decoder, self.head.identity(), None if self.vocabulary is None else self.vocabulary.data_ptr()


def check_fit(drafter: str, phrase: str, wanted: object, found: object) -> None:
    """Refuses a drafter that was made for another target. `phrase` names a size, as in "{} KV heads"."""
    if wanted != found:
        raise ValueError(
            f"{drafter} is for a target with {phrase.format(wanted)}, and this one has {phrase.format(found)}: "
            "use a drafter that was trained for it (python -m ds_ops train-drafter)"
        )
