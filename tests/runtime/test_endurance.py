"""An engine serves for long: 1,000 mixed calls on a GPU, and fewer on a CPU, with failures among them."""

import gc
import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch

import ds_ops
from ds_ops.cache import memory
from tests.models.twins import VOCABULARY, inject, left_padded, random_model, token_ids

POSITIONS = 128


class Interrupt:
    """A streamer that acts once some tokens have come."""

    def __init__(self, tokens, act):
        self.tokens, self.act = tokens, act

    def put(self, _):
        self.tokens -= 1
        if self.tokens == 0:
            self.act()

    def end(self):
        pass


@contextmanager
def short_of_memory(device, spare_bytes):
    """On a GPU torch's allocator itself runs out. A CPU cannot be limited so, and only reports too little."""
    if device.type != "cuda":
        with patch.object(memory, "free_bytes", return_value=0):
            yield
        return
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + spare_bytes if spare_bytes else 1
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def held_bytes(device):
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_stats()["requested_bytes.all.current"]
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def reserved_by_owner():
    """The bytes of the graphs' pools and of torch's large segments, and how many tensors its small segments hold.

    The same small tensors lie now in two of those segments and now in three, as the temporaries of their time decide.
    """
    owners = Counter()
    for segment in torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else ():
        owner = "graphs" if any(segment["segment_pool_id"]) else segment["segment_type"]
        tensors = sum(block["state"] == "active_allocated" for block in segment["blocks"])
        owners[owner] += tensors if owner == "small" else segment["total_size"]
    return owners


def fail_in_every_way(engine, draw):
    device = engine.device
    ids = token_ids(2, 6, device)

    def fails(error, message, ids=ids, max_new_tokens=30, **arguments):
        with pytest.raises(error, match=message):
            engine.generate(ids, max_new_tokens=max_new_tokens, **arguments)

    def stop():
        raise KeyboardInterrupt

    fails(ValueError, "temperature", do_sample=True, temperature=-1.0)
    fails(ValueError, "attention_mask is", attention_mask=left_padded([6, 5, 4], device)["attention_mask"])
    fails(ValueError, f"the model has tokens 0 to {VOCABULARY - 1}", ids + VOCABULARY)
    fails(KeyboardInterrupt, None, streamer=Interrupt(draw.randint(2, 20), stop))
    if engine.module.config.model_type == "gpt2":
        fails(ValueError, "the model has positions", token_ids(2, POSITIONS + 1, device))
        fails(ValueError, "the model has positions", token_ids(2, POSITIONS - 5, device))
    with ExitStack() as shortage:  # in the middle of a call
        begin = Interrupt(2, lambda: shortage.enter_context(short_of_memory(device, 0)))
        rows = 2048 if device.type == "cuda" else 2  # so many that the allocator's spare blocks cannot serve
        fails(torch.OutOfMemoryError, None, ids[:1].expand(rows, -1), streamer=begin)
    large = token_ids(1, 100, device).expand(2048, -1)
    workspace_bytes = len(large) * 102 * 2 * 2 * 128 * 2
    with short_of_memory(device, int(draw.uniform(0, 1.03) * workspace_bytes)):  # before the workspace, or after it
        fails(torch.OutOfMemoryError, None, large, max_new_tokens=2)


def serve(engine, calls, draw):
    """The kinds of call are the same each time, so that the engine keeps the same graphs. Their lengths differ."""
    kinds = random.Random(0)
    modes = [{}, {}, {"do_sample": True, "top_p": 0.9}, {"prompt_lookup_num_tokens": 3}, {"num_beams": 2}]
    for _ in range(calls):
        batch, is_padded, mode = kinds.choice([1, 1, 2, 3, 5, 8, 9, 17, 32]), kinds.random() < 0.5, kinds.choice(modes)
        longest, new = draw.randint(2, 80), draw.randint(3, 40)
        lengths = [longest, *(draw.randint(1, longest - 1) if is_padded else longest for _ in range(batch - 1))]
        output = engine.generate(**left_padded(lengths, engine.device), max_new_tokens=new, **mode)
        assert output.shape == (batch, longest + new)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_mixed_calls_and_failures_leave_memory_flat_and_the_answer_the_same(device, family):
    rounds, calls = (10, 100) if device.type == "cuda" else (3, 4)
    model = random_model(family, max_position_embeddings=POSITIONS)
    engine = inject(model, device, torch.bfloat16, max_out_tokens=8)
    question, draw = left_padded([3, 40, 17], device), random.Random(1)
    first = engine.generate(**question, max_new_tokens=50)
    held, reserved = [], []
    for number in range(rounds):
        if device.type == "cuda" and number == rounds // 2:
            draw.seed(1)  # the halves must be alike, since the lengths decide how torch's pool fragments
        fail_in_every_way(engine, draw)
        serve(engine, calls, draw)
        assert torch.equal(engine.generate(**question, max_new_tokens=50), first)
        held.append(held_bytes(device))
        torch.cuda.empty_cache()
        reserved.append(reserved_by_owner())
    print(f"held {held}, reserved {reserved}")
    assert held[-1] <= held[1]
    for owner in reserved[-1]:
        early, late = ([each[owner] for each in half] for half in (reserved[: rounds // 2], reserved[rounds // 2 :]))
        assert max(late) <= max(early), owner
    assert ds_ops.report(engine).path == ("cuda" if device.type == "cuda" else "fallback")


def test_a_deleted_engine_frees_its_memory(device):
    def live_and_end():
        engine = inject(random_model("llama"), device, torch.bfloat16)
        serve(engine, 20 if device.type == "cuda" else 3, random.Random(0))
        return held_bytes(device)

    live_and_end()  # cuBLAS keeps some memory for each stream that it has met
    before = held_bytes(device)
    assert live_and_end() > before
    assert held_bytes(device) == before
