"""Copies between the host and a device, for which the host does not wait."""

import numpy as np
import torch
from torch import Tensor


def staged(values: np.ndarray, device: torch.device) -> Tensor:
    """On the host, ready for a non-blocking copy. torch reuses pinned memory only after that copy has run."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    return staged(values, device).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A copy that may be read once the stream has got this far."""
    return tensor.to("cpu", non_blocking=True, copy=True)
