"""What each rank does: it loads its share of the model, and then serves or follows the first. It is slow to import."""

import gc
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ds_ops import inject
from ds_ops.batching.sampling import Sampling
from ds_ops.batching.settings import chat_end_tokens
from ds_ops.batching.speculation.settings import KEYWORDS
from ds_ops.failures import POOL_CURE, failures_explained
from ds_ops.inject import named_model
from ds_ops.inject.batching.adapters import check_folders
from ds_ops.inject.batching.batcher import Batcher
from ds_ops.loading import pretrained
from ds_ops.loading.families import FAMILIES, stated_family
from ds_ops.loading.families.vision_language import VISION_LANGUAGE
from ds_ops.server.engine.relay import Relay
from ds_ops.server.options import Options


def lead(options: Options, connection: socket.socket, is_serving: threading.Event) -> None:
    with failures_explained(POOL_CURE):
        engine, batcher = _load(options)
        with batcher:
            _say("Warming up ...")
            warm_up(batcher)
            ranks = f", {_rank_count()} ranks" if _rank_count() > 1 else ""
            dtype = str(engine.module.dtype).removeprefix("torch.")
            report = inject.report(engine)
            formats = f", weights {report.weights}" if report.weights else ""
            formats += f", cache {report.cache}" if report.cache else ""
            is_serving.set()
            Relay(batcher, connection).serve(f"{dtype}{formats}, {report.path} path{ranks}")
    _end_with_group()


def follow(options: Options) -> None:
    with failures_explained(POOL_CURE):
        _, batcher = _load(options)
        for number in (signal.SIGINT, signal.SIGTERM):  # the first rank needs this one to finish its requests
            signal.signal(number, signal.SIG_IGN)
        batcher.close()
    _end_with_group()


def warm_up(batcher: Batcher) -> None:
    """Does now what would stall the first requests."""
    batcher.submit([0], Sampling(max_new_tokens=3, ignore_eos=True, stop=[])).result()
    with suppress(ValueError):  # a tokenizer that has no grammars is named to each request that wants one
        batcher._intake.job([0], batcher._intake.settings(Sampling(max_new_tokens=1, regex="a")))
    gc.collect()
    gc.freeze()  # a full collection would walk all that the imports have made, between two steps


def _load(options: Options) -> tuple[Any, Batcher]:
    name = options.model
    dtype = named_model.causal_model_dtype(name, options.dtype)
    if stated_family(config := pretrained.config(name)) is None:
        raise ValueError(
            f"{name} cannot be served, because model type {config.model_type!r} is not a fused family: "
            f"give a model of one of the types {', '.join([*FAMILIES, *VISION_LANGUAGE])}"
        )
    if options.drafter is not None:
        named_model.check_drafter(options.drafter)
    check_folders(options.adapters)
    tokenizer = pretrained.tokenizer(name)
    _say(f"Loading the weights of {name} ...")
    split = {"tp_size": _rank_count()}
    model = named_model.causal_model(name, dtype, options.weights, options.cache, tensor_parallel=split)
    _follow_openai(model, tokenizer)
    _say("Injecting it, which compiles any kernels that the cache lacks ...")
    engine = named_model.injected(model, dtype, tensor_parallel=split)
    _say(
        "Making the KV pool ..."
        if options.drafter is None
        else f"Loading {options.drafter}, and making the KV pool ..."
    )
    settings = {
        name: getattr(options, name) for name in ("cache_tokens", "cache_states", "max_running", "adapters", *KEYWORDS)
    }
    return engine, Batcher(engine, tokenizer, **settings)


def _follow_openai(model: Any, tokenizer: Any) -> None:
    """Clients expect sampling by default, and an end at the token that closes a chat's turn."""
    config = model.generation_config
    config.do_sample = True
    config.eos_token_id = chat_end_tokens(config, tokenizer, model.config.get_text_config().vocab_size)


def _rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _end_with_group() -> None:
    """A gloo thread that is still freeing its last message would abort an interpreter that shuts down."""
    if dist.is_initialized():
        dist.destroy_process_group()
        sys.stderr.flush()
        os._exit(0)


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, file=sys.stderr, flush=True)
