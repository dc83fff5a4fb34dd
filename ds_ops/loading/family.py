"""The form in which a model family is described: where it keeps its parts, and how they fit together."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from types import FunctionType
from typing import Any, Literal

from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import ModelOutput

# For a part that no one path leads to. It has a name, not a lambda, since a pickled model holds its family.
Finder = Callable[[Any], Any]


def part(owner: Any, path: Any) -> Any:
    """What an attribute path or a `Finder` of a `Family` leads to. A field that holds neither stands for itself."""
    if isinstance(path, FunctionType):
        return path(owner)
    return attrgetter(path)(owner) if isinstance(path, str) else path


def output_beside(body: Any) -> type[ModelOutput]:
    """The class that the body's `forward` returns, where that differs between releases or is the family's own."""
    names = vars(sys.modules[type(body).__module__])
    kinds = f"{type(body).__name__}OutputWithPast", "MoeModelOutputWithPast", "BaseModelOutputWithPast"
    return next(names[kind] for kind in kinds if kind in names)


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """The parts of a layer's `mlp`, where that has `experts`. A layer without them has the family's dense MLP."""

    routing: Finder  # the `Routing`, from the router
    router: str = "gate"
    routes_in_float32: bool = False
    shared: str | None = None  # an MLP like Llama's, which every token takes
    shared_gate: str | None = None
    stored_names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # of one expert's matrices in a checkpoint
    is_beside_mlp: bool = False  # as in Gemma 4, the parts are the layer's own, and it has the dense MLP too


@dataclass(frozen=True, kw_only=True)
class Family:
    """The defaults are Llama's. Strings below the first group are attribute paths, and None is a part that it lacks."""

    name: str  # for messages
    model_class: str  # transformers' class for the model without a head
    generating_class: str  # and the one with the language-model head
    output: type[ModelOutput] | Finder = BaseModelOutputWithPast
    norm: Literal["layer", "rms", "rms_from_one"] = "rms"  # the last multiplies by 1 + weight
    qkv_by_head: bool = False  # the projection's outputs lie as [Hkv, its queries + 2, D], not as Q, then K, then V
    norms_span_heads: bool = False  # the norms of Q and K take all of a token's heads as one row
    interleaved_rope: bool = False  # `rotary` turns adjacent channels together
    gated: bool = True
    alibi: bool = False
    position_offset: int = 0  # the position table's row for position 0
    positions_skip_padding: bool = False  # where no position_ids are given
    runs_split: bool = True  # transformers' own forward works on the shares that AutoTP leaves a rank
    # All layers keep K and V of one shape, as several ranks, an FP8 cache and a GLIDE drafter need.
    has_plain_attention: bool = True
    gates_attention: bool = False  # Q's projection gives each head a gate too
    unrounded: tuple[str, ...] = ()  # the endings of linear layers that `quantize` leaves plain

    # From the model with its language-model head.
    logit_scale: str | Finder | float = 1.0

    # From the model without its head.
    body: str | None = None  # the module that holds the parts, where that is not the model itself

    # From the body.
    obstacle: Finder | None = None  # names an option of this family that the decoder does not compute, with the cure
    embedding: str = "embed_tokens"
    embedding_scale: str | None = None
    input_scale: str | float = 1.0  # unlike that one, also of `inputs_embeds`
    embedding_norm: str | None = None
    input_projection: str | None = None
    position_table: str | None = None
    rotary: str | None = "rotary_emb"
    sine_table: str | None = None  # in place of `rotary`: each position's sines and cosines, for adjacent channels
    has_layer_inputs: str | bool = False  # Gemma 4's per-layer embeddings
    layers: str = "layers"
    final_norm: str = "norm"
    output_projection: str | None = None
    glimpse: str | None = None  # how a GLIDE drafter's cross-attention differs from Whisper's

    # From the config.
    layer_count: str = "num_hidden_layers"
    window: str | None = None
    layer_types: str | None = None  # which layers have the window, and which rope each has; None for all alike
    logit_softcap: str | None = None
    query_scale: Finder | None = None  # a `QueryScale`
    restart_length: str | None = None  # `generate` drops its cache and starts over when a sequence passes it

    # From a layer. Several projections of one input run as one, with their outputs in this order.
    attention_norm: str | Finder | None = "input_layernorm"
    attention: str = "self_attn"
    head_size: str = "self_attn.head_dim"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    delta_inputs: tuple[str, ...] = ()  # those of a layer that has a `linear_attn` in place of attention
    # With it the attention is latent. From that module: "halves", "adjacent" or "adjacent, then split", by which
    # rotary channels turn together, and how they are stored.
    latent_pairs: Finder | None = None
    query_norm: str | Finder | None = None
    key_norm: str | Finder | None = None
    value_norm: Finder | None = None  # with it a layer may lack V's projection, or K's too
    has_rope: str | bool = True
    scale: str | float | None = "self_attn.scaling"  # None for 1 / sqrt(D)
    softcap: str | None = None
    sinks: str | None = None
    window_mask: str | None = None  # in place of `window`: a bool [1, 1, T, T] that holds the layer's
    attention_output: str = "self_attn.o_proj"
    attention_output_norm: str | None = None
    cross_attention: str | None = None  # between attention and MLP, to keys and values that lie elsewhere
    cross_attention_norm: str | None = None
    cross_attention_output: str = "o_proj"  # from `cross_attention`, which has a `q_proj` too
    mlp_norm: str | Finder | None = "post_attention_layernorm"
    mlp_input: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    activation: str = "mlp.act_fn"
    mlp_output: str = "mlp.down_proj"
    mlp_output_norm: str | None = None
    mixture: Mixture | None = None
    branch_scale: str | float = 1.0  # of what attention and MLP each add to the residual stream
    norm_first: str | bool = True  # else each norm follows its residual sum
    normed_residual: str | bool = False  # the residual branches off after the norm
    parallel_residual: str | bool = False  # the MLP reads the layer's input, not the attention's result
    stream_scale: str | None = None  # a tensor [1] that multiplies the layer's result. It needs `mlp_output_norm`

    def body_of(self, model: Any) -> Any:
        """The module whose `forward` the decoder stands in for."""
        return part(model.base_model, self.body or model.base_model)

    def delta_net_of(self, layer: Any) -> Any:
        """None for a layer with attention."""
        return getattr(layer, "linear_attn", None) if self.delta_inputs else None

    def mixer_of(self, layer: Any) -> Any:
        """Its delta net, or else its attention."""
        return self.delta_net_of(layer) or part(layer, self.attention)

    def mixer_paths(self, layer: Any) -> tuple[tuple[str, ...], str]:
        """Of the projections before the layer's mixer, and of the one after it."""
        if self.delta_net_of(layer) is not None:
            return self.delta_inputs, "linear_attn.out_proj"
        if self.has_plain_attention:
            return self.qkv, self.attention_output
        attention = part(layer, self.attention)
        present = tuple(path for path in self.qkv if getattr(attention, path.rpartition(".")[2], None))
        return present, self.attention_output

    def mixture_of(self, layer: Any) -> Any:
        """The module that holds the layer's `experts`, or None."""
        if self.mixture is None:
            return None
        block = layer if self.mixture.is_beside_mlp else layer.mlp
        return block if hasattr(block, "experts") else None

    def experts_of(self, body: Any) -> list[Any]:
        """The module of experts of each layer that has one."""
        return [block.experts for block in map(self.mixture_of, part(body, self.layers)) if block is not None]
