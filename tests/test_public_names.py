"""Pins what users type: the public names, their signatures, and the command line's flags.

A change that this catches may break their scripts. public_names.txt only grows: a function that gains keywords keeps
its old line, and gets a new one below it.
"""

import argparse
import inspect
import re
from itertools import pairwise
from pathlib import Path

import pytest

import ds_ops
from ds_ops import commands

PINNED = Path(__file__).with_name("public_names.txt")


def signature(function):
    """Names, kinds and defaults. Annotations are left out, since their text differs between Pythons."""
    whole = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in whole.parameters.values()]
    return str(whole.replace(parameters=parameters, return_annotation=whole.empty))


def members(name, owner):
    """What ds_ops defines in a class, and not what torch, transformers or Python give it."""
    ours = [base for base in reversed(owner.__mro__) if base.__module__.startswith("ds_ops")]
    fields = [field for base in ours for field in inspect.get_annotations(base)]
    defined = {key: value for base in ours for key, value in vars(base).items()}
    for key in sorted({*fields, *defined}):
        if key.startswith("_") and key not in ("__init__", "__call__"):
            continue
        value = defined.get(key)
        if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            # transformers writes these two into each configuration class.
            if not (key in ("__init__", "validate") and name.endswith("Config")):
                yield f"{name}.{key}{signature(getattr(owner, key))}"
        elif key in fields and key in defined and isinstance(value, int | float | str | None):
            yield f"{name}.{key} = {value!r}"
        elif key in fields or isinstance(value, property):
            yield f"{name}.{key}"


def names():
    for name in ds_ops.__all__:
        value = getattr(ds_ops, name)
        if not inspect.isclass(value):
            yield f"{name}{signature(value)}"
            continue
        yield f"class {name}{signature(value) if issubclass(value, tuple) else ''}"
        yield from members(name, value)
    result = inspect.signature(ds_ops.report, eval_str=True).return_annotation
    yield from (line for line in members("report()", result) if "__init__" not in line)


def flags():
    (choice,) = (action for action in commands.parser()._actions if isinstance(action, argparse._SubParsersAction))
    for command, parser in choice.choices.items():
        yield f"python -m ds_ops {command}"
        for action in parser._actions[1:]:
            flag = " ".join(action.option_strings) or action.metavar
            choices = f" {{{','.join(action.choices)}}}" if action.choices else ""
            yield f"  {flag}{choices} {'is required' if action.required else f'= {action.default!r}'}"


def only_gains_keywords(old, new):
    """Whether a signature is the old one, with more parameters at its end that all have defaults."""
    added = new.removeprefix(old[:-1])
    return old.endswith(")") and added != new and re.fullmatch(r"(\*|, \*)?(, \w+=[^,]+)+\)", added) is not None


def test_the_names_signatures_and_flags_are_those_pinned():
    lines = PINNED.read_text().splitlines()
    current = [line for line, following in pairwise([*lines, ""]) if not only_gains_keywords(line, following)]
    assert [*names(), *flags()] == current


@pytest.mark.parametrize("name", ds_ops.__all__)
def test_a_public_name_is_listed_and_resolves(name):
    assert name in dir(ds_ops)
    assert getattr(ds_ops, name).__name__ == name


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'atention'"):
        _ = ds_ops.atention
