"""Reads what a vision-language model passes to its language model, beyond the arguments of a model of text."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_ops.inject.attention.interface import original_name
from ds_ops.inject.attention.masks import LazyMask
from ds_ops.loading.families.vision_language import InnerFamily
from ds_ops.loading.family import part
from ds_ops.loading.reader import Unserved
from ds_ops.models.decoder import Decoder
from ds_ops.models.images import Images, two_way_mask

DEEPSTACK_ARGUMENTS = ("visual_pos_masks", "deepstack_visual_embeds")
_OTHER_MASK = "attention_mask holds other masks than those of padding, a window and images"


def split_axes(positions: Tensor, batch: int, tokens: int) -> tuple[Tensor | None, Tensor]:
    """Of Qwen's position_ids: those of the text, if they are given, and [3, B or 1, S] in time, height and width."""
    if len(positions) not in (1, 3, 4) or positions.is_floating_point():
        raise Unserved("position_ids does not hold integers on 1, 3 or 4 axes")
    if positions.shape[1] not in (1, batch) or positions.shape[2] != tokens:
        raise ValueError(
            f"position_ids is {list(positions.shape)}, and the input {[batch, tokens]}: give one for each new token"
        )
    return positions[0] if len(positions) == 4 else None, positions[-3:].expand(3, -1, -1)


def read_angles(body: Any, family: InnerFamily, axes: Tensor) -> Tensor | None:
    """None where the axes agree, as they do for text. The model's own module says which turns each frequency."""
    if (axes == axes[0]).all():
        return None
    rotary = part(body, family.rotary)
    angles = axes.to(rotary.inv_freq.device)[..., None].float() * rotary.inv_freq
    return rotary.recomposition_frequencies(angles)[..., : angles.shape[3]]


def read_deepstack(arguments: dict[str, Any], inputs: Tensor, decoder: Decoder) -> Images:
    is_image, given = map(arguments.get, DEEPSTACK_ARGUMENTS)
    if given is None or not len(given):
        return Images()
    if not isinstance(is_image, Tensor) or is_image.dtype is not torch.bool or is_image.shape != inputs.shape[:2]:
        raise Unserved("visual_pos_masks is not one bool for each token")
    shape = int(is_image.sum()), decoder.embedding.table.shape[1]
    if any(not isinstance(each, Tensor) or each.shape != shape for each in given):
        raise Unserved("deepstack_visual_embeds does not have one row for each token of an image")
    if torch.is_grad_enabled() and any(each.requires_grad for each in given):
        raise Unserved("autograd is recording: call the model under torch.no_grad()")
    rows = torch.where(is_image, is_image.flatten().cumsum(0).view(is_image.shape) - 1, -1).to(decoder.device)
    features = tuple(each.to(decoder.device, decoder.dtype) for each in given)
    return Images(features=features, feature_rows=rows) if shape[0] else Images()


def read_built_masks(
    masks: dict[str, Any], config: Any, family: InnerFamily, decoder: Decoder, batch: int, tokens: int, past: int
) -> tuple[Tensor | None, Tensor | None]:
    """Of Gemma's mask for each layer type: the padding [B or 1, 1, 1, T], and the `ahead` of `Images`.

    The masks are built again from those two and compared, so that any other pattern is left to the original forward.
    """
    windows = {kind: layer.window for kind, layer in zip(config.layer_types, decoder.keeps.layers, strict=False)}
    if original_name(config) not in ("sdpa", "eager") or not windows.keys() <= masks.keys():
        raise Unserved("attention_mask lacks a mask of 'sdpa' or 'eager' for each layer type")
    keys, device = past + tokens, decoder.device
    kinds = sorted(windows, key=lambda kind: windows[kind] is not None)  # one that sees every key comes first
    for kind in kinds:
        _check_form(masks[kind], windows[kind], original_name(config), batch, tokens, past)

    if all(_is_causal_band(masks[kind], windows[kind]) for kind in kinds):  # text, whose masks are never built
        paddings = [_band_padding(masks[kind], keys, device) for kind in kinds]
        padding = pad(paddings[0], (keys - paddings[0].shape[3], 0), value=True)
        if not all((padding[..., -each.shape[3] :] == each).all() for each in paddings[1:]):
            raise Unserved(_OTHER_MASK)
        return None if padding.all() else padding, None

    seen = [_seen(masks[kind], tokens, keys, device) for kind in kinds]
    padding, places = seen[0].any(2, keepdim=True), torch.arange(keys, device=device)
    two_way = seen[-1 if family.ahead_needs_window else 0]
    last_seen = keys - 1 - two_way.flip(3).byte().argmax(3)[:, 0]
    ahead = (last_seen - places[past:]).clamp_(min=0) * two_way.any(3)[:, 0]
    ours, furthest = two_way_mask(ahead, past, padding), int(ahead.max())
    for kind, theirs in zip(kinds, seen, strict=True):
        window = windows[kind]
        if window is not None and furthest >= window:  # the op's window has two sides, and Gemma's only one
            raise Unserved("an image has more tokens than the sliding window")
        if window is not None:
            expected = ours & (places > places[past:, None] - window)
        else:
            expected = ours & (places <= places[past:, None]) if family.ahead_needs_window else ours
        if not (theirs == expected).all():
            raise Unserved(_OTHER_MASK)
    return None if padding.all() else padding, ahead if furthest else None


def _check_form(mask: Any, window: int | None, implementation: str, batch: int, tokens: int, past: int) -> None:
    keys = past + tokens
    if mask is None:  # sdpa then aligns the first query with the first key, and has no window
        fits = (tokens == 1 or (not past and implementation == "sdpa")) and keys <= (window or keys)
    else:
        needed = tokens + min(past, (window or keys) - 1)
        fits = isinstance(mask, Tensor) and mask.dim() == 4 and mask.shape[:3] in ((batch, 1, tokens), (1, 1, tokens))
        fits = fits and needed <= mask.shape[3] <= keys
        fits = fits and (mask.is_floating_point() or (mask.dtype is torch.bool and implementation == "sdpa"))
    if not fits:
        raise Unserved(_OTHER_MASK)


def _is_causal_band(mask: Tensor | None, window: int | None) -> bool:
    if mask is None:
        return True
    return isinstance(mask, LazyMask) and mask.band is not None and mask.band[:3] == (True, window, mask.shape[3])


def _band_padding(mask: Any, keys: int, device: torch.device) -> Tensor:
    if mask is not None and mask.band.padding is not None:
        return mask.band.padding.to(device)
    return torch.ones(1, 1, 1, keys if mask is None else mask.shape[3], dtype=torch.bool, device=device)


def _seen(mask: Tensor | None, tokens: int, keys: int, device: torch.device) -> Tensor:
    """bool [B or 1, 1, S, T]. A sliding layer's mask lacks the keys that its cache has dropped."""
    if mask is None:
        return torch.ones(1, 1, tokens, keys, dtype=torch.bool, device=device).tril_(keys - tokens)
    seen = mask = (mask.dense if isinstance(mask, LazyMask) else mask).to(device)
    if mask.is_floating_point():
        seen = mask == 0
        if not (seen | (mask <= torch.finfo(mask.dtype).min)).all():
            raise Unserved(_OTHER_MASK)
    return pad(seen, (keys - seen.shape[3], 0))
