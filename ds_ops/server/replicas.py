"""A server as a deployment of Ray Serve, which does the routing. examples/replicas.yaml shows its use."""

import asyncio
import os
import sys
from typing import Any

from ray import serve

from ds_ops.server.options import Options

_LAST_WORDS_SECONDS = 0.3  # for the errors to reach their clients; less than OpenAI's client waits to try again


@serve.ingress()
class Replica:
    """The application in Ray's process, and an engine in a process of its own."""

    async def __init__(self, settings: dict[str, Any]) -> None:  # type: ignore[misc]
        from ds_ops.server.engine.process import EngineProcess

        options = Options(**settings)  # here, so that the key comes from the replica's environment
        self._engine = EngineProcess(options)
        try:
            self._app, self._link = await asyncio.to_thread(self._load, options)
        except BaseException:
            self._engine.close()
            raise
        await self._link.open(self._engine.connection)
        self._watching = asyncio.create_task(self._end_with_engine())

    async def _end_with_engine(self) -> None:
        """Ray would send it requests until three health checks had failed. It stops at once for a process that ends."""
        print(f"error: {await self._link.listening}", file=sys.stderr, flush=True)
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        os._exit(1)

    def _load(self, options: Options) -> tuple[Any, Any]:
        from ds_ops.loading import pretrained
        from ds_ops.server.app import make_app
        from ds_ops.server.engine.link import Link
        from ds_ops.server.protocol.model import Model

        ready = self._engine.ready()
        link = Link(ready, options.capacity)
        model = Model(options.name, pretrained.tokenizer(options.model), ready, options.adapters)
        return make_app(options, model, link), link

    def __serve_build_asgi_app__(self) -> Any:
        return self._app


def build(arguments: dict[str, Any]) -> Any:
    """The arguments are the `serve` command's options, with underscores. Ray has its own for the address."""
    try:
        options = Options(**arguments)
    except TypeError as error:
        raise ValueError(f"the args do not fit ({error}): give model, and any of serve's options") from None
    # One more than the replica holds would get a 429. Ray's default of 5 would leave its batches nearly empty.
    deployment = serve.deployment(Replica, name="Replica", max_ongoing_requests=options.capacity)
    return deployment.bind(arguments)
