"""What a producer asks for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from shunter.tasks.messages import Message, parse_messages
from shunter.tasks.model import JSON_OUTPUT, TOOLS, VISION
from shunter.tasks.money import Nanos
from shunter.tasks.prompts.tokens import cautious_message_tokens, message_tokens, most_tokens, text_tokens
from shunter.tasks.text import Json, fields_of
from shunter.tasks.tools import FILE_TOOLS, Origin, Tool, parse_tool

_AROUND_A_SCHEMA = 300
_AROUND_TOOLS = 700


@dataclass(frozen=True, slots=True)
class Constraints:
    max_cost: Nanos | None = None
    max_latency_s: float | None = None
    min_quality: float | None = None
    capabilities: tuple[str, ...] = ()
    exclude_models: tuple[str, ...] = ()


UNCONSTRAINED = Constraints()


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
    constraints: Constraints = UNCONSTRAINED
    conversation: str | None = None
    tools: tuple[Tool, ...] = ()
    """As stored, the caller's. Hydration adds the definitions of those that are granted."""
    granted: tuple[str, ...] = ()
    """The tools that run in the worker."""
    tool_choice: Json = None
    parallel_tool_calls: bool | None = None
    max_steps: int | None = None
    workspace: str | None = None
    documents: Mapping[str, str] = field(default_factory=dict)
    strategy: str | None = None
    """None for a task that never fans out."""
    stream: bool = False
    """Whether someone reads the reply as it is written."""
    steps: tuple[Message, ...] = ()
    """The worker's tool loop so far. Hydration adds them, and they are shortened to fit a window."""

    @property
    def turn(self) -> tuple[Message, ...]:
        """`messages`, with the documents before the user's first words."""
        if not self.documents:
            return self.messages
        shown = (f"<document name={json.dumps(name)}>\n{text}\n</document>" for name, text in self.documents.items())
        return Message("user", ("\n\n".join(shown),)), *self.messages

    @property
    def loop(self) -> Origin | None:
        """The model whose tool calls this request answers."""
        for message in reversed(self.messages + self.steps):
            if message.role != "tool":
                return message.origin
        return None

    @property
    def tokens(self) -> int:
        """Estimated input tokens, without history and steps."""
        return message_tokens(self.preamble + self.turn) + text_tokens(self._schemas())

    @property
    def cautious_tokens(self) -> int:
        return cautious_message_tokens(self.preamble + self.turn) + text_tokens(self._schemas())

    def most_tokens(self, history: Sequence[Message] = ()) -> int:
        """The most input tokens that can be billed. Providers add words of their own to schemas and tools."""
        messages = (*self.preamble, *history, *self.turn, *self.steps)
        uses_tools = self.tools or any(message.tool_calls for message in messages)
        around = _AROUND_A_SCHEMA * bool(self.format) + _AROUND_TOOLS * bool(uses_tools)
        return most_tokens(messages) + len(self._schemas()) + around

    @property
    def can_wait(self) -> bool:
        """Whether it suits a batch API. Turns, loops and children follow one another, and would each take hours."""
        limited = self.constraints.max_latency_s or self.constraints.max_cost is not None
        return not (self.conversation or self.granted or self.strategy or limited)

    def without_files(self) -> "Request":
        """What is left to ask of a model when children read the material."""
        tools = tuple(tool for tool in self.tools if tool.name not in FILE_TOOLS)
        granted = tuple(name for name in self.granted if name not in FILE_TOOLS)
        return replace(self, tools=tools, granted=granted, documents={}, workspace=None)

    def _schemas(self) -> str:
        tools = "".join(json.dumps(tool.to_json()) for tool in self.tools)
        return tools + self.format.instruction() if self.format else tools

    @property
    def needs(self) -> frozenset[str]:
        """The capabilities that were asked for, and those that the content implies."""
        needs = set(self.constraints.capabilities)
        if any(message.images for message in self.preamble + self.messages):
            needs.add(VISION)
        if self.format:
            needs.add(JSON_OUTPUT)
        if self.tools or self.granted:
            needs.add(TOOLS)
        return frozenset(needs)

    def to_json(self) -> Json:
        """Unset fields are left out, so that adding a field never changes a stored request's digest."""
        fields = {
            "messages": [message.to_json() for message in self.messages],
            "preamble": [message.to_json() for message in self.preamble],
            "model": self.model,
            "max_tokens": self.max_tokens,
            "sampling": dict(self.sampling),
            "format": self.format and _fields(self.format),
            "labels": self.labels,
            "regex": self.regex,
            "check": self.check,
            "constraints": self.constraints is not UNCONSTRAINED and _fields(self.constraints),
            "conversation": self.conversation,
            "tools": [tool.to_json() for tool in self.tools],
            "granted": self.granted,
            "tool_choice": self.tool_choice,
            "max_steps": self.max_steps,
            "workspace": self.workspace,
            "documents": dict(self.documents),
            "strategy": self.strategy,
            "stream": self.stream,
        }
        given = {name: value for name, value in fields.items() if value}
        if self.parallel_tool_calls is not None:
            given["parallel_tool_calls"] = self.parallel_tool_calls
        return given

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
            constraints=Constraints(**constraints) if constraints else UNCONSTRAINED,
            conversation=data.get("conversation"),
            tools=tuple(map(parse_tool, data.get("tools", ()))),
            granted=tuple(data.get("granted", ())),
            tool_choice=data.get("tool_choice"),
            parallel_tool_calls=data.get("parallel_tool_calls"),
            max_steps=data.get("max_steps"),
            workspace=data.get("workspace"),
            documents=data.get("documents", {}),
            strategy=data.get("strategy"),
            stream=data.get("stream", False),
        )


def _fields(value: Constraints | JsonFormat) -> dict[str, Json]:
    return {name: each for name, each in fields_of(value).items() if each not in (None, ())}
