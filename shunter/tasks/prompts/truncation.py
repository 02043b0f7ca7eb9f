"""Cutting a history and a tool loop down to the room that a window has for them."""

from collections.abc import Sequence
from dataclasses import replace

from shunter.tasks.messages import Message
from shunter.tasks.prompts.tokens import abridged, cautious_message_tokens
from shunter.tasks.prompts.transcript import groups

_WORTH_SHOWING = 30


def history_that_fits(history: Sequence[Message], room: int) -> Sequence[Message]:
    """It starts with the user. What was said comes before old tool calls, which go whole with their results."""
    if cautious_message_tokens(history) <= room:
        return history
    grouped, kept, said = groups(history), set[int](), list[int]()
    newest_first = [(place, cautious_message_tokens(group)) for place, group in enumerate(grouped)][::-1]
    left = room
    for place, tokens in (pair for pair in newest_first if not grouped[pair[0]][0].tool_calls):
        if (left := left - tokens) < 0:
            break
        said.append(place)
        if grouped[place][0].role == "user":
            kept, room = set(said), left
    if not kept:
        # Even the last turn is too long. A part of it says more than nothing does.
        last = max((place for place, message in enumerate(history) if message.role == "user"), default=0)
        turn = [message for message in history[last:] if message.role != "tool" and not message.tool_calls][:2]
        return _sharing(turn, room) if room > 4 * _WORTH_SHOWING and turn[:1] == [history[last]] else ()
    for place, tokens in newest_first:
        if grouped[place][0].tool_calls and place > min(kept, default=place) and tokens <= room:
            kept, room = kept | {place}, room - tokens
    return [message for place in sorted(kept) for message in grouped[place]]


def steps_that_fit(steps: tuple[Message, ...], room: int) -> tuple[Message, ...]:
    """Older results are shortened first, then older steps dropped. The last step's results share what is left."""
    if not steps or (over := cautious_message_tokens(steps) - room) <= 0:
        return steps
    *older, (asking, *results) = groups(steps)
    for group in older:
        for place, result in enumerate(group[1:], 1):
            if over > 0:
                group[place] = _abridged(result, cautious_message_tokens([result]) - over - 8)
                over -= cautious_message_tokens([result]) - cautious_message_tokens([group[place]])
    while older and over > 0 and cautious_message_tokens(m for group in older for m in group) > room // 3:
        over -= cautious_message_tokens(older.pop(0))
    kept = [message for group in older for message in group]
    left = room - cautious_message_tokens(kept)
    while len(results) > 1 and cautious_message_tokens([asking]) + _WORTH_SHOWING // 2 * len(results) > left:
        asking, results = replace(asking, tool_calls=asking.tool_calls[:-1], origin=None), results[:-1]
    return (*kept, asking, *_sharing(results, left - cautious_message_tokens([asking])))


def _sharing(messages: Sequence[Message], room: int) -> list[Message]:
    """Short ones stay whole, and long ones share the rest."""
    fitted = list(messages)
    for done, place in enumerate(sorted(range(len(fitted)), key=lambda place: len(messages[place].text))):
        fitted[place] = _abridged(fitted[place], room // (len(fitted) - done) - 8)
        room -= cautious_message_tokens([fitted[place]])
    return fitted


def _abridged(message: Message, tokens: int) -> Message:
    if cautious_message_tokens([message]) <= max(tokens, _WORTH_SHOWING // 2):
        return message
    return replace(
        message, parts=(abridged(message.text, tokens) if tokens >= _WORTH_SHOWING else "[no room for this]",)
    )
