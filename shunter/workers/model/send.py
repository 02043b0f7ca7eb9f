"""One call to a provider, from the prompt to the ledger's figures."""

import time
from collections.abc import Callable

from shunter.logs import describe
from shunter.providers.base import CallResult, Fault, Provider, Remedy
from shunter.providers.events import Emit
from shunter.providers.limits import Allowance
from shunter.storage.billing.ledger import Settlement
from shunter.tasks.model import Model
from shunter.tasks.outcome import Ending, Failure, Reply, Verdict, check_reply
from shunter.tasks.prompts.prompt import Prompt
from shunter.tasks.request import Request


def call_provider(
    provider: Provider,
    model: Model,
    request: Request,
    prompt: Prompt,
    check: Callable[[str], object] | None = None,
    emit: Emit | None = None,
) -> tuple[Verdict | Fault, Settlement, Allowance]:
    """It raises nothing: an error that escaped would have the call made, and paid for, again."""
    started = time.monotonic()
    try:
        made = provider.call(prompt, emit)
    except Exception as error:
        made = CallResult(Fault(Remedy.MOVE, "internal_error", describe(error), maybe_billed=True), ())
    latency_s = time.monotonic() - started
    end, notes = made.end, made.adjustments
    if isinstance(end, Reply):
        verdict = checked_reply(request, end, check)
        cost = model.prices.cost(end.usage)
        return verdict, Settlement(verdict.ending, cost, latency_s, notes, end.usage, verdict.failure), made.allowance
    ending, cost = (Ending.UNKNOWN, prompt.worst_cost(model)) if end.maybe_billed else (Ending.ERROR, 0)
    return end, Settlement(ending, cost, latency_s, notes, None, Failure(end.code, end.message)), made.allowance


def checked_reply(request: Request, reply: Reply, check: Callable[[str], object] | None) -> Verdict:
    try:
        return check_reply(request, reply, check)
    except Exception as error:
        return Verdict(
            Ending.INVALID, reply, Failure(Ending.INVALID, f"The reply could not be checked: {describe(error)}")
        )
