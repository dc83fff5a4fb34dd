"""Injects a small model, and compares it with the untouched one."""

import copy
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import deepspeed
import torch
from torch import Tensor

import ds_ops
from ds_ops import ops
from ds_ops.models.compat import CACHE_NAMES
from scripts.small_models import VOCABULARY, small_model

# Of the largest value: two float32 runs differ only in the order of their sums.
TOLERANCE = 1e-4


class Outcome(NamedTuple):
    kind: str  # "fused", "attention", "refused", "untested" or "wrong"
    note: str = ""
    unchecked: tuple[str, ...] = ()  # the calls that fail on the untouched model


def _ids(model: Any) -> Tensor:
    rows = 2 * getattr(model.config, "num_codebooks", 1) if "musicgen" in model.config.model_type else 2
    return torch.randint(3, VOCABULARY - 8, (rows, 12), generator=torch.Generator().manual_seed(0)).to(model.device)


def _padded(model: Any) -> dict[str, Tensor]:
    ids = _ids(model)
    mask = torch.ones_like(ids)
    mask[1, :5] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def _prompt(model: Any) -> Tensor:
    return model(input_ids=_ids(model), use_cache=False).logits


def _padding(model: Any) -> Tensor:
    inputs = _padded(model)
    return model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()]


def _steps(model: Any) -> Tensor:
    logits, cache = [], {}
    for ids in _ids(model).split([7, 1, 3, 1], dim=1):
        output = model(input_ids=ids, use_cache=True, **cache)
        [name] = {*CACHE_NAMES, "cache_params"} & output.keys()
        cache = {name: output[name]}
        logits.append(output.logits)
    return torch.cat(logits, 1)


def _generate(model: Any, **options: Any) -> Tensor:
    returned = {"output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**_padded(model), max_new_tokens=4, do_sample=False, **returned, **options)
    return torch.stack(output.logits)


def _draft(model: Any) -> Tensor:
    """Gemma 4's assistants take no tokens: they read another model's states, keys and values."""
    mask, shared = _padded(model)["attention_mask"], {}
    for layer in model.model.layers:
        heads = layer.self_attn.q_proj.out_features // layer.self_attn.head_dim // layer.self_attn.num_key_value_groups
        shared[layer.self_attn.layer_type] = tuple(
            torch.randn(2, 2, heads, 12, layer.self_attn.head_dim).to(mask.device)
        )
    states = torch.randn(2, 1, model.pre_projection.in_features).to(mask.device)
    return model(inputs_embeds=states, attention_mask=mask, shared_kv_states=shared).logits


def _weights(model: Any) -> Tensor:
    return torch.cat([layer.flatten() for layer in model(input_ids=_ids(model), output_attentions=True).attentions])


_CALLS: dict[str, Callable[[Any], Tensor]] = {
    "prompt": _prompt,
    "padding": _padding,
    "steps": _steps,
    "generate": _generate,
}
# The fused decoder leaves the first to the original forward, and both tiers leave the second to eager attention.
_LATER_CALLS: dict[str, Callable[[Any], Tensor]] = {
    "static cache": lambda model: _generate(model, cache_implementation="static", disable_compile=True),
    "weights": _weights,
}


@torch.no_grad()
def compare(model_type: str, device: torch.device, attn_implementation: str | None = None, **options: Any) -> Outcome:
    """How a causal LM fares under injection, in float32."""
    try:
        model = small_model(model_type, attn_implementation, **options).to(device)
    except Exception as error:
        return Outcome("untested", f"transformers does not build it: {summary(error)}")
    calls = _CALLS | _LATER_CALLS
    if model.config._attn_implementation != "eager":
        del calls["weights"]
    if model_type.endswith("_assistant"):
        calls = {"prompt": _draft}
    has_softcap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return compare_calls(model, calls, "eager" if has_softcap else None)  # sdpa drops the softcap


def compare_calls(model: Any, calls: dict[str, Callable[[Any], Tensor]], reference: str | None) -> Outcome:
    """Injects `model`, and makes each call on it and on an untouched copy, under the attention `reference` if given."""
    untouched = copy.deepcopy(model)
    ds_ops.install()
    try:
        engine = deepspeed.init_inference(
            model, dtype=torch.float32, replace_with_kernel_inject=True, keep_module_on_host=True
        )
    except ValueError as error:
        if not str(error).startswith(f"ds_ops cannot inject this {type(model).__name__}"):
            raise
        return Outcome("refused", str(error).partition("Attention tier: ")[2].partition(". To run")[0])
    finally:
        ds_ops.uninstall()

    if reference not in (None, untouched.config._attn_implementation):
        untouched.set_attn_implementation(reference)
    failures, report = {}, None
    with mock.patch.object(ops, "attend", wraps=ops.attend) as attend:
        # The fused decoder calls no module.
        bypassing = _watch_attention_modules(model, attend) if ds_ops.report(engine).tier == "attention" else set()
        for name, call in calls.items():
            try:
                expected = _run(call, untouched)
            except Exception as error:
                failures[name] = summary(error)
                continue
            if fault := _fault(call, engine, expected):
                return Outcome("wrong", f"{name}: {fault}")
            if name not in _LATER_CALLS:
                report, bypassed = ds_ops.report(engine), sorted(bypassing)
    if report is None:
        return Outcome("untested", f"transformers does not run it: {next(iter(failures.values()))}")
    notes = [f"some calls run the original, because {reason}" for reason in report.unserved]
    if report.tier == "attention" and not attend.called:
        notes.append("no layer that ran calls the interface")
    elif bypassed and not notes:
        notes.append(f"these do not call the interface: {', '.join(bypassed)}")
    return Outcome(report.tier, "; ".join(notes), tuple(failures))


def _watch_attention_modules(model: Any, attend: mock.Mock) -> set[str]:
    """A set that gathers the classes of softmax attention, going by their names, that run without calling the op."""
    bypassing, calls_before = set(), {}

    def after(module: Any, *_: Any) -> None:
        if attend.call_count == calls_before[module]:
            bypassing.add(type(module).__name__)

    for module in model.modules():
        if _is_attention(module) and not any(map(_is_attention, list(module.modules())[1:])):
            module.register_forward_pre_hook(lambda module, _: calls_before.update({module: attend.call_count}))
            module.register_forward_hook(after)
    return bypassing


def _is_attention(module: Any) -> bool:
    return bool(re.search(r"(?<!Linear)(?<!Delta)(?<!Lightning)Attention$", type(module).__name__))


def _run(call: Callable[[Any], Tensor], model: Any) -> Tensor:
    torch.manual_seed(0)
    result = call(model)
    if result.isnan().any():
        raise ArithmeticError("the result holds NaN")
    return result.nan_to_num(neginf=0)


def _fault(call: Callable[[Any], Tensor], engine: Any, expected: Tensor) -> str | None:
    try:
        difference = float((_run(call, engine) - expected).abs().max() / expected.abs().max())
    except Exception as error:
        return summary(error)
    return None if difference <= TOLERANCE else f"off by {difference:.1e} of the largest value"


def summary(error: Exception) -> str:
    first_sentence = " ".join(str(error).split()).partition(". ")[0]
    return f"{type(error).__name__}: {first_sentence[:200]}"
