"""A config's `quantization_config`: read in five formats, and written as compressed-tensors or MXFP4 has it."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ds_ops.loading.quantized import stored
from ds_ops.loading.quantized.scheme import Scheme
from ds_ops.loading.quantized.stored_experts import MXFP4
from ds_ops.options import WeightFormat

_LINEAR = "Linear"
_FORMATS: dict[tuple[Any, Any], WeightFormat] = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}
_COMPRESSIONS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision", "dense")
_FP8_CACHE = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
_ORDERED = ("group", "dynamic", True)  # the values of actorder that come with a weight_g_idx
_BESIDE_MXFP4 = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
_REQUIRED: Any = object()


class Description(NamedTuple):
    layout: stored.Layout
    scheme_of: Callable[[Sequence[str]], Scheme | None]  # by a layer's names. None if it is not to be quantised
    has_cache_scales: bool = False


def stated(config: Any) -> dict[str, Any] | None:
    """The `quantization_config` of a model's config, which transformers may have made an object."""
    found: Any = getattr(config, "quantization_config", None)
    found = found or getattr(getattr(config, "text_config", None), "quantization_config", None)
    return (found.to_dict() if hasattr(found, "to_dict") else found) or None


def method_of(settings: Any) -> Any:
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    return method.lower() if isinstance(method, str) else None


def read_description(settings: Any) -> Description:
    """Raises, naming the field, for what ds_ops does not compute."""
    fields = _Fields(settings, "quantization_config")
    return METHODS[fields.choice("quant_method", tuple(METHODS))](fields)


def write_description(schemes: dict[str, Scheme | None], cache_strategy: str | None) -> dict[str, Any]:
    """Of a model whose linear layers have these schemes, by name."""
    layers: dict[Scheme | None, list[str]] = {}
    for name, scheme in schemes.items():
        layers.setdefault(scheme, []).append(name)
    cache = cache_strategy and _FP8_CACHE | {"strategy": cache_strategy}
    if MXFP4 in layers:
        plain = {"quant_method": "mxfp4", "modules_to_not_convert": _BESIDE_MXFP4.copy()}
        return plain | ({"kv_cache_scheme": cache} if cache else {})
    by_use = sorted(filter(None, layers), key=lambda scheme: -len(layers[scheme]))
    # A name goes before a class, so the commonest scheme need not list its layers.
    groups = [_write_group(scheme, layers[scheme] if index else [_LINEAR]) for index, scheme in enumerate(by_use)]
    formats = {group["format"] for group in groups} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": layers.get(None, []) if groups else [],
        "kv_cache_scheme": cache,
    }


class _Fields:
    """One JSON object of the description. A field that is null counts as left out."""

    def __init__(self, values: Any, path: str) -> None:
        if not isinstance(values, dict):
            raise ValueError(f"{path} is {values!r}, and no JSON object: correct config.json")
        self.values, self._path = {name: value for name, value in values.items() if value is not None}, path

    def part(self, name: str) -> "_Fields":
        return _Fields(self.values.get(name, {}), f"{self._path}.{name}")

    def choice(self, name: str, known: tuple[Any, ...], default: Any = _REQUIRED) -> Any:
        value = self.values.get(name, default)
        if (value := value.lower() if isinstance(value, str) else value) not in known:
            raise self.refusal(name, " or ".join(map(repr, known)))
        return value

    def size(self, name: str) -> int | None:
        """None for -1, which stands for all."""
        if not (_is_size(value := self.values.get(name)) or value == -1):
            raise self.refusal(name, "a whole number from 1, or -1")
        return None if value == -1 else value

    def block(self, name: str) -> tuple[int, int]:
        value: Any = self.values.get(name)
        if not (isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_size, value))):
            raise self.refusal(name, "two whole numbers from 1")
        return value[0], value[1]

    def patterns(self, name: str) -> list[str]:
        value = self.values.get(name, [])
        if not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
            raise self.refusal(name, "a list of names")
        for pattern in value:
            try:
                re.compile(pattern[3:] if pattern.startswith("re:") else "")
            except re.error as error:
                raise ValueError(f"{self._path}.{name} has {pattern!r} ({error}): correct config.json") from None
        return value

    def refusal(self, name: str, known: str) -> ValueError:
        found = f"is {self.values[name]!r}" if name in self.values else "is missing"
        return ValueError(
            f"{self._path}.{name} {found}, and ds_ops reads only {known}: "
            "give a checkpoint with such a scheme, or the plain one, which ds_ops can round"
        )


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 1


# These three have one scheme. Writers match their lists of ignored layers each by rules of their own, so the tensors
# tell which layers have it.
def _read_fp8(fields: _Fields) -> Description:
    fields.choice("fmt", ("e4m3",), "e4m3")
    fields.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    rows, width = fields.block("weight_block_size") if "weight_block_size" in fields.values else (None, None)
    scheme = Scheme("fp8", rows, width, rounds_tokens=True)
    has_cache_scales = fields.choice("kv_cache_scheme", ("static", None), None) is not None
    return Description(stored.read_fp8, lambda _: scheme, has_cache_scales)


def _read_awq(fields: _Fields) -> Description:
    fields.choice("bits", (4,))
    fields.choice("zero_point", (True, False), True)  # either way they are stored
    for name in ("version", "format"):
        fields.choice(name, ("gemm",), "gemm")
    scheme = Scheme("int4", width=fields.size("group_size"))
    return Description(stored.read_awq, lambda _: scheme)


def _read_gptq(fields: _Fields) -> Description:
    bits = fields.choice("bits", (4, 8))
    is_symmetric = bool(fields.values.get("sym", True))
    if bits == 8 and not is_symmetric:
        raise fields.refusal("sym", "symmetric 8-bit weights")
    fields.choice("is_marlin_format", (False,), False)
    versions = {fields.choice(name, ("gptq", "gptq_v2"), "gptq") for name in ("checkpoint_format", "format")}
    has_order = fields.choice("desc_act", (True, False), False)
    scheme = Scheme(_FORMATS["int", bits], width=fields.size("group_size"), has_order=has_order)
    layout = partial(stored.read_gptq, is_v1="gptq_v2" not in versions, is_symmetric=is_symmetric)
    return Description(layout, lambda _: scheme)


def _read_compressed(fields: _Fields) -> Description:
    fields.choice("format", _COMPRESSIONS, "dense")
    fields.part("sparsity_config").choice("format", ("dense",), "dense")
    if fields.values.get("transform_config"):
        raise fields.refusal("transform_config", "weights without transforms")
    groups, ignored = fields.part("config_groups"), fields.patterns("ignore")
    schemes: dict[str, Scheme] = {}
    for group in map(groups.part, groups.values):
        if "weights" in group.values:  # else it only rounds activations
            schemes |= dict.fromkeys(group.patterns("targets"), _read_group(group))
    if schemes:
        fields.choice("quantization_status", ("compressed", "frozen"), "compressed")
    # As that package orders them: names, then patterns, then the class.
    targets = sorted(schemes, key=lambda target: (target == _LINEAR, target.startswith("re:"), target))

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        if any(_matches(pattern, names) for pattern in ignored):
            return None
        return next((schemes[target] for target in targets if _matches(target, names)), None)

    return Description(stored.read_compressed, scheme_of, _has_cache_scales(fields))


def _read_mxfp4(fields: _Fields) -> Description:
    """Only experts have it, and their tensors tell which do."""
    return Description(stored.read_compressed, lambda _: None, _has_cache_scales(fields))


def _has_cache_scales(fields: _Fields) -> bool:
    if "kv_cache_scheme" not in fields.values:
        return False
    cache = fields.part("kv_cache_scheme")
    for name, value in _FP8_CACHE.items():
        cache.choice(name, (value,), _REQUIRED if name == "type" else value)
    cache.choice("strategy", ("tensor", "attn_head"), "tensor")
    return True


def _matches(pattern: str, names: Sequence[str]) -> bool:
    if pattern.startswith("re:"):
        return any(re.match(pattern[3:], name) for name in names)
    return pattern == _LINEAR or pattern in names


def _read_group(group: _Fields) -> Scheme:
    group.choice("format", _COMPRESSIONS, "dense")
    weights = group.part("weights")
    kind = weights.choice("type", ("int", "float"), "int")
    name = _FORMATS[kind, weights.choice("num_bits", (4, 8) if kind == "int" else (8,), 8)]
    has_zeros = not weights.choice("symmetric", (True, False), True)
    if has_zeros and name != "int4":
        raise weights.refusal("symmetric", "symmetric 8-bit weights")
    weights.choice("dynamic", (False,), False)
    strategy = weights.choice(
        "strategy", ("channel", "group") if has_zeros else ("tensor", "channel", "group", "block")
    )
    rows, width = (
        weights.block("block_structure") if strategy == "block" else (None if strategy == "tensor" else 1, None)
    )
    if strategy == "group":
        width = weights.size("group_size")
    has_order = weights.choice("actorder", (*_ORDERED, "weight", "static", False), False) in _ORDERED
    rounds_tokens = name == "fp8" and group.part("input_activations").choice("type", ("int", "float"), "int") == "float"
    return Scheme(name, rows, width, has_zeros, has_order, rounds_tokens)


def _write_group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    name, rows, width, has_zeros, has_order, rounds_tokens = scheme
    [(kind, bits)] = [key for key in _FORMATS if _FORMATS[key] == name]
    weights = {"num_bits": bits, "type": kind, "symmetric": not has_zeros, "dynamic": False}
    activations = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True, "strategy": "token"}
    if width is None:
        weights |= {"strategy": "channel" if rows else "tensor"}
    elif rows == 1:
        weights |= {"strategy": "group", "group_size": width}
    else:
        weights |= {"strategy": "block", "block_structure": [rows, width]}
        activations |= {"strategy": "group", "group_size": width}  # which other engines expect beside blocks
    return {
        "targets": targets,
        "format": "float-quantized" if name == "fp8" else "pack-quantized",
        "weights": weights | ({"actorder": "group"} if has_order else {}),
        "input_activations": activations if rounds_tokens else None,
    }


METHODS = {
    "fp8": _read_fp8,
    "compressed-tensors": _read_compressed,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "mxfp4": _read_mxfp4,
}
