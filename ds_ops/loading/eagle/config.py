"""What a checkpoint's config.json says of an EAGLE-3 drafter."""

from dataclasses import dataclass
from typing import Any

from transformers.activations import ACT2CLS

_CURE = "use an EAGLE-3 drafter, a GLIDE drafter or a small causal model"
_OTHER_METHODS = {"dflash": "DFlash", "dspark": "DSpark", "peagle": "P-EAGLE", "eagle4": "EAGLE-4"}
_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclass(frozen=True, kw_only=True)
class EagleConfig:
    vocabulary: int  # the target's
    draft_vocabulary: int | None  # None where only the tensors say
    width: int
    target_width: int | None  # likewise
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # one for each layer
    eps: float
    activation: str
    rope: dict[str, Any]  # as transformers' `rope_parameters`
    positions: int  # its `max_position_embeddings`, which some rope types read
    taps: tuple[int, ...] | None  # None for the usual three
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool


def is_eagle(name: str, stored: dict[str, Any]) -> bool:
    """Whether a stored config is marked as EAGLE-3's. That of a method which ds_ops lacks is refused."""
    if "large_hidden_size" in stored:  # GLIDE's, which may have a draft vocabulary too
        return False
    method = stored.get("speculators_model_type") or _section(name, stored, "spec_config").get("algorithm")
    marks = f"{method} {stored.get('architectures')} {[key for key in stored if key.endswith('_config')]}".lower()
    other = next((title for mark, title in _OTHER_METHODS.items() if mark in marks), None)
    if method not in (None, "eagle3"):
        other = "EAGLE-1 or EAGLE-2" if method == "eagle" else _OTHER_METHODS.get(str(method), repr(method))
    if other:
        raise other_method(name, other)
    return "eagle" in marks or "draft_vocab_size" in stored


def other_method(name: str, method: str) -> ValueError:
    return ValueError(f"{name} is a drafter for {method}, which ds_ops does not compute: {_CURE}")


def read_config(name: str, stored: dict[str, Any]) -> EagleConfig:
    sections = (_section(name, stored, key) for key in ("transformer_layer_config", "eagle_config", "spec_config"))
    layer, eagle, spec = sections
    fields = _Fields(name, {key: value for each in (stored, layer, eagle, spec) for key, value in _given(each)})
    _check_supported(fields)
    width, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    kv_heads = fields.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise fields.wrong("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    if (activation := fields.get("hidden_act", str, "silu")) not in ACT2CLS:
        raise fields.wrong("hidden_act", "an activation that transformers knows")
    return EagleConfig(
        vocabulary=fields.count("vocab_size"),
        draft_vocabulary=fields.optional_count("draft_vocab_size"),
        width=width,
        target_width=fields.optional_count("target_hidden_size"),
        mlp_width=fields.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=fields.count("head_dim", width // heads),
        windows=_windows(fields),
        eps=float(fields.get("rms_norm_eps", int | float, 1e-6)),
        activation=activation,
        rope=_rope(fields),
        positions=fields.count("max_position_embeddings", 2048),
        taps=_taps(name, stored, eagle, spec),
        norm_before_residual=fields.get("norm_before_residual", bool, False),
        norm_before_fc=fields.get("norm_before_fc", bool, False),
        fc_norm=fields.get("fc_norm", bool, False),
        norm_output=fields.get("norm_output", bool, False),
    )


@dataclass(frozen=True)
class _Fields:
    name: str  # of the checkpoint
    values: dict[str, Any]

    def get(self, key: str, kind: Any, default: Any) -> Any:
        value = self.values.get(key)
        if value is not None and not isinstance(value, kind):
            raise self.wrong(key, f"of type {getattr(kind, '__name__', kind)}")
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or value < 1:
            raise self.wrong(key, "a whole number from 1")
        return value

    def optional_count(self, key: str) -> int | None:
        return self.count(key) if key in self.values else None

    def wrong(self, key: str, wanted: str) -> ValueError:
        found = f"has {key} = {self.values[key]!r}" if self.values.get(key) is not None else f"lacks {key}"
        return ValueError(f"the config.json of {self.name} {found}: make that {wanted}")


def _section(name: str, stored: dict[str, Any], key: str) -> dict[str, Any]:
    return _Fields(name, stored).get(key, dict, {})


def _given(section: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in section.items() if value is not None]


def _check_supported(fields: _Fields) -> None:
    """Settings that change the arithmetic, and might leave no trace in the tensors."""
    values = fields.values
    lacking = {
        "quantised weights": "quantization_config" in values,
        "parallel drafting": values.get("parallel_drafting") or values.get("parallel_draft_step", 1) != 1,
        "use_aux_hidden_state = false": values.get("use_aux_hidden_state") is False,
        "a first layer without its input norm": values.get("use_input_layernorm_in_first_layer") is False,
        f"logit_scale = {values.get('logit_scale')}": values.get("logit_scale", 1) != 1,
        f"layers of type {values.get('model_type')!r}": str(values.get("model_type")).startswith(("gemma", "deepseek")),
    }
    for feature, is_used in lacking.items():
        if is_used:
            raise ValueError(
                f"{fields.name} is an EAGLE-3 drafter with {feature}, which ds_ops does not compute: "
                "use another drafter for this target"
            )


def _windows(fields: _Fields) -> tuple[int | None, ...]:
    """Many configs carry their target's `sliding_window`, switched off."""
    layers = fields.count("num_hidden_layers", 1)
    usual = _LAYER_TYPES[fields.get("use_sliding_window", bool, False) and "sliding_window" in fields.values]
    types = fields.get("layer_types", list, [usual] * layers)[:layers]
    if len(types) < layers or any(kind not in _LAYER_TYPES for kind in types):
        raise fields.wrong("layer_types", f"one of {_LAYER_TYPES} for each of its {layers} layers")
    return tuple(fields.count("sliding_window") if kind == "sliding_attention" else None for kind in types)


def _rope(fields: _Fields) -> dict[str, Any]:
    """transformers 4 wrote `rope_theta` beside `rope_scaling`, and 5 writes both into `rope_parameters`."""
    rope = {"rope_type": "default", "rope_theta": fields.get("rope_theta", int | float, 10000.0)}
    rope["partial_rotary_factor"] = fields.get("partial_rotary_factor", int | float, 1.0)
    for key in ("rope_parameters", "rope_scaling"):
        given = fields.get(key, dict, {})
        if any(kind in given for kind in _LAYER_TYPES):
            given = _section(fields.name, given, "sliding_attention") or _section(fields.name, given, "full_attention")
        rope |= {"rope_type": given.get("type") or rope["rope_type"]} | dict(_given(given))
    # With text alone the three axes of a multimodal rope stand at one position, which makes it the plain one.
    rope["rope_type"] = "default" if rope["rope_type"] == "mrope" else rope["rope_type"]
    return {key: value for key, value in rope.items() if key != "type" and not key.startswith("mrope")}


def _taps(name: str, stored: dict[str, Any], eagle: dict[str, Any], spec: dict[str, Any]) -> tuple[int, ...] | None:
    """`speculators` numbers a state by the layer that reads it, and SpecForge by the one that wrote it."""
    key = "eagle_aux_hidden_state_layer_ids"
    for section, field, shift in ((stored, key, 0), (eagle, key, 1), (spec, "target_layer_ids", 1)):
        fields = _Fields(name, section)
        if layers := fields.get(field, list, None):
            if any(type(layer) is not int or layer + shift < 0 for layer in layers):
                raise fields.wrong(field, "a list of the target's layers, counted from 0")
            return tuple(layer + shift for layer in layers)
    return None
