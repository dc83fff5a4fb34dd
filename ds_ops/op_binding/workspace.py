"""DeepSpeed's WorkspaceOp: sets up, frees and rearranges a context's KV workspace."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ds_ops.cache import InferenceContext
from ds_ops.cache.workspace import check_sizes
from ds_ops.op_binding.base import ContextOp, activation_dtype, check_config

if TYPE_CHECKING:
    from deepspeed.ops.transformer.inference.config import DeepSpeedInferenceConfig


class WorkspaceOp(ContextOp):
    """Manages the workspace that SoftmaxContextOp writes. With no config, the first call chooses the dtype."""

    def __init__(
        self, config: "DeepSpeedInferenceConfig | None" = None, *, context: InferenceContext | None = None
    ) -> None:
        super().__init__(config, context)
        if config is not None:
            check_config(config, "dtype")
        self._is_allocated = False

    def allocate_workspace(
        self,
        hidden_dim: int,
        num_heads: int,
        prompt_length: int,
        batch_size: int,
        num_layers: int,
        mp_size: int = 1,
        external_cache: bool = False,
        rank: int = 0,
        max_out_tokens: int = 1024,
        min_out_tokens: int = 1,
    ) -> bool:
        """Starts over with an empty workspace of `max_out_tokens` tokens a sequence, the prompt included."""
        self._is_allocated = self.inference_context.gen_workspace(
            num_layers,
            num_heads,
            batch_size,
            prompt_length,
            hidden_dim,
            mp_size,
            external_cache,
            None if self.config is None else activation_dtype(self.config),
            rank,
            max_out_tokens,
            min_out_tokens,
        )
        return self._is_allocated

    def is_allocated(self) -> bool:
        """Whether this op has allocated or retaken the workspace, and not released it since."""
        return self._is_allocated

    def reset_cache(self) -> None:
        self.inference_context.reset_tokens()

    def release_workspace(self) -> None:
        """Frees the memory and keeps the sizes."""
        self.inference_context.release_workspace()
        self._is_allocated = False

    def retake_workspace(self) -> bool:
        context = self.inference_context
        self._is_allocated = context.workspace is not None
        return context.retake_workspace()

    def repeat_kv_cache(self, source_batch_size: int, repeats: int) -> list[Tensor]:
        """Repeats each of the first rows in place, as `repeat_interleave` does. Returns views [k0, v0, k1, v1, ...]."""
        check_sizes(source_batch_size=source_batch_size, repeats=repeats)
        context = self.inference_context
        workspace, rows, tokens = context.require_workspace(), source_batch_size * repeats, context.tokens
        layers = context.ledger.written_layers()
        if not (tokens and layers):
            raise RuntimeError("repeat_kv_cache needs a completed prompt forward, and no tokens are stored")
        for layer in layers:
            context.ledger.check_holds(layer, source_batch_size, tokens)
        workspace.check_fits(rows, tokens)
        workspace.select_rows(torch.arange(rows) // repeats, tokens)
        context.ledger.record_rows(rows)
        return [tensor[:rows, :, :tokens] for pair in context.get_kv_cache() or () for tensor in pair]
