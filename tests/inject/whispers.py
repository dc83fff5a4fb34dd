"""A small random Whisper, and clips for it."""

import copy

import torch
from transformers import GenerationConfig, WhisperConfig, WhisperForConditionalGeneration

from scripts.small_models import sharpened
from tests.models.twins import inject

WIDTH, FRAMES, MELS = 128, 40, 8
SEQ2SEQ = {"vocab_size": 128, "d_model": WIDTH, "pad_token_id": 0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
}
WHISPER = SEQ2SEQ | {"num_mel_bins": MELS, "max_source_positions": FRAMES // 2, "max_target_positions": 32}


def whispers(device, original="sdpa"):
    """Tokens from 100 on are timestamps."""
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 3}
    torch.manual_seed(0)
    config = WhisperConfig(**WHISPER, **tokens, begin_suppress_tokens=None, attn_implementation=original)
    model = sharpened(WhisperForConditionalGeneration(config))
    model.generation_config = GenerationConfig(
        **tokens, pad_token_id=0, max_length=7, no_timestamps_token_id=99, alignment_heads=[[0, 1], [1, 0]]
    )
    return inject(copy.deepcopy(model), device), model.to(device)


def clips(device, frames=FRAMES):
    features = torch.randn(2, MELS, frames, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(frames) < torch.tensor([[frames], [frames - 10]])
    return {"input_features": features.to(device), "attention_mask": mask.long().to(device)}
