"""The cache holds code that we load, so a place that every user could have filled is refused.

One other user or a group may own the cache: naming it in DS_OPS_CACHE trusts them, as an image trusts its builder.
"""

import os
import shlex
import stat
from contextlib import suppress
from pathlib import Path

from ds_ops.jit.errors import Unavailable

_CURE = "set DS_OPS_CACHE to a folder of your own"


def check_cache(folder: Path) -> None:
    """Refuses a cache that every user can write or replace, or that this one cannot read. It need not exist."""
    _check_way(folder)
    if _is_open(folder):
        raise Unavailable(f"every user can write to the build cache {folder}: {_CURE}")
    for step in (folder, *folder.parents):
        if os.path.isdir(step) and not os.access(step, os.R_OK | os.X_OK if step is folder else os.X_OK):
            raise Unavailable(
                f"the build cache {folder} is closed to this user: "
                f"have its owner run `chmod 755 {shlex.quote(str(step))}`, or {_CURE}"
            )


def check_content(path: Path, cache: Path) -> None:
    """The same for a file or folder inside the cache, and for the folders between the two."""
    for step in (path, *path.parents[: len(path.parts) - len(cache.parts) - 1]):
        if _is_open(step):
            raise Unavailable(
                f"every user can write to a part of the build cache {cache}: "
                f"run `chmod -R o-w {shlex.quote(str(cache))}` if you trust what it holds, or {_CURE}"
            )
    _check_way(path)


def _check_way(path: Path) -> None:
    """Whoever can write to a folder can replace what is in it, unless it is sticky, as /tmp is."""
    for step in (*reversed(path.parents[:-1]), path):
        parent = step.parent
        with suppress(OSError):  # not made yet, or out of reach: then nothing is loaded through it
            if _is_open(parent) and not parent.stat().st_mode & stat.S_ISVTX:
                raise Unavailable(
                    f"every user can write to {parent}, and so replace the build cache: "
                    f"run `chmod +t {shlex.quote(str(parent))}`, or {_CURE}"
                )
            if _is_open(parent) and step.lstat().st_uid not in (0, os.geteuid()):
                raise Unavailable(
                    f"another user made {step} in a folder where any user could have, and it leads to the build cache: "
                    f"{_CURE}"
                )
            if step.is_symlink() and step.exists():  # a loop of links does not exist
                _check_way(parent / step.readlink())


def _is_open(path: Path) -> bool:
    with suppress(OSError):
        return bool(path.stat().st_mode & stat.S_IWOTH)
    return False
