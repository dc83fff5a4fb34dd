"""Compares transformers' architectures, injected and untouched, and writes the outcomes into docs/model-table.md.

    python -m scripts.sweep_models               # every causal LM; rewrites this release's table, and the lists
    python -m scripts.sweep_models --encoders    # the same for models with an encoder of text, images or audio
    python -m scripts.sweep_models olmo falcon   # only these; writes nothing
    python -m scripts.sweep_models --lists       # compares nothing; only rewrites the docs' lists of fused families

The exit status is 1 if any architecture is wrong.
"""

import argparse
import logging
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from scripts.comparison import Outcome, compare
from scripts.encoder_comparison import compare_encoder
from scripts.encoder_models import TASKS
from scripts.family_lists import write_lists

PAGE = Path(__file__).parent.parent / "docs" / "model-table.md"
_KINDS = ("wrong", "fused", "attention", "refused", "untested")


def judge(model_type: str, device: torch.device, compare: Callable[..., Outcome]) -> Outcome:
    """The outcome under the default attention, unless it is wrong under eager attention, whose masks differ."""
    outcome = compare(model_type, device)
    if outcome.kind in ("fused", "attention"):
        eager = compare(model_type, device, "eager")
        if eager.kind == "wrong" or (eager.kind == outcome.kind and eager.note and not outcome.note):
            return eager._replace(note=f"with eager attention, {eager.note}")
    return outcome


def section(release: str, outcomes: dict[str, Outcome]) -> str:
    counts = Counter(outcome.kind for outcome in outcomes.values())
    rows, unchecked = defaultdict(list), defaultdict(list)
    for model_type, outcome in sorted(outcomes.items()):
        note = outcome.note.replace(f" of transformers {transformers.__version__}", "").replace("|", "/")
        rows[_KINDS.index(outcome.kind), note].append(f"`{model_type}`")
        if outcome.unchecked:
            unchecked[", ".join(outcome.unchecked)].append(f"`{model_type}`")
    totals = ", ".join(f"{counts[kind]} {kind}" for kind in (*_KINDS[1:], "wrong"))
    lines = [f"## transformers {release}", "", f"{len(outcomes)} architectures: {totals}.", ""]
    lines += ["| Outcome | Detail | Model types |", "|---|---|---|"]
    lines += [f"| {_KINDS[kind]} | {note} | {', '.join(names)} |" for (kind, note), names in sorted(rows.items())]
    if unchecked:
        gaps = "; ".join(f"{calls} for {', '.join(names)}" for calls, names in sorted(unchecked.items()))
        lines += ["", f"Not compared, because the call fails on the untouched model: {gaps}."]
    return "\n".join(lines) + "\n"


def with_section(page: str, new: str) -> str:
    """The page with `new` in place of the section that has its heading. Releases stand newest first."""
    prose, *sections = re.split(r"(?m)^(?=## transformers )", page)
    by_heading = {text.partition("\n")[0]: text.strip() for text in (*sections, new)}
    order = sorted(by_heading, key=lambda heading: ([-int(part) for part in re.findall(r"\d+", heading)], heading))
    return "\n\n".join([prose.strip(), *(by_heading[heading] for heading in order)]) + "\n"


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--encoders", action="store_true", help="models with an encoder, in place of causal LMs")
    parser.add_argument("--lists", action="store_true", help="only rewrite the lists of fused families in the docs")
    options = parser.parse_args(arguments)
    if options.lists:
        if options.model_types or options.encoders:
            parser.error("--lists compares nothing: leave out the model types and --encoders")
        write_lists()
        return 0
    known, kind = (TASKS, "encoder") if options.encoders else (MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "causal LM")
    if unknown := set(options.model_types) - known.keys():
        parser.error(f"transformers {transformers.__version__} has no {kind} of type {', '.join(sorted(unknown))}")

    outcomes = {}
    for model_type in options.model_types or known:
        outcome = judge(model_type, options.device, compare_encoder if options.encoders else compare)
        outcomes[model_type] = outcome
        print(f"{model_type:31}{outcome.kind:11}{outcome.note}".rstrip(), flush=True)
    if not options.model_types:
        title = ".".join(transformers.__version__.split(".")[:2])
        if options.encoders:
            title += ", encoders"
            # The printed lines have each error. They speak of the small config, and not of ds_ops.
            no_model = Outcome("untested", "the sweep has no small config or input that fits")
            outcomes = {name: no_model if each.kind == "untested" else each for name, each in outcomes.items()}
        PAGE.write_text(with_section(PAGE.read_text(), section(title, outcomes)))
        write_lists()
    return int(any(outcome.kind == "wrong" for outcome in outcomes.values()))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(logging.CRITICAL)
    logging.getLogger("ds_ops").setLevel(logging.ERROR)
    sys.exit(main())
