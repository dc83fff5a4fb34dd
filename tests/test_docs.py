"""The examples in the README and the docs run, and their links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ds_ops
from tests.models.twins import CHECKPOINT

CHECKOUT = Path(__file__).parent.parent
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
DOCUMENTED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_each_python_example_runs_by_itself_on_the_cpu():
    examples = []
    for name in ("README.md", "docs/api.md"):
        text = (CHECKOUT / name).read_text().replace(DOCUMENTED_MODEL, CHECKPOINT)
        blocks = list(re.finditer(r"(?ms)^```python\n(.*?)^```$", text))
        assert blocks, f"{name} has no example"
        # The blank lines give a traceback the page's line numbers.
        examples += [("\n" * text.count("\n", 0, block.start(1)) + block[1], name) for block in blocks]

    # A process of its own, since the examples leave ds_ops installed, and would take a GPU that they could see.
    script = f"for code, name in {examples!r}: exec(compile(code, name, 'exec'), {{}})"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
    run = subprocess.run([sys.executable, "-c", script], cwd=CHECKOUT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_every_public_name_has_a_heading():
    headings = "\n".join(re.findall(r"(?m)^### .*$", prose(CHECKOUT / "docs" / "api.md")))
    assert set(ds_ops.__all__) <= set(re.findall(r"`(\w+)", headings))
