"""The routes, the key, and errors in OpenAI's shape, as an ASGI application."""

import secrets
from collections.abc import Callable, Mapping
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ds_ops.server.engine.link import Link
from ds_ops.server.errors import ApiError
from ds_ops.server.exchange import Endpoint
from ds_ops.server.options import Options
from ds_ops.server.protocol import chat, completions, responses
from ds_ops.server.protocol.model import Model
from ds_ops.server.protocol.reply import Reply

_REPLIES: dict[str, Callable[[Model, bytes], Reply]] = {
    "/v1/chat/completions": chat.ChatCompletion,
    "/v1/completions": completions.Completion,
    "/v1/responses": responses.Response,
}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def make_app(options: Options, model: Model, link: Link) -> ASGIApp:
    def failure(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
        link.metrics.errors.labels(error.status).inc()
        return JSONResponse({"error": error.fields()}, error.status, headers or _HEADERS.get(error.status))

    async def handle(request: Request, error: Exception) -> Response:
        if isinstance(error, ApiError):
            return failure(error)
        if isinstance(error, HTTPException):
            message = f"there is no {request.method} {request.url.path}: post to one of {', '.join(_REPLIES)}"
            return failure(ApiError(message, status=error.status_code), error.headers)
        return failure(ApiError(f"the server has failed with {type(error).__name__}: see its log", status=500))

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(model.card, model.names))})

    async def one_model(request: Request) -> Response:
        model.check_name(name := request.path_params["name"])
        return JSONResponse(model.card(name))

    async def health(_: Request) -> Response:
        return failure(link.refusal) if link.refusal else JSONResponse({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(link.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def guarded(route: Route) -> Route:
        unguarded = route.app

        async def with_key(scope: Scope, receive: Receive, send: Send) -> None:
            _check_key(Request(scope), options.api_key)
            await unguarded(scope, receive, send)

        route.app = with_key
        return route

    routes = [
        Route(path, Endpoint(partial(reply, model), link, options.client_timeout), methods=["POST"])
        for path, reply in _REPLIES.items()
    ]
    routes += [Route("/v1/models", models), Route("/v1/models/{name:path}", one_model), Route("/metrics", metrics)]
    handlers = dict.fromkeys((ApiError, HTTPException, Exception), handle)
    return Starlette(routes=[*map(guarded, routes), Route("/health", health)], exception_handlers=handlers)


def _check_key(request: Request, key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if key and not (scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), key.encode())):
        message = "the API key is missing or wrong: send the header Authorization: Bearer KEY"
        raise ApiError(message, status=401, code="invalid_api_key")
