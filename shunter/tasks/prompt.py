"""A request fitted to one model: history that its window holds, and an output that the task can afford."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shunter.tasks.messages import Message
from shunter.tasks.model import Model
from shunter.tasks.money import Nanos, Usage
from shunter.tasks.request import JsonFormat, Request
from shunter.tasks.text import Json
from shunter.tasks.tokens import message_tokens, with_margin

DEFAULT_MAX_TOKENS = 4096
"""Stands in for the output limit where neither the request nor the config has one."""
USUAL_OUTPUT_TOKENS = 256
"""The room that a request without `max_tokens` is taken to need."""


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

    def worst_cost(self, model: Model) -> Nanos:
        output = self.max_tokens or DEFAULT_MAX_TOKENS
        return model.prices.cost(Usage(self.most_input_tokens, output))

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
    kept = _history_that_fits(request, history, model)
    tokens, most_tokens = request.tokens + message_tokens(kept), request.most_tokens(kept) + hidden_input
    notes = [f"left out the {len(history) - len(kept)} oldest messages"] if len(kept) < len(history) else []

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
        messages=(*request.preamble, *kept, *request.messages),
        sampling=request.sampling,
        format=request.format,
        max_tokens=limit,
        timeout_s=min(model.timeout_s, request.constraints.max_latency_s or model.timeout_s),
        input_tokens=tokens,
        most_input_tokens=most_tokens,
        adjustments=tuple(notes),
    )


def _history_that_fits(request: Request, history: Sequence[Message], model: Model) -> list[Message]:
    kept = list(history)
    if model.context_window and kept:
        room = model.context_window - request.tokens - output_room(request, model)
        while kept and with_margin(message_tokens(kept)) > room:
            del kept[0]
    while kept and kept[0].role != "user":
        del kept[0]
    return kept
