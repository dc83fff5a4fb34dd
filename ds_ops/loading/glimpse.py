"""Fits a GLIDE drafter's glimpse to its target: checks the heads, and gives each rank its share of them."""

from dataclasses import replace

from torch import Tensor

from ds_ops.loading.reader import Unserved
from ds_ops.models.decoder import Decoder
from ds_ops.models.drafter import check_fit
from ds_ops.models.glide import Glimpse
from ds_ops.models.layer import Layer
from ds_ops.models.linear import Linear, Shard
from ds_ops.models.mixers import SelfAttention


def check_glimpse(glimpse: Glimpse, target: Decoder) -> None:
    """Refuses a glimpse that has other heads than the target's last layer, counted over all ranks."""
    mixer, output = target.layers[-1].mixer, target.layers[-1].mixer_branch.output
    if not isinstance(mixer, SelfAttention):
        raise ValueError(
            f"a GLIDE drafter reads plain keys and values, which the last layer of {target.name} does not have: "
            "use an EAGLE drafter or prompt lookup"
        )
    own_kv_heads, head_size, _ = mixer.keeps
    heads = output.whole_inputs // head_size
    # A rank's share may be smaller than another's, but it is of whole groups of heads.
    kv_heads = heads * own_kv_heads // mixer.heads
    check_fit("the drafter", "{} attention heads", glimpse.heads, heads)
    check_fit("the drafter", "{} KV heads", glimpse.kv_heads or kv_heads, kv_heads)
    check_fit("the drafter", "a head size of {}", glimpse.head_size, head_size)


def with_split_glimpse(drafter: Decoder, target: Decoder) -> Decoder:
    """The drafter itself, unless it has a glimpse and the target is split. Its output weights are then copies."""
    shard = target.layers[-1].mixer_branch.output.shard
    if shard is None or all(layer.cross is None for layer in drafter.layers):
        return drafter
    return replace(drafter, layers=tuple(_split(layer, shard) for layer in drafter.layers))


def _split(layer: Layer, shard: Shard) -> Layer:
    if layer.cross is None:
        return layer
    attention, branch = layer.cross
    queries, output = branch.input.projection, branch.output.projection
    [query_weight], [query_bias], [output_weight] = queries.weights, queries.biases, output.weights
    if not isinstance(query_weight, Tensor) or not isinstance(output_weight, Tensor):
        raise Unserved("a quantised glimpse cannot be split over ranks")
    own = shard.inputs
    queries = queries._replace(weights=(query_weight[own],), biases=(None if query_bias is None else query_bias[own],))
    output = output._replace(weights=(output_weight[:, own].contiguous(),))
    return layer._replace(cross=(attention, branch._replace(input=Linear(queries), output=Linear(output, shard))))
