"""OpenAI's chat completions and models."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import anyio
from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from shunter.files.results.lines import about, completion
from shunter.files.rows import openai_body
from shunter.intake.remote import set_fields
from shunter.services.watcher import Chunk, StoppingError, Updates
from shunter.tasks.errors import UnknownModelError, quoted
from shunter.tasks.model import AUTO
from shunter.tasks.outcome import Ending, Reply
from shunter.tasks.result import Result
from shunter.tasks.text import Json
from shunter.web.context import AppState, AppStateDep, IdempotencyKey, TenantDep, TraceParent
from shunter.web.replies import ApiError, JsonReply, listing

router = APIRouter(prefix="/v1", tags=["OpenAI's API"])

_DEADLINE_S = 600
_KEEP_ALIVE_S = 10


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """As in OpenAI's API. It may also have a short row's fields, such as `conversation` or `max_cost_usd`."""

    model_config = ConfigDict(extra="allow")

    model: str = Field(description="auto, or a configured model or group.", examples=[AUTO])
    messages: list[dict[str, Any]] = Field(examples=[[{"role": "user", "content": "Name a bird."}]])
    stream: bool | None = None
    stream_options: StreamOptions | None = None


@router.post("/chat/completions")
async def create_chat_completion(
    body: ChatRequest,
    request: Request,
    state: AppStateDep,
    tenant: TenantDep,
    trace: TraceParent,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Route one task, and wait up to ten minutes for it.

    Closing the connection cancels it, unless it has an Idempotency-Key.
    """
    fields = openai_body(set_fields(body.model_copy(update={"stream": None, "stream_options": None})))
    fields |= {"deadline": _DEADLINE_S, "idempotency_key": idempotency_key}
    task = await run_in_threadpool(tenant.submit, None, fields, trace, stream=bool(body.stream), fail_fast=True)
    events = _events(state, task, streamed=bool(body.stream), keep_task=bool(idempotency_key))
    headers = {"x-request-id": task}
    # Until there is something to send, an error can still have its own status.
    first = await _unless_disconnected(request, events, skip_keep_alives=not body.stream)
    if body.stream and not (isinstance(first, Result) and _as_api_error(first)):
        usage = bool(body.stream_options and body.stream_options.include_usage)
        stream = _Stream(task, body.model, usage).lines(first, events)
        return StreamingResponse(stream, media_type="text/event-stream", headers=headers | {"x-accel-buffering": "no"})
    await events.aclose()
    assert isinstance(first, Result)
    if api_error := _as_api_error(first):
        reply = api_error.reply()
        reply.headers.update(headers)
        return reply
    assert first.reply
    return JsonReply(completion(task, first.reply, first.finished_at or 0) | _extra(first), headers=headers)


@router.get("/models")
def list_models(state: AppStateDep) -> Response:
    """`auto`, each configured model, and each group."""
    models = _models(state)
    return listing(models, len(models))


@router.get("/models/{name:path}")
def retrieve_model(name: str, state: AppStateDep) -> Response:
    for model in _models(state):
        if model["id"] == name:
            return JsonReply(model)
    raise UnknownModelError(f"The model {quoted(name)} is not configured.")


def _models(state: AppState) -> list[Json]:
    models = state.deployment.config.models
    owners = {AUTO: "shunter"} | {name: model.provider for name, model in models.items()}
    owners |= {group: "shunter" for model in models.values() for group in sorted(model.groups) if group not in owners}
    return [{"id": name, "object": "model", "created": 0, "owned_by": owner} for name, owner in owners.items()]


async def _events(
    state: AppState, task: str, *, streamed: bool, keep_task: bool
) -> AsyncGenerator[Chunk | Result | None]:
    """Yield the task's chunks and its result, and None after each silence, as a keep-alive.

    Closing the generator before the answer is known cancels the task, unless `keep_task`.
    """
    answered = keep_task
    try:
        with state.watcher.follow(task, streamed=streamed) as updates:
            while True:
                event = await _next(updates)
                answered |= isinstance(event, Result) or bool(event and event.reply)
                yield event
    finally:
        if not answered:
            with anyio.CancelScope(shield=True):
                await run_in_threadpool(state.deployment.control.cancel, task)


async def _next(updates: Updates) -> Chunk | Result | None:
    with anyio.move_on_after(_KEEP_ALIVE_S):
        if isinstance(event := await updates.get(), StoppingError):
            raise ApiError(503, "unavailable", "The server is stopping, and has cancelled the task. Send it again.")
        if isinstance(event, Exception):
            raise event
        return event
    return None


async def _unless_disconnected(
    request: Request, events: AsyncGenerator[Chunk | Result | None], *, skip_keep_alives: bool
) -> Chunk | Result | None:
    """Return the first event, or raise if the client disconnects first."""

    async def first() -> Chunk | Result | None:
        while (event := await anext(events)) is None and skip_keep_alives:
            pass
        return event

    waiting, disconnect = asyncio.create_task(first()), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((waiting, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if waiting.done():
            return waiting.result()
        raise ApiError(499, "disconnected", "The client has left.")
    finally:
        waiting.cancel()
        disconnect.cancel()


def _as_api_error(result: Result) -> ApiError | None:
    """Return the error for a failed task. As at OpenAI, an empty, cut-off or refused reply is no error."""
    error = result.error
    if error is None or (result.reply and error.code in (Ending.EMPTY, Ending.CUT_OFF, Ending.REFUSED)):
        return None
    code = {"key_budget": "insufficient_quota", "too_long": "context_length_exceeded"}.get(error.code, error.code)
    return ApiError(error.http_status, code, error.message)


def _extra(result: Result) -> Json:
    return {"shunter": about(result)}


class _Stream:
    """Turns a task's events into OpenAI's server-sent chunks."""

    def __init__(self, task: str, model: str, with_usage: bool) -> None:
        self._task, self._model, self._with_usage = task, model, with_usage
        self._created, self._sent, self._call = int(time.time()), list[str](), 0
        self._length = 0

    async def lines(
        self, first: Chunk | Result | None, events: AsyncGenerator[Chunk | Result | None]
    ) -> AsyncIterator[str]:
        async with contextlib.aclosing(events):
            yield self._chunk({"role": "assistant", "content": ""})
            event = first
            while not isinstance(event, Result) and not (event and event.reply):
                if event and self._sent and event.call != self._call:
                    break
                if event is None:
                    yield ": waiting\n\n"
                elif event.start == self._length:  # After a gap, the rest comes with the result.
                    self._call, self._length = event.call, self._length + len(event.text)
                    self._sent.append(event.text)
                    yield self._chunk({"content": event.text})
                try:
                    event = await anext(events)
                except ApiError as api_error:
                    yield _line(api_error.body())
                    return
            yield self._ending(event)

    def _ending(self, event: Chunk | Result) -> str:
        api_error, reply, sent = (
            _as_api_error(event) if isinstance(event, Result) else None,
            event.reply,
            "".join(self._sent),
        )
        # The stored reply can be shorter than what was streamed, since text after its JSON is dropped.
        fits = reply and ((reply.text or "").startswith(sent) or sent.startswith(reply.text or "\0"))
        if api_error or not reply or not fits:
            broken = ApiError(
                502, "stream_broken", "The model failed in the middle of its reply. Send the request again."
            )
            return _line((api_error or broken).body())
        return "".join(self._rest(reply, sent, _extra(event) if isinstance(event, Result) else {}))

    def _rest(self, reply: Reply, sent: str, extra: Json) -> list[str]:
        self._model, text, lines = reply.upstream, reply.text or "", []
        if text.startswith(sent) and text != sent:
            lines.append(self._chunk({"content": text[len(sent) :]}))
        if reply.thinking:
            lines.append(self._chunk({"reasoning_content": reply.thinking}))
        if reply.refusal:
            lines.append(self._chunk({"refusal": reply.refusal}))
        lines += [
            self._chunk({"tool_calls": [{"index": n, **call.to_json()}]}) for n, call in enumerate(reply.tool_calls)
        ]
        last = {"index": 0, "delta": {}, "finish_reason": reply.finish, "logprobs": reply.logprobs}
        lines.append(self._chunk({}, choices=[last], **extra))
        if self._with_usage:
            lines.append(self._chunk({}, choices=[], usage=completion(self._task, reply, 0)["usage"]))
        return [*lines, "data: [DONE]\n\n"]

    def _chunk(self, delta: Json, **more: Json) -> str:
        head = {"id": f"chatcmpl-{self._task}", "object": "chat.completion.chunk", "created": self._created}
        return _line(
            head | {"model": self._model, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} | more
        )


def _line(event: Json) -> str:
    return f"data: {json.dumps(event, separators=(',', ':'))}\n\n"
