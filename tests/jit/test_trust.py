"""The cache holds code that gets loaded: who may read it, and which caches are refused."""

import os
import stat

import pytest

from ds_ops import jit
from tests.jit.sandbox import ANSWER, ARCH, answer, needs_cxx, needs_root, variant

pytestmark = needs_cxx

NOBODY = 65534


def library():
    (path,) = jit.libraries([variant()], ARCH)
    return path


def folder(path, mode):
    path.mkdir()
    path.chmod(mode)
    return path


@pytest.mark.parametrize("umask", [0, 0o077])
def test_a_new_cache_is_its_owners_alone_and_all_in_it_is_readable_whatever_the_umask(sandbox, monkeypatch, umask):
    cache = sandbox.folder / "new parent" / "cache"
    monkeypatch.setenv("DS_OPS_CACHE", str(cache))
    before = os.umask(umask)
    try:
        path = library()
    finally:
        os.umask(before)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    assert {stat.S_IMODE(each.stat().st_mode) for each in (path, *path.parents[:3], cache.parent)} == {0o755}
    assert not [each for each in cache.rglob("*") if each.stat().st_mode & 0o022]


@pytest.mark.parametrize("mode", [0o777, 0o1777], ids=["open", "sticky"])
@pytest.mark.parametrize("level", range(5), ids=["library", "entry", "slot", "architecture", "cache"])
def test_a_cache_of_which_every_user_can_write_any_part_is_refused_though_it_is_warm(sandbox, level, mode):
    path = library()
    [path, *path.parents][level].chmod(mode)
    with pytest.raises(jit.Unavailable, match=r"every user can write to .*build cache: .*set DS_OPS_CACHE"):
        library()


def test_a_cache_that_every_user_can_replace_is_refused_before_it_is_made(sandbox, monkeypatch):
    shared = folder(sandbox.folder / "shared", 0o777)
    monkeypatch.setenv("DS_OPS_CACHE", str(shared / "mine" / "cache"))
    with pytest.raises(jit.Unavailable, match=r"every user can write to .*shared, and so replace .*chmod \+t"):
        library()
    assert not any(shared.iterdir())


@pytest.mark.parametrize("level", [0, 2, 4], ids=["library", "slot", "cache"])
def test_a_link_is_followed_to_see_who_can_write(sandbox, level):
    path = library()
    linked, elsewhere = [path, *path.parents][level], folder(sandbox.folder / "elsewhere", 0o755)
    linked.rename(elsewhere / "moved")
    (sandbox.folder / "second link").symlink_to("elsewhere/moved")
    linked.symlink_to(sandbox.folder / "second link")
    assert library() == path
    elsewhere.chmod(0o777)
    with pytest.raises(jit.Unavailable, match=r"every user can write to .*elsewhere, and so replace"):
        library()


def test_a_loop_of_links_is_an_error_with_the_cure(sandbox):
    sandbox.cache.symlink_to(sandbox.cache)
    with pytest.raises(jit.Unavailable, match="set DS_OPS_CACHE"):
        library()


@needs_root
def test_another_users_cache_serves_unless_any_user_could_have_put_it_there(sandbox):
    library()
    os.chown(sandbox.cache, NOBODY, NOBODY)
    sandbox.cache.chmod(0o775)
    assert answer(library()) == ANSWER
    sandbox.folder.chmod(0o1777)
    with pytest.raises(jit.Unavailable, match=r"another user made .*build cache in a folder where any user could"):
        library()
