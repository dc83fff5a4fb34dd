"""Takes new tokens through the decoder, one launch at a time."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ds_ops import ops
from ds_ops.cache import Workspace
from ds_ops.cache.workspace import KeysAndValues
from ds_ops.models.decoder import Decoder, Inputs, Rotations
from ds_ops.options import Operands, Options, Rotation

# Tokens of all sequences in one pass: enough for the matrix products to run at full speed, and a bound on their memory.
CHUNK_TOKENS = 8192


def run(
    decoder: Decoder,
    inputs: Inputs,
    rotations: Rotations,
    workspace: Workspace,
    past: int,
    *,
    last_only: bool = False,
    crossed: Callable[[int], Sequence[KeysAndValues]] | None = None,
) -> Tensor:
    """The decoder's result for tokens that follow the first `past` in the workspace, where their K and V go too.

    `crossed` gives each layer's keys and values for cross-attention, from the length that the sequences have reached.
    """

    def run_chunk(chunk: Inputs, length: int) -> Tensor:
        look = crossed and partial(_look, crossed(length))
        return decoder(chunk, rotations, partial(_attend, workspace, length), look, last_only=last_only)

    batch, tokens = inputs.tokens.shape[:2]
    size = max(CHUNK_TOKENS // batch, 1)
    if tokens <= size:
        return run_chunk(inputs, past + tokens)
    results = []
    for start in range(0, tokens, size):
        stop = min(start + size, tokens)
        terms = (None if term is None else term[..., : past + stop] for term in (inputs.mask, inputs.key_bias))
        results.append(
            run_chunk(Inputs(inputs.tokens[:, start:stop], inputs.positions[:, start:stop], *terms), past + stop)
        )
    return results[-1] if last_only else torch.cat(results, 1)


def run_uncached(decoder: Decoder, inputs: Inputs, workspace: Workspace | None = None) -> Tensor:
    """The decoder's result for whole sequences. The layers take turns with a workspace of one, and the last stays."""
    batch, tokens = inputs.tokens.shape[:2]
    attend = partial(_attend, workspace or Workspace(1, batch, tokens), tokens, 0)
    return decoder(inputs, decoder.rotations(inputs.positions), lambda _, *arguments: attend(*arguments))


def _attend(
    workspace: Workspace,
    length: int,
    layer: int,
    rotation: Rotation | None,
    options: Options,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> Tensor:
    return ops.attend_cached(Operands(q, *workspace.views(layer, length, k), k, v), rotation, options)


def _look(pairs: Sequence[KeysAndValues], layer: int, rotation: Rotation | None, options: Options, q: Tensor) -> Tensor:
    return ops.attend_cached(Operands(q, *pairs[layer]), rotation, options)
