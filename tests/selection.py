"""The pytest plugin of `./build.sh test`: which tests run, and on how many workers. Plain pytest does not load it."""

import os
from pathlib import Path

import pytest


def pytest_addoption(parser):
    about = "leave out the tests marked slow, unless their file or id is named, or -m or --lf chooses the tests"
    parser.addoption("--leave-out-slow", action="store_true", help=about)


@pytest.hookimpl(wrapper=True)  # so that it comes before xdist reads its options
def pytest_cmdline_main(config):
    if wants_workers(config):
        config.option.numprocesses = cores() if cores() > 1 else 0
        if config.option.dist == "no":
            config.option.dist = "worksteal"
    if getattr(config.option, "numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the workers fill the cores, and their tensors are small
    return (yield)


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def wants_workers(config):
    """Not for single tests, nor where a worker would keep the caller from the output or the debugger."""
    option, is_worker = config.option, hasattr(config, "workerinput")
    if is_worker or not hasattr(option, "numprocesses") or option.numprocesses is not None or option.tx:
        return False
    is_watched = option.capture == "no" or option.usepdb or option.trace
    return not is_watched and not all("::" in argument for argument in config.args)


def leaves_out_slow(config):
    return config.option.leave_out_slow and not config.option.markexpr and not config.getoption("lf", False)


def named_paths(config):
    return {Path(config.invocation_params.dir, argument.partition("::")[0]).resolve() for argument in config.args}


def pytest_collection_modifyitems(config, items):
    if leaves_out_slow(config):
        named = named_paths(config)
        slow = {item for item in items if item.get_closest_marker("slow") and item.path.resolve() not in named}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]


def pytest_terminal_summary(terminalreporter, config):
    if leaves_out_slow(config) and any(path.is_dir() for path in named_paths(config)):
        terminalreporter.write_line("Tests marked slow were left out: name their file, or run ./build.sh test --all")
