"""Reads the mixer of a layer from transformers' modules."""

from typing import Any

from torch import Tensor

from ds_ops.cache.store import LayerSpec
from ds_ops.fallback import quantized
from ds_ops.loading.family import Family, part
from ds_ops.loading.weights import read_linear, read_norm
from ds_ops.mixer_options import DeltaNet, DeltaShape, Latent
from ds_ops.models import alibi
from ds_ops.models.batch import NO_ROPE
from ds_ops.models.delta import DeltaMixer
from ds_ops.models.latent import LatentAttention
from ds_ops.models.layer import Branch, Mixer
from ds_ops.models.linear import Linear
from ds_ops.models.mixers import GatedAttention, SelfAttention, SharingAttention
from ds_ops.models.queries import WideNorms
from ds_ops.options import Norm, QuantizedWeight


class MixerReader:
    """Takes a model's layers in order, and numbers what they keep."""

    def __init__(self, config: Any, family: Family) -> None:
        self._config, self._family = config, family
        self.kept: list[LayerSpec] = []
        self.nets: dict[int, DeltaNet] = {}  # by the numbers of their layers
        self.shared: set[int] = set()  # those of `kept` that later layers attend to as well
        self._last_kept: dict[str | None, int] = {}  # by layer type

    def read(self, index: int, layer: Any, layer_type: str | None, branch: Branch) -> Mixer:
        family = self._family
        if (module := family.delta_net_of(layer)) is not None:
            self.nets[index] = net = _delta_net(module, family)
            return DeltaMixer(len(self.nets) - 1, net)
        if family.latent_pairs is not None:
            latent = _latent_attention(len(self.kept), part(layer, family.attention), family)
            self.kept.append(latent.keeps)
            return latent
        attention = self._attention(layer, layer_type, branch)
        if family.gates_attention:
            return GatedAttention(attention)
        if family.value_norm is not None:
            parts = len(branch.input.projection.weights)
            return SharingAttention(attention, read_norm(part(layer, family.value_norm), family), parts)
        return attention

    def _attention(self, layer: Any, layer_type: str | None, branch: Branch) -> SelfAttention:
        family, output = self._family, branch.output
        head_size, scale = part(layer, family.head_size), part(layer, family.scale)
        query_norm, key_norm = (read_norm(part(layer, path), family) for path in (family.query_norm, family.key_norm))
        wide_norms = None
        if family.norms_span_heads and query_norm and key_norm:
            wide_norms, query_norm, key_norm = WideNorms(query_norm, key_norm, output.shard), None, None
        if kv_heads := self._kv_width(branch) // head_size:
            self._last_kept[layer_type] = len(self.kept)
            self.kept.append(LayerSpec(kv_heads, head_size, self._window(layer, layer_type)))
        else:
            self.shared.add(self._last_kept[layer_type])
        return SelfAttention(
            layer=self._last_kept[layer_type],
            heads=output.inputs // head_size,
            keeps=self.kept[self._last_kept[layer_type]],
            scale=head_size**-0.5 if scale is None else scale,
            rope=layer_type if part(layer, family.has_rope) else NO_ROPE,
            softcap=part(layer, family.softcap),
            alibi_slopes=_own_slopes(output, head_size) if family.alibi else None,
            query_norm=query_norm,
            key_norm=key_norm,
            qkv_by_head=family.qkv_by_head,
            wide_norms=wide_norms,
            sinks=part(layer, family.sinks).detach()[_own_heads(output, head_size)] if family.sinks else None,
        )

    def _kv_width(self, branch: Branch) -> int:
        """Of K alone. It is 0 for a layer that attends to an earlier one's."""
        _, *keys_and_values = branch.input.projection.weights
        if len(self._family.qkv) > 1:
            return keys_and_values[0].shape[0] if keys_and_values else 0
        return (branch.input.outputs - branch.output.inputs) // 2

    def _window(self, layer: Any, layer_type: str | None) -> int | None:
        if self._family.window_mask:
            last_row = part(layer, self._family.window_mask)[0, 0, -1]
            return None if last_row.all() else int(last_row.sum())
        return part(self._config, self._family.window) if layer_type in (None, "sliding_attention") else None


def _delta_net(module: Any, family: Family) -> DeltaNet:
    filters = module.conv1d.weight.detach().squeeze(1)
    return DeltaNet(
        shape=DeltaShape(
            module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim, filters.shape[1]
        ),
        filters=filters,
        decay_log=module.A_log.detach(),
        decay_bias=module.dt_bias.detach(),
        norm=Norm(False, module.norm.weight.detach(), None, module.norm.variance_epsilon),
        by_key_head=len(family.delta_inputs) == 2,
    )


def _latent_attention(layer: int, module: Any, family: Family) -> LatentAttention:
    norm, pairs = read_norm(module.kv_a_layernorm, family), part(module, family.latent_pairs)
    assert norm is not None and norm.weight is not None
    [up] = read_linear(module.kv_b_proj).projection.weights
    if isinstance(up, QuantizedWeight):  # steps multiply by its transpose, for which its scales do not lie in groups
        up = quantized.expand(up, norm.weight.dtype).contiguous()
    return LatentAttention(
        layer=layer,
        latent=Latent(norm, up.unflatten(0, (module.num_heads, -1)), splits_pairs=pairs == "adjacent, then split"),
        query_size=module.qk_head_dim,
        rotary_size=module.qk_rope_head_dim,
        scale=module.scaling,
        interleaved=pairs != "halves",
        query_norm=read_norm(module.q_a_layernorm, family),
        query_projection=None if module.q_b_proj is None else read_linear(module.q_b_proj),
    )


def _own_heads(output: Linear, head_size: int) -> slice:
    """Those that this rank has."""
    return slice(output.own_inputs.start // head_size, output.own_inputs.stop // head_size)


def _own_slopes(output: Linear, head_size: int) -> Tensor:
    """ALiBi's, for the heads that this rank has."""
    slopes = alibi.slopes(output.whole_inputs // head_size, output.projection.weights[0].device)
    return slopes[:, _own_heads(output, head_size)]
