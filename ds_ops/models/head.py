"""The language-model head."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from deepspeed.module_inject.layers import LmHeadLinearAllreduce
from torch import Tensor, nn

from ds_ops.loading.family import Family, part
from ds_ops.loading.patches import interception
from ds_ops.loading.weights import read_projection
from ds_ops.models import shards
from ds_ops.models.decoder import Decoder
from ds_ops.options import Projection


class Head(NamedTuple):
    projection: Projection
    softcap: float | None
    shard: shards.Shard | None

    @classmethod
    def of(cls, model: Any, family: Family) -> "Head":
        linear = model.get_output_embeddings()
        return cls(read_projection(linear), part(model.config, family.logit_softcap), shards.shard_of(linear))

    @property
    def vocabulary(self) -> int:
        return len(self.projection.weights[0])

    def identity(self) -> Hashable:
        tensors = [tensor for tensor in (*self.projection.weights, *self.projection.biases) if tensor is not None]
        return self.softcap, *((tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors)

    def __call__(self, hidden: Tensor) -> Tensor:
        """The logits [B, S, V]."""
        own = hidden if self.shard is None else hidden[..., self.shard.inputs]
        logits = shards.project(own, self.projection, self.shard)
        return logits if self.softcap is None else logits.div_(self.softcap).tanh_().mul_(self.softcap)


def unfit_surroundings(model: Any, body: nn.Module, decoder: Decoder) -> str | None:
    """Names what a call of the model would compute beyond the decoder of its body and a `Head`."""
    head = model.get_output_embeddings()
    is_plain = type(head) in (nn.Linear, LmHeadLinearAllreduce)
    if not is_plain or any(type(each) is not nn.Parameter for each in head.parameters()):
        return "the head is no plain linear layer"
    if (head.weight.dtype, head.weight.device) != (decoder.dtype, decoder.device):
        return "the head has another dtype or device than the layers"
    around = {"the model": model, "the head": head, "the base model": body}
    return next(filter(None, (interception(name, module, module is body) for name, module in around.items())), None)
