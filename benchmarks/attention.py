"""Times ds_ops beside torch flash, cuDNN and FlashAttention-3 on a GPU, after checking each output.

Prints the tables, and writes them with the JSON and the plots to a folder. docs/performance.md has the method.
"""

import argparse
import functools
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

from benchmarks import overheads, ragged, runs, timing, towers  # noqa: E402
from benchmarks.contenders import CONTENDERS, OURS, TOLERANCE, Problem, missing_peers  # noqa: E402
from benchmarks.workloads import COMPARISONS, GRIDS, Comparison, Workload  # noqa: E402

PARTS = [*GRIDS, "towers", *COMPARISONS, "ragged", "overheads"]
SPACER = "the kernel between spaced calls"


def time_calls(entries: Mapping[str, tuple[Problem, str]]) -> dict[str, dict[str, Any]]:
    """The error and the time of a call for each (problem, contender), or why a peer has none."""
    results: dict[str, dict[str, Any]] = {}
    graphs, spacings = {}, {}
    spacer = torch.zeros(1, device="cuda").neg_
    spacer()
    for key, (problem, name) in entries.items():
        try:
            with warnings.catch_warnings(action="ignore"):  # torch warns, at length, before it refuses a shape
                error = problem.error(name)
        except RuntimeError as refusal:
            if name == OURS:
                raise
            results[key] = {"skipped": str(refusal).splitlines()[0]}
            continue
        if error < TOLERANCE:
            results[key] = {"error": error}
            calls = [functools.partial(CONTENDERS[name], problem, x) for x in problem.inputs]
            if problem.workload.spaced:
                spacings[SPACER] = timing.capture([spacer] * len(calls))
                calls = [step for call in calls for step in (spacer, call)]
            graphs[key] = timing.capture(calls)
        elif name == OURS:
            raise SystemExit(f"{OURS} is wrong on {problem.workload}: its error is {error:.3g}")
        else:
            results[key] = {"skipped": f"its error is {error:.3g}"}
    times = timing.median_microseconds({key: graph.replay for key, graph in (graphs | spacings).items()})
    for key in graphs:
        results[key]["us"] = (times[key] - times.get(SPACER, 0)) / len(entries[key][0].inputs)
    return results


def grid_row(workload: Workload, peers: list[str], limits: dict[str, float]) -> dict[str, Any]:
    problem = Problem(workload)
    results = time_calls({name: (problem, name) for name in (OURS, *peers)})
    ours = results[OURS]["us"]
    if workload.new_tokens:
        work, least = {"mb": workload.kv_bytes / 1e6}, workload.kv_bytes / limits["read_tb_per_s"] / 1e6
    else:
        work, least = {"gflop": workload.flops / 1e9}, workload.flops / limits["matmul_tflop_per_s"] / 1e6
    fastest_peer = min((results[name]["us"] for name in peers if "us" in results[name]), default=None)
    ratio = fastest_peer and fastest_peer / ours
    return {"label": workload.label, **work, "contenders": results, "ratio": ratio, "share_of_limit": least / ours}


def feature_row(comparison: Comparison) -> dict[str, Any]:
    results = time_calls({part: (Problem(getattr(comparison, part)), OURS) for part in ("workload", "baseline")})
    return {"label": comparison.label, **results, "ratio": results["baseline"]["us"] / results["workload"]["us"]}


def measure(parts: list[str]) -> dict[str, Any]:
    missing = missing_peers()
    for name, cure in missing.items():
        print(f"{name} is not installed, and is skipped: {cure}", file=sys.stderr)
    peers = [name for name in CONTENDERS if name != OURS and name not in missing]
    limits = timing.hardware_limits()
    rows = {name: [functools.partial(grid_row, row, peers, limits) for row in grid] for name, grid in GRIDS.items()}
    rows |= {name: [functools.partial(feature_row, row) for row in pairs] for name, pairs in COMPARISONS.items()}
    rows |= {"towers": towers.ROWS, "ragged": ragged.ROWS, "overheads": overheads.ROWS}

    measured: dict[str, list[dict[str, Any]]] = {part: [] for part in parts}
    too_large = []
    progress = tqdm([(part, row) for part in measured for row in rows[part]], unit="row")
    for part, row in progress:
        progress.set_description(part, refresh=False)
        try:
            measured[part].append(row())
        except torch.OutOfMemoryError:
            too_large.append(f"{part}, row {rows[part].index(row) + 1}")
            progress.write(f"{too_large[-1]} does not fit this GPU's memory, and is skipped", file=sys.stderr)
    skipped = {"missing_peers": list(missing), "too_large": too_large}
    return {"limits": limits, **skipped, "parts": {k: v for k, v in measured.items() if v}}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./build.sh bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run (default: all)")
    arguments = runs.begin(parser)
    runs.end("attention", measure(arguments.only), arguments, *([] if missing_peers() else ["fa3-fwd"]))


if __name__ == "__main__":
    main()
