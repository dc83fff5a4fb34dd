"""Generates with a model that is split over all the ranks. Start it in either way:

torchrun --nproc-per-node 2 examples/tensor_parallel.py
deepspeed --num_gpus 2 examples/tensor_parallel.py
"""

import argparse
import os
import sys

import deepspeed
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ds_ops

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
parser.add_argument("--prompt", default="Once upon a time")
parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher adds it
arguments = parser.parse_args()

ds_ops.install()
try:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    engine = deepspeed.init_inference(
        AutoModelForCausalLM.from_pretrained(arguments.model),
        dtype=torch.bfloat16 if torch.cuda.is_available() else torch.float32,
        tensor_parallel={"tp_size": int(os.environ.get("WORLD_SIZE", "1"))},
        replace_with_kernel_inject=True,
    )
except (OSError, ValueError) as error:  # every rank gets here, so none is left waiting
    sys.exit(str(error))

tokens = engine.generate(**tokenizer(arguments.prompt, return_tensors="pt").to(engine.device), max_new_tokens=20)
if os.environ.get("RANK", "0") == "0":
    print(tokenizer.decode(tokens[0]))
    print(ds_ops.report(engine))
