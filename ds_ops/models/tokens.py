"""The check of token ids against a model's vocabulary."""

import torch
from torch import Tensor


def check_token_ids(ids: Tensor, vocabulary: int) -> None:
    """An id outside the embedding would be a CUDA fault, which no later call survives. This waits for the device."""
    for token in torch.stack((ids.amin(), ids.amax())).tolist():  # aminmax would copy an expanded batch
        if not 0 <= token < vocabulary:
            raise ValueError(
                f"input_ids holds {token}, and the model has tokens 0 to {vocabulary - 1}: "
                "use the model's own tokenizer, or call resize_token_embeddings after adding tokens"
            )
