"""A request fitted to one model: as much history as its window holds, and an output limit that the task can afford."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shunter.tasks.messages import Message
from shunter.tasks.model import TOOLS, Model
from shunter.tasks.money import Nanos, Usage
from shunter.tasks.prompts.tokens import cautious_message_tokens, message_tokens, with_margin, without_margin
from shunter.tasks.prompts.transcript import replayable
from shunter.tasks.prompts.truncation import history_that_fits, steps_that_fit
from shunter.tasks.request import JsonFormat, Request
from shunter.tasks.text import Json
from shunter.tasks.tools import Tool

DEFAULT_MAX_TOKENS = 4096
"""The output limit that is assumed when neither the request nor the config has one."""
USUAL_OUTPUT_TOKENS = 256
"""The room that a request without `max_tokens` is taken to need."""
SHORTEST_CACHED_TOKENS = 1024
"""Providers do not cache a prefix that is shorter than this."""


class CacheMarks(NamedTuple):
    """The prefixes that later calls will repeat, for a provider that caches only what is marked."""

    shared: int | None = None
    """Mark the tools, the system prompt and this many further messages."""
    whole: bool = False


NO_CACHE_MARKS = CacheMarks()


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
    cache_marks: CacheMarks = NO_CACHE_MARKS
    cut: bool = False
    """Whether the history or the tool loop was shortened to fit the context window."""

    def worst_cost(self, model: Model) -> Nanos:
        output = self.max_tokens or DEFAULT_MAX_TOKENS
        costs_more = self.cache_marks != NO_CACHE_MARKS and model.prices.cache_write > model.prices.input
        written = self.most_input_tokens if costs_more else 0
        return model.prices.cost(Usage(self.most_input_tokens, output, cache_write=written))

    def with_worst_case(self, model: Model) -> "Prompt":
        """Return the prompt with an output limit, so that a budget can reserve its worst cost."""
        if self.max_tokens is None and model.prices.output:
            return self.capped(DEFAULT_MAX_TOKENS, "so that the call has a worst case")
        return self

    def capped(self, max_tokens: int, why: str) -> "Prompt":
        return replace(
            self, max_tokens=max_tokens, adjustments=(*self.adjustments, f"set max_tokens to {max_tokens} {why}")
        )


def output_room(request: Request, model: Model) -> int:
    """Return the output tokens that must fit in the model's context window beside the input."""
    wanted = request.max_tokens or min(USUAL_OUTPUT_TOKENS, (model.context_window or 10**9) // 4)
    return min(wanted, model.max_output_tokens or wanted)


def fit(request: Request, history: Sequence[Message], model: Model, spent: Nanos, hidden_input: int = 0) -> Prompt:
    """Build the prompt. `spent` is what the task's earlier calls took from its maximum cost.

    `hidden_input` is the tokens that the provider is known to add.
    """
    kept, notes = history, []
    if model.context_window and (history or request.steps):
        room = without_margin(model.context_window - output_room(request, model)) - request.cautious_tokens
        steps = steps_that_fit(request.steps, room)
        kept = history_that_fits(history, room - cautious_message_tokens(steps))
        if steps != request.steps:
            notes.append("shortened the oldest tool results")
        if len(kept) < len(history):
            notes.append(f"left out the {len(history) - len(kept)} oldest messages")
        if not set(map(id, kept)) <= set(map(id, history)):
            notes.append("shortened the last turn")
        request = replace(request, steps=steps)
    cut = bool(notes)
    tokens = request.tokens + message_tokens((*kept, *request.steps))
    most_tokens = request.most_tokens(kept) + hidden_input
    limit = request.max_tokens or model.max_output_tokens
    ceilings = [model.max_output_tokens]
    if model.context_window and (limit or model.context_window - tokens < DEFAULT_MAX_TOKENS):
        # Servers refuse a limit that overruns the window, and the count of the input is an estimate.
        ceilings.append(max(model.context_window - with_margin(tokens), output_room(request, model)))
    if request.constraints.max_cost is not None:
        affordable = model.prices.affordable_output(most_tokens, request.constraints.max_cost - spent)
        ceilings += [None if affordable is None else max(1, affordable), limit or DEFAULT_MAX_TOKENS]
    limit = min((ceiling for ceiling in (limit, *ceilings) if ceiling is not None), default=None)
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
        tools=request.tools if TOOLS in model.capabilities else (),
        tool_choice=request.tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        cut=cut,
    )
