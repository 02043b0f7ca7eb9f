"""What every request passes before its body is read: where it comes from, its key and its size."""

from urllib.parse import quote

from fastapi import HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shunter.tasks.errors import ShunterError
from shunter.tasks.model import is_loopback
from shunter.tasks.options.permissions import KEYLESS
from shunter.web.context import Site
from shunter.web.replies import RefusedError

COOKIE = "shunter_key"

_PUBLIC = ("/healthz", "/readyz", "/login", "/logout", "/docs", "/openapi.json")
_FOR_PROGRAMS = ("/v1/", "/api/", "/metrics")
_LARGEST_FORM = 10_000
_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
]


def is_for_programs(request: Request) -> bool:
    path: str = request.scope["path"]
    return path.startswith(_FOR_PROGRAMS)


class RequestGuard:
    def __init__(self, app: ASGIApp, site: Site, *, loopback: bool) -> None:
        self._app, self._site, self._loopback = app, site, loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, received = Request(scope), 0
        limit = self._limit(request)
        caching = b"max-age=600" if scope["path"].startswith("/static/") else b"no-store"
        too_large = f"The body is larger than the limit of {limit:,} bytes."

        async def guarded_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS, (b"cache-control", caching)]
            await send(message)

        async def counted_receive() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > limit:
                raise HTTPException(413, too_large)
            return message

        try:
            if int(request.headers.get("content-length", 0)) > limit:
                raise RefusedError(413, "too_large", too_large)
            answer: ASGIApp = await self._admit(request) or self._app
        except ShunterError as error:
            answer = RefusedError.of(error).reply()
        except RefusedError as refusal:
            answer = refusal.reply()
        await answer(scope, counted_receive, guarded_send)

    def _limit(self, request: Request) -> int:
        server = self._site.deployment.config.server
        if not is_for_programs(request):
            return _LARGEST_FORM
        return round(10**6 * (server.max_file_mb if request.scope["path"] == "/v1/files" else server.max_body_mb))

    async def _admit(self, request: Request) -> Response | None:
        path, for_programs = request.scope["path"], is_for_programs(request)
        if not for_programs and _is_cross_site(request):
            raise _foreign()
        if path in _PUBLIC or path.startswith("/static/"):
            return None
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        secret = (
            secret.strip() if scheme.lower() == "bearer" else "" if for_programs else request.cookies.get(COOKIE, "")
        )
        key = await run_in_threadpool(self._site.operations.identify, secret)
        if key is KEYLESS and self._loopback:
            # A foreign name that resolves to this machine would make another site's page count as our own.
            if _is_cross_site(request) or not _names_this_machine(request.headers.get("host", "")):
                raise _foreign()
        elif key is None or key is KEYLESS:
            if request.method == "GET" and not for_programs and "text/html" in request.headers.get("accept", ""):
                return RedirectResponse(f"/login?then={quote(path, errors='replace')}", 303)
            words = "The key is wrong or revoked." if secret else "Give a key, as in 'Authorization: Bearer shk_…'."
            raise RefusedError(401, "invalid_api_key", words)
        request.state.key = key
        return None


def _foreign() -> RefusedError:
    return RefusedError(403, "cross_site", "The request comes from another site, or by a name other than localhost.")


def _names_this_machine(host: str) -> bool:
    try:
        return is_loopback(f"//{host}")
    except ValueError:
        return False


def _is_cross_site(request: Request) -> bool:
    """Following a link to a page is the one thing that another site may make a browser do."""
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not is_link
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
