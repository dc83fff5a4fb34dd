"""C++ reads Python's named tuples by position, so the two must list the same fields in the same order."""

import re
from pathlib import Path

import pytest

from ds_ops import expert_options, mixer_options, options
from ds_ops.ops.choice_kernels import TREE_STAGES
from ds_ops.ops.layer_kernels import ACTIVATIONS

CSRC = Path(__file__).parents[2] / "csrc"
# To hold another tuple, give it a struct in a header of csrc/bindings, and name it here.
TUPLES = {
    "fields.h": (options, "Operands CacheScales Options Rotation Norm QuantizedWeight Projection Progress Tree"),
    "experts.h": (expert_options, "Routing GatedPart ClampedGate ExpertMatrices Experts"),
    "delta.h": (mixer_options, "DeltaShape DeltaNet DeltaStates DeltaRuns"),
    "latent.h": (mixer_options, "Latent"),
}


def listed(header, opening):
    """The names after `opening` in a header, in Python's spelling: kCacheLengths is cache_lengths."""
    (names,) = re.findall(opening + r"([^;}]*)", (CSRC / header).read_text())
    return tuple(re.sub("([A-Z])", r"_\1", name.strip()).lower().removeprefix("k_") for name in names.split(","))


@pytest.mark.parametrize(
    ("header", "name"), [(header, name) for header, (_, names) in TUPLES.items() for name in names.split()]
)
def test_the_binding_reads_a_tuples_fields_in_their_order(header, name):
    fields = getattr(TUPLES[header][0], name)._fields
    assert listed(f"bindings/{header}", rf"struct {name}Field {{\s*enum {{") == fields


def test_every_tuple_that_the_binding_reads_is_held():
    for header in (CSRC / "bindings").iterdir():
        _, names = TUPLES.get(header.name, (None, ""))
        assert sorted(re.findall(r"struct (\w+)Field", header.read_text())) == sorted(names.split())


def test_the_kernel_reads_a_choice_in_its_order():
    assert listed("choice_params.h", r"struct Choice {\s*double ") == options.Choice._fields


def test_the_kernels_number_the_activations_as_python_does():
    assert listed("layer_params.h", "enum class Activation {") == tuple(name or "none" for name in ACTIVATIONS)


def test_the_kernel_numbers_a_trees_stages_as_python_does():
    assert listed("choice_params.h", "enum class TreeStage {") == TREE_STAGES
