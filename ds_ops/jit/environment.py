"""The environment variables that a user sets. Each is read at every use."""

import os
from pathlib import Path
from typing import Literal

from ds_ops.jit.errors import Unavailable

Backend = Literal["auto", "cuda", "fallback"]

_BACKENDS: dict[str, Backend] = {"": "auto", "auto": "auto", "cuda": "cuda", "fallback": "fallback"}
_ENCODED_BACKENDS = {name.encode(): backend for name, backend in _BACKENDS.items()}
_STAND_INS = {"a100": 163, "99kb": 99}


def backend() -> Backend:
    """DS_OPS_BACKEND: `cuda` turns every fallback into an error, and `fallback` builds nothing."""
    # Each decode call asks, and os.environ takes a microsecond to encode the name and decode the value.
    stored = getattr(os.environ, "_data", None) if os.supports_bytes_environ else None
    if stored is not None and (known := _ENCODED_BACKENDS.get(stored.get(b"DS_OPS_BACKEND", b""))):
        return known
    value = os.environ.get("DS_OPS_BACKEND", "")
    if value not in _BACKENDS:
        raise ValueError(f"DS_OPS_BACKEND is {value!r}: set it to auto, cuda or fallback")
    return _BACKENDS[value]


def stand_in_kilobytes() -> int | None:
    """DS_OPS_TEST_GPU: the shared memory of a block on the Ampere card that the GPU is to stand in for, or None."""
    value = os.environ.get("DS_OPS_TEST_GPU", "")
    if value and value not in _STAND_INS:
        raise ValueError(f"DS_OPS_TEST_GPU is {value!r}: set it to {' or '.join(_STAND_INS)}, or unset it")
    return _STAND_INS.get(value)


def jobs() -> int:
    """How many compilers run at once: MAX_JOBS, as for torch's extensions, or else one for each core."""
    value = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    if not value.isdecimal() or int(value) == 0:
        raise Unavailable(f"MAX_JOBS is {value!r}: set it to a whole number from 1, or unset it")
    return int(value)


def cache_folder() -> Path:
    """DS_OPS_CACHE, or else `ds_ops` in the user's cache folder. It may not exist yet."""
    folder = os.environ.get("DS_OPS_CACHE") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ds_ops")
    try:
        return Path(folder).expanduser().absolute()
    except RuntimeError:
        raise Unavailable(f"there is no home folder for {folder}: set DS_OPS_CACHE to a folder of your own") from None
