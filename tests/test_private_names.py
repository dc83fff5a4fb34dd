"""The table in docs/contributing.md lists the private names of other packages that the source uses, and no others."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import DynamicCache, GenerationConfig, LlamaConfig, LlamaForCausalLM
from transformers.generation.continuous_batching import ContinuousBatchingManager

CHECKOUT = Path(__file__).parent.parent
SOURCES = [path.read_text() for path in (CHECKOUT / "ds_ops").rglob("*.py")]
DOCUMENTED_BY_PYTHON = {"_replace", "_fields", "_asdict", "_make", "_exit"}
LOOK_UPS = {"getattr", "hasattr", "setattr", "attrgetter", "_private", "_hook_table"}


def private(text: str) -> set[str]:
    return set(re.findall(r"\b_[A-Za-z]\w*", text))


def listed() -> set[str]:
    section = (CHECKOUT / "docs" / "contributing.md").read_text().partition("## Widening a version range")[2]
    return private(" ".join(re.findall(r"(?m)^\|[^|]*\|([^|]*)\|", section.partition("\n## ")[0])))


def mentions(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Names, each of which is "defined" on a class of ours, our "function", "used" on any object, or "quoted"."""
    match node:
        case ast.Attribute(ast.Name("self"), name, ast.Store()):
            yield "defined", name
        case ast.Attribute(attr=name):
            yield "used", name
        case ast.Module(body):
            yield from (("function", each.name) for each in body if isinstance(each, ast.FunctionDef))
        case ast.ClassDef(body=body):
            for each in body:
                match each:
                    case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                        yield "defined", name
                    case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                        yield "defined", name
        case ast.Import() | ast.ImportFrom() if not (line := ast.unparse(node)).startswith("from ds_ops"):
            yield "used", re.sub(r" as \w+", "", line)
        case ast.Call(ast.Name(function), arguments) if function in LOOK_UPS:
            yield from (("used", str(each.value)) for each in arguments if isinstance(each, ast.Constant))
        case ast.Constant(str(text)) if text.isidentifier():
            yield "quoted", text


def foreign_names(sources: list[str]) -> set[str]:
    names: dict[str, set[str]] = defaultdict(set)
    for source in sources:
        for node in ast.walk(ast.parse(source)):
            for how, text in mentions(node):
                names[how] |= private(text)
    # A name that we define or quote is theirs too if one of these has it, as with a method that we override.
    holders = torch.nn.Module(), torch.Tensor, LlamaForCausalLM, LlamaConfig(), GenerationConfig(), DynamicCache()
    theirs = {name for holder in (*holders, ContinuousBatchingManager) for name in dir(holder)}
    not_ours = names["used"] - names["defined"] - names["function"] - DOCUMENTED_BY_PYTHON
    return not_ours | (theirs & (names["used"] | names["defined"] | names["quoted"]))


def test_the_table_has_every_private_name_that_the_source_uses() -> None:
    assert foreign_names(SOURCES) - listed() == set()


def test_the_source_uses_every_private_name_in_the_table() -> None:
    assert listed() - private("\n".join(SOURCES)) == set()


def test_each_way_to_use_a_private_name_is_found() -> None:
    source = """
from torch._a import _b as _ours
class Model:
    def _apply(self):
        self._own = torch._c, getattr(model, "_d"), vars(model)["_buffers"], other._own
"""
    assert foreign_names([source]) == {"_a", "_b", "_c", "_d", "_apply", "_buffers"}
