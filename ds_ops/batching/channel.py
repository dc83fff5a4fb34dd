"""Messages from the first rank of a group to the others. They go over gloo, so that none waits for the device."""

import pickle
import secrets
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ds_ops.runtime.capturing import least_on_any_rank

_PATIENCE = timedelta(days=3650)  # of a rank that waits for the next request; one that dies is noticed at once
_TAG = 0


class Channel:
    """It is no group of `dist.new_group`, which hangs unless each of these ranks belongs to equally many groups."""

    def __init__(self, group: Any, device: torch.device) -> None:
        [number] = least_on_any_rank(group, device, secrets.randbits(31))  # the store may outlive an earlier group
        store = dist.PrefixStore(f"ds_ops channel {number}", group.get_group_store())
        self._gloo: Any = dist.ProcessGroupGloo(store, group.rank(), group.size(), _PATIENCE)

    def send(self, message: Any) -> None:
        """Not a broadcast: a thread of gloo's would free that later, and abort an interpreter that is shutting down."""
        content = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        size = torch.tensor([len(content)], device="cpu")
        for rank in range(1, self._gloo.size()):
            for part in (size, content):
                self._gloo.send([part], rank, _TAG).wait()

    def receive(self) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._gloo.recv([size], 0, _TAG).wait()
        content = bytearray(int(size))
        self._gloo.recv([torch.frombuffer(content, dtype=torch.uint8)], 0, _TAG).wait()
        return pickle.loads(content)


_channels: WeakKeyDictionary[Any, Channel] = WeakKeyDictionary()


def channel_of(group: Any, device: torch.device) -> Channel:
    """All ranks call it together. The channel lives as long as `group`, whose collectives run on `device`."""
    if group not in _channels:
        _channels[group] = Channel(group, device)
    return _channels[group]
