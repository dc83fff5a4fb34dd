"""Writes the lists of fused families in the README and the docs, from the table of families."""

import re
import textwrap
from collections.abc import Iterable
from pathlib import Path

from ds_ops.loading.families import FAMILIES

ROOT = Path(__file__).parent.parent
_WIDTH = 120


def _listed(names: Iterable[str], conjunction: str = "and") -> str:
    *others, last = sorted(names, key=str.lower)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _passages() -> dict[str, list[tuple[str, str]]]:
    """By page, the pattern that finds each list, and what it should say."""
    families = FAMILIES.values()
    every = _listed(family.name for family in families)
    tabled = _listed((family.name for family in families if family.position_table or family.sine_table), "or")
    capped = _listed((family.name for family in families if family.softcap), "or")
    sloped = _listed((family.name for family in families if family.alibi), "or")
    return {
        "README.md": [(r"^- \*\*Fused whole:\*\* .*(\n  .+)*", _wrapped(f"- **Fused whole:** {every}.", "  "))],
        "docs/models.md": [(r"^The families are .*(\n.+)*", _wrapped(f"The families are {every}."))],
        "docs/api.md": [(r"(?<=^\| positions in an injected )[^|]*(?= \|)", tabled)],
        "docs/troubleshooting.md": [
            (r"(?<=^\| )[^|]*(?= \| `--features softcap` \|)", capped),
            (r"(?<=^\| )[^|]*(?= \| `--features alibi` \|)", sloped),
        ],
    }


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def rewritten_pages(root: Path = ROOT) -> dict[str, str]:
    """The text that each page with a list should have."""
    pages = {}
    for page, passages in _passages().items():
        text = (root / page).read_text()
        for pattern, passage in passages:
            text, count = re.subn(pattern, passage, text, flags=re.MULTILINE)
            if count != 1:
                raise ValueError(f"{page} has {count} lists that match {pattern}: give it one, or change the pattern")
        pages[page] = text
    return pages


def write_lists(root: Path = ROOT) -> None:
    for page, text in rewritten_pages(root).items():
        (root / page).write_text(text)
