"""The frozen target: it runs on ds_ops' decoder, so its keys are those that the drafter will see in generation."""

from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
import transformers
from deepspeed.inference.engine import InferenceEngine
from torch import Tensor

from ds_ops.cache import Workspace
from ds_ops.inject import install
from ds_ops.inject.tiers import fused_forward, why_no_fused_forward
from ds_ops.loading import pretrained
from ds_ops.loading.families import FAMILIES
from ds_ops.models import passes
from ds_ops.models.decoder import Inputs
from ds_ops.models.head import Head
from ds_ops.options import Rotation


class Reading(NamedTuple):
    """What the target makes of B sequences of T tokens."""

    hidden: Tensor  # [B, T, width]: the input of its head
    keys: Tensor  # [B, Hkv, T, D] of its last layer, rotated
    values: Tensor


class Target:
    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        self.model, self.tokenizer = model.eval().requires_grad_(False), tokenizer
        self.model.generation_config = transformers.GenerationConfig()  # its penalties would bend the samples
        before = InferenceEngine.__init__
        install()
        try:
            deepspeed.init_inference(
                model,
                dtype=model.dtype,
                replace_with_kernel_inject=True,
                keep_module_on_host=device.type == "cpu",
                max_out_tokens=1,  # a workspace for a thousand samples must not start larger than they need
            )
        finally:
            InferenceEngine.__init__ = before
        forward = fused_forward(model)
        decoder = forward.decoder() if forward else why_no_fused_forward(model)
        if decoder is None or isinstance(decoder, str):
            raise ValueError(f"the target must run on the fused tier, but {decoder}")
        self.decoder, self.device, self.last_layer = decoder, decoder.device, decoder.layers[-1]
        self.head = Head.of(model, decoder.family)

    def rotation(self, length: int) -> Rotation | None:
        """Of the last layer, in sequences of this length."""
        positions = torch.arange(length, device=self.device)[None]
        return self.decoder.rotations(positions).get(self.last_layer.layer_type)

    @torch.no_grad()
    def read(self, ids: Tensor) -> Reading:
        batch, length = ids.shape
        positions, workspace = torch.arange(length, device=self.device)[None], Workspace(1, batch, length)
        hidden = passes.run_uncached(self.decoder, Inputs(ids, positions), workspace)
        return Reading(hidden, *workspace.slots(0, 0, length))

    def logits(self, hidden: Tensor) -> Tensor:
        """Of states [tokens, width]."""
        return self.head(hidden[None])[0]


def load_target(name: str, device: torch.device) -> Target:
    config = pretrained.config(name)
    if config.model_type not in FAMILIES:
        raise ValueError(f"--target is a {config.model_type!r} model, and drafters serve only {', '.join(FAMILIES)}")
    folder = Path(name).expanduser()
    has_tokenizer = not folder.is_dir() or any(any(folder.glob(pattern)) for pattern in ("token*", "vocab*"))
    tokenizer = pretrained.tokenizer(name) if has_tokenizer else None
    dtype = pretrained.usual_dtype(config, device.type != "cpu")
    model = pretrained.model(name, dtype)
    target = Target(model, tokenizer, device)
    for key, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise ValueError(f"{key} of --target {name} holds NaN or infinity in {dtype}: give another checkpoint")
    return target
