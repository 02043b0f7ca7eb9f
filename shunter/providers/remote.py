"""A call to a model behind HTTP, in any provider's format."""

import json
import os
import threading
from collections.abc import Mapping
from dataclasses import replace

from shunter.providers import quirks
from shunter.providers.base import CallResult, Fault, Remedy, Wire
from shunter.providers.events import Emit, EventReader
from shunter.providers.http import Connections, Response
from shunter.providers.limits import allowance
from shunter.tasks.errors import ConfigError
from shunter.tasks.model import Model
from shunter.tasks.money import Usage
from shunter.tasks.outcome import Reply
from shunter.tasks.prompts.prompt import Prompt
from shunter.tasks.prompts.tokens import text_tokens
from shunter.tasks.text import Json, well_formed

_MAX_RESULTS_BYTES = 2_000_000_000


class RemoteProvider:
    def __init__(self, model: Model, wire: Wire) -> None:
        self.model, self._wire = model, wire
        self._key = os.environ.get(model.api_key_env or "", "").strip() or None
        self._url = wire.url(model)
        headers = {"Content-Type": "application/json", "User-Agent": "shunter", **wire.headers(self._key)}
        self._headers = {name.lower(): value for name, value in (*headers.items(), *model.headers.items())}
        self._connections = Connections(model.base_url)
        self._refused: frozenset[str] = frozenset()
        self._refused_lock = threading.Lock()

    def prepare(self) -> None:
        name, variable = self.model.name, self.model.api_key_env
        if variable and not self._key:
            raise ConfigError(f"The model {name!r} needs an API key in {variable}, which is not set.")
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{variable} holds characters that no API key has; copy the key again.")

    def call(self, prompt: Prompt, emit: Emit | None = None) -> CallResult:
        refused, url, stream_fields, events = self._refused, self._url, dict[str, Json](), None
        if emit and "stream" not in refused:
            url, wanted = self._wire.streamed(url)
            events = EventReader(self._wire.assembler(), emit)
            stream_fields = {name: value for name, value in wanted.items() if name not in refused}
        prompt, body = self._build_body(prompt, refused, stream_fields)
        feed = events.feed if events else None
        response = self._connections.request("POST", url, self._headers, encoded(body), prompt.timeout_s, feed)
        if isinstance(response, Fault):
            return CallResult(response, prompt.adjustments)
        return self._call_result(response, events if response.streamed else None, prompt, body, refused)

    def body_for(self, prompt: Prompt) -> Json:
        return self._build_body(prompt, self._refused, {})[1]

    def outcome(self, prompt: Prompt, response: Response) -> CallResult:
        """Interpret the response to a call that a batch API made.

        An error may be about a parameter that was learned to be refused after the call was submitted, so for errors
        nothing counts as already known.
        """
        refused = self._refused if response.status == 200 else frozenset()
        return self._call_result(response, None, *self._build_body(prompt, refused, {}), refused)

    def send(
        self, method: str, url: str, body: bytes | None, headers: Mapping[str, str], timeout_s: float
    ) -> Response | Fault:
        """Send a request that is not a model call, such as one to the batch API."""
        response = self._connections.request(
            method, url, {**self._headers, **headers}, body, timeout_s, max_bytes=_MAX_RESULTS_BYTES
        )
        return response if isinstance(response, Fault) or 200 <= response.status < 300 else self._fault(response)

    def _build_body(
        self, prompt: Prompt, refused: frozenset[str], stream_fields: Mapping[str, Json]
    ) -> tuple[Prompt, Json]:
        prompt = quirks.adapt(prompt, self._wire.parameters, refused, self._wire.max_temperature)
        body = _merged(self._wire.encode(self.model, prompt, refused) | dict(stream_fields), self.model.extra_body)
        if prompt.max_tokens and "max_completion_tokens" in body:
            prompt = replace(prompt, adjustments=(*prompt.adjustments, "renamed max_tokens to max_completion_tokens"))
        return prompt, body

    def _call_result(
        self, response: Response, events: EventReader | None, prompt: Prompt, body: Json, refused: frozenset[str]
    ) -> CallResult:
        if response.status == 200:
            return CallResult(*self._decode(response, events, prompt, prompt.adjustments), allowance(response.headers))
        fault = self._fault(response)
        if fault.code == "rejected" and (new := quirks.refused_by(fault, prompt, body) - refused):
            with self._refused_lock:
                self._refused |= new
            fault = replace(fault, remedy=Remedy.ADJUST, code="parameter_refused")
        return CallResult(fault, prompt.adjustments, allowance(response.headers))

    def _decode(
        self, response: Response, events: EventReader | None, prompt: Prompt, notes: tuple[str, ...]
    ) -> tuple[Reply | Fault, tuple[str, ...]]:
        try:
            reply: Reply = self._wire.decode(events.body() if events else parsed(response.body))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            message = f"Status 200, but not a reply: {self._excerpt(response.body.decode(errors='replace'))}"
            if events:
                message = f"The stream broke off: {self._excerpt(str(events.error or 'it has no end'))}"
            return Fault(Remedy.RETRY, "garbled", message, maybe_billed=True), notes
        if reply.usage == Usage():
            reply = replace(reply, usage=Usage(prompt.input_tokens, text_tokens(reply.as_text or "")))
            notes += ("estimated the usage, which the server left out",)
        request_id = response.headers.get("x-request-id") or response.headers.get("request-id")
        return replace(reply, upstream=reply.upstream or self.model.upstream, request_id=request_id), notes

    def _fault(self, response: Response) -> Fault:
        body = parsed(response.body)
        if isinstance(body, list) and body:
            body = body[0]
        error = body.get("error", body) if isinstance(body, dict) else None
        fields = error if isinstance(error, dict) else {"message": error}
        message = self._excerpt(str(fields.get("message") or response.body.decode(errors="replace")))
        fault = self._wire.fault(response.status, fields, f"HTTP {response.status}: {message}".removesuffix(": "))
        return fault if fault.wait_s is not None else replace(fault, wait_s=response.wait_s())

    def _excerpt(self, text: str) -> str:
        """Shorten an error's text and hide secrets in it. Servers echo keys, and errors are stored and shown."""
        for secret in (self._key, *self.model.headers.values()):
            if secret and len(secret) >= 8:
                text = text.replace(secret, "[hidden]")
        return " ".join(text[:600].split())


def encoded(value: Json) -> bytes:
    return well_formed(json.dumps(value, ensure_ascii=False)).encode()


def parsed(body: bytes) -> Json:
    """Parse a body as JSON, leniently. Return None if that fails."""
    try:
        return json.loads(body.decode("utf-8-sig", "replace"), strict=False, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None


def _merged(body: Json, extra: Mapping[str, Json]) -> Json:
    """Merge `extra_body` into a body, recursively. A null removes a key."""
    merged = dict(body)
    for name, value in extra.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = _merged(merged[name], value)
        else:
            merged[name] = value
    return merged
