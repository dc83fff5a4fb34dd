"""A run's results as Markdown."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]


def render(results: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    limits = results["limits"]
    sections = [
        f"{results['device']}; {versions}; commit {results['commit']}.\n"
        f"Limits: reads {limits['read_tb_per_s']:.2f} TB/s, matrix products {limits['matmul_tflop_per_s']:.0f} TFLOP/s."
    ]
    for part, rows in results["parts"].items():
        table = _TABLES.get(part, _grid)
        sections.append(f"### {part}\n{table(rows)}")
    return "\n\n".join(sections) + "\n"


def _grid(rows: list[Row]) -> str:
    names = list(rows[0]["contenders"])
    is_decode = "mb" in rows[0]

    def figure(row: Row, name: str) -> str:
        microseconds = row["contenders"][name].get("us")
        if microseconds is None:
            return "skipped"
        return f"{microseconds:.1f}" if is_decode else f"{1e3 * row['gflop'] / microseconds:.0f}"

    table = _table(
        [f"heads, {'B x T (µs)' if is_decode else 'B x S (TFLOP/s)'}", *names, "ratio", "of the limit"],
        (
            [
                row["label"],
                *(figure(row, name) for name in names),
                f"{row['ratio']:.2f}" if row["ratio"] else "",
                f"{row['share_of_limit']:.0%}",
            ]
            for row in rows
        ),
    )
    ratios = [row["ratio"] for row in rows if row["ratio"]]
    if not ratios:
        return table
    summary = f"Geometric mean {statistics.geometric_mean(ratios):.2f}"
    if causal := [row["ratio"] for row in rows if row["ratio"] and row["label"].endswith(", causal")]:
        summary += f" (causal rows {statistics.geometric_mean(causal):.2f})"
    return f"{table}\n\n{summary}, worst row {min(ratios):.2f}."


def _features(rows: list[Row]) -> str:
    return _table(
        ["call", "µs", "the other call, µs", "ratio"],
        (
            [row["label"], f"{row['workload']['us']:.1f}", f"{row['baseline']['us']:.1f}", f"{row['ratio']:.2f}"]
            for row in rows
        ),
    )


def _paged(rows: list[Row]) -> str:
    ratios = [row["ratio"] for row in rows]
    return f"{_features(rows)}\n\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst row {min(ratios):.2f}."


def _pairs(rows: list[Row]) -> str:
    """Each row has times by name, ours first."""
    lines = []
    for row in rows:
        (_, ours), *peers = row["ms"].items()
        lines += [[row["label"], f"{ours:.2f}", name, f"{ms:.2f}", f"{ms / ours:.2f}"] for name, ms in peers]
    return _table(["workload", "ms", "against", "ms", "ratio"], lines)


def _overheads(rows: list[Row]) -> str:
    return _table(["cost", "measured"], ([row["label"], f"{row['value']:.1f} {row['unit']}"] for row in rows))


def mixer_cells(row: Row) -> dict[str, str]:
    """Each contender's time, with its share of the limit. A peer's has how many times as fast ds_ops is."""
    cells, ours = {}, row["us"].get("ds_ops")
    for name, microseconds in row["us"].items():
        notes = [f"{1e3 * row['gflop'] / microseconds:.0f} TFLOP/s"] if "gflop" in row else []
        notes.append(f"{row['limit_us'] / microseconds:.0%}")
        if ours and not name.startswith("ds_ops"):
            notes.append(f"{microseconds / ours:.2f}x")
        cells[name] = f"{microseconds:,.1f} µs ({', '.join(notes)})"
    return cells


def _mixers(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["us"]))
    lines = ([row["label"], *(mixer_cells(row).get(name, "") for name in names)] for row in rows)
    return _table(["time (share of the limit, ds_ops against it)", *names], lines)


def _steps(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["contenders"]))

    def cells(row: Row) -> list[str]:
        times = {name: result["ms"] for name, result in row["contenders"].items()}
        figures = (
            f"{times[name]:.3f} ({row['limit_ms'] / times[name]:.0%})" if name in times else "" for name in names
        )
        return [row["label"], f"{row['limit_ms']:.3f}", *figures]

    return _table(["ms a step (share of the limit)", "memory limit", *names], map(cells, rows))


def _projections(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        (_, ours), *peers = ((name, result["us"]) for name, result in row["contenders"].items())
        against = ", ".join(f"{name} {microseconds:,.0f}" for name, microseconds in peers)
        ratio = f"{min(microseconds for _, microseconds in peers) / ours:.2f}" if peers else ""
        lines.append([row["label"], f"{ours:,.0f}", f"{row['share_of_limit']:.0%}", against, ratio])
    return _table(["weights, tokens", "µs", "of the read rate", "against, µs", "ratio"], lines)


def _costs(rows: list[Row]) -> str:
    names = list(rows[-1]["contenders"])
    figures = (
        [f"{row['contenders'][name]:.2f}" if name in row["contenders"] else "" for name in names] for row in rows
    )
    return _table(["cost", *names], ([row["label"], *cells] for row, cells in zip(rows, figures, strict=True)))


def _rounds(rows: list[Row]) -> str:
    lines = (
        [row["label"], f"{row['ms']:.2f}", f"{row['step_ms']:.2f}", f"{row['ms'] / row['step_ms']:.2f}"] for row in rows
    )
    return _table(["round", "ms", "a plain step, ms", "in plain steps"], lines)


def _gains(rows: list[Row]) -> str:
    lines = (
        [row["label"], f"{row['tokens_per_pass']:.2f}", f"{row['tokens_per_s']:,.0f}", f"{row['ratio']:.2f}"]
        for row in rows
    )
    return _table(["generation", "tokens a pass", "tokens a second", "against plain"], lines)


def _races(rows: list[Row]) -> str:
    """A row for each contender, with ours first."""
    lines = []
    for row in rows:
        ours = row["contenders"].get("ds_ops")
        for name, timed in row["contenders"].items():
            rate, share = 1e3 * row["output_tokens"] / timed["ms"], row["limit_ms"] / timed["ms"]
            ratio = f"{timed['ms'] / ours['ms']:.2f}" if ours and timed is not ours else ""
            lines.append([row["label"], name, f"{rate:,.0f}", f"{share:.0%}", ratio])
    table = _table(["workload", "engine", "output tokens a second", "of the limit", "ds_ops against it"], lines)
    skipped = {f"{name} was skipped, because {why}.": None for row in rows for name, why in row["skipped"].items()}
    return "\n\n".join([table, *skipped])


def _figures(rows: list[Row]) -> str:
    lines = ([row["label"], f"{row['value']:,.2f} {row['unit']}", row["target"]] for row in rows)
    return _table(["figure", "measured", "target"], lines)


def _latencies(rows: list[Row]) -> str:
    times = [
        f"{time}, {which}" for time in ("first token", "between tokens") for which in ("median", "99th percentile")
    ]
    lines = (
        [row["label"], f"{row['rate']:g}", *(f"{ms:,.1f}" for ms in row["first_ms"] + row["between_ms"])]
        for row in rows
    )
    return _table(["ms", "requests a second", *times], lines)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


_TABLES = {
    "features": _features,
    "paged-decode": _paged,
    "paged-prefill": _paged,
    "fp8-cache": _features,
    "ragged": _features,
    "towers": _pairs,
    "DeepSpeed's layers": _pairs,
    "overheads": _overheads,
    "projections": _projections,
    "delta": _mixers,
    "latent": _mixers,
    "wide": _mixers,
    "steps": _steps,
    "figures": _figures,
    "generation": _steps,
    "generation costs": _costs,
    "speculation rounds": _rounds,
    "speculation losses": _figures,
    "speculation gains": _gains,
    "serving": _races,
    "serving figures": _figures,
    "server latency": _latencies,
}
