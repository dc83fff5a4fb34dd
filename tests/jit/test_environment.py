import os
from pathlib import Path

import pytest

from ds_ops import jit
from ds_ops.jit.environment import cache_folder, jobs


def test_the_backend_is_read_at_each_call(monkeypatch):
    for value in ("cuda", "fallback", "auto"):
        monkeypatch.setenv("DS_OPS_BACKEND", value)
        assert jit.backend() == value
    monkeypatch.delenv("DS_OPS_BACKEND")
    assert jit.backend() == "auto"


def test_an_unknown_backend_is_refused_with_the_choices(monkeypatch):
    monkeypatch.setenv("DS_OPS_BACKEND", "gpu")
    with pytest.raises(ValueError, match="DS_OPS_BACKEND is 'gpu': set it to auto, cuda or fallback"):
        jit.backend()


def test_max_jobs_limits_the_compilers(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "3")
    assert jobs() == 3
    monkeypatch.delenv("MAX_JOBS")
    assert jobs() == len(os.sched_getaffinity(0))


@pytest.mark.parametrize("value", ["0", "-1", "many"])
def test_a_max_jobs_that_is_no_count_is_refused(monkeypatch, value):
    monkeypatch.setenv("MAX_JOBS", value)
    with pytest.raises(jit.Unavailable, match=f"MAX_JOBS is '{value}': set it to a whole number"):
        jobs()


@pytest.mark.parametrize(
    ("own", "xdg", "expected"),
    [
        ("", "", "/home/me/.cache/ds_ops"),
        ("", "/xdg", "/xdg/ds_ops"),
        ("~/kernels", "/xdg", "/home/me/kernels"),
        ("kernels", "", "kernels"),
    ],
)
def test_the_cache_folder_is_absolute_and_follows_the_environment(monkeypatch, own, xdg, expected):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("DS_OPS_CACHE", own)
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert cache_folder() == Path.cwd() / expected
