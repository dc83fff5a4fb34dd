"""C++ reads Python's named tuples by position, so the two must list the same fields in the same order."""

import re
from pathlib import Path

import pytest

from ds_ops import expert_options, options
from ds_ops.ops.choice_kernels import TREE_STAGES
from ds_ops.ops.layer_kernels import ACTIVATIONS

CSRC = Path(__file__).parents[2] / "csrc"
# To hold another tuple, give it a struct in bindings/fields.h, and name it here.
TUPLES = ["Operands", "CacheScales", "Options", "Rotation", "Norm", "QuantizedWeight", "Projection", "Progress", "Tree"]


def listed(header, opening):
    """The names after `opening` in a header, in Python's spelling: kCacheLengths is cache_lengths."""
    (names,) = re.findall(opening + r"([^;}]*)", (CSRC / header).read_text())
    return tuple(re.sub("([A-Z])", r"_\1", name.strip()).lower().removeprefix("k_") for name in names.split(","))


@pytest.mark.parametrize("name", TUPLES)
def test_the_binding_reads_a_tuples_fields_in_their_order(name):
    assert listed("bindings/fields.h", rf"struct {name}Field {{\s*enum {{") == getattr(options, name)._fields


@pytest.mark.parametrize("name", ["Routing", "ClampedGate", "ExpertMatrices", "Experts"])
def test_the_binding_reads_the_experts_fields_in_their_order(name):
    assert listed("bindings/experts.h", rf"struct {name}Field {{\s*enum {{") == getattr(expert_options, name)._fields


def test_every_tuple_that_the_binding_reads_is_held():
    assert sorted(re.findall(r"struct (\w+)Field", (CSRC / "bindings/fields.h").read_text())) == sorted(TUPLES)


def test_the_kernel_reads_a_choice_in_its_order():
    assert listed("choice_params.h", r"struct Choice {\s*double ") == options.Choice._fields


def test_the_kernels_number_the_activations_as_python_does():
    assert listed("layer_params.h", "enum class Activation {") == tuple(name or "none" for name in ACTIVATIONS)


def test_the_kernel_numbers_a_trees_stages_as_python_does():
    assert listed("choice_params.h", "enum class TreeStage {") == TREE_STAGES
