"""The build cache on disk.

    <cache>/<target>/<name>-<key>/                  a recipe's slot, with its lock
        <compiler>/<name>.<checksum>.so, build.log  an entry: what one compiler made of the recipe

An entry appears by one rename, and a library's name holds its checksum. So a reader takes no lock and writes nothing,
and no library that is half built or damaged is ever loaded.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ds_ops.jit import environment, trust
from ds_ops.jit.recipes import Recipe, digest
from ds_ops.jit.toolchain import Compiler

LOG = "build.log"
FAILED_LOG = f"failed-{LOG}"

# The cache's own folder is its owner's alone. Those inside are readable, so one chmod of the top shares them all.
_PRIVATE, _READABLE, _READABLE_TEXT = 0o700, 0o755, 0o644
_SCRATCH = ".building-"


def root() -> Path:
    """The cache's folder. The first build makes it."""
    folder = environment.cache_folder()
    trust.check_cache(folder)
    return folder


def kernel_count() -> int:
    """How many kernel libraries the cache holds, of any version and architecture."""
    with suppress(OSError):
        return len(list(root().glob("sm_*/*/[!.]*/*.so")))
    return 0


class Slot:
    """The place of one recipe in the cache."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._root = root()
        self.folder = self._root / recipe.target / f"{recipe.name}-{recipe.key}"
        trust.check_content(self.folder, self._root)

    def find(self, compiler: Compiler | None) -> Path | None:
        """The intact library from this compiler, or from any if `compiler` is None."""
        with suppress(OSError):  # unreadable, or being replaced
            for library in sorted(self.folder.glob(f"{_entry_name(compiler) if compiler else '[!.]*'}/*.so")):
                trust.check_content(library, self._root)
                if library.name == self._library_name(library):
                    return library
        return None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for the sole right to build here. The system frees the lock of a process that is killed."""
        _make(self._root, _PRIVATE)
        trust.check_cache(self._root)  # another user may have made it first
        _make(self.folder, _READABLE)
        with open(os.open(self.folder / "lock", os.O_WRONLY | os.O_CREAT, _READABLE_TEXT), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if the process forked meanwhile

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder to build in, under the lock. Its name is new: a killed build's compiler may still run."""
        for leftover in self.folder.glob(f"{_SCRATCH}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=self.folder))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def publish(self, library: Path, compiler: Compiler) -> Path:
        """Makes the scratch folder that holds `library` this compiler's entry. Returns the library's new path."""
        entry, name = self.folder / _entry_name(compiler), self._library_name(library)
        for file in library.parent.iterdir():
            file.chmod(_READABLE_TEXT)
        library.rename(library.with_name(name)).chmod(_READABLE)
        library.parent.chmod(_READABLE)
        shutil.rmtree(entry, ignore_errors=True)  # a damaged entry
        os.rename(library.parent, entry)
        (self.folder / FAILED_LOG).unlink(missing_ok=True)
        return entry / name

    def _library_name(self, library: Path) -> str:
        return f"{self.recipe.name}.{digest(library.read_bytes())}.so"


def _make(folder: Path, mode: int) -> None:
    """Unlike `mkdir`, it gives exactly this mode whatever the umask, and leaves no new parent open to others."""
    if not folder.parent.is_dir():
        _make(folder.parent, _READABLE)
    with suppress(FileExistsError):
        folder.mkdir(mode)
        with suppress(OSError):  # some network file systems have no modes
            folder.chmod(mode)


def _entry_name(compiler: Compiler) -> str:
    return digest(compiler.identity.encode())
