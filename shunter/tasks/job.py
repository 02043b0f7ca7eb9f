"""What every row of a job shares, and the making of one request from a row's fields."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from shunter.tasks import parameters
from shunter.tasks.errors import InputError
from shunter.tasks.messages import Message, parse_messages, say
from shunter.tasks.model import AUTO, Model, find_model, find_route
from shunter.tasks.money import from_usd
from shunter.tasks.request import Constraints, JsonFormat, Request
from shunter.tasks.text import Json, fold


@dataclass(frozen=True, slots=True)
class Job:
    """A setting here applies to every row, whatever the row itself says."""

    models: Mapping[str, Model]
    model: str | None = None
    system: str | None = None
    format: JsonFormat | None = None
    labels: tuple[str, ...] = ()
    regex: str | None = None
    check: str | None = None
    examples: tuple[Message, ...] = ()
    max_tokens: int | None = None

    def request(self, fields: Mapping[str, Json]) -> Request:
        """`fields` holds `prompt` or `messages`, and any of the names in `parameters.py`."""
        values = {
            name: parameters.read(name, value)
            for name, value in fields.items()
            if name not in ("prompt", "messages") and value is not None
        }
        messages = _messages(fields)
        leading = next(place for place, message in enumerate(messages) if message.role != "system")
        system = [self.system, values.get("system"), *(message.text for message in messages[:leading])]
        if self.labels:
            system.append(f"Reply with exactly one of these labels and nothing else: {', '.join(self.labels)}")
        system_text = "\n\n".join(text for text in system if text and text.strip())
        model = self.model or values.get("model", AUTO)
        return Request(
            messages=messages[leading:],
            preamble=((say("system", system_text),) if system_text else ()) + self.examples,
            model=None if fold(model) == AUTO else find_route(self.models, model),
            max_tokens=self.max_tokens or values.get("max_completion_tokens") or values.get("max_tokens"),
            sampling={k: v for k, v in values.items() if k in parameters.SAMPLING or k in parameters.BOOKKEEPING},
            format=None if self.labels else self.format or values.get("response_format"),
            labels=self.labels,
            regex=self.regex,
            check=self.check,
            constraints=self._constraints(values),
            conversation=values.get("conversation"),
        )

    def _constraints(self, values: Mapping[str, Json]) -> Constraints:
        excluded = {find_model(self.models, name).name for name in values.get("exclude_models", ())}
        return Constraints(
            max_cost=from_usd(values["max_cost_usd"]) if "max_cost_usd" in values else None,
            max_latency_s=values.get("max_latency_s"),
            min_quality=values.get("min_quality"),
            capabilities=tuple(sorted({fold(name) for name in values.get("capabilities", ())})),
            exclude_models=tuple(sorted(excluded)),
        )


def _messages(fields: Mapping[str, Json]) -> tuple[Message, ...]:
    prompt, listed = fields.get("prompt"), fields.get("messages")
    if prompt is not None and listed is not None:
        raise InputError("there is both a 'prompt' and 'messages'; give one of them")
    if listed is None:
        messages: tuple[Message, ...] = (say("user", "" if prompt is None else parameters.read("prompt", prompt)),)
    else:
        try:
            messages = parse_messages(json.loads(listed) if isinstance(listed, str) else listed)
        except (ValueError, RecursionError):
            raise InputError("'messages' must be a list in JSON; plain text goes in 'prompt'") from None
    if all(message.blank for message in messages if message.role == "user"):
        raise InputError("the prompt is empty" if listed is None else "'messages' holds nothing from the user")
    return messages
