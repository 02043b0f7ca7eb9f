"""What a producer asks for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shunter.tasks.messages import Message, parse_messages
from shunter.tasks.model import JSON_OUTPUT, VISION
from shunter.tasks.money import Nanos
from shunter.tasks.text import Json
from shunter.tasks.tokens import message_tokens, most_tokens, text_tokens

_AROUND_A_SCHEMA = 300


@dataclass(frozen=True, slots=True)
class Constraints:
    max_cost: Nanos | None = None
    max_latency_s: float | None = None
    min_quality: float | None = None
    capabilities: tuple[str, ...] = ()
    exclude_models: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class JsonFormat:
    """A reply in JSON: any object, or a value that fits `schema`."""

    schema: Json = None
    name: str = "reply"
    strict: bool | None = None

    def instruction(self) -> str:
        """The same demand in words, for a model that takes no schema."""
        if self.schema is None:
            return "Reply with one JSON object and nothing else."
        return f"Reply with JSON and nothing else. It must fit this JSON schema: {json.dumps(self.schema)}"


@dataclass(frozen=True, slots=True)
class Request:
    messages: tuple[Message, ...]
    """The new turn. A conversation's history goes between `preamble` and these."""
    preamble: tuple[Message, ...] = ()
    """The system prompt and the examples."""
    model: str | None = None
    max_tokens: int | None = None
    sampling: Mapping[str, Json] = field(default_factory=dict)
    """Parameters under OpenAI's names, as checked by `parameters.py`."""
    format: JsonFormat | None = None
    labels: tuple[str, ...] = ()
    regex: str | None = None
    check: str | None = None
    """The name of one of the operator's functions."""
    constraints: Constraints = Constraints()
    conversation: str | None = None

    @property
    def tokens(self) -> int:
        """Estimated input tokens, without history."""
        schema = text_tokens(self.format.instruction()) if self.format else 0
        return message_tokens(self.preamble + self.messages) + schema

    def most_tokens(self, history: Sequence[Message] = ()) -> int:
        """The most input tokens that can be billed. Providers add words of their own to a schema."""
        schema = len(self.format.instruction()) + _AROUND_A_SCHEMA if self.format else 0
        return most_tokens((*self.preamble, *history, *self.messages)) + schema

    @property
    def needs(self) -> frozenset[str]:
        """The capabilities that were asked for, and those that the content implies."""
        needs = set(self.constraints.capabilities)
        if any(message.images for message in self.preamble + self.messages):
            needs.add(VISION)
        if self.format:
            needs.add(JSON_OUTPUT)
        return frozenset(needs)

    def to_json(self) -> Json:
        """Unset fields are left out, so that adding a field never changes a stored request's digest."""
        return _set_only(
            {
                "messages": [message.to_json() for message in self.messages],
                "preamble": [message.to_json() for message in self.preamble],
                "model": self.model,
                "max_tokens": self.max_tokens,
                "sampling": dict(self.sampling) or None,
                "format": self.format and _fields(self.format),
                "labels": self.labels,
                "regex": self.regex,
                "check": self.check,
                "constraints": _fields(self.constraints) or None,
                "conversation": self.conversation,
            }
        )

    @classmethod
    def from_json(cls, data: Json) -> "Request":
        stored = data.get("constraints", {})
        constraints: Json = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        return cls(
            messages=parse_messages(data["messages"]),
            preamble=parse_messages(data.get("preamble", [])),
            model=data.get("model"),
            max_tokens=data.get("max_tokens"),
            sampling=data.get("sampling", {}),
            format=JsonFormat(**data["format"]) if "format" in data else None,
            labels=tuple(data.get("labels", ())),
            regex=data.get("regex"),
            check=data.get("check"),
            constraints=Constraints(**constraints),
            conversation=data.get("conversation"),
        )


def _fields(value: Constraints | JsonFormat) -> dict[str, Json]:
    return _set_only({name: getattr(value, name) for name in value.__slots__})


def _set_only(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value not in (None, (), [])}
