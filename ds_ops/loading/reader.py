"""Keeps a decoder up to date with the model that it was read from."""

import threading
from typing import Any, NamedTuple

from deepspeed.module_inject.layers import LmHeadLinearAllreduce
from torch import nn

from ds_ops.loading.adapters.decoder import OwnAdapters, with_adapters
from ds_ops.loading.decoder import read_decoder
from ds_ops.loading.families.vision_language import towers
from ds_ops.loading.family import Family, part
from ds_ops.loading.inspection import unfit_state, unknown_part
from ds_ops.loading.patches import interception
from ds_ops.loading.quantized.linear import QuantizedLinear
from ds_ops.loading.rope import restore_frequencies
from ds_ops.loading.snapshot import Snapshot
from ds_ops.models.decoder import Decoder

_lock = threading.Lock()  # reading a model may replace its rotary frequencies


class Unserved(Exception):
    """The decoder cannot serve this model or call. The message says why, and has no sizes, so it can be counted."""


class _Reading(NamedTuple):
    snapshot: Snapshot
    obstacle: str | None
    decoder: Decoder | None = None
    adapters: OwnAdapters | None = None


class ModelReader:
    def __init__(self, body: Any, family: Family, stock: dict[str, type]) -> None:
        """`body` is the model without its head, and `stock` the `parts` that it should have."""
        self.body, self.family, self._stock = body, family, stock
        self._last: _Reading | None = None

    def decoder(self) -> Decoder:
        """For the model as it is now: the same object until that changes. Raises `Unserved` if there can be none."""
        last = self._last
        if last is None or not last.snapshot.is_current():
            with _lock:
                last = self._last = self._read()
        if last.decoder is None:
            raise Unserved(last.obstacle)
        if last.adapters is not None:
            last.adapters.refresh()
        return last.decoder

    def _read(self) -> _Reading:
        body, family = self.body, self.family
        # Before anything else, so that the original forward has exact frequencies too.
        if family.rotary and type(rotary := part(body, family.rotary)) is self._stock[family.rotary]:
            restore_frequencies(rotary)
        obstacle = unknown_part(body, family, self._stock) or unfit_state(body)
        snapshot = Snapshot(body)
        if obstacle:
            return _Reading(snapshot, obstacle)
        decoder = read_decoder(body, family)
        adapters = OwnAdapters(body, decoder.dtype)
        if active := adapters.read():
            return _Reading(snapshot, None, with_adapters(decoder, body, family, [active]), adapters)
        return _Reading(snapshot, None, decoder)


def check_surroundings(model: Any, body: nn.Module, decoder: Decoder) -> None:
    """Raises `Unserved` if a call of the model would compute more than the decoder of its body and a `Head`."""
    head = model.get_output_embeddings()
    is_plain = type(head) in (nn.Linear, LmHeadLinearAllreduce, QuantizedLinear)
    if not is_plain or any(type(each) is not nn.Parameter for each in head.parameters()):
        raise Unserved("the head is no plain linear layer")
    if (head.weight.dtype, head.weight.device) != (decoder.dtype, decoder.device):
        raise Unserved("the head has another dtype or device than the layers")
    around = {"the model": model, "the head": head, "the base model": body}
    if towers(model):
        around |= {"the base model": model.base_model, "the language model": body}
    for name, module in around.items():
        if obstacle := interception(name, module, module is body):
            raise Unserved(obstacle)
