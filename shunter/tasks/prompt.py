"""A request fitted to one model: history that its window holds, and an output that the task can afford."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shunter.tasks.messages import Message
from shunter.tasks.model import Model
from shunter.tasks.money import Nanos, Usage
from shunter.tasks.request import JsonFormat, Request
from shunter.tasks.text import Json
from shunter.tasks.tokens import abridged, message_tokens, with_margin, without_margin
from shunter.tasks.tools import Tool
from shunter.tasks.transcript import groups, replayable

DEFAULT_MAX_TOKENS = 4096
"""Stands in for the output limit where neither the request nor the config has one."""
USUAL_OUTPUT_TOKENS = 256
"""The room that a request without `max_tokens` is taken to need."""


SHORTEST_CACHED_TOKENS = 1024
"""Providers cache no shorter prefix."""

_SHORTEST_RESULT_TOKENS = 40


class Marks(NamedTuple):
    """The prefixes that later calls will repeat, for a provider that caches only what is marked."""

    shared: int | None = None
    """The tools, the system prompt and so many other messages."""
    whole: bool = False


UNMARKED = Marks()


@dataclass(frozen=True, slots=True)
class Prompt:
    messages: tuple[Message, ...]
    sampling: Mapping[str, Json]
    format: JsonFormat | None
    max_tokens: int | None
    timeout_s: float
    input_tokens: int
    most_input_tokens: int
    adjustments: tuple[str, ...] = ()
    """Each way in which this differs from the request, for the ledger."""
    tools: tuple[Tool, ...] = ()
    tool_choice: Json = None
    parallel_tool_calls: bool | None = None
    marks: Marks = UNMARKED
    cut: bool = False
    """Whether history or steps had to give way to the window."""

    def worst_cost(self, model: Model) -> Nanos:
        output = self.max_tokens or DEFAULT_MAX_TOKENS
        dearer = self.marks != UNMARKED and model.prices.cache_write > model.prices.input
        written = self.most_input_tokens if dearer else 0
        return model.prices.cost(Usage(self.most_input_tokens, output, cache_write=written))

    def capped(self, max_tokens: int, why: str) -> "Prompt":
        return replace(
            self, max_tokens=max_tokens, adjustments=(*self.adjustments, f"set max_tokens to {max_tokens} {why}")
        )


def output_room(request: Request, model: Model) -> int:
    """The output tokens that must fit in the model's window beside the input."""
    wanted = request.max_tokens or min(USUAL_OUTPUT_TOKENS, (model.context_window or 10**9) // 4)
    return min(wanted, model.max_output_tokens or wanted)


def fit(request: Request, history: Sequence[Message], model: Model, spent: Nanos, hidden_input: int = 0) -> Prompt:
    """Build the prompt. `spent` is what the task's earlier calls took from its maximum cost.

    `hidden_input` is the tokens that the provider is known to add.
    """
    kept, notes, own = history, [], request.tokens
    if model.context_window and (history or request.steps):
        room = without_margin(model.context_window - output_room(request, model)) - own
        steps = _steps_that_fit(request.steps, room)
        kept = _history_that_fits(history, room - message_tokens(steps))
        notes += ["shortened the oldest tool results"] if steps != request.steps else []
        notes += [f"left out the {len(history) - len(kept)} oldest messages"] if len(kept) < len(history) else []
        request = replace(request, steps=steps)
    cut = bool(notes)
    tokens, most_tokens = own + message_tokens((*kept, *request.steps)), request.most_tokens(kept) + hidden_input
    limit = request.max_tokens or model.max_output_tokens
    ceilings = [model.max_output_tokens]
    if model.context_window and (limit or model.context_window - tokens < DEFAULT_MAX_TOKENS):
        # Servers refuse a limit that overruns the window, and the count of the input is an estimate.
        ceilings.append(max(model.context_window - with_margin(tokens), output_room(request, model)))
    if request.constraints.max_cost is not None:
        affordable = model.prices.affordable_output(most_tokens, request.constraints.max_cost - spent)
        ceilings += [None if affordable is None else max(1, affordable), limit or DEFAULT_MAX_TOKENS]
    limit = min((tokens for tokens in (limit, *ceilings) if tokens is not None), default=None)
    if request.max_tokens and limit != request.max_tokens:
        notes.append(f"lowered max_tokens from {request.max_tokens} to {limit}")

    return Prompt(
        messages=(*request.preamble, *replayable((*kept, *request.turn, *request.steps), model)),
        sampling=request.sampling,
        format=request.format,
        max_tokens=limit,
        timeout_s=min(model.timeout_s, request.constraints.max_latency_s or model.timeout_s),
        input_tokens=tokens,
        most_input_tokens=most_tokens,
        adjustments=tuple(notes),
        tools=request.tools,
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        cut=cut,
    )


def _history_that_fits(history: Sequence[Message], room: int) -> Sequence[Message]:
    """It starts with the user. What was said comes before old tool calls, which go whole with their results."""
    if message_tokens(history) <= room:
        return history
    grouped, kept, said = groups(history), set[int](), list[int]()
    newest_first = [(place, message_tokens(group)) for place, group in enumerate(grouped)][::-1]
    left = room
    for place, tokens in (pair for pair in newest_first if not grouped[pair[0]][0].tool_calls):
        if (left := left - tokens) < 0:
            break
        said.append(place)
        if grouped[place][0].role == "user":
            kept, room = set(said), left
    for place, tokens in newest_first:
        if grouped[place][0].tool_calls and place > min(kept, default=place) and tokens <= room:
            kept, room = kept | {place}, room - tokens
    return [message for place in sorted(kept) for message in grouped[place]]


def _steps_that_fit(steps: tuple[Message, ...], room: int) -> tuple[Message, ...]:
    """Older results are shortened first, then older steps dropped. The last step's results share what is left."""
    if not steps or (over := message_tokens(steps) - room) <= 0:
        return steps
    *older, (asking, *results) = groups(steps)
    for group in older:
        for place, result in enumerate(group[1:], 1):
            if over > 0:
                group[place] = _abridged(result, message_tokens([result]) - over - 8)
                over -= message_tokens([result]) - message_tokens([group[place]])
    while older and over > 0 and message_tokens(m for group in older for m in group) > room // 3:
        over -= message_tokens(older.pop(0))
    kept = [*(message for group in older for message in group), asking]
    left = room - message_tokens(kept)
    by_size = sorted(range(len(results)), key=lambda place: len(results[place].text))
    for done, place in enumerate(by_size):
        results[place] = _abridged(results[place], left // (len(results) - done) - 4)
        left -= message_tokens([results[place]])
    return (*kept, *results)


def _abridged(result: Message, tokens: int) -> Message:
    return replace(result, parts=(abridged(result.text, max(_SHORTEST_RESULT_TOKENS, tokens)),))
