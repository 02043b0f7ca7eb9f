"""The worst case of a dry run: every model is asked about every row, and every reply is as long as is plausible.

A call with no token limit has no true bound, since a model may think at any length. So the length is assumed, and the
dry run says what it assumed.
"""

from dataclasses import replace
from typing import NamedTuple

from shunter.config.loading import Config
from shunter.routing.shortlist import Shortlist
from shunter.tasks.checks.judging import JUDGE_TEXT_CHARS, judge_request
from shunter.tasks.checks.schemas import SchemaNode
from shunter.tasks.model import Model
from shunter.tasks.money import Nanos
from shunter.tasks.prompts.prompt import ASSUMED_OUTPUT_TOKENS, fit
from shunter.tasks.prompts.tokens import cautious_tokens, with_margin
from shunter.tasks.request import Request
from shunter.tasks.text import as_text
from shunter.workers.classifier import question, wants_classifying

_WRAPPER_TOKENS = 16
"""Room for the JSON or the few words around a short answer."""
_THINKING_TOKENS = 256
_LONG_THINKING = ("high", "xhigh", "max")
_THINKING_SETTINGS = frozenset({"reasoning", "reasoning_effort", "thinking", "output_config", "generationConfig"})
_HEADROOM = 2
"""The estimate of a prompt, and the length of earlier replies, are multiplied by this."""


class WorstCase(NamedTuple):
    cost: Nanos = 0
    thinking_cost: Nanos = 0
    """The part of `cost` that allows for thinking before a short answer."""
    reply_tokens: int = 0
    """The longest reply that is allowed for."""

    def plus(self, other: "WorstCase") -> "WorstCase":
        longest = max(self.reply_tokens, other.reply_tokens)
        return WorstCase(self.cost + other.cost, self.thinking_cost + other.thinking_cost, longest)


def of_row(config: Config, task: Shortlist) -> WorstCase:
    """Return a row's cost if the classifier and every model are asked, and the judge sees each reply at its longest."""
    request, judge, worst = task.situation.request, config.policy.judge, WorstCase()
    for option in task.fitting.values():
        worst = worst.plus(of_call(request, option.model, option.output_tokens))
    extras = []
    if judge and _longest_answer(request) is None:
        longest = "word " * min(JUDGE_TEXT_CHARS // 5, worst.reply_tokens)
        judges = [task.fitting[name].model for name in {judge, task.reference} if name in task.fitting]
        verdicts = [of_call(judge_request(request, longest, longest), model) for model in judges]
        extras += verdicts * (len(task.fitting) - 1)
    if config.classifier and wants_classifying(task, config.classifier):
        extras.append(of_call(question(request.messages), config.classifier))
    cost, limit = worst.cost + sum(extra.cost for extra in extras), request.constraints.max_cost
    if limit and limit < cost:
        return worst._replace(cost=limit, thinking_cost=0)
    return worst._replace(cost=cost, thinking_cost=worst.thinking_cost + sum(extra.thinking_cost for extra in extras))


def of_call(request: Request, model: Model, usual_tokens: int = 0) -> WorstCase:
    """Return the cost of one call with a long reply. `usual_tokens` is the length that the model's replies have had."""
    prompt = fit(request, (), model, 0)
    if not (request.images or request.tools):
        # The bound that a budget reserves by, a token for each byte, is about four times the real count.
        likely = _HEADROOM * replace(request, format=prompt.format).cautious_tokens
        prompt = replace(prompt, most_input_tokens=min(prompt.most_input_tokens, likely))
    answer = None if request.max_tokens else _longest_answer(request)
    if answer is None:
        return WorstCase(prompt.worst_cost(model), 0, prompt.max_tokens or ASSUMED_OUTPUT_TOKENS)
    tokens = max(answer + _thinking_tokens(request, model), _HEADROOM * usual_tokens)
    tokens = min(tokens, prompt.max_tokens or tokens)
    cost, unthinking = (replace(prompt, max_tokens=n).worst_cost(model) for n in (tokens, min(answer, tokens)))
    return WorstCase(cost, cost - unthinking, tokens)


def _longest_answer(request: Request) -> int | None:
    """Return the tokens of the longest answer that the request allows, or None if it allows any length."""
    if request.tools or request.granted or request.strategy:
        return None
    if request.labels:
        longest = ", ".join(request.labels) if request.multi_label else max(request.labels, key=len)
    elif request.format and SchemaNode.of(request.format.schema).is_finite():
        longest = as_text(request.format.schema)  # It spells out every key and every value.
    else:
        return None
    return _WRAPPER_TOKENS + with_margin(cautious_tokens(longest))


def _thinking_tokens(request: Request, model: Model) -> int:
    """Return the thinking to allow for. Many models think unless told not to, and nothing says which of them do."""
    effort = model.extra_body.get("reasoning_effort", request.sampling.get("reasoning_effort"))
    if effort == "none":
        return 0
    is_configured = effort is None and not _THINKING_SETTINGS.isdisjoint(model.extra_body)
    return ASSUMED_OUTPUT_TOKENS if effort in _LONG_THINKING or is_configured else _THINKING_TOKENS
