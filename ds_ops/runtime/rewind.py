"""Brings recurrent states back to the last token of a generation.

The device runs ahead of the host, and a round ahead of a stop. Keys and values past the end are simply never shown, but
a state cannot be cropped. So it is computed again from the one after the prompt, with the output as one more prompt.
"""

import torch
from torch.nn.functional import pad

from ds_ops.cache.growing import GrowingWorkspace
from ds_ops.models.batch import LAST_TOKEN, Batch
from ds_ops.models.decoder import Decoder
from ds_ops.runtime.prefill import prefill


def rewind(decoder: Decoder, prompt: Batch, workspace: GrowingWorkspace, steps: list[list[int]]) -> None:
    """The workspace must have kept its states after the prompt. It then has those after these tokens."""
    workspace.return_to_kept_states()
    if not steps:
        return
    tokens = torch.tensor(steps, device=decoder.device).t()
    tokens = tokens.where((tokens >= 0) & (tokens < len(decoder.embedding.table)), 0)  # as a step feeds such padding
    positions = prompt.positions[:, -1:] + torch.arange(1, len(steps) + 1, device=decoder.device)
    mask = None if prompt.mask is None else pad(prompt.mask, (0, len(steps)), value=True)
    output = Batch(tokens, positions, prompt.total_length, prompt.rotations, mask, logit_rows=LAST_TOKEN)
    prefill(decoder, output, workspace)
