"""What Whisper needs beside the attention interface: word timestamps, and clips of no frames."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ds_ops.inject.attention.layers import LAYERS_WITH_WEIGHTS
from ds_ops.inject.generate_arguments import stated
from ds_ops.inject.wrapping import wrap
from ds_ops.loading.inspection import OWN_ATTENTION


def adapt(model: Any) -> None:
    """Wraps the methods of one of Whisper's models, or of its encoder."""
    if hasattr(model, "generate_with_fallback"):
        wrap(model, "generate", _generate)
    if hasattr(model, "conv1"):
        wrap(model, "forward", _encode)


def _generate(model: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For word timestamps, transformers switches the model to eager attention for good, and asks for all weights.

    It reads only those of cross-attention. So the model is switched back, and only these are computed.
    """
    config = model.model.config
    ours = config._attn_implementation
    if not kwargs.get("return_token_timestamps") or not ours.startswith(OWN_ATTENTION):
        return stock(*args, **kwargs)

    wants_all = stated(
        "output_attentions", dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs, model
    )
    monitor = kwargs.get("monitor_progress")

    def before_a_segment(progress: Tensor) -> None:
        config._attn_implementation = f"{OWN_ATTENTION}_eager" if wants_all else ours
        if monitor is not None:
            monitor(progress)

    cross_attention = {layer.encoder_attn for layer in model.model.decoder.layers}
    token = LAYERS_WITH_WEIGHTS.set(None if wants_all else cross_attention)
    try:
        return stock(*args, **kwargs | {"monitor_progress": before_a_segment})
    finally:
        LAYERS_WITH_WEIGHTS.reset(token)
        config._attn_implementation = ours


def _encode(encoder: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives an empty result for a clip of no frames, on which transformers' encoder raises."""
    features = args[0] if args else kwargs.get("input_features")
    if not isinstance(features, Tensor) or features.shape[1:] != (encoder.config.num_mel_bins, 0):
        return stock(*args, **kwargs)

    def wants(name: str) -> bool:
        return bool(kwargs.get(name, getattr(encoder.config, name)))

    config, batch = encoder.config, len(features)
    states = features.new_empty(batch, 0, config.d_model, dtype=encoder.dtype)
    weights = states.new_empty(batch, config.encoder_attention_heads, 0, 0)
    output = BaseModelOutput(
        last_hidden_state=states,
        hidden_states=(states,) * (len(encoder.layers) + 1) if wants("output_hidden_states") else None,
        attentions=(weights,) * len(encoder.layers) if wants("output_attentions") else None,
    )
    return output.to_tuple() if kwargs.get("return_dict", config.return_dict) is False else output
