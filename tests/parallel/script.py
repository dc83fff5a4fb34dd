"""One rank of a user's script, from its start to its end: `python -m tests.parallel.script STORY STORE`.

It runs over NCCL if it sees a GPU, and else over gloo. Each `generate` prints a line of JSON.
"""

import faulthandler
import json
import os
import re
import sys
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist

import ds_ops
from ds_ops.ops import kernels
from ds_ops.runtime import graphs
from tests.models.twins import inject, random_model, token_ids

MARK = "generated: "
HANG = 60  # seconds, not counting the imports
_PAGE = Path(__file__).parents[2] / "docs" / "parallel.md"


def small_model():
    """With this seed no two best logits are close, so that the order of half-precision sums changes no token."""
    return random_model("llama", seed=45)


def request(device):
    return {"input_ids": token_ids(2, 5, device), "max_new_tokens": 8, "do_sample": False}


def own_group_then_destroy_all(device, **start):
    """Starts `torch.distributed` without DeepSpeed, and ends in the usual way."""
    _follow_the_docs("custom_collective")
    dist.init_process_group(**start)
    group = dist.new_group([0, 1])
    engine, failing = (_split(device, tp_group=group) for _ in range(2))
    _generate("first", engine)
    no_capture = mock.patch("ds_ops.runtime.graphs.capture", side_effect=RuntimeError("this rank cannot capture"))
    with no_capture if dist.get_rank() else nullcontext():
        _generate("failed capture", failing)
    _generate("again", engine)
    if dist.get_rank() == 0:
        engine.module.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    assert engine.generate(**request(engine.device)).shape == (2, 13)  # the other rank must not wait for a graph
    dist.destroy_process_group()
    return engine, failing


def destroy_a_subgroup_then_exit(device, backend, **start):
    """Starts through DeepSpeed, and leaves an engine and the world's group to the interpreter's exit."""
    _follow_the_docs("custom_collective")
    _follow_the_docs("deepspeed_shm_comm")
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, **start)
    group = dist.new_group([0, 1])
    in_group, in_world = _split(device, tp_group=group), _split(device, tp_size=2)
    _generate("subgroup", in_group)
    _generate("world", in_world)
    dist.destroy_process_group(group)
    _generate("world again", in_world)
    return in_group, in_world


def batch_then_destroy_all(device, **start):
    """Runs a Batcher, whose thread captures its graphs on the first rank."""
    _follow_the_docs("custom_collective")
    dist.init_process_group(**start)
    engine, asked = _split(device, tp_size=2), request(device)
    with mock.patch.object(graphs.Graph, "replay", autospec=True, side_effect=graphs.Graph.replay) as replay:
        batcher = ds_ops.Batcher(engine, cache_tokens=64)
        results = batcher.generate(asked["input_ids"], ds_ops.Sampling(max_new_tokens=asked["max_new_tokens"]))
    # A thread of gloo's frees a collective after it has ended, which can abort a script that exits next.
    with mock.patch.object(dist.ProcessGroup, "broadcast", side_effect=AssertionError("close() ends in a collective")):
        batcher.close()
    print(MARK + json.dumps({"tokens": [each.tokens for each in results], "replays": replay.call_count}), flush=True)
    dist.destroy_process_group()
    return engine


def _follow_the_docs(switch):
    [example] = [code for code in re.findall(r"(?ms)^```python\n(.*?)^```$", _PAGE.read_text()) if switch in code]
    exec(example, {})


def _split(device, **settings):
    return inject(small_model(), device, torch.float16, tensor_parallel=settings)


def _generate(name, engine):
    before = Counter(kernels.launches)
    tokens = engine.generate(**request(engine.device)).tolist()
    report, launched = ds_ops.report(engine), list(kernels.launches - before)
    call = {"name": name, "tokens": tokens, "loop": report.loop, "reason": report.reason, "kernels": launched}
    print(MARK + json.dumps(call), flush=True)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HANG, exit=True)
    story, store = sys.argv[1:]
    device, backend = ("cuda", "nccl") if torch.cuda.is_available() else ("cpu", "gloo")
    start = {"backend": backend, "init_method": store, "rank": int(os.environ["RANK"]), "world_size": 2}
    engines = globals()[story](torch.device(device), **start)  # alive until the interpreter exits
