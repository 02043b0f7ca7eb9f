"""How a call ended, and the checks that decide whether its reply is an answer."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Literal

from shunter.tasks.checks import answers, patterns, schemas
from shunter.tasks.errors import quoted
from shunter.tasks.money import Usage
from shunter.tasks.request import Request
from shunter.tasks.text import Json, fields_of
from shunter.tasks.tools import ToolCall


class Ending(StrEnum):
    """The status of a row in the ledger."""

    OPEN = "open"
    """The request has been sent, or is about to be."""
    UNKNOWN = "unknown"
    """No usable response came back, so the provider may have billed the call."""
    ERROR = "error"
    """The provider rejected the request, or never got it. It costs nothing."""
    ANSWERED = "answered"
    CUT_OFF = "cut_off"
    EMPTY = "empty"
    REFUSED = "refused"
    INVALID = "invalid"
    """The reply is not one of the labels, is not the requested JSON, or fails the task's own check."""


BAD_REPLIES = (Ending.CUT_OFF, Ending.EMPTY, Ending.REFUSED, Ending.INVALID)
"""A task that failed with one of these was paid for. Any other failure is worth retrying later."""


_HTTP_STATUSES: dict[str, int] = {
    **dict.fromkeys(("no_model_fits", "no_material", "rejected", "too_long", "bad_tool_results", "over_budget"), 400),
    **dict.fromkeys(map(str, BAD_REPLIES), 422),
    "cancelled": 409,
    "key_budget": 429,
    "expired": 504,
}


@dataclass(frozen=True, slots=True)
class Reply:
    text: str | None
    finish: Literal["stop", "length", "content_filter", "tool_calls"]
    usage: Usage
    upstream: str
    request_id: str | None = None
    refusal: str | None = None
    logprobs: Json = None
    tool_calls: tuple[ToolCall, ...] = ()
    sealed: Json = None
    """The signed thinking behind the tool calls."""

    @property
    def as_text(self) -> str | None:
        """The reply as one piece of text: its tool calls as JSON if it has any, otherwise its text."""
        calls = [{"name": call.name, "arguments": call.parsed() or call.arguments} for call in self.tool_calls]
        return json.dumps(calls, ensure_ascii=False) if calls else self.text

    def to_json(self) -> Json:
        return fields_of(self) | {"usage": fields_of(self.usage), "tool_calls": list(map(fields_of, self.tool_calls))}

    @classmethod
    def from_json(cls, data: Json) -> "Reply":
        calls = tuple(ToolCall(**call) for call in data["tool_calls"])
        return cls(**{**data, "usage": Usage(**data["usage"]), "tool_calls": calls})


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a task has no answer."""

    code: str
    message: str

    @property
    def http_status(self) -> int:
        return _HTTP_STATUSES.get(self.code, 502)


CANCELLED = Failure("cancelled", "It was cancelled.")
EXPIRED = Failure("expired", "Its deadline passed before it had an answer.")
EARLIER_TURN_FAILED = Failure("earlier_turn_failed", "An earlier turn of the conversation got no reply.")
SLOW_PATTERN = Failure(Ending.INVALID, "A pattern took too long on the reply. Avoid nested repeats, such as (a+)+.")
"""The task's own pattern is at fault, so no other model is asked."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """The result of checking a reply."""

    ending: Ending
    reply: Reply
    """Its text is cut down to the label or the JSON, if the task asked for one."""
    failure: Failure | None = None


@dataclass(frozen=True, slots=True)
class Outcome:
    """One piece of evidence for the learner: how a call went, or a score given to it afterwards."""

    task: int
    model: str
    category: str
    succeeded: bool | None
    """None when this only scores an earlier call."""
    latency_s: float | None = None
    output_tokens: int | None = None
    score: float | None = None
    previous_score: float | None = None
    """The score that this one replaces."""
    agreed: float | None = None
    """Whether the reply was as good as the reference's, where both were asked and nothing scores them."""
    tenant: int | None = None
    """If set, the score counts only for this API key's tasks."""


def check_reply(request: Request, reply: Reply, check: Callable[[str], object] | None = None) -> Verdict:
    """Decide whether a reply that came with status 200 is an answer."""
    if reply.tool_calls and reply.finish != "content_filter":
        return _check_tool_calls(request, reply)
    try:
        verdict = _check_form(request, reply)
        text = verdict.reply.text or ""
        if not verdict.failure and request.regex and not patterns.search(request.regex, text):
            return _failed(reply, Ending.INVALID, "The reply does not match the regular expression.")
    except patterns.SlowPatternError:
        return Verdict(Ending.INVALID, reply, SLOW_PATTERN)
    if not verdict.failure and check and not check(text):
        return _failed(reply, Ending.INVALID, f"The reply fails the check {request.check!r}.")
    return verdict


def _failed(reply: Reply, ending: Ending, message: str) -> Verdict:
    return Verdict(ending, reply, Failure(ending.value, message))


def _check_tool_calls(request: Request, reply: Reply) -> Verdict:
    if reply.finish == "length":
        return _failed(reply, Ending.CUT_OFF, "The reply reached its token limit inside a tool call.")
    if request.tool_choice == "none":
        when = "though it was told not to"
        if request.steps:
            when = f"after its cap of {request.max_steps} steps (max_steps)"
        return _failed(reply, Ending.INVALID, f"The model called a tool {when}.")
    known = {tool.name for tool in request.tools}
    unknown = [call.name for call in reply.tool_calls if call.name not in known]
    # When the worker runs the tools, it tells the model about an unknown one, and the loop goes on.
    if unknown and not request.granted:
        message = f"The model called {quoted(unknown[0])}, which is none of the task's tools."
        return _failed(reply, Ending.INVALID, message)
    return Verdict(Ending.ANSWERED, replace(reply, finish="tool_calls"))


def _check_form(request: Request, reply: Reply) -> Verdict:

    text = reply.text or ""
    cut_off = reply.finish == "length"
    if reply.refusal or reply.finish == "content_filter":
        return _failed(reply, Ending.REFUSED, f"The model refused: {reply.refusal or 'its content filter stopped it'}")

    problem = None
    if not text.strip():
        problem = Ending.EMPTY, "The reply was empty."
    elif request.format:
        found = answers.json_text(text)
        schema = {"type": "object"} if request.format.schema is None else request.format.schema
        if found is None:
            problem = Ending.INVALID, "The reply is not JSON."
        elif violation := schemas.violation(schema, answers.json_value(found)):
            problem = Ending.INVALID, f"The reply does not fit the schema at {violation}"
        else:
            return Verdict(Ending.ANSWERED, replace(reply, text=found))
    elif request.labels:
        if (label := answers.label_of(text, request.labels)) is not None:
            return Verdict(Ending.ANSWERED, replace(reply, text=label))
        problem = Ending.INVALID, f"The reply is none of the labels {', '.join(request.labels)}."

    if problem and cut_off:
        return _failed(reply, Ending.CUT_OFF, "The reply reached its token limit before it gave an answer.")
    if problem:
        return _failed(reply, *problem)
    return Verdict(Ending.CUT_OFF if cut_off else Ending.ANSWERED, reply)
