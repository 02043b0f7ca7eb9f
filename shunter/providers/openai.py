"""OpenAI's chat completions, and the many servers that speak the same format."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from shunter.providers.base import Fault, Remedy, Wire, count, fault_from_status, tool_call
from shunter.tasks.checks.schemas import describes_object, subschemas
from shunter.tasks.messages import Message
from shunter.tasks.model import Model
from shunter.tasks.money import Usage
from shunter.tasks.options.parameters import BOOKKEEPING, SAMPLING
from shunter.tasks.outcome import Reply
from shunter.tasks.prompts.prompt import Prompt
from shunter.tasks.request import JsonFormat
from shunter.tasks.text import Json

_DEFAULT_URL = "https://api.openai.com/v1"

# Where compatible servers put the thinking that they want back during a tool loop.
_THINKING = ("reasoning_content", "reasoning_details")


def url(model: Model) -> str:
    base = urlsplit(model.base_url)  # Azure's has a query, which must stay at the end.
    path = base.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return base._replace(path=f"{path}/chat/completions").geturl()


def headers(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def encode(model: Model, prompt: Prompt, refused: frozenset[str]) -> Json:
    body = {"model": model.upstream, "messages": list(map(_message, prompt.messages)), **prompt.sampling}
    if prompt.max_tokens:
        # OpenAI's reasoning models know only the newer name, and many other servers only the older.
        newer = "max_tokens" in refused or (model.base_url == _DEFAULT_URL and "max_completion_tokens" not in refused)
        body["max_completion_tokens" if newer else "max_tokens"] = prompt.max_tokens
    if prompt.format:
        body["response_format"] = _response_format(prompt.format)
    if prompt.tools:
        options = {"tool_choice": prompt.tool_choice, "parallel_tool_calls": prompt.parallel_tool_calls}
        body["tools"] = [tool.to_json() for tool in prompt.tools]
        body |= {name: value for name, value in options.items() if value is not None}
    return body


def decode(body: Json) -> Reply:
    choice = body["choices"][0]
    message = choice["message"]
    text = message.get("content")
    if isinstance(text, list):
        text = "".join(part["text"] for part in text if part.get("type") == "text")
    if not isinstance(text, str | None) or choice.get("finish_reason") == "error":
        raise TypeError("no usable content")
    usage = body.get("usage")
    finish, calls = choice.get("finish_reason"), message.get("tool_calls") or ()
    thinking = {name: message[name] for name in _THINKING if message.get(name)}
    signatures = [call.get("extra_content") for call in calls]
    return Reply(
        text=text,
        finish=finish if finish in ("length", "content_filter") else "stop",
        usage=Usage(
            input=count(usage, "prompt_tokens"),
            output=count(usage, "completion_tokens"),
            cache_read=count(usage, "prompt_tokens_details", "cached_tokens"),
            cache_write=count(usage, "prompt_tokens_details", "cache_write_tokens"),
            reasoning=count(usage, "completion_tokens_details", "reasoning_tokens"),
        ),
        upstream=str(body.get("model") or ""),
        refusal=str(message["refusal"]) if message.get("refusal") else None,
        logprobs=choice.get("logprobs"),
        tool_calls=tuple(tool_call(c.get("id"), c["function"]["name"], c["function"].get("arguments")) for c in calls),
        sealed={"message": thinking, "calls": signatures} if calls and (thinking or any(signatures)) else None,
    )


def fault(status: int, error: Mapping[str, Json], message: str) -> Fault:
    if "insufficient_quota" in (error.get("type"), error.get("code")):
        return Fault(Remedy.ACCOUNT, "out_of_quota", message)
    # OpenRouter's moderation rejects a single prompt with 403, which otherwise means a bad key.
    if status == 403 and isinstance(error.get("metadata"), dict) and "reasons" in error["metadata"]:
        return Fault(Remedy.MOVE, "rejected", message)
    # A request larger than a whole minute's token limit comes as a rate limit error, but waiting cannot help.
    if error.get("code") == "context_length_exceeded" or "Request too large" in message:
        return Fault(Remedy.MOVE, "too_long", message)
    return fault_from_status(status, message, str(error["param"]) if error.get("param") else None)


def _message(message: Message) -> Json:
    encoded = message.to_json()
    if sealed := message.origin and message.origin.sealed:
        for call, signature in zip(encoded["tool_calls"], sealed["calls"], strict=True):
            if signature:
                call["extra_content"] = signature
        return encoded | sealed["message"]
    return encoded


def _response_format(wanted: JsonFormat) -> Json:
    if wanted.schema is None:
        return {"type": "json_object"}
    name = re.sub(r"[^A-Za-z0-9_-]", "_", wanted.name)[:64]
    strict = _allows_strict(wanted.schema) if wanted.strict is None else wanted.strict
    return {"type": "json_schema", "json_schema": {"name": name, "schema": wanted.schema, "strict": strict}}


def _allows_strict(schema: Json) -> bool:
    """Whether OpenAI's strict mode accepts the schema. It refuses optional fields and open objects."""
    return describes_object(schema) and all(
        part.get("additionalProperties") is False and set(part.get("required", ())) == set(part.get("properties", ()))
        for part in subschemas(schema)
        if describes_object(part)
    )


class _StreamAssembler:
    def __init__(self) -> None:
        self._body: Json = {}
        self._texts: dict[str, list[Json]] = {name: [] for name in ("content", "refusal", "reasoning_content")}
        self._details: list[Json] = []
        self._logprobs: list[Json] = []
        self._calls: list[Json] = []
        self._by_index: dict[Json, Json] = {}
        self._finish: str | None = None

    def take(self, event: Json) -> str:
        self._body |= {name: event[name] for name in ("model", "usage") if event.get(name)}
        choice = (event.get("choices") or [{}])[0]
        delta, self._finish = choice.get("delta") or {}, choice.get("finish_reason") or self._finish
        for name, pieces in self._texts.items():
            pieces.append(delta.get(name) or "")
        self._details += delta.get("reasoning_details") or ()
        self._logprobs += (choice.get("logprobs") or {}).get("content") or ()
        for piece in delta.get("tool_calls") or ():
            call = self._by_index.get(piece.get("index"))
            # Some servers give every call the same index, or none.
            if call is None or piece.get("id") not in (None, "", call["id"]):
                call = self._by_index[piece.get("index")] = {"id": piece.get("id"), "function": {"arguments": ""}}
                self._calls.append(call)
            function = piece.get("function") or {}
            call["function"]["name"] = function.get("name") or call["function"].get("name")
            call["function"]["arguments"] += function.get("arguments") or ""
            call["extra_content"] = piece.get("extra_content") or call.get("extra_content")
        return delta.get("content") or ""

    def body(self) -> Json:
        message: Json = {name: "".join(pieces) or None for name, pieces in self._texts.items()}
        message |= {"tool_calls": self._calls, "reasoning_details": self._details}
        logprobs = {"content": self._logprobs} if self._logprobs else None
        choice = {"message": message, "finish_reason": self._finish, "logprobs": logprobs}
        return self._body | {"choices": [choice]} if self._finish else None


WIRE = Wire(
    default_url=_DEFAULT_URL,
    key_envs=("OPENAI_API_KEY",),
    base_url_env="OPENAI_BASE_URL",
    parameters=frozenset({*SAMPLING, *BOOKKEEPING}),
    url=url,
    headers=headers,
    encode=encode,
    decode=decode,
    fault=fault,
    streamed=lambda url: (url, {"stream": True, "stream_options": {"include_usage": True}}),
    assembler=_StreamAssembler,
)
