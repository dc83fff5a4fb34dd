"""The drafter's pass over whole sequences, in which each token sees of the target what it will see in drafting.

When a round starts, the target has cached the keys before position p. The drafter's queries at p to p + 4 all see just
those. So a sequence is cut into blocks of 5, and a query sees the keys of earlier blocks.
"""

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops.fallback import turn
from ds_ops.models.glide import GlideLlamaForCausalLM
from ds_ops.options import Rotation
from ds_ops.runtime.defaults import DRAFTS
from ds_ops.training.loss import working_dtype
from ds_ops.training.target import Reading

_LATER_PLACE = 0.75  # the importance of a place in a block, over that of the one before it


def drafter_states(
    drafter: GlideLlamaForCausalLM, ids: Tensor, reading: Reading, rotation: Rotation | None, offset: int
) -> Tensor:
    """The input of the head [B, T, hidden size], where rounds start at `offset`, `offset` + 5 and so on.

    It calls the layers itself, since the model's `forward` waits for the GPU to look at the positions.
    """
    model, positions = drafter.model, torch.arange(ids.shape[1], device=ids.device)[None]
    look = None
    if model.glimpse is not None:
        seen = positions[0] - (positions[0] - offset) % DRAFTS
        look = partial(_look, reading, seen, rotation, model.glimpse.scale)
    hidden = model.embed_tokens(ids)
    angles = model.rotary_emb(hidden, positions)
    dtype = working_dtype(ids.device)
    with torch.autocast(ids.device.type, dtype, enabled=dtype is not torch.float32):
        for layer in model.layers:
            hidden = layer(hidden, look=look, attention_mask=None, position_ids=positions, position_embeddings=angles)
    return model.norm(hidden)


def importance(drafter: GlideLlamaForCausalLM, counted: Tensor, offset: int) -> Tensor:
    """Of each position [B, T] in the loss. A draft is of use only if all before it in its round were right."""
    if drafter.model.glimpse is None:  # it computes the same in every place
        return counted.float()
    places = (torch.arange(counted.shape[1], device=counted.device) - offset) % DRAFTS
    return counted * (places * math.log(_LATER_PLACE)).exp()


def centred(keys: Tensor) -> Tensor:
    """The softmax ignores what all keys share, which in some models is so large that it drowns a bfloat16 gradient."""
    keys = keys.float()
    return keys - keys.mean(2, keepdim=True)


def _look(
    reading: Reading, seen: Tensor, rotation: Rotation | None, scale: float, q: Tensor, positions: Tensor
) -> Tensor:
    """Query i attends to the first `seen[i]` keys, and gives zeros if there are none."""
    group = q.shape[2] // reading.keys.shape[1]
    # sdpa's fused kernels take a mask or grouped heads, but not both.
    keys, values = (each.to(q.dtype).repeat_interleave(group, 1) for each in (centred(reading.keys), reading.values))
    if rotation is not None:
        q = turn(q, positions[:, :, None] * rotation.inv_freq, rotation.interleaved, rotation.scale)
    mask = positions < seen.clamp(min=1)[:, None]
    context = F.scaled_dot_product_attention(q.transpose(1, 2), keys, values, mask, scale=scale)
    return context.transpose(1, 2) * (seen > 0)[:, None, None]
