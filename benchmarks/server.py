"""Times the server beside the Batcher's own rate, on random weights of real shapes.

Prints each row as it is measured, and writes the tables with the JSON and the plot to a folder.
"""

import argparse
import sys
import traceback
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

from benchmarks import runs, server_rows, timing  # noqa: E402
from benchmarks.server_rig import Rig  # noqa: E402
from benchmarks.traces import MODELS  # noqa: E402

ROWS = ["rate", "first", "latency", "soak"]
USUAL_ROWS = {"qwen3-8b": ["rate", "first", "latency"], "qwen3-0.6b": ["rate", "first", "soak"]}


def measure(model: str, rows: list[str], rates: list[float], parts: dict[str, list[Any]], failed: list[str]) -> None:
    """The Batcher's own figures come first, since the server then takes it over. A row fails alone."""
    with Rig(model) as rig:
        own = server_rows.own_figures(rig, rows)
        rig.start_serving()
        for row in rows:
            try:
                if row == "latency":
                    for point in server_rows.latency(rig, rates):
                        parts.setdefault("server latency", []).append(point)
                        print(point, flush=True)
                    continue
                for figure in server_rows.FIGURES[row](rig, own.get(row, 0)):
                    label = f"{model}, {figure.label}"
                    parts.setdefault("serving figures", []).append(figure._replace(label=label)._asdict())
                    print(f"{label}: {figure.value:,.2f} {figure.unit}", flush=True)
            except Exception:
                traceback.print_exc()
                failed.append(f"{model}, {row}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./build.sh bench-http", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=ROWS, help="the rows, for each model (default: its usual ones)")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="the shapes (default: all)")
    add("--rates", nargs="+", type=float, default=[4, 12, 20, 28, 36], help="latency's requests a second")
    arguments, failed = runs.begin(parser), list[str]()
    parts: dict[str, list[Any]] = {}
    for model in arguments.models:
        try:
            measure(
                model,
                [row for row in ROWS if row in (arguments.only or USUAL_ROWS[model])],
                arguments.rates,
                parts,
                failed,
            )
        except Exception:
            traceback.print_exc()
            failed.append(model)
        timing.free_memory()
    runs.end("server", {"limits": timing.hardware_limits(), "parts": parts}, arguments, "transformers", "uvicorn")
    if failed:
        raise SystemExit(f"these rows failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
