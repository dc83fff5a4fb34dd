"""Times the ops of gated delta nets, latent attention and heads of 512 on a GPU, after checking each output.

Prints each row as it is measured, and writes the tables with the JSON to a folder. fla-core is the peer for delta nets
where it is installed, and takes a minute or two to compile and tune its kernels.
"""

import argparse
import importlib
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

from benchmarks import runs, tables, timing  # noqa: E402
from benchmarks.contenders import BYTES_IN_ROTATION, CONTENDERS, OURS, Problem  # noqa: E402
from benchmarks.workloads import Heads, Workload  # noqa: E402
from ds_ops import ops  # noqa: E402
from ds_ops.fallback import delta as delta_fallback  # noqa: E402
from ds_ops.fallback import latent as latent_fallback  # noqa: E402
from ds_ops.mixer_options import DeltaNet, DeltaRuns, DeltaShape, DeltaStates, Latent  # noqa: E402
from ds_ops.ops.kernels import load  # noqa: E402
from ds_ops.options import Norm, Operands, Options, Rotation  # noqa: E402

BATCH, TOKENS, PAGE_SIZE = 64, 4096, 16
DELTA_SHAPE = DeltaShape(key_heads=16, value_heads=32, key_size=128, value_size=128, taps=4)  # Qwen3.5-9B's
WIDE_HEADS = Heads("32/4/512", 32, 4, 512)  # of Gemma-4-31B's global layers
RANK, ROTARY_SIZE = 512, 64
LATENT_SIZES = {16: (128, 128), 20: (192, 256)}  # by heads, N and Dv: of DeepSeek-V2-Lite, and of GLM-4.7-Flash
TOLERANCE = 2e-2  # of the error's norm over the result's: these ops round to bfloat16 several times
FLA_RULE, FLA_WHOLE, KERNEL = "fla, the rule alone", "fla, the same work", "ds_ops, the decode kernel alone"

Call = Callable[[], object]


class Contender(NamedTuple):
    name: str  # of several with one name, the fastest counts
    prepare: Callable[[], Sequence[Call]]  # checks its result, and gives a call for each set of inputs


class Row(NamedTuple):
    label: str
    contenders: list[Contender]  # ours first
    bytes_moved: int = 0  # where the memory is the limit
    flops: float = 0  # where the matrix products are


def delta_row(batch: int, tokens: int, with_peers: bool) -> Row:
    """A step goes on from random states, and a prompt starts from zeros."""
    _, heads, key_size, value_size, taps = shape = DELTA_SHAPE
    norm = Norm(False, 1 + _random(value_size) / 8, None, 1e-6)
    # The decay is slow, or a wrong state would hardly show in the result.
    net = DeltaNet(shape, _random(shape.channels, taps) / 2, _random(heads), _random(heads) - 4, norm)
    lengths = torch.full((batch,), TOKENS, dtype=torch.int32, device="cuda") if tokens == 1 else 0
    width, state_bytes = shape.channels + heads * (value_size + 2), 4 * batch * heads * key_size * value_size
    inputs = [
        (
            _random(batch, tokens, width),
            _random(batch, heads, key_size, value_size).float() / 8,
            _random(batch, shape.channels, taps),
        )
        for _ in _sets(state_bytes + 2 * batch * tokens * width)
    ]
    channels = delta_fallback.head_channels(shape, net.filters.device)

    def bound(op: Callable[..., Tensor], projected: Tensor, matrices: Tensor, history: Tensor) -> Callable[[], Tensor]:
        states = DeltaStates(matrices.clone(), history[:, channels].contiguous())
        return partial(op, projected, net, states, DeltaRuns(lengths))

    expected = bound(delta_fallback.mix_delta, *inputs[0])()

    def ours() -> Sequence[Call]:
        calls = [bound(ops.mix_delta, *each) for each in inputs]
        _check(calls[0](), expected)
        return calls

    def fla_whole(v_first: bool) -> Sequence[Call]:
        layers = [_fla_layer()(net, *each, v_first) for each in inputs]
        _check(layers[0](), expected)
        return layers

    def fla_rule(v_first: bool) -> Sequence[Call]:
        layers = [_fla_layer()(net, *each, v_first) for each in inputs]
        calls = [partial(layer.apply_rule, *layer.convolve()) for layer in layers]
        _check(layers[0].normalize(calls[0]()), expected)
        return calls

    contenders = [Contender(OURS, ours)]
    if with_peers and _fla_layer():
        for v_first in (False, True) if tokens == 1 else (False,):  # a step's time depends on the state's layout
            contenders.append(Contender(FLA_RULE, partial(fla_rule, v_first)))
            contenders.append(Contender(FLA_WHOLE, partial(fla_whole, v_first)))
    if tokens == 1:
        return Row(f"a step, B={batch}", contenders, 2 * state_bytes)
    return Row(f"a prompt of {tokens:,}", contenders, state_bytes + inputs[0][0].nbytes + expected.nbytes)


def latent_row(heads: int, batch: int, is_paged: bool) -> Row:
    """Only the cache's bytes count, though the whole op also appends, and reads `up` to fold it in and out."""
    plain, value_size = LATENT_SIZES[heads]
    lengths = torch.full((batch,), TOKENS - 1, dtype=torch.int32, device="cuda")
    inv_freq = 10000.0 ** -(torch.arange(0, ROTARY_SIZE, 2, device="cuda") / ROTARY_SIZE)
    rotation = Rotation(inv_freq, interleaved=True, positions=lengths[:, None].long())
    blocks, slots = (batch * TOKENS // PAGE_SIZE, PAGE_SIZE) if is_paged else (batch, TOKENS)
    table = torch.randperm(blocks, device="cuda").int().view(batch, -1) if is_paged else None
    options = Options((plain + ROTARY_SIZE) ** -0.5, causal=True, block_table=table)
    cache_bytes = 2 * batch * TOKENS * (RANK + ROTARY_SIZE)

    def random_inputs() -> tuple[Operands, Latent]:
        q = _random(batch, 1, heads, plain + ROTARY_SIZE)
        caches = _random(blocks, 1, slots, RANK), _random(blocks, 1, slots, ROTARY_SIZE)
        new = _random(batch, 1, 1, RANK), _random(batch, 1, 1, ROTARY_SIZE)
        up = _random(heads, plain + value_size, RANK) * RANK**-0.5
        return Operands(q, *caches, *new, lengths), Latent(Norm(False, 1 + _random(RANK) / 8, None, 1e-6), up)

    inputs = [random_inputs() for _ in _sets(cache_bytes)]

    def whole() -> Sequence[Call]:
        operands, latent = inputs[0]
        exact = Operands._make(x.float() if x is not None and x.is_floating_point() else x for x in operands)
        expected = latent_fallback.attend_latents(exact, latent._replace(up=latent.up.float()), rotation, options)
        calls = [partial(ops.attend_latent, *each, rotation, options) for each in inputs]
        _check(calls[0](), expected)
        return calls

    def kernel() -> Sequence[Call]:
        """The launch of ds_ops/ops/latent.py, whose result `whole` has checked."""
        folded = _random(batch, 1, heads, RANK) * (plain / RANK) ** 0.5
        decode = load("decode", folded.device, folded.dtype, RANK, 1, paged=is_paged, latent=True)
        mixed, scratch = torch.empty_like(folded), folded.new_empty(decode.scratch_bytes, dtype=torch.uint8)
        calls = [partial(decode.binding.attend_latents, mixed, folded, x, options, scratch, None) for x, _ in inputs]
        calls[0]()
        return calls

    label = f"{heads} heads, {batch} x {TOKENS:,}{', paged' * is_paged}"
    return Row(label, [Contender(OURS, whole), Contender(KERNEL, kernel)], cache_bytes)


def wide_row(workload: Workload, with_peers: bool) -> Row:
    problem = Problem(workload)

    def ours() -> Sequence[Call]:
        _check_error(problem.error(OURS))
        return [partial(CONTENDERS[OURS], problem, each) for each in problem.inputs]

    def sdpa() -> Sequence[Call]:
        """K and V are repeated beforehand: torch has no fused kernel for groups of heads that are this wide."""
        calls, group = [], workload.heads.queries // workload.heads.kv
        for q, k, v, *_ in problem.inputs:
            k, v = (x.repeat_interleave(group, 2).transpose(1, 2) for x in (k, v))
            attend = torch.nn.functional.scaled_dot_product_attention
            calls.append(partial(attend, q.transpose(1, 2), k, v, is_causal=True))
        _check(calls[0]().transpose(1, 2), CONTENDERS[OURS](problem, problem.inputs[0]))
        return calls

    if workload.new_tokens:
        return Row(f"decode, {workload.label}", [Contender(OURS, ours)], workload.kv_bytes)
    peers = [Contender("torch's sdpa", sdpa)] if with_peers else []
    return Row(f"prefill, {workload.label}", [Contender(OURS, ours), *peers], flops=workload.flops)


def rows_of(part: str, with_peers: bool) -> list[Callable[[], Row]]:
    if part == "delta":
        return [partial(delta_row, *shape, with_peers) for shape in ((1, 1), (BATCH, 1), (1, TOKENS))]
    if part == "latent":
        shapes = [(heads, batch) for batch in (BATCH, 1) for heads in LATENT_SIZES]
        return [partial(latent_row, *shape, is_paged) for shape in shapes for is_paged in (False, True)]
    workloads = Workload(WIDE_HEADS, BATCH, TOKENS, new_tokens=1), Workload(WIDE_HEADS, 1, TOKENS)
    return [partial(wide_row, workload, with_peers) for workload in workloads]


def time_row(row: Row, limits: dict[str, float], failures: runs.Failures) -> dict[str, Any]:
    """A contender that fails is left out."""
    graphs, calls = {}, {}  # a graph does not keep the tensors of its calls alive
    for number, (name, prepare) in enumerate(row.contenders):
        with failures.noting(f"{row.label}, {name}"):
            calls[str(number)] = prepare()
            graphs[str(number)] = timing.capture(calls[str(number)])
    times: dict[str, float] = {}
    for key, total in timing.median_microseconds({key: graph.replay for key, graph in graphs.items()}).items():
        name = row.contenders[int(key)].name
        times[name] = min(total / len(calls[key]), times.get(name, total))
    limit = row.flops / limits["matmul_tflop_per_s"] if row.flops else row.bytes_moved / limits["read_tb_per_s"]
    work = {"gflop": row.flops / 1e9} if row.flops else {"mb": row.bytes_moved / 1e6}
    return {"label": row.label, **work, "limit_us": limit / 1e6, "us": times}


@torch.no_grad()
def measure(parts: Iterable[str], with_peers: bool, failures: runs.Failures) -> dict[str, Any]:
    torch.manual_seed(0)
    limits = timing.hardware_limits()
    measured: dict[str, list[dict[str, Any]]] = {}
    for part in parts:
        for number, make_row in enumerate(rows_of(part, with_peers), 1):
            with failures.noting(f"{part}, row {number}"):
                row = time_row(make_row(), limits, failures)
                measured.setdefault(part, []).append(row)
                cells = "; ".join(f"{name}: {cell}" for name, cell in tables.mixer_cells(row).items())
                print(f"{part}, {row['label']}: {cells}", flush=True)
    return {"limits": limits, "parts": measured}


@cache
def _fla_layer() -> Any:
    try:
        return importlib.import_module("benchmarks.delta_peer").FlaLayer
    except ImportError as error:
        print(f"fla is left out ({error}): pip install fla-core", file=sys.stderr)
        return None


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def _sets(bytes_read: int) -> range:
    """Enough sets of inputs that none is left in L2 when its turn comes again."""
    return range(max(-(-BYTES_IN_ROTATION // bytes_read), 4))


def _check(result: Tensor, expected: Tensor) -> None:
    _check_error(((result.float() - expected).norm() / expected.float().norm()).item())


def _check_error(error: float) -> None:
    if not error < TOLERANCE:
        raise RuntimeError(f"the result is wrong: its error is {error:.3g}, and may be {TOLERANCE}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./build.sh bench-mixers", description=__doc__)
    parts = ["latent", "wide", "delta"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts, in order (default: all)")
    parser.add_argument("--no-peers", action="store_true", help="time ds_ops alone, which is much quicker")
    arguments, failures = runs.begin(parser), runs.Failures()
    results = measure(arguments.only, not arguments.no_peers, failures)
    runs.end("mixers", results, arguments, *(["fla-core", "triton"] if "fla" in sys.modules else []))
    failures.exit_if_any()


if __name__ == "__main__":
    main()
