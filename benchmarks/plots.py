"""Draws a run's grids: each contender's speed, as a share of the hardware's limit."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.workloads import GRIDS

COLOURS = dict(zip(CONTENDERS, ("#d1495b", "#c5ccd3", "#30638e", "#7aa6c2"), strict=True))
COLOURS |= {"transformers": "#c5ccd3", "transformers, compiled": "#30638e", "nano-vllm": "#30638e"}


def draw(results: dict[str, Any], folder: Path) -> None:
    for part, rows in results["parts"].items():
        if part in (*GRIDS, "generation", "serving") and any(row["contenders"] for row in rows):
            _grid(rows, f"{part} on {results['device']}: higher is faster").savefig(folder / f"{part}.png", dpi=100)
        elif part == "server latency":
            _latencies(rows, results["device"]).savefig(folder / "server-latency.png", dpi=100)


def _latencies(rows: list[dict[str, Any]], device: str) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    titles = {"first_ms": "time to the first token", "between_ms": "time between tokens"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for model, colour in zip(dict.fromkeys(row["label"] for row in rows), ("#d1495b", "#30638e"), strict=False):
            own = [row for row in rows if row["label"] == model]
            for place, (name, style) in enumerate((("median", "o-"), ("99th percentile", "o--"))):
                times = [row[key][place] for row in own]
                axes.plot([row["rate"] for row in own], times, style, color=colour, label=f"{model}, {name}")
        axes.set(xlabel="requests a second", ylabel="ms", ylim=(0, None))
        axes.set_title(title, loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.suptitle(f"the server on {device}: lower is faster", x=0.01, ha="left")
    return figure


def _grid(rows: list[dict[str, Any]], title: str) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    axes = figure.subplots()
    names = list(dict.fromkeys(name for row in rows for name in row["contenders"]))
    width = 0.8 / len(names)
    for place, name in enumerate(names):
        offset = (place - (len(names) - 1) / 2) * width
        shares = [_share(row, name) for row in rows]
        axes.bar([index + offset for index in range(len(rows))], shares, width, label=name, color=COLOURS[name])
    axes.set_xticks(range(len(rows)), [row["label"] for row in rows], rotation=35, ha="right", fontsize=9)
    rate = "matrix-product rate" if "gflop" in rows[0] else "read rate"
    axes.set_ylabel("share of the hardware's limit" if "output_tokens" in rows[0] else f"share of the {rate}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left")
    figure.legend(loc="outside upper right", ncols=len(names), frameon=False)
    return figure


def _share(row: dict[str, Any], name: str) -> float:
    times = row["contenders"]
    if "limit_ms" in row:
        return row["limit_ms"] / times[name]["ms"] if name in times else 0
    return row["share_of_limit"] * times[OURS]["us"] / times[name]["us"] if "us" in times[name] else 0
