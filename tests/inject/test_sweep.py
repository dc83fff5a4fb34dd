"""A part of the sweep in `scripts/`: the families that people ask for, and one model for each special case."""

from dataclasses import replace

import pytest
import torch

from ds_ops import ops
from ds_ops.loading.families import FAMILIES
from scripts import comparison, family_lists, sweep_models
from scripts.comparison import Outcome
from scripts.encoder_comparison import compare_encoder

CPU = torch.device("cpu")
COMMON = ["granitemoe", "stablelm", "olmo", "phimoe"]
SPECIAL = {
    "a V head size unlike K's": "youtu",
    "sparse indices, and a branch on the attention's name": "deepseek_v32",
    "a softcap that sdpa drops": "vaultgemma",
    "chunked attention": "llama4_text",
    "a model that edits its mask": "doge",
    "a position bias": "inkling_text",
    "recurrent layers": "lfm2_moe",
    "sub-configs": "fuyu",
    "the decoder of an encoder-decoder": "bart",
}


def compare(model_type, *arguments, **options):
    """Two layers have each kind of layer, but in these."""
    if model_type not in ("gpt_neo", "lfm2_moe", "fuyu", "mimo_v2_flash", "bart"):
        options["num_hidden_layers"] = 2
    return comparison.compare(model_type, *arguments, **options)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_fused_family_is_right(model_type):
    assert compare(model_type, CPU)[:2] == ("fused", "")


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma4"])
def test_a_fused_family_is_right_behind_its_tower(model_type):
    assert compare_encoder(model_type, CPU) == Outcome("fused")


@pytest.mark.parametrize("original", [None, "eager"])
@pytest.mark.parametrize("model_type", COMMON)
def test_a_common_family_is_right_on_the_attention_tier(device, model_type, original):
    assert compare(model_type, device, original) == Outcome("attention")


@pytest.mark.parametrize("original", [None, "eager"])
@pytest.mark.parametrize("case", SPECIAL)
def test_a_special_case_is_right_on_the_attention_tier(device, case, original):
    outcome = compare(SPECIAL[case], device, original)
    assert outcome[:2] == ("attention", "")
    assert set(outcome.unchecked) <= {"static cache"}  # in transformers 5.17, Llama 4 and Inkling fail with one


def test_falcon_with_alibi_is_right_or_refused_with_the_cure(device):
    outcome = compare("falcon", device, "eager", alibi=True)
    assert outcome[:2] == ("attention", "") or (outcome.kind == "refused" and "upgrade" in outcome.note)


def test_layers_with_sinks_are_right_beside_those_without(device):
    assert compare("mimo_v2_flash", device) == Outcome("attention")


def test_the_sweep_fails_if_a_window_is_dropped(monkeypatch, capsys):
    assert sweep_models.main(["phimoe"]) == 0
    attend = ops.attend

    def without_window(q, k, v, options, **layout):
        return attend(q, k, v, options._replace(window=None), **layout)

    monkeypatch.setattr(ops, "attend", without_window)
    assert sweep_models.main(["phimoe"]) == 1
    assert "wrong" in capsys.readouterr().out


def test_the_lists_of_families_are_those_of_the_table():
    stale = [
        page for page, text in family_lists.rewritten_pages().items() if text != (family_lists.ROOT / page).read_text()
    ]
    assert not stale, "run python -m scripts.sweep_models --lists"


def test_a_new_family_joins_each_list_that_it_belongs_in(monkeypatch):
    new = replace(FAMILIES["gpt2"], name="Zebra", alibi=True)
    monkeypatch.setitem(FAMILIES, "zebra", new)
    pages = family_lists.rewritten_pages()
    assert [text.count("Zebra") for text in pages.values()] == [1, 1, 1, 1]
    assert "| BLOOM or Zebra | `--features alibi` |" in pages["docs/troubleshooting.md"]


def test_a_release_rewrites_its_own_table_alone():
    page = "# Models\n"
    for release, kind in (("5.9", "refused"), ("5.27", "wrong"), ("5.27", "attention")):
        page = sweep_models.with_section(page, sweep_models.section(release, {"olmo": Outcome(kind)}))
    assert [line for line in page.splitlines() if line.startswith("#") or "olmo" in line] == [
        "# Models",
        "## transformers 5.27",
        "| attention |  | `olmo` |",
        "## transformers 5.9",
        "| refused |  | `olmo` |",
    ]
