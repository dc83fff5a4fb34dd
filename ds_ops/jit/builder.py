"""Turns recipes into libraries: from the cache if they are there, else through ninja."""

import errno
import logging
import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ds_ops.jit import environment, store, toolchain
from ds_ops.jit.errors import Unavailable
from ds_ops.jit.recipes import BINDING, Recipe
from ds_ops.jit.store import Slot
from ds_ops.jit.toolchain import Compiler

_logger = logging.getLogger("ds_ops")

_OUTPUT = "library"
_QUOTED_LINES = 8


def obtain(recipes: Sequence[Recipe], find_compiler: Callable[[], Compiler]) -> list[Path]:
    """Each recipe's library. Where nothing can be built, one that another compiler made serves as well."""
    slots = [Slot(recipe) for recipe in recipes]
    try:
        compiler, jobs = find_compiler(), environment.jobs()
    except Unavailable as error:
        return [_from_any_compiler(slot, str(error)) for slot in slots]

    # A thread holds one lock at a time, so processes that want overlapping sets share the work and cannot deadlock.
    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(lambda slot: slot.find(compiler) or _build_once(slot, compiler), slots))


def _from_any_compiler(slot: Slot, why_not_built: str) -> Path:
    library = slot.find(None)
    if library is None:
        # The error names no variant, so that one cause is one warning however many variants it costs.
        _logger.info("ds_ops: %s for %s is not in the build cache", slot.recipe.name, slot.recipe.target)
        raise Unavailable(f"a library is missing from the build cache {store.root()}, and {why_not_built}")
    return library


def _build_once(slot: Slot, compiler: Compiler) -> Path:
    try:
        with slot.locked():
            return slot.find(compiler) or _build(slot, compiler)  # whoever held the lock may have built it
    except OSError as error:
        cure = "set DS_OPS_CACHE to a writable folder with free space"
        return _from_any_compiler(slot, f"it cannot be built there ({error.strerror}): {cure}")
    except Unavailable as error:
        if (library := slot.find(None)) is None:
            raise
        _logger.info("ds_ops: another compiler's %s serves, because %s", slot.recipe.name, error)
        return library


def _build(slot: Slot, compiler: Compiler) -> Path:
    recipe, ninja = slot.recipe, toolchain.ninja()
    if recipe.name == BINDING:  # a warning, the lowest level that shows unasked, since an import seems to hang
        _logger.warning("ds_ops: compiling the extension into %s; later imports load it from there", store.root())
    else:
        _logger.info("ds_ops: compiling %s for %s", recipe.name, recipe.target)

    command = shlex.join([*compiler.command, *recipe.arguments, "-o", _OUTPUT]).replace("$", "$$")
    with slot.scratch() as folder:
        (folder / "build.ninja").write_bytes(
            os.fsencode(f"rule compile\n  command = {command}\nbuild {_OUTPUT}: compile\n")
        )
        run = subprocess.run(
            [ninja], cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if run.returncode != 0:
            _raise_if_out_of_space(run.stdout)
            log = slot.folder / store.FAILED_LOG
            log.write_bytes(run.stdout)
            raise Unavailable(
                f"{recipe.name} does not compile for {recipe.target} with {compiler.version}: "
                f"mend what the compiler reports in {log}\n{_complaint(run.stdout)}"
            )
        (folder / store.LOG).write_bytes(run.stdout)
        return slot.publish(folder / _OUTPUT, compiler)


def _raise_if_out_of_space(output: bytes) -> None:
    for number in (errno.ENOSPC, errno.EDQUOT):
        if os.strerror(number).encode() in output:
            raise OSError(number, f"{os.strerror(number)}, there or in the compiler's TMPDIR")


def _complaint(output: bytes) -> str:
    """The first of the compiler's lines, without the lines in which ninja repeats the command."""
    lines = output.decode(errors="replace").splitlines()
    said = [line for line in lines if line and not line.endswith(_OUTPUT) and not line.startswith(("FAILED", "ninja:"))]
    errors = [line for line in said if "error" in line or "fatal" in line]
    return "\n".join((errors or said)[:_QUOTED_LINES])
