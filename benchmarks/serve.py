"""Times `ds_ops.Batcher` beside nano-vllm and transformers' continuous batching, on random weights of real shapes.

Prints each row as it is measured, and writes the tables with the JSON and the plot to a folder.
"""

import argparse
import functools
import sys
import traceback
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

from benchmarks import runs, serve_peers, serve_rows, timing  # noqa: E402
from benchmarks.traces import MODELS, TRACES, limit_seconds, random_model  # noqa: E402

OURS = "ds_ops"
RACES = ("mixed", "short", "long")  # the traces that the peers run too
FIGURES = {
    "startup": serve_rows.first_result,
    "idle": serve_rows.idle_share,
    "single": serve_rows.one_request,
    "gap": serve_rows.longest_gap,
    "soak": serve_rows.soak,
    "shared": serve_rows.shared_prefix,
    "features": serve_rows.features,
    "drafter": serve_rows.useless_drafts,
    "host": serve_rows.host_time,
}
# The start comes first, while nothing is warm. Rows that can share a Batcher follow one another.
ROWS = list(dict.fromkeys(["startup", *RACES, *FIGURES]))
USUAL_ROWS = {"qwen3-8b": set(ROWS) - {"soak"}, "qwen3-0.6b": {"mixed", "idle", "soak", "drafter", "host"}}


class Run:
    """Gathers the rows. One that fails is named, and the others are still measured."""

    def __init__(self) -> None:
        self.races: dict[tuple[str, str], dict[str, Any]] = {}
        self.figures: list[dict[str, Any]] = []
        self.failed: list[str] = []

    @functools.cached_property
    def limits(self) -> dict[str, float]:
        return timing.hardware_limits()

    def measure_ours(self, model: str, rows: list[str]) -> None:
        bench = serve_rows.Bench(random_model(model, "cuda"))
        for row in rows:
            try:
                self._measure(bench, model, row)
            except Exception:
                traceback.print_exc()
                self.failed.append(f"{model}, {row}")
                bench.close()
        bench.close()
        bench.engine.destroy()

    def measure_peers(self, model: str, peers: list[str]) -> None:
        races = {trace: row for (own, trace), row in self.races.items() if own == model}
        for peer in peers:
            missing = serve_peers.missing_packages(peer)
            for trace, seconds in () if missing else serve_peers.time_traces(peer, model, list(races)):
                _note_time(races[trace], peer, seconds)
            for row in (row for row in races.values() if peer not in row["contenders"]):
                row["skipped"][peer] = f"it needs {', '.join(missing)}" if missing else "it failed"
                print(f"{row['label']}, {peer}: skipped, because {row['skipped'][peer]}", flush=True)

    def results(self) -> dict[str, Any]:
        parts = {"serving": list(self.races.values()), "serving figures": self.figures}
        return {"limits": self.limits, "parts": {name: rows for name, rows in parts.items() if rows}}

    def _measure(self, bench: serve_rows.Bench, model: str, row: str) -> None:
        if row in RACES:
            requests = TRACES[row].requests()
            race = self.races[model, row] = {
                "label": f"{model}, {row}",
                "output_tokens": sum(request.output for request in requests),
                "limit_ms": 1e3 * limit_seconds(MODELS[model], requests, self.limits),
                "contenders": {},
                "skipped": {},
            }
            _note_time(race, OURS, bench.seconds(TRACES[row]))
            return
        for figure in FIGURES[row](bench):
            self.figures.append(figure._replace(label=f"{model}, {figure.label}")._asdict())
            print(f"{model}, {figure.label}: {figure.value:,.2f} {figure.unit}", flush=True)


def _note_time(race: dict[str, Any], contender: str, seconds: float) -> None:
    race["contenders"][contender] = {"ms": 1e3 * seconds}
    rate, share = race["output_tokens"] / seconds, race["limit_ms"] / (1e3 * seconds)
    print(f"{race['label']}, {contender}: {rate:,.0f} tokens/s, {share:.0%} of the limit", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./build.sh bench-serve", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ROWS, help="the rows, for each model (default: its usual ones)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="the shapes (default: all)")
    parser.add_argument(
        "--peers", nargs="+", choices=serve_peers.PEERS, default=serve_peers.PEERS, help="(default: all)"
    )
    parser.add_argument("--no-peers", action="store_true", help="time ds_ops alone, which is much quicker")
    arguments, run = runs.begin(parser), Run()
    for model in arguments.models:
        run.measure_ours(model, [row for row in ROWS if row in (arguments.only or USUAL_ROWS[model])])
        timing.free_memory()
    for model in () if arguments.no_peers else arguments.models:
        run.measure_peers(model, arguments.peers)
    runs.end("serve", run.results(), arguments, "transformers")
    if run.failed:
        raise SystemExit(f"these rows failed: {'; '.join(run.failed)}")


if __name__ == "__main__":
    main()
