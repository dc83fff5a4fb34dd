"""Runs Whisper's encoder with a slice of the frames on each rank, and compares it with the untouched one.

torchrun --nproc-per-node 2 examples/whisper_sequence_parallel.py
deepspeed --num_gpus 2 examples/whisper_sequence_parallel.py
"""

import argparse
import os
import sys
from typing import Any

import deepspeed
import torch
import transformers
from deepspeed import comm
from torch import Tensor
from torch.nn.functional import gelu

import ds_ops


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="openai/whisper-tiny", help="a name or a folder (%(default)s)")
    default = "float16" if torch.cuda.is_available() else "float32"
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default=default)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun or deepspeed, as --help shows")
    return arguments


def join_ranks() -> torch.device:
    """NCCL needs a GPU for each rank. Ranks that share one, or have none, talk over gloo."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not gpus:
        # DeepSpeed would spend minutes on building an all-reduce of its own, and gloo has one.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo")
        return torch.device("cpu")
    neighbours = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or os.environ["WORLD_SIZE"])
    index = int(os.environ["LOCAL_RANK"]) % gpus
    os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed takes it for the GPU's number
    torch.cuda.set_device(index)
    deepspeed.init_distributed("nccl" if neighbours <= gpus else "gloo")
    return torch.device("cuda", index)


def load_encoder(name: str, dtype: torch.dtype) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        if config.model_type != "whisper":
            raise ValueError(f"It is a {config.model_type} model.")
        return transformers.WhisperModel.from_pretrained(name, dtype=dtype).encoder
    except Exception as error:  # the hub and the weight formats each have errors of their own
        cause = str(error).strip().partition("\n")[0]
        sys.exit(f"cannot load {name!r}; give the name or folder of a Whisper model.\n{cause}")


def use_ulysses(encoder: Any) -> None:
    attention = ds_ops.SequenceParallelAttention()

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float, **_: Any) -> Any:
        return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale=scaling, mask=mask), None

    transformers.AttentionInterface.register("ulysses", attend)
    encoder.set_attn_implementation("ulysses")


def encode_slice(encoder: Any, features: Tensor) -> Tensor:
    """This rank's frames of the encoding of features [B, mel bins, 2 * frames]."""
    # The convolutions see a frame's neighbours, and are cheap, so each rank runs them on the whole clip.
    frames = gelu(encoder.conv2(gelu(encoder.conv1(features)))).transpose(1, 2) + encoder.embed_positions.weight
    frames = frames.tensor_split(comm.get_world_size(), dim=1)[comm.get_rank()]
    for layer in encoder.layers:
        frames = layer(frames, None)
    return encoder.layer_norm(frames)


@torch.no_grad()
def compare(name: str, dtype: torch.dtype, device: torch.device) -> None:
    encoder = load_encoder(name, dtype).to(device)
    config = encoder.config
    torch.manual_seed(0)  # every rank must have the same clip
    features = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions).to(device, dtype)
    untouched = encoder(features).last_hidden_state.float().cpu()

    use_ulysses(encoder)
    slices: list[Any] = [None] * comm.get_world_size()
    torch.distributed.all_gather_object(slices, encode_slice(encoder, features).float().cpu())
    if comm.get_rank() == 0:
        frames = " + ".join(str(each.shape[1]) for each in slices)
        difference = (torch.cat(slices, dim=1) - untouched).norm() / untouched.norm()
        print(f"{frames} frames in {dtype} on {device.type}, over {torch.distributed.get_backend()}")
        print(f"relative difference from one rank: {difference:.1e}")


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()
    device = join_ranks()
    try:
        compare(arguments.model, getattr(torch, arguments.dtype), device)
    except ValueError as error:  # a split that cannot work is refused on every rank
        sys.exit(str(error))
    finally:
        comm.destroy_process_group()


if __name__ == "__main__":
    main()
