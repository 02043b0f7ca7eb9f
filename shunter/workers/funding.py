"""Whether the budgets can pay for a call, at its worst."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from shunter.storage import batches, purses
from shunter.storage.purses import Purse
from shunter.tasks.model import Model
from shunter.tasks.money import format_usd, to_usd
from shunter.tasks.prompt import DEFAULT_MAX_TOKENS, Prompt
from shunter.tasks.result import Hindrance

_FEWEST_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Funded:
    prompt: Prompt
    squeezed: bool = False


def fund(
    connection: sa.Connection, paying: Sequence[Purse], model: Model, prompt: Prompt, usual_output: float | None
) -> Funded | Purse:
    """The prompt to send, or the purse that has no room for it."""
    if not paying:
        return Funded(prompt)
    if prompt.max_tokens is None and model.prices.output:
        prompt = prompt.capped(DEFAULT_MAX_TOKENS, "so that the call has a worst case")
    short = [purse for purse in paying if purse.left < prompt.worst_cost(model)]
    if not short:
        return Funded(prompt)
    tightest = min(short, key=lambda purse: purse.left)
    if purses.awaits_refunds(connection, tightest):
        return tightest
    # The worst case is many times the usual one, so the end of a budget would otherwise go unused.
    affordable = model.prices.affordable_output(prompt.most_input_tokens, tightest.left) or 0
    if affordable >= max(1, _FEWEST_TOKENS if usual_output is None else usual_output):
        return Funded(prompt.capped(affordable, "to stay within the budget"), squeezed=True)
    if tightest.batch is None:
        purses.note_refusal(connection, tightest)
    else:
        batches.pause(connection, tightest.batch, spent_out(tightest))
    return tightest


def spent_out(purse: Purse) -> Hindrance:
    spent = f"{format_usd(to_usd(purse.committed))} of {format_usd(to_usd(purse.ceiling))}"
    if purse.batch:
        return Hindrance("budget", f"The batch has spent {spent}, and cannot pay for its next call. Raise --budget.")
    advice = "Raise daily_budget_usd in the config, or wait for midnight UTC."
    return Hindrance("daily_budget", f"Today's calls have cost {spent}, so the next cannot be paid for. {advice}")
