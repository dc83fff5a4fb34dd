"""A new drafter for a target, started from what the target knows."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_ops.models.glide import GlideLlamaConfig, GlideLlamaForCausalLM
from ds_ops.training.blocks import centred
from ds_ops.training.corpus import Rows
from ds_ops.training.hyperparameters import Settings
from ds_ops.training.target import Reading, Target

_WIDEST_DEFAULT = 2048


def drafter_config(
    target: Target, settings: Settings, length: int, glimpse: bool, head_rows: int | None = None
) -> GlideLlamaConfig:
    config, last, rotation = target.model.config, target.last_attention, target.rotation(length)
    hidden = settings.hidden_size or min(-(-config.hidden_size // 8) * 8, _WIDEST_DEFAULT)
    head_size = 128 if last.keeps.head_size == 128 else 64  # so that both models run on the same kernels, as a rule
    return GlideLlamaConfig(
        vocab_size=target.head.vocabulary,
        draft_vocab_size=head_rows,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=settings.layers,
        num_attention_heads=next(heads for heads in range(max(hidden // head_size, 1), 0, -1) if hidden % heads == 0),
        head_dim=head_size,
        max_position_embeddings=target.decoder.keeps.context or length,
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
        glimpse=glimpse,
        large_hidden_size=config.hidden_size,
        large_num_attention_heads=last.heads,
        large_num_key_value_heads=last.keeps.kv_heads,
        large_head_dim=last.keeps.head_size,
        large_attention_scale=last.scale,
        large_rope_inv_freq=rotation.inv_freq.tolist() if rotation else [],
        large_rope_interleaved=bool(rotation and rotation.interleaved),
        large_rope_scale=rotation.scale if rotation else 1.0,
    )


@torch.no_grad()
def new_drafter(
    config: GlideLlamaConfig, vocabulary: Tensor | None, target: Target, rows: Rows, seed: int
) -> tuple[GlideLlamaForCausalLM, dict[str, float]]:
    """In float32, with the paces for `new_optimizers`. `vocabulary` has the tokens of a small head.

    With and without the glimpse, a seed gives the same weights otherwise.
    """
    with target.device:
        drafter = GlideLlamaForCausalLM(config).float()
    if vocabulary is not None:
        drafter.draft_vocabulary = vocabulary.to(target.device, copy=True)
    generator = torch.Generator(target.device).manual_seed(seed)
    for name, weight in drafter.model.layers.named_parameters():
        if weight.dim() == 2 and "cross_attn" not in name:
            gain = 0.1 if name.endswith(("o_proj.weight", "down_proj.weight")) else 0.5
            weight.normal_(std=gain * weight.shape[1] ** -0.5, generator=generator)
    ids, counted = rows.to(target.device)
    reading = target.read(ids)
    paces = {"norm": 5.0} | _start_vocabulary(drafter, target, reading.hidden[counted])
    if config.glimpse:
        paces |= _start_glimpse(drafter, target, reading, generator)
    return drafter, paces


def _start_vocabulary(drafter: GlideLlamaForCausalLM, target: Target, hidden: Tensor) -> dict[str, float]:
    """Gives the embedding and the head the strongest directions of the target's, and returns their paces.

    The last channel starts as a constant, and so serves as the bias that a Llama lacks. Through it the head gives the
    target's mean logits. The other channels are as yet noise to the head, and the final norm turns them down.
    """
    model, width = drafter.model, drafter.config.hidden_size
    constant = width**0.5 / 2  # a quarter of an embedding's squared length
    embedding = target.model.get_input_embeddings().weight[: drafter.config.vocab_size].float()
    embedding = F.normalize(_principal(embedding - embedding.mean(0), width - 1)) * (0.75 * width) ** 0.5
    model.embed_tokens.weight[:, :-1], model.embed_tokens.weight[:, -1] = embedding, constant

    tokens = slice(None) if drafter.draft_vocabulary is None else drafter.draft_vocabulary
    prior = target.logits(hidden.mean(0, keepdim=True))[0, tokens].float()
    head = target.head.weight[tokens].float() * hidden.float().std(0, correction=0) * target.head.scale
    # What all logits share changes no probability, and would cost bfloat16 its digits.
    head, prior = (each - prior.softmax(0) @ each for each in (head, prior))
    head = _principal(head, width - 1)
    drafter.lm_head.weight[:, :-1], drafter.lm_head.weight[:, -1] = head, prior / constant
    model.norm.weight[:-1] = 0.2
    return {"embed_tokens": width**0.5, "lm_head": 0.3 * float(head.norm(dim=1).median())}


def _principal(matrix: Tensor, count: int) -> Tensor:
    """The rows in the basis of their `count` strongest directions, with zeros where there are too few."""
    directions = torch.linalg.eigh((matrix.T @ matrix).double().cpu()).eigenvectors.flip(1)[:, :count]
    return F.pad(matrix @ directions.to(matrix), (0, count - directions.shape[1]))


def _start_glimpse(
    drafter: GlideLlamaForCausalLM, target: Target, reading: Reading, generator: torch.Generator
) -> dict[str, float]:
    """Scales the glimpse to the target's keys and values, whose sizes differ widely between models."""
    score = max(target.last_attention.scale * float(centred(reading.keys).square().sum(3).mean().sqrt()), 1e-3)
    value = max(float(reading.values.float().square().mean().sqrt()), 1e-3)
    for name, weight in drafter.named_parameters():
        if "cross_attn.q_proj" in name:  # not zeros, with which the heads of a group would stay alike
            weight.normal_(std=0.3 / score * weight.shape[1] ** -0.5, generator=generator)
        elif "cross_attn.o_proj" in name:
            weight.zero_()
    return {"cross_attn.q_proj": 1 / score, "cross_attn.o_proj": 3 / value}
