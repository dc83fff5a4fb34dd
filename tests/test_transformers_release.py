"""The tests run on the release of transformers that they are meant to."""

import os
import re
import tomllib
from pathlib import Path

import pytest
import transformers
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

CHECKOUT = Path(__file__).parent.parent
ASKED_FOR = os.environ.get("DS_OPS_TEST_TRANSFORMERS")


@pytest.mark.skipif(not ASKED_FOR, reason="only ./build.sh test-on and test --all ask for a release")
def test_the_release_that_was_asked_for_is_the_one_imported():
    assert transformers.__version__ in SpecifierSet(f"=={ASKED_FOR}.*"), transformers.__file__


def test_the_oldest_release_that_is_tested_is_the_oldest_that_the_package_allows():
    dependencies = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = next(each.specifier for each in map(Requirement, dependencies) if each.name == "transformers")
    tested = re.search(r"(?m)^oldest_transformers=(.+)$", (CHECKOUT / "build.sh").read_text())[1]
    assert [Version(bound.version) for bound in allowed if bound.operator == ">="] == [Version(tested)]
