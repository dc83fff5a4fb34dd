"""Builds a `Decoder` from transformers' modules, by their family's entry."""

from typing import Any

from ds_ops import ops
from ds_ops.cache.states import StateSpec
from ds_ops.cache.store import StoreSpec
from ds_ops.loading.cache_scales import read_cache_scales
from ds_ops.loading.family import Family, Mixture, part
from ds_ops.loading.mixers import MixerReader
from ds_ops.loading.rope import read_rope
from ds_ops.loading.weights import read_activation, read_experts, read_linear, read_norm
from ds_ops.models.decoder import Decoder
from ds_ops.models.embedding import Embedding
from ds_ops.models.experts import DenseAndSparseMLP, SharedExpert, SparseMLP
from ds_ops.models.latent import LatentAttention
from ds_ops.models.layer import Branch, Layer
from ds_ops.models.layer_inputs import LayerInputBranch, LayerInputs
from ds_ops.models.linear import Linear
from ds_ops.models.mixers import CrossAttention, SelfAttention
from ds_ops.ops.rotary import rotation_on
from ds_ops.options import Norm


def read_decoder(body: Any, family: Family) -> Decoder:
    """Of a model without its head, in which `inspection` has found nothing unknown."""
    modules, embedding = part(body, family.layers), _read_embedding(body, family)
    dtype, device = embedding.table.dtype, embedding.table.device
    types = part(body.config, family.layer_types) or [None] * len(modules)
    mixers = MixerReader(body.config, family)
    layers = tuple(_LayerReader(body, family, index).layer(mixers, types[index]) for index in range(len(modules)))
    rope_types = dict.fromkeys(kind for index, kind in enumerate(types) if index not in mixers.nets)
    ropes = {kind: read_rope(body, family, kind, device) for kind in rope_types}
    first, shapes = layers[0].mixer, [net.shape for net in mixers.nets.values()]
    keeps = StoreSpec(
        layers=tuple(mixers.kept),
        dtype=dtype,
        device=device,
        context=getattr(body.config, "max_position_embeddings", None),
        scales=read_cache_scales(body, family, device),
        rotary_size=first.rotary_size if isinstance(first, LatentAttention) else None,
        shared=frozenset(mixers.shared),
        states=StateSpec(shapes[0], tuple(mixers.nets)) if shapes else None,
    )
    return Decoder(
        name=family.name,
        embedding=embedding,
        layers=tuple(map(Layer.before, layers, (*layers[1:], None))),
        final_norm=read_norm(part(body, family.final_norm), family),
        output_projection=_optional_linear(part(body, family.output_projection)),
        ropes={kind: rope for kind, rope in ropes.items() if rope is not None},
        keeps=keeps,
        query_scale=part(body.config, family.query_scale),
        layer_inputs=_read_layer_inputs(body, family),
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


def _read_layer_inputs(body: Any, family: Family) -> LayerInputs | None:
    if not part(body, family.has_layer_inputs):
        return None
    return LayerInputs(
        table=body.embed_tokens_per_layer.weight.detach(),
        table_scale=body.embed_tokens_per_layer.embed_scale,
        projection=read_linear(body.per_layer_model_projection),
        projection_scale=body.per_layer_model_projection_scale,
        norm=_norm(body.per_layer_projection_norm, family),
        scale=body.per_layer_input_scale,
        layers=len(part(body, family.layers)),
    )


def _norm(module: Any, family: Family) -> Norm:
    norm = read_norm(module, family)
    assert norm is not None
    return norm


class _LayerReader:
    def __init__(self, body: Any, family: Family, index: int) -> None:
        self._body, self._family, self._index = body, family, index
        self._module = part(body, family.layers)[index]

    def layer(self, mixers: MixerReader, layer_type: str | None) -> Layer:
        family, get, module = self._family, self._get, self._module
        inputs, output = family.mixer_paths(module)
        projection = read_linear(*map(get, inputs))
        branch = self._branch(projection, get(output), family.attention_norm, family.attention_output_norm)
        mixer, block = mixers.read(self._index, module, layer_type, branch), family.mixture_of(module)
        return Layer(
            mixer=mixer,
            mixer_branch=branch,
            mlp=self._mlp() if block is None or family.mixture is None else self._with_experts(block, family.mixture),
            is_parallel=get(family.parallel_residual),
            cross=mixer.attention and self._cross_attention(mixer.attention),
            own_input=self._own_input() if part(self._body, family.has_layer_inputs) else None,
        )

    def _get(self, path: Any) -> Any:
        return part(self._module, path)

    def _branch(self, input: Linear, output: Any, norm: Any, output_norm: str | None = None) -> Branch:
        family = self._family
        place = "stream_norm" if self._get(family.normed_residual) else "input_norm"
        paths = {place if self._get(family.norm_first) else "sum_norm": norm, "output_norm": output_norm}
        norms: dict[str, Any] = {name: read_norm(self._get(path), family) for name, path in paths.items()}
        return Branch(input, read_linear(output, is_output=True), **norms, scale=self._get(family.branch_scale))

    def _mlp(self) -> Branch:
        family, get = self._family, self._get
        activation = read_activation(get(family.activation))
        mlp_input = read_linear(*map(get, family.mlp_input), activation=activation, gated=family.gated)
        branch = self._branch(mlp_input, get(family.mlp_output), family.mlp_norm, family.mlp_output_norm)
        is_last = not part(self._body, family.has_layer_inputs)  # of the layer's branches
        return branch._replace(sum_scale=get(family.stream_scale)) if is_last else branch

    def _with_experts(self, block: Any, mixture: Mixture) -> SparseMLP | DenseAndSparseMLP:
        family, router, experts = self._family, part(block, mixture.router), read_experts(block.experts)
        norm = _norm(block.pre_feedforward_layernorm_2 if mixture.is_beside_mlp else self._get(family.mlp_norm), family)
        assert norm.weight is not None
        routing, shared = mixture.routing(router), _shared_expert(block, mixture)
        obstacle = ops.experts_obstacle(routing, experts, norm.weight.dtype)  # a shared one has the same activation
        linear = read_linear(router.proj if mixture.is_beside_mlp else router)
        sparse = SparseMLP(norm, linear, mixture.routes_in_float32, routing, experts, shared, obstacle)
        if not mixture.is_beside_mlp:
            return sparse
        dense = self._mlp()
        return DenseAndSparseMLP(
            dense=SharedExpert(dense.input, dense.output, None),
            sparse=sparse,
            dense_norms=(_norm(self._get(family.mlp_norm), family), _norm(block.post_feedforward_layernorm_1, family)),
            router_norm=_norm(router.norm, family)._replace(weight=router.scale.detach()),
            sparse_output_norm=_norm(block.post_feedforward_layernorm_2, family),
            sum_norm=_norm(self._get(family.mlp_output_norm), family),
            sum_scale=dense.sum_scale,
        )

    def _own_input(self) -> LayerInputBranch:
        module = self._module
        gate = read_linear(module.per_layer_input_gate, activation=read_activation(module.act_fn))
        norm = _norm(module.post_per_layer_input_norm, self._family)
        output = read_linear(module.per_layer_projection, is_output=True)
        return LayerInputBranch(self._index, gate, output, norm, self._get(self._family.stream_scale))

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
