"""Messages made fit to send: whatever their past, every provider takes them."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from shunter.tasks.errors import InputError, quoted
from shunter.tasks.messages import Message, Part, say, tool_result
from shunter.tasks.model import TOOLS, Model
from shunter.tasks.text import digest
from shunter.tasks.tools import ToolCall

_LONGEST_ID = 40
# Nine letters or digits are all that Mistral takes, and every other provider takes them too.
_PORTABLE_ID = re.compile(r"[A-Za-z0-9]{9}")


def groups(messages: Iterable[Message]) -> list[list[Message]]:
    """Each message, with the results of its tool calls. A group is kept or dropped whole."""
    found: list[list[Message]] = []
    for message in messages:
        if message.role == "tool" and found:
            found[-1].append(message)
        else:
            found.append([message])
    return found


def check_results(messages: Sequence[Message]) -> None:
    """Each tool result must answer a call just before it, and the last calls must all have their results."""
    grouped = groups(messages)
    for place, (first, *results) in enumerate(grouped, 1):
        waiting = [call.id for call in first.tool_calls]
        for result in [first] if first.role == "tool" else results:
            if result.answers not in waiting:
                raise InputError(f"the tool result for {quoted(result.answers)} answers no open call just before it")
            waiting.remove(result.answers)
        if waiting and place == len(grouped):
            raise InputError(f"the tool call {quoted(waiting[0])} has no result")


def replayable(messages: Iterable[Message], model: Model) -> list[Message]:
    """No blank turn, none twice in a row, and each tool call with a valid id and its result."""
    kept: list[Message] = []
    taken: set[str] = set()
    for first, *results in groups(messages):
        if first.blank or first.role == "tool":
            continue
        group = list(_exchange(first, results, model, taken)) if first.tool_calls else [first]
        for message in group if TOOLS in model.capabilities else map(_in_words, group):
            _append(kept, message)
    return kept


def _exchange(asking: Message, results: Sequence[Message], model: Model, taken: set[str]) -> Iterator[Message]:
    own = asking.origin is not None and asking.origin.identity == model.identity
    calls = [_valid(call, taken, own=own) for call in asking.tool_calls]
    yield replace(asking, tool_calls=tuple(calls), origin=asking.origin if own else None)
    left = list(results)
    for stored, call in zip(asking.tool_calls, calls, strict=True):
        if result := next((result for result in left if result.answers == stored.id), None):
            left.remove(result)
        else:
            result = tool_result(call, "The call was not carried out.", failed=True)
        yield replace(
            result, answers=call.id, name=call.name, parts=(result.text if result.text.strip() else "(empty)",)
        )


def _valid(call: ToolCall, taken: set[str], *, own: bool) -> ToolCall:
    """The mapping depends only on what came before, so a prefix stays the same from turn to turn, and cached."""
    name = call.id
    while name in taken or not (_PORTABLE_ID.fullmatch(name) or (own and len(name) <= _LONGEST_ID)):
        name = digest(name)[:9]
    taken.add(name)
    arguments = (call.arguments.strip() or "{}") if call.parsed() is not None else json.dumps({"text": call.arguments})
    return ToolCall(name, re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64], arguments)


def _in_words(message: Message) -> Message:
    """For a model that knows no tools."""
    if message.role == "tool":
        return say("user", f"The tool {message.name} returned: {message.text}")
    if not message.tool_calls:
        return message
    calls = (f"I call the tool {call.name} with {call.arguments}" for call in message.tool_calls)
    return Message("assistant", _joined((*message.parts, *calls)))


def _append(kept: list[Message], message: Message) -> None:
    last = kept[-1] if kept else None
    if last and last.role == message.role and last.role != "tool" and last.name == message.name:
        kept[-1] = replace(message, parts=_joined(last.parts + message.parts))
        return
    if last and last.role == "tool" and message.role in ("user", "system"):
        kept.append(say("assistant", "(No reply.)"))
    kept.append(message)


def _joined(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    """As one text where there is no image, since many servers take no list of parts."""
    texts = [part for part in parts if isinstance(part, str)]
    return ("\n\n".join(text for text in texts if text.strip()),) if len(texts) == len(parts) else parts
