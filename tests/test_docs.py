"""The examples in the README and the docs run, their links lead somewhere, and their lists follow the code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from deepspeed.inference.config import DeepSpeedInferenceConfig

import ds_ops
from ds_ops.inject import settings
from tests.models.twins import CHECKPOINT

CHECKOUT = Path(__file__).parent.parent
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
DOCUMENTED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prose(page):
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.slow
def test_each_python_example_runs_by_itself_on_the_cpu():
    examples = []
    for name in ("README.md", "docs/guides.md", "docs/api.md", "docs/batching.md", "docs/quantisation.md"):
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


def test_every_flag_is_documented():
    flags = re.findall(r"(?m)^  (--[\w-]+)", (CHECKOUT / "tests" / "public_names.txt").read_text())
    pages = "".join(prose(CHECKOUT / "docs" / name) for name in ("api.md", "drafters.md", "server.md"))
    assert flags and [flag for flag in flags if f"`{flag}`" not in pages] == []


def test_each_setting_of_deepspeeds_is_listed_with_its_outcome():
    rows = re.findall(r"(?m)^\| \[?(honoured|accepted|refused)[^|]*\|(.*)$", prose(CHECKOUT / "docs" / "migrating.md"))
    listed = {(outcome, name) for outcome, names in rows for name in re.findall(r"`(\w+)`", names)}
    honoured = {name.partition(".")[0] for name in settings._HONOURED}
    for name, field in DeepSpeedInferenceConfig.model_fields.items():
        if name != "replace_with_kernel_inject" and "new_param" not in (field.json_schema_extra or {}):
            outcome = "honoured" if name in honoured else "accepted" if name in settings._WITHOUT_EFFECT else "refused"
            assert listed & {(outcome, name), (outcome, field.alias)}, f"{name} is {outcome}"


@pytest.mark.parametrize("name", ["architecture.md", "kernels.md", "contributing.md"])
def test_the_files_that_a_page_for_developers_names_exist(name):
    page = prose(CHECKOUT / "docs" / name)
    named = set(re.findall(r"`([\w/*]+(?:/|\.(?:py|cuh?|h|txt|json)))`", page)) - {"build/", "dist/"}
    folders = "ds_ops", "csrc", "tests", "benchmarks", "scripts"
    paths = [*CHECKOUT.iterdir(), *(path for folder in folders for path in (CHECKOUT / folder).rglob("*"))]
    assert named and [each for each in named if not any(path.match(each) for path in paths)] == []


def test_the_readme_fits_two_screens():
    lines = (CHECKOUT / "README.md").read_text().splitlines()
    assert len(lines) <= 80 and max(map(len, lines)) <= 120
