"""Anthropic's Messages API."""

import copy
import json
from collections.abc import Mapping
from typing import Literal

from shunter.providers.base import Fault, Remedy, Wire, count, fault_from_status
from shunter.tasks.messages import Part, alternating
from shunter.tasks.model import Model
from shunter.tasks.money import Usage
from shunter.tasks.outcome import Reply
from shunter.tasks.prompt import DEFAULT_MAX_TOKENS, Prompt
from shunter.tasks.schemas import describes_object, subschemas
from shunter.tasks.text import Json

_NAMES = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "stop": "stop_sequences"}
_FINISH: dict[str, Literal["length", "content_filter"]] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}
_BOUNDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "uniqueItems"),
)


def url(model: Model) -> str:
    return f"{model.base_url.removesuffix('/v1')}/v1/messages"


def headers(key: str | None) -> dict[str, str]:
    # The next version, 2026-10-21, refuses temperature, top_p and top_k for every model.
    return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})


def encode(model: Model, prompt: Prompt, refused: frozenset[str]) -> Json:
    system, turns = alternating(prompt.messages)
    messages: list[Json] = [{"role": turn.role, "content": list(map(_block, turn.parts))} for turn in turns]
    if turns[0].role != "user":
        messages.insert(0, {"role": "user", "content": [_block("(The conversation starts.)")]})
    if turns[-1].role == "assistant":
        last = messages[-1]["content"][-1]
        last["text"] = last["text"].rstrip()
    body = {
        "model": model.upstream,
        "max_tokens": prompt.max_tokens or DEFAULT_MAX_TOKENS,
        "messages": messages,
    }
    body |= {_NAMES[name]: value for name, value in prompt.sampling.items()}
    if prompt.format and prompt.format.schema is not None:
        body["output_config"] = {"format": {"type": "json_schema", "schema": _narrowed(prompt.format.schema)}}
    elif prompt.format:
        system = f"{system}\n\n{prompt.format.instruction()}".strip()
    return body | ({"system": system} if system else {})


def decode(body: Json) -> Reply:
    usage = body.get("usage")
    read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
    for_an_hour = min(written, count(usage, "cache_creation", "ephemeral_1h_input_tokens"))
    blocks = body["content"] or ()
    return Reply(
        text="".join(block["text"] for block in blocks if block["type"] == "text") or None,
        finish=_FINISH.get(body.get("stop_reason"), "stop"),
        usage=Usage(
            input=count(usage, "input_tokens") + read + written,
            output=count(usage, "output_tokens"),
            cache_read=read,
            cache_write=written - for_an_hour,
            cache_write_hour=for_an_hour,
            reasoning=count(usage, "output_tokens_details", "thinking_tokens"),
        ),
        upstream=str(body.get("model") or ""),
    )


def fault(status: int, error: Mapping[str, Json], message: str) -> Fault:
    details = error.get("details")
    codes = (
        error.get("type"),
        error.get("code"),
        details.get("error_code") if isinstance(details, dict) else None,
    )
    # An empty balance and the user's own spend limit come as plain 400s: only their words set them apart.
    worded = status == 400 and any(words in message for words in ("credit balance", "API usage limits"))
    if worded or "enforced_spend_limit_reached" in codes or "billing_error" in codes:
        return Fault(Remedy.ACCOUNT, "out_of_quota", message)
    return fault_from_status(status, message)


def _block(part: Part) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if inline := part.inline():
        return {"type": "image", "source": {"type": "base64", "media_type": inline[0], "data": inline[1]}}
    return {"type": "image", "source": {"type": "url", "url": part.url}}


def _narrowed(schema: Json) -> Json:
    """Anthropic takes only closed objects and no bounds. The reply is still checked against the original."""
    schema = copy.deepcopy(schema)
    schema.pop("$schema", None)
    for part in subschemas(schema):
        if describes_object(part) and part.get("properties"):
            part["additionalProperties"] = False
        if bounds := {name: part.pop(name) for name in _BOUNDS if name in part}:
            part["description"] = f"{part.get('description', '')} {json.dumps(bounds)}".strip()
    return schema


WIRE = Wire(
    home="https://api.anthropic.com",
    key_envs=("ANTHROPIC_API_KEY",),
    base_url_env="ANTHROPIC_BASE_URL",
    parameters=frozenset(_NAMES),
    url=url,
    headers=headers,
    encode=encode,
    decode=decode,
    fault=fault,
    max_temperature=1,
)
