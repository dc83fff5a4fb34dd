"""Builds a `Decoder` from transformers' modules, by their family's entry."""

from typing import Any

from torch import Tensor

from ds_ops import ops
from ds_ops.cache.store import LayerSpec, StoreSpec
from ds_ops.loading.cache_scales import read_cache_scales
from ds_ops.loading.family import Family, Mixture, part
from ds_ops.loading.rope import read_rope
from ds_ops.loading.weights import read_activation, read_experts, read_linear, read_norm
from ds_ops.models import alibi
from ds_ops.models.batch import NO_ROPE
from ds_ops.models.decoder import Decoder
from ds_ops.models.embedding import Embedding
from ds_ops.models.experts import SharedExpert, SparseMLP
from ds_ops.models.layer import Branch, Layer
from ds_ops.models.linear import Linear
from ds_ops.models.mixers import CrossAttention, SelfAttention
from ds_ops.models.queries import WideNorms
from ds_ops.ops.rotary import rotation_on


def read_decoder(body: Any, family: Family) -> Decoder:
    """Of a model without its head, in which `inspection` has found nothing unknown."""
    modules, embedding = part(body, family.layers), _read_embedding(body, family)
    dtype, device = embedding.table.dtype, embedding.table.device
    types = part(body.config, family.layer_types) or [None] * len(modules)
    layers = tuple(_LayerReader(body, family, index, types[index]).layer() for index in range(len(modules)))
    ropes = {kind: read_rope(body, family, kind, device) for kind in dict.fromkeys(types)}
    context = getattr(body.config, "max_position_embeddings", None)
    kept = tuple(layer.mixer.keeps for layer in layers)
    return Decoder(
        name=family.name,
        embedding=embedding,
        layers=tuple(map(Layer.before, layers, (*layers[1:], None))),
        final_norm=read_norm(part(body, family.final_norm), family),
        output_projection=_optional_linear(part(body, family.output_projection)),
        ropes={kind: rope for kind, rope in ropes.items() if rope is not None},
        keeps=StoreSpec(kept, dtype, device, context, read_cache_scales(body, family, device)),
        query_scale=part(body.config, family.query_scale),
    )


def _read_embedding(body: Any, family: Family) -> Embedding:
    position_table, position_range = None, None
    if family.position_table:
        position_table = part(body, family.position_table).weight.detach()
        position_range = range(-family.position_offset, len(position_table) - family.position_offset)
    elif family.sine_table:
        position_range = range(len(part(body, family.sine_table)))
    return Embedding(
        table=part(body, family.embedding).weight.detach(),
        scale=part(body, family.embedding_scale),
        norm=read_norm(part(body, family.embedding_norm), family),
        projection=_optional_linear(part(body, family.input_projection)),
        position_table=position_table,
        position_offset=family.position_offset,
        position_range=position_range,
        input_scale=part(body, family.input_scale),
    )


def _optional_linear(module: Any) -> Linear | None:
    return None if module is None else read_linear(module)


class _LayerReader:
    def __init__(self, body: Any, family: Family, index: int, layer_type: str | None) -> None:
        self._body, self._family, self._index, self._type = body, family, index, layer_type
        self._module = part(body, family.layers)[index]

    def layer(self) -> Layer:
        family, get = self._family, self._get
        qkv = read_linear(*map(get, family.qkv))
        branch = self._branch(qkv, get(family.attention_output), family.attention_norm, family.attention_output_norm)
        mlp = self._sparse_mlp(family.mixture) if family.mixture and hasattr(get("mlp"), "experts") else self._mlp()
        attention = self._attention(branch)
        return Layer(attention, branch, mlp, get(family.parallel_residual), self._cross_attention(attention))

    def _get(self, path: Any) -> Any:
        return part(self._module, path)

    def _branch(self, input: Linear, output: Any, norm: Any, output_norm: str | None = None) -> Branch:
        family = self._family
        place = "stream_norm" if self._get(family.normed_residual) else "input_norm"
        paths = {place if self._get(family.norm_first) else "sum_norm": norm, "output_norm": output_norm}
        norms = {name: read_norm(self._get(path), family) for name, path in paths.items()}
        return Branch(input, read_linear(output, is_output=True), **norms, scale=self._get(family.branch_scale))

    def _mlp(self) -> Branch:
        family, get = self._family, self._get
        activation = read_activation(get(family.activation))
        mlp_input = read_linear(*map(get, family.mlp_input), activation=activation, gated=family.gated)
        return self._branch(mlp_input, get(family.mlp_output), family.mlp_norm, family.mlp_output_norm)

    def _sparse_mlp(self, mixture: Mixture) -> SparseMLP:
        block, norm = self._get("mlp"), read_norm(self._get(self._family.mlp_norm), self._family)
        assert norm is not None and norm.weight is not None
        router, experts = part(block, mixture.router), read_experts(block.experts)
        routing, shared = mixture.routing(router), _shared_expert(block, mixture)
        obstacle = ops.experts_obstacle(routing, experts, norm.weight.dtype)  # a shared one has the same activation
        return SparseMLP(norm, read_linear(router), mixture.routes_in_float32, routing, experts, shared, obstacle)

    def _attention(self, branch: Branch) -> SelfAttention:
        family, get = self._family, self._get
        head_size = get(family.head_size)
        heads = branch.output.inputs // head_size
        query_norm, key_norm = (read_norm(get(path), family) for path in (family.query_norm, family.key_norm))
        wide_norms = None
        if family.norms_span_heads and query_norm and key_norm:
            wide_norms, query_norm, key_norm = WideNorms(query_norm, key_norm, branch.output.shard), None, None
        scale = get(family.scale)
        return SelfAttention(
            layer=self._index,
            heads=heads,
            keeps=LayerSpec((branch.input.outputs // head_size - heads) // 2, head_size, self._window()),
            scale=head_size**-0.5 if scale is None else scale,
            rope=self._type if get(family.has_rope) else NO_ROPE,
            softcap=get(family.softcap),
            alibi_slopes=_own_slopes(branch.output, head_size) if family.alibi else None,
            query_norm=query_norm,
            key_norm=key_norm,
            qkv_by_head=family.qkv_by_head,
            wide_norms=wide_norms,
            sinks=get(family.sinks).detach()[_own_heads(branch.output, head_size)] if family.sinks else None,
        )

    def _window(self) -> int | None:
        if self._family.window_mask:
            last_row = self._get(self._family.window_mask)[0, 0, -1]
            return None if last_row.all() else int(last_row.sum())
        return part(self._body.config, self._family.window) if self._type in (None, "sliding_attention") else None

    def _cross_attention(self, own: SelfAttention) -> tuple[CrossAttention, Branch] | None:
        family = self._family
        if (module := self._get(family.cross_attention)) is None:
            return None
        output = part(module, family.cross_attention_output)
        branch = self._branch(read_linear(module.q_proj), output, family.cross_attention_norm)
        if (glimpse := part(self._body, family.glimpse)) is None:
            return CrossAttention(self._index, own.keeps.head_size, own.scale), branch
        rotation = glimpse.rotary and rotation_on(output.weight.device, glimpse.rotary, None)
        return CrossAttention(-1, glimpse.head_size, glimpse.scale, rotation, is_same_text=True), branch


def _shared_expert(block: Any, mixture: Mixture) -> SharedExpert | None:
    if (mlp := part(block, mixture.shared)) is None:
        return None
    first = read_linear(mlp.gate_proj, mlp.up_proj, activation=read_activation(mlp.act_fn), gated=True)
    gate = _optional_linear(part(block, mixture.shared_gate))
    return SharedExpert(first, read_linear(mlp.down_proj, is_output=True), gate) if first.outputs else None


def _own_heads(output: Linear, head_size: int) -> slice:
    """Those that this rank has."""
    inputs = slice(0, output.inputs) if output.shard is None else output.shard.inputs
    return slice(inputs.start // head_size, inputs.stop // head_size)


def _own_slopes(output: Linear, head_size: int) -> Tensor:
    """ALiBi's, for the heads that this rank has."""
    width = output.inputs if output.shard is None else sum(output.shard.widths)
    return alibi.slopes(width // head_size, output.projection.weights[0].device)[:, _own_heads(output, head_size)]
