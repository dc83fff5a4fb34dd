"""The model families that the decoder runs: where each keeps its parts, and how they fit together."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

import transformers
from transformers.modeling_outputs import BaseModelOutputWithPast, BaseModelOutputWithPastAndCrossAttentions
from transformers.utils import ModelOutput


@dataclass(frozen=True, kw_only=True)
class Family:
    """A description of one family. Strings are attribute paths unless a comment says otherwise."""

    name: str  # for messages
    model_class: str  # the name of transformers' class for the model without a head
    output: type[ModelOutput] = BaseModelOutputWithPast
    norm: Literal["layer", "rms"]
    qkv_by_head: bool = False  # the projection's outputs lie as [H, 3, D], not as all of Q, then K, then V

    # From the model without its head.
    embedding: str
    position_table: str | None = None
    rotary: str | None = None
    layers: str = "layers"
    final_norm: str

    # From a layer. Several projections of one input are fused, in this order.
    attention_norm: str = "input_layernorm"
    attention: str
    head_size: str
    qkv: tuple[str, ...]
    attention_output: str
    mlp_norm: str = "post_attention_layernorm"
    mlp_input: tuple[str, ...]  # one projection, or a gate and the projection that it gates
    activation: str
    mlp_output: str
    parallel_residual: str | None = None  # a flag: the MLP reads the layer's input, not the attention's result

    def body_of(self, model: Any) -> Any:
        """The module whose `forward` the decoder stands in for."""
        return model.base_model

    def head_size_of(self, body: Any) -> int:
        return attrgetter(self.head_size)(attrgetter(self.layers)(body)[0])


# By `config.model_type`.
FAMILIES = {
    "llama": Family(
        name="Llama",
        model_class="LlamaModel",
        norm="rms",
        embedding="embed_tokens",
        rotary="rotary_emb",
        final_norm="norm",
        attention="self_attn",
        head_size="self_attn.head_dim",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.o_proj",
        mlp_input=("mlp.gate_proj", "mlp.up_proj"),
        activation="mlp.act_fn",
        mlp_output="mlp.down_proj",
    ),
    "gpt2": Family(
        name="GPT-2",
        model_class="GPT2Model",
        output=BaseModelOutputWithPastAndCrossAttentions,
        norm="layer",
        embedding="wte",
        position_table="wpe",
        layers="h",
        final_norm="ln_f",
        attention_norm="ln_1",
        attention="attn",
        head_size="attn.head_dim",
        qkv=("attn.c_attn",),
        attention_output="attn.c_proj",
        mlp_norm="ln_2",
        mlp_input=("mlp.c_fc",),
        activation="mlp.act",
        mlp_output="mlp.c_proj",
    ),
    "gpt_neox": Family(
        name="GPT-NeoX",
        model_class="GPTNeoXModel",
        norm="layer",
        qkv_by_head=True,
        embedding="embed_in",
        rotary="rotary_emb",
        final_norm="final_layer_norm",
        attention="attention",
        head_size="attention.head_size",
        qkv=("attention.query_key_value",),
        attention_output="attention.dense",
        mlp_input=("mlp.dense_h_to_4h",),
        activation="mlp.act",
        mlp_output="mlp.dense_4h_to_h",
        parallel_residual="use_parallel_residual",
    ),
}


def family_of(model: transformers.PreTrainedModel) -> Family | None:
    """The family of a model that is built on transformers' own base class, with any head or none."""
    family = FAMILIES.get(model.config.model_type)
    return family if family and type(model.base_model) is getattr(transformers, family.model_class) else None
