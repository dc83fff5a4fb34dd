"""`python -m ds_ops serve`. What is slow to import waits until the engine's process has been started."""

import argparse
import math
import os
from dataclasses import fields
from importlib.util import find_spec

from ds_ops.commands import options
from ds_ops.commands.console import importing_deepspeed, say
from ds_ops.server import listener as listening
from ds_ops.server.engine.process import EngineProcess
from ds_ops.server.options import KEY_VARIABLE, Options

ABOUT = "serve a model over OpenAI's protocol, with continuous batching"
_PACKAGES = "starlette", "uvicorn", "httptools", "uvloop", "prometheus_client"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Under torchrun or deepspeed, the model is split over the ranks, and the first one listens."
    port = options.number(int, lambda value: 0 <= value < 2**16, "a port from 0 to 65535")
    size = options.number(int, lambda value: value >= 0, "a whole number from 0")
    seconds = options.number(float, lambda value: 0 <= value < math.inf, "a number of seconds from 0")

    def add(flag: str, metavar: str, about: str, **settings: object) -> None:
        default = " (default: %(default)s)" if "default" in settings else ""
        parser.add_argument(flag, metavar=metavar, help=about + default, **settings)  # type: ignore[arg-type]

    add("model", "MODEL", "a model's name or folder")
    add("--host", "HOST", "0.0.0.0 opens it to other machines", default="127.0.0.1")
    add("--port", "N", "0 takes a free one", type=port, default=8000)
    add("--api-key", "KEY", f"what clients must send (default: ${KEY_VARIABLE}, which ps does not show)")
    add("--served-name", "NAME", "what requests call the model (default: MODEL)")
    options.add_dtype_option(parser)
    options.add_format_options(parser)
    options.add_adapter_option(parser, "served as the model NAME")
    options.add_speculation_options(parser)
    options.add_pool_options(parser)
    add("--max-running", "N", "the sequences in one step", type=options.count, default=Options.max_running)
    add("--max-queue", "N", "further open sequences; more get a 429", type=size, default=Options.max_queue)
    add("--client-timeout", "SECONDS", "how long a client may stall", type=seconds, default=Options.client_timeout)
    add("--shutdown-timeout", "SECONDS", "how long open requests may go on after SIGTERM", type=seconds, default=20)


def run(arguments: argparse.Namespace) -> int:
    given = {field.name: vars(arguments)[field.name] for field in fields(Options)}
    settings = Options(**{name: value for name, value in given.items() if value is not None})
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ValueError(f'the server needs {", ".join(missing)}: run `pip install ".[serve]"` in ds_ops\' folder')
    if os.environ.get("RANK", "0") != "0":
        with importing_deepspeed():
            from ds_ops.server.engine import ranks
        ranks.follow(settings)
        return 0
    with listening.bind(arguments.host, arguments.port, settings.client_timeout) as listener:
        if not listening.is_local(listener) and settings.api_key is None:
            cure = f"set {KEY_VARIABLE} or --api-key"
            say(f"warning: anyone who can reach {arguments.host} can use this server: {cure}")
        say("Starting the engine ...")
        with EngineProcess(settings) as engine:
            from ds_ops.loading import pretrained
            from ds_ops.server import lifetime

            ready, tokenizer = engine.ready(), pretrained.tokenizer(settings.model)
            lifetime.serve(settings, tokenizer, ready, engine.connection, listener, arguments.shutdown_timeout)
    return 0
