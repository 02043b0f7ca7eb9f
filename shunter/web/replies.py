"""JSON replies, and errors in OpenAI's shape, which every route uses."""

import json
from typing import Any

from fastapi import Response
from pydantic import BaseModel

from shunter.tasks.errors import ConfigError, NotFoundError, ShunterError, UnavailableError, UnknownModelError
from shunter.tasks.text import Json

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "insufficient_quota"}


class JsonReply(Response):
    """A JSON response in ASCII, since users' text may hold lone surrogates that UTF-8 cannot encode."""

    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.headers: dict[str, str] = {}

    @classmethod
    def of(cls, error: ShunterError) -> "ApiError":
        """Map an error to its HTTP status. Database and config errors name server paths, so their text is withheld."""
        if isinstance(error, UnknownModelError):
            return cls(404, "model_not_found", str(error), "model")
        if isinstance(error, NotFoundError):
            return cls(404, "not_found", str(error))
        if isinstance(error, UnavailableError):
            return cls(503, "unavailable", "The database cannot be reached. Try again.")
        if isinstance(error, ConfigError):
            return cls(503, "misconfigured", "The server's config cannot be used for this; its log says why.")
        return cls(400, "invalid_request", str(error))

    def body(self) -> Json:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def reply(self) -> Response:
        # The workers have already tried again, and an SDK's retry would be a new task, paid for again.
        headers = {"x-should-retry": str(self.code == "unavailable").lower()}
        return JsonReply(
            self.body(), self.status, headers | ({"www-authenticate": "Bearer"} if self.status == 401 else {})
        )


def listing(items: list[Json], limit: int) -> Response:
    """Return one page of a list. Fetch `limit + 1` items, so that the extra one shows whether there are more."""
    page = items[:limit]
    ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else dict.fromkeys(("first_id", "last_id"))
    return JsonReply({"object": "list", "data": page, "has_more": len(items) > limit, **ends})
