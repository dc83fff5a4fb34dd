"""The frozen target: it runs on ds_ops' decoder, so its keys are those that the drafter will see in generation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.cache.store import ScratchStore
from ds_ops.inject.named_model import causal_model
from ds_ops.loading import pretrained
from ds_ops.loading.families import FAMILIES, family_of
from ds_ops.loading.inspection import stock_parts
from ds_ops.loading.kernels import prepare_kernels
from ds_ops.loading.reader import ModelReader, Unserved, check_surroundings
from ds_ops.loading.weights import read_head
from ds_ops.models.batch import Batch
from ds_ops.models.linear import Head, Linear
from ds_ops.options import Choice, Projection, Rotation
from ds_ops.runtime.runner import Runner
from ds_ops.runtime.sampling import Sampling
from ds_ops.runtime.token_step import Request


class Reading(NamedTuple):
    """What the target makes of B sequences of T tokens."""

    hidden: Tensor  # [B, T, width]: the input of its head
    keys: Tensor  # [B, Hkv, T, D] of its last layer, rotated
    values: Tensor


class Target:
    def __init__(self, model: Any, tokenizer: Any, device: torch.device) -> None:
        self.model, self.tokenizer = model.eval().requires_grad_(False).to(device), tokenizer
        try:
            if (family := family_of(model)) is None:
                raise Unserved(f"{type(model).__name__} is not built on a fused family's base model")
            if not family.has_plain_attention:
                raise ValueError(
                    f"a GLIDE drafter reads plain keys and values, which {family.name} does not keep: "
                    "use prompt lookup or an EAGLE drafter"
                )
            body = family.body_of(model)
            self.decoder = ModelReader(body, family, stock_parts(body)).decoder()
            check_surroundings(model, body, self.decoder)
        except Unserved as unserved:
            raise ValueError(f"the target must run on the fused tier, but {unserved}") from None
        self.device, self.last_attention = self.decoder.device, self.decoder.attentions[-1]
        self.head, self._runner = read_head(model, family), Runner(self.decoder, 0)
        prepare_kernels(body, family, device, model.dtype)

    def rotation(self, length: int) -> Rotation | None:
        """Of the last layer, in sequences of this length."""
        return self.decoder.rotations(self._positions(length)).get(self.last_attention.rope)

    @torch.no_grad()
    def read(self, ids: Tensor) -> Reading:
        positions, store = self._positions(ids.shape[1]), ScratchStore(self.decoder.keeps, *ids.shape)
        hidden = self.decoder(Batch(ids, positions, 0, self.decoder.rotations(positions)), store)
        return Reading(hidden, *store.last())

    @torch.no_grad()
    def sample(self, prompts: list[list[int]], tokens: int, temperature: float) -> Tensor:
        """That many tokens after each prompt, [B, tokens] on the CPU. An end token ends nothing."""
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=self.device)
        is_token, ids = ids >= 0, ids.clamp(min=0)
        self.decoder.embedding.check_tokens(ids)
        positions = (is_token.cumsum(1) - 1).clamp(min=0)
        rotations = self.decoder.rotations(self._positions(width + tokens))
        prompt = Batch(ids, positions, 0, rotations, None if is_token.all() else is_token[:, None, None])
        request = Request(prompt, self.head, Sampling(Choice(samples=True, temperature=temperature), tokens))
        steps: list[list[int]] = []
        workspace = GrowingWorkspace(self.decoder.keeps, len(ids), width, width + tokens)
        self._runner.generate(request, workspace, steps.append)
        return torch.tensor(steps, device="cpu").t()

    def logits(self, hidden: Tensor) -> Tensor:
        """Of states [tokens, width]."""
        return self.head(hidden[None])[0]

    def head_for(self, tokens: Tensor | None) -> Head:
        """A head that gives only the logits of these tokens, or with None of all."""
        if tokens is None:
            return self.head
        (bias,), weight = self.head.linear.projection.biases, self.head.weight[tokens].to(self.decoder.dtype)
        return self.head._replace(linear=Linear(Projection((weight,), (None if bias is None else bias[tokens],))))

    def end_tokens(self) -> list[int]:
        """Those at which generation stops, according to the model or to its tokenizer."""
        found: set[int | None] = set()
        for source in (self.model.config, self.model.generation_config, self.tokenizer):
            ids = getattr(source, "eos_token_id", None)
            found.update(ids if isinstance(ids, list | tuple) else [ids])
        return sorted(token for token in found if token is not None and 0 <= token < self.head.vocabulary)

    def _positions(self, length: int) -> Tensor:
        return torch.arange(length, device=self.device)[None]


def load_target(name: str, device: torch.device) -> Target:
    config = pretrained.config(name)
    if config.model_type not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise ValueError(f"--target is a {config.model_type!r} model, and drafters are trained only for {known}")
    tokenizer = pretrained.tokenizer(name) if pretrained.has_tokenizer(name) else None
    dtype = pretrained.usual_dtype(config, device.type != "cpu")
    model = causal_model(name, dtype)
    target = Target(model, tokenizer, device)
    for key, weight in model.named_parameters():
        if not weight.isfinite().all():
            raise ValueError(f"{key} of --target {name} holds NaN or infinity in {dtype}: give another checkpoint")
    return target
