"""Takes a long rectangle of tokens through a decoder in chunks."""

from bisect import bisect_left
from itertools import pairwise

import torch
from torch import Tensor

from ds_ops.cache.store import Store
from ds_ops.models.batch import Batch
from ds_ops.models.decoder import Decoder

# Tokens of all sequences in one pass: enough for the matrix products to run at full speed, and a bound on their memory.
CHUNK_TOKENS = 8192


def prefill(decoder: Decoder, batch: Batch, store: Store) -> Tensor:
    """The decoder's result, for a batch with one length whose `logit_rows` are all tokens or the last."""
    results = [decoder(chunk, store) for chunk in chunks(batch)]
    return torch.cat(results, 1) if batch.logit_rows is None and len(results) > 1 else results[-1]


def chunks(batch: Batch) -> list[Batch]:
    bounds = chunk_bounds(*batch.tokens.shape[:2])
    if len(bounds) > 1 and batch.images is not None and (allowed := batch.images.bounds()):
        bounds = list(pairwise(sorted({0, *(allowed[bisect_left(allowed, stop)] for _, stop in bounds)})))
    return [_chunk(batch, start, stop) for start, stop in bounds] if len(bounds) > 1 else [batch]


def chunk_bounds(sequences: int, tokens: int) -> list[tuple[int, int]]:
    size = max(CHUNK_TOKENS // sequences, 1)
    return [(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def _chunk(batch: Batch, start: int, stop: int) -> Batch:
    keys, source = batch.lengths + stop, batch.source
    return batch._replace(
        tokens=batch.tokens[:, start:stop],
        positions=batch.positions[:, start:stop],
        lengths=batch.lengths + start,
        mask=None if batch.mask is None else batch.mask[..., :keys],
        key_bias=None if batch.key_bias is None else batch.key_bias[..., :keys],
        real_tokens=None if batch.real_tokens is None else batch.real_tokens[:, start:stop],
        layer_embeddings=None if batch.layer_embeddings is None else batch.layer_embeddings[:, start:stop],
        images=batch.images and batch.images.cut(start, stop),
        # Only a drafter has both a prompt and a source, and that holds the same text.
        source=source and source._replace(lengths=source.lengths + stop - batch.tokens.shape[1]),
    )
