"""Times a cold and a warm start, each in a new process with a build cache of its own."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Importing torch, transformers and DeepSpeed and loading the model cost the same with or without ds_ops. They are
# timed apart, and count towards the total.
START = """
import sys, time
marks = [("", time.perf_counter())]
def mark(name): marks.append((name, time.perf_counter()))

import torch
mark("import torch")
import ds_ops
mark("import ds_ops")
import deepspeed, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16).cuda()
mark("import deepspeed and transformers, load the model")
ds_ops.install()
engine = deepspeed.init_inference(model, dtype=torch.bfloat16, replace_with_kernel_inject=True)
mark("install and init_inference")
engine.generate(torch.arange(1, 65, device="cuda")[None], max_new_tokens=1).tolist()
mark("the first token")

steps = {name: end - start for (_, start), (name, end) in zip(marks, marks[1:])}
own = steps["import ds_ops"] + steps["install and init_inference"] + steps["the first token"]
for name, seconds in (*steps.items(), ("in all", sum(steps.values())), ("ds_ops' own share", own)):
    print(f"  {seconds:5.2f} s  {name}")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-14m", help="a model's name or folder")
    model = parser.parse_args().model
    paths = filter(None, (str(Path(__file__).resolve().parent.parent), os.environ.get("PYTHONPATH")))
    with tempfile.TemporaryDirectory() as cache:
        settings = {"DS_OPS_CACHE": cache, "DS_OPS_BACKEND": "cuda", "PYTHONPATH": os.pathsep.join(paths)}
        for name in ("cold", "warm"):
            run = subprocess.run(
                [sys.executable, "-c", START, model], env=os.environ | settings, capture_output=True, text=True
            )
            if run.returncode:
                raise SystemExit(f"the {name} start failed:\n{run.stderr}")
            print(f"{name}:\n{run.stdout}", end="", flush=True)


if __name__ == "__main__":
    main()
