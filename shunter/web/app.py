"""The application, and the server that runs it."""

import asyncio
import contextlib
import ipaddress
import socket
from collections.abc import AsyncIterator
from importlib.metadata import version
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from shunter.logs import describe, log
from shunter.services import Deployment
from shunter.services.operations import Operations
from shunter.tasks.errors import ConfigError, ShunterError
from shunter.web import batch_api, completions, dashboard, native, operations, pages
from shunter.web.context import Site
from shunter.web.guard import RequestGuard, is_for_programs
from shunter.web.replies import ErrorBody, RefusedError

_PATIENCE_S = 10
"""How long a server that stops lets requests wait for their tasks."""


def make_app(deployment: Deployment, *, loopback: bool) -> FastAPI:
    site = Site(deployment)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        site.overview.close()

    # FastAPI's own pages for the API load their scripts from the internet.
    app = FastAPI(
        title="Shunter",
        version=version("shunter"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        lifespan=lifespan,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    app.state.site = site
    for router in (completions.router, batch_api.router, native.router, operations.router, operations.probes):
        app.include_router(router)
    for router in (dashboard.router, dashboard.public):
        app.include_router(router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.add_middleware(RequestGuard, site=site, loopback=loopback)
    for kind in (RefusedError, ShunterError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)
    # Or the first page would wait for these.
    deployment.routing.profiles()
    pages.load()
    app.openapi()
    return app


def listen(deployment: Deployment, host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not _is_loopback(address[0]) and not Operations(deployment).has_keys():
            raise ConfigError(
                f"Anyone could spend your money at {host}. Make a key first: shunter keys create NAME --operator"
            )
        listener = socket.create_server(address, family=family, backlog=2048)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot listen on {host}, port {port}: {str(cause).partition(' (')[0]}.") from None
    return listener


def make_server(deployment: Deployment, listener: socket.socket) -> uvicorn.Server:
    """Run it with `run([listener])`."""
    app = make_app(deployment, loopback=_is_loopback(listener.getsockname()[0]))
    options = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        ws="none",
        timeout_graceful_shutdown=2 * _PATIENCE_S,
    )

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            asyncio.get_running_loop().call_later(_PATIENCE_S, app.state.site.watcher.interrupt)
            await super().shutdown(sockets)

    return Server(options)


def _is_loopback(address: object) -> bool:
    return ipaddress.ip_address(str(address)).is_loopback


async def _answer_error(request: Request, error: Exception) -> Response:
    refusal = _refusal(error)
    if refusal.status >= 500 and refusal is not error:
        log.error("a request failed", route=getattr(request.scope.get("route"), "path", None), cause=describe(error))
    wants_page = not is_for_programs(request) and "text/html" in request.headers.get("accept", "")
    reply = pages.render(request, "error.html", refusal.status, refusal=refusal) if wants_page else refusal.reply()
    reply.headers.update(getattr(error, "headers", None) or {})
    return reply


def _refusal(error: Exception) -> RefusedError:
    match error:
        case RefusedError():
            return error
        case ShunterError():
            return RefusedError.of(error)
        case HTTPException():
            return RefusedError(
                error.status_code,
                {404: "not_found", 413: "too_large"}.get(error.status_code, "invalid_request"),
                error.detail,
            )
        case RequestValidationError():
            first = error.errors()[0]
            if first["type"] == "json_invalid":
                return RefusedError(400, "invalid_json", f"The body is not JSON, at character {first['loc'][-1]}.")
            if len(first["loc"]) == 1:
                return RefusedError(400, "invalid_json", "The body must be a JSON object, sent as application/json.")
            return RefusedError(
                400, "invalid_request", f"{str(first['loc'][1])!r}: {first['msg']}.", str(first["loc"][1])
            )
    return RefusedError(500, "internal_error", "The server failed; its log says where.")
