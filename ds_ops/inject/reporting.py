"""What an engine runs on, and why."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ds_ops import jit, ops
from ds_ops.inject.attention import continuous_batching
from ds_ops.inject.attention.callers import callers, has_other_sinks, stated_head_size
from ds_ops.inject.attention.interface import is_switched, tower_layers
from ds_ops.inject.attention.layers import TALLY
from ds_ops.inject.fused.forward import FusedForward
from ds_ops.inject.fused.generate import last_call
from ds_ops.inject.tiers import fused_forward, transformers_models, why_no_fused_forward
from ds_ops.inject.whisper import steps as whisper_steps
from ds_ops.loading.cache_scales import cache_strategy
from ds_ops.loading.quantized.layers import quantized_experts, quantized_layers


@dataclass(frozen=True)
class Report:
    model: str  # the model's class
    tier: Literal["fused", "attention"]
    layers: int  # attention layers that run on ds_ops
    path: Literal["cuda", "fallback"]
    reason: str
    unserved: dict[str, int]  # by reason, the calls of the original forward, or on the attention tier of its attention
    loop: str | None = None  # which loop the last `generate` of a fused family ran, and why
    tokens_per_pass: float | None = None  # if it speculated: the mean gain of a sequence from a pass of the model
    weights: str | None = None  # the formats of the quantised layers, and how many have each
    cache: str | None = None  # "fp8" for an FP8 KV cache

    def __str__(self) -> str:
        lines = [
            f"ds_ops in {self.model}",
            f"  tier:   {self.tier}",
            f"  layers: {self.layers}",
            f"  path:   {self.path}",
            f"  reason: {self.reason}",
        ]
        if self.weights:
            lines.append(f"  weights: {self.weights}")
        if self.cache:
            lines.append(f"  cache:  {self.cache}")
        if self.loop:
            lines.append(f"  loop:   {self.loop}")
        if self.tokens_per_pass is not None:
            lines.append(f"  tokens: {self.tokens_per_pass:.2f} a pass")
        original = "forward" if self.tier == "fused" else "attention"
        for reason, calls in self.unserved.items():
            lines.append(f"  {calls} {'call' if calls == 1 else 'calls'} ran the original {original}, because {reason}")
        return "\n".join(lines)


def report(engine: Any) -> Report:
    """What was replaced in an engine (or its model), which path runs as the model is now, and why."""
    for model in transformers_models(engine):
        forward = fused_forward(model)
        not_fused = forward.obstacle() if forward else why_no_fused_forward(model) or "its fused forward was taken off"
        layers = [layer for layer in callers(model) if hasattr(layer, TALLY) or is_switched(layer)]
        if not_fused and layers:
            found = _attention_report(model, layers, not_fused)
        elif forward:
            found = _with_tower(_fused_report(model, forward, not_fused), model)
        else:
            continue
        cache = "fp8" if found.tier == "fused" and cache_strategy(model) else None
        return replace(found, **last_call(model)._asdict(), weights=_formats(model), cache=cache)
    raise ValueError(
        f"this {type(getattr(engine, 'module', engine)).__name__} does not run on ds_ops: call ds_ops.install(), "
        "then deepspeed.init_inference(model, replace_with_kernel_inject=True)"
    )


def _formats(model: Any) -> str | None:
    counts = Counter(str(layer.scheme) for layer in quantized_layers(model).values())
    said = [f"{name}, in {count} linear layer{'s' * (count > 1)}" for name, count in counts.most_common()]
    counts = Counter(name for each in quantized_experts(model).values() for name in set(map(str, each.schemes)))
    said += [f"{name}, in the experts of {count} layer{'s' * (count > 1)}" for name, count in sorted(counts.items())]
    return "; ".join(said) or None


def _fused_report(model: Any, forward: FusedForward, not_fused: str | None) -> Report:
    if not_fused:
        layers, path = 0, ops.Path("fallback", f"the model's original forward runs, because {not_fused}")
        reason = path.reason
    else:
        decoder = forward.runner().decoder
        sizes: set[int | None] = {layer.head_size for layer in decoder.keeps.layers}
        layers, path = _path(len(decoder.layers), decoder.device, sizes, decoder.keeps.scales is not None)
        reason = path.reason
        if path.name == "cuda" and (causes := {layer.mixer.graph_obstacle for layer in decoder.layers} - {None}):
            reason += "".join(f"; some mixers run in PyTorch, because {cause}" for cause in causes)
        if shard := decoder.shard:
            first = decoder.attentions[0]
            heads = f"{first.heads} of the {sum(shard.widths) // first.keeps.head_size} heads"
            reason += f"; rank {shard.rank} of {len(shard.widths)} has {heads}"
        if adapters := decoder.adapters:
            reason += f"; {len(adapters)} projections have an adapter"
            if path.name == "cuda" and (slow := sum(each.table is None for each in adapters)):
                reason += (
                    f", which in {slow} runs in PyTorch: its kernel needs half precision and multiples of 8 as widths"
                )
    if forward.tally.was_traced:
        reason += "; what torch.compile or another tracer made of the model holds its original forward"
    return Report(type(model).__name__, "fused", layers, path.name, reason, dict(forward.tally.unserved))


def _with_tower(fused: Report, model: Any) -> Report:
    if not (layers := tower_layers(model)):
        return fused
    if not any(map(is_switched, layers)):
        return replace(fused, reason=f"{fused.reason}; the vision tower keeps its original attention")
    tower = _attention_report(model, layers, "only the language model is fused")
    reason = f"{fused.reason}; {tower.layers} of the layers are the vision tower's, on the attention tier"
    if tower.path != fused.path:
        reason += f" and the {tower.path} path: {tower.reason}"
    unserved = {f"in the vision tower's attention, {why}": calls for why, calls in tower.unserved.items()}
    return replace(fused, layers=fused.layers + tower.layers, reason=reason, unserved=fused.unserved | unserved)


def _attention_report(model: Any, layers: list[Any], not_fused: str) -> Report:
    tallies = {getattr(layer, TALLY) for layer in layers if hasattr(layer, TALLY)}
    switched = [layer for layer in layers if is_switched(layer)]
    served = [layer for layer in switched if not has_other_sinks(layer)]
    if served:
        seen: set[int | None] = {size for tally in tallies for size in tally.head_sizes}
        count, path = _path(len(served), model.device, seen or set(map(stated_head_size, served)))
    else:
        count, path = 0, ops.Path("fallback", "the model's original attention runs")
    reasons = [path.reason]
    if any(tally.managers for tally in tallies):
        reasons.append(f"{continuous_batching.REASON}, until its manager stops")
    elif len(switched) < len(layers):
        reasons.append("attn_implementation was changed after injection: call init_inference again")
    if len(served) < len(switched):
        reasons.append(f"attention sinks keep {len(switched) - len(served)} of the layers on the original attention")
    if any(tally.was_traced for tally in tallies):
        reasons.append("what torch.compile or another tracer made of the model holds its original attention")
    reasons.append(f"the model keeps its own modules, because {not_fused}")
    reasons += whisper_steps.describe(model)
    unserved = sum((tally.unserved for tally in tallies), Counter[str]())
    return Report(type(model).__name__, "attention", count, path.name, "; ".join(reasons), dict(unserved))


def _path(
    layers: int, device: torch.device, head_sizes: set[int | None], fp8_cache: bool = False
) -> tuple[int, ops.Path]:
    """How many of the layers can run, and on which path: the fallback, if any of the head sizes needs it."""
    try:
        paths = (ops.path(device, size, fp8_cache=fp8_cache) for size in head_sizes)
        return layers, max(paths, key=lambda path: path.name == "fallback")
    except jit.Unavailable as error:
        return 0, ops.Path("fallback", f"calls raise, because {error}")
