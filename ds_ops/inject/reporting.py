"""What an engine runs on, and why."""

from dataclasses import dataclass
from typing import Any, Literal

from ds_ops import jit, ops
from ds_ops.inject.forward import FusedForward


@dataclass(frozen=True)
class Report:
    model: str  # the model's class
    tier: Literal["fused", "attention"]
    layers: int  # attention layers that run on ds_ops
    path: Literal["cuda", "fallback"]
    reason: str
    unserved: dict[str, int]  # how many calls ran the model's original forward, by reason

    def __str__(self) -> str:
        lines = [
            f"ds_ops in {self.model}",
            f"  tier:   {self.tier}",
            f"  layers: {self.layers}",
            f"  path:   {self.path}",
            f"  reason: {self.reason}",
        ]
        for reason, calls in self.unserved.items():
            lines.append(f"  {calls} {'call' if calls == 1 else 'calls'} ran the original forward, because {reason}")
        return "\n".join(lines)


def report(engine: Any) -> Report:
    """What was replaced in an engine (or its model), which path runs as the model is now, and why."""
    model = getattr(engine, "module", engine)
    forward = getattr(getattr(model, "base_model", None), "forward", None)
    if not isinstance(forward, FusedForward):
        raise ValueError(
            f"this {type(model).__name__} does not run on ds_ops: call ds_ops.install(), "
            "then deepspeed.init_inference(model, replace_with_kernel_inject=True)"
        )
    decoder = forward.decoder()
    if isinstance(decoder, str):
        layers, path = 0, ops.Path("fallback", f"the model's original forward runs, because {decoder}")
    else:
        try:
            layers, path = len(decoder.layers), ops.path(decoder.device, decoder.layers[0].head_size)
        except jit.Unavailable as error:
            layers, path = 0, ops.Path("fallback", f"calls raise, because {error}")
    reason = path.reason
    if forward.was_traced:
        reason += "; what torch.compile or another tracer made of the model holds its original forward"
    return Report(type(model).__name__, "fused", layers, path.name, reason, dict(forward.unserved))
