"""Times a decode step of DeepSpeed's own inference layers, on ds_ops and on DeepSpeed's extension.

The layers have Llama 7B's shape and random weights, and run eagerly, so the host's time counts. Both contenders run in
this process and take turns. Their outputs are checked against the layers' definition, computed in float32.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.ops.op_builder import InferenceBuilder
from deepspeed.ops.transformer.inference import DeepSpeedInferenceConfig, DeepSpeedTransformerInference
from deepspeed.ops.transformer.inference.ds_attention import DeepSpeedSelfAttention
from deepspeed.utils.types import ActivationFuncType, NormType
from torch import Tensor
from torch.nn import functional as F

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that it also runs as a plain script

import ds_ops  # noqa: E402
from benchmarks import runs, timing  # noqa: E402

OURS, STOCK = "ds_ops", "DeepSpeed's extension"
LAYERS, WIDTH, INNER, HEADS = 32, 4096, 11008, 32
DEVICE, DTYPE, EPSILON = "cuda", torch.float16, 1e-5
PROMPT, STEPS, ROUNDS = 512, 32, 5
MAX_ERROR = 0.02  # relative; float16 gives about a tenth of it


class Weights(NamedTuple):
    """One layer's. A matrix is [inputs, outputs], and may be the `t()` of the tensor that the layer holds."""

    qkv: Tensor
    attention_out: Tensor
    up_and_gate: Tensor
    down: Tensor
    norm: Tensor


def random_weights(transposed: bool) -> Weights:
    def matrix(inputs: int, outputs: int) -> Tensor:
        shape = (outputs, inputs) if transposed else (inputs, outputs)
        held = torch.randn(shape, device=DEVICE, dtype=DTYPE) * inputs**-0.5
        return held.t() if transposed else held

    shapes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 2 * INNER), (INNER, WIDTH)
    return Weights(*(matrix(*shape) for shape in shapes), torch.ones(WIDTH, device=DEVICE, dtype=DTYPE))


def as_contender(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
    if name == OURS:
        ds_ops.install(ops=True)
    try:
        return work(*arguments)
    finally:
        ds_ops.uninstall()


def make_layers(weights: list[Weights], transposed: bool, batch: int) -> list[torch.nn.Module]:
    """A stack whose workspace is allocated. It keeps its ops, whatever is installed later."""
    DeepSpeedTransformerInference.layer_id = DeepSpeedSelfAttention.num_layers = 0
    layers = [make_layer(each, transposed) for each in weights]
    layers[0].allocate_workspace((batch, PROMPT))
    return layers


def make_layer(weights: Weights, transposed: bool) -> torch.nn.Module:
    config = DeepSpeedInferenceConfig(
        WIDTH,
        INNER,
        HEADS,
        LAYERS,
        layer_norm_eps=EPSILON,
        dtype=DTYPE,
        norm_type=NormType.RMSNorm,
        mlp_act_func_type=ActivationFuncType.GATED_SILU,
        rotary_dim=WIDTH // HEADS,
        rotate_half=True,
        rotate_every_two=False,
        return_tuple=False,
        max_out_tokens=2 * PROMPT,
        transposed_mode=transposed,
    )
    layer = DeepSpeedTransformerInference(config)
    attention, mlp = layer.attention, layer.mlp
    held = [torch.nn.Parameter(tensor.t() if transposed else tensor, requires_grad=False) for tensor in weights]
    attention.attn_qkvw, attention.attn_ow, mlp.inter_w, mlp.output_w, layer.norm_w = held
    mlp.attn_nw = layer.norm_w
    attention.attn_qkvb = attention.attn_ob = mlp.inter_b = mlp.output_b = mlp.attn_nb = layer.norm_b = None
    return layer


def defined(x: Tensor, weights: list[Weights], attention_count: int) -> Tensor:
    """The layers' output for whole sequences, with attention's output added to the residual that many times."""
    size = WIDTH // HEADS
    frequencies = 10000.0 ** -(torch.arange(0, size, 2, device=DEVICE) / size)
    angles = (torch.arange(x.shape[1], device=DEVICE)[:, None] * frequencies).repeat(1, 2)
    x = x.float()
    for layer in weights:
        qkv, attention_out, up_and_gate, down, norm = (tensor.float() for tensor in layer)
        q, k, v = (F.rms_norm(x, (WIDTH,), norm, EPSILON) @ qkv).unflatten(2, (3, HEADS, size)).permute(2, 0, 3, 1, 4)
        q, k = (
            t * angles.cos() + torch.cat((-t[..., size // 2 :], t[..., : size // 2]), 3) * angles.sin() for t in (q, k)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2) @ attention_out
        up, gate = (F.rms_norm(x + attended, (WIDTH,), norm, EPSILON) @ up_and_gate).chunk(2, 2)
        x = x + attention_count * attended + (up * F.silu(gate)) @ down
    return x


def generate(layers: list[torch.nn.Module], x: Tensor) -> tuple[Tensor, float, float]:
    """The steps' outputs, the milliseconds of a step, and those after which the host had queued it."""

    def forward(tokens: Tensor) -> Tensor:
        for layer in layers:
            tokens = layer(tokens)
        return tokens

    # Copies, because the extension overwrites its input.
    prompt, *steps = (
        piece.clone(memory_format=torch.contiguous_format) for piece in x.split([PROMPT, *[1] * STEPS], 1)
    )
    forward(prompt)
    outputs, whole, queued = [], [], []
    for tokens in steps:
        torch.cuda.synchronize()
        start = time.perf_counter()
        outputs.append(forward(tokens))
        queued.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        whole.append(time.perf_counter() - start)
    return torch.cat(outputs, 1), 1e3 * statistics.median(whole), 1e3 * statistics.median(queued)


def row(transposed: bool, batch: int) -> dict[str, Any]:
    torch.manual_seed(0)
    weights = [random_weights(transposed) for _ in range(LAYERS)]
    stacks = {name: as_contender(name, make_layers, weights, transposed, batch) for name in (OURS, STOCK)}
    x = torch.randn(batch, PROMPT + STEPS, WIDTH, device=DEVICE, dtype=DTYPE)
    rounds = [{name: as_contender(name, generate, stacks[name], x) for name in stacks} for _ in range(1 + ROUNDS)][1:]

    # The extension adds attention's output to the residual in its RMS norm, and ResidualAddOp then adds it again.
    exact = {count: defined(x[-1:], weights, count)[:, PROMPT:] for count in (1, 2)}

    def error(name: str, count: int) -> float:
        return ((rounds[-1][name][0][-1:] - exact[count]).norm() / exact[count].norm()).item()

    errors = {OURS: error(OURS, 1), STOCK: error(STOCK, 1), f"{STOCK}, with attention added twice": error(STOCK, 2)}
    ms, host_ms = ({name: statistics.median(each[name][at] for each in rounds) for name in stacks} for at in (1, 2))
    label = f"B = {batch}, weights {'[outputs, inputs]' if transposed else '[inputs, outputs]'}"
    measured = {"label": label, "ms": ms, "host_ms": host_ms, "errors": errors}
    print(measured, flush=True)
    return measured


def is_right(measured: dict[str, Any]) -> bool:
    ours, *stock = measured["errors"].values()
    return ours <= MAX_ERROR and any(error <= MAX_ERROR for error in stock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-only", action="store_true", help="only build DeepSpeed's extension, for a later run")
    arguments = runs.begin(parser)
    InferenceBuilder().load(verbose=False)
    if arguments.build_only:
        return
    with torch.no_grad():
        rows = [row(transposed, batch) for transposed in (False, True) for batch in (1, 8)]
    results = {"limits": timing.hardware_limits(), "parts": {"DeepSpeed's layers": rows}}
    runs.end("deepspeed-layers", results, arguments, "deepspeed")
    if wrong := [measured["label"] for measured in rows if not is_right(measured)]:
        raise SystemExit(f"an output is over {MAX_ERROR:.0%} from the layers' definition, in: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
