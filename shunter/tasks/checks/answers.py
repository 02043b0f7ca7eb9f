"""Reading the answer out of a reply: labels, JSON, and comparison with what was expected."""

import json
import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from shunter.tasks.errors import InputError
from shunter.tasks.limits import check_nesting
from shunter.tasks.text import Json, as_text, digest

_FENCE = re.compile(r"```(?:[\w+-]*[ \t]*\n)?(.*?)```", re.DOTALL)
_NUMBER = re.compile(r"[-+]?([0-9]+|[0-9]{1,3}(,[0-9]{3})+)(\.[0-9]+)?")
_OUTCOMES = {"success": 1.0, "corrected": 0.5, "failed": 0.0}
_SHORT_ANSWER_CHARS = 60
_WRAPPING = " \"'`*“”‘’"


def json_text(reply: str) -> str | None:
    """Return the JSON text in a reply, or None. Models often wrap it in a code fence or a sentence."""
    fenced = _FENCE.search(reply)
    for candidate in (reply, fenced[1] if fenced else "", reply[reply.find("{") : reply.rfind("}") + 1]):
        try:
            check_nesting(json.loads(candidate, parse_constant=int))  # int refuses NaN, which JSON lacks.
        except (ValueError, RecursionError, InputError):
            continue
        return candidate.strip()
    return None


def json_value(reply: str) -> Json:
    text = json_text(reply)
    return None if text is None else json.loads(text)


def normalised(answer: str) -> str:
    """Remove differences of case, spacing, quoting, a final full stop and number format from an answer."""
    fenced = _FENCE.fullmatch(answer.strip())
    text = " ".join(unicodedata.normalize("NFKC", fenced[1] if fenced else answer).casefold().split())
    text = text.lstrip(_WRAPPING).rstrip(_WRAPPING + ".!。") or text
    if _NUMBER.fullmatch(text):
        number = f"{Decimal(text.replace(',', '')):f}"
        return number.rstrip("0").rstrip(".") if "." in number else number
    return text


def answer_of(reply: str, answer_field: str | None) -> tuple[str, bool]:
    """Return a digest that is equal for replies with the same answer, and whether the answer is free text."""
    value = json_value(reply) if "{" in reply or reply.lstrip()[:1] in "[`" else None
    if answer_field and isinstance(value, dict) and answer_field in value:
        value = value[answer_field]
    elif not isinstance(value, dict | list):
        value = reply
    leaves: list[str] = []

    def canonical(part: Json) -> Json:
        if isinstance(part, dict):
            return {key: canonical(item) for key, item in part.items()}
        if isinstance(part, list):
            return [canonical(item) for item in part]
        leaves.append(normalised(as_text(part)))
        return leaves[-1]

    return digest(canonical(value))[:16], any(len(leaf) > _SHORT_ANSWER_CHARS for leaf in leaves)


def label_of(reply: str, labels: Sequence[str]) -> str | None:
    """Return the label that the reply gives, alone or on its first line, perhaps after a lead-in such as "Label:".

    A label inside a sentence does not count, since "not positive" contains "positive".
    """
    by_form = {normalised(label): label for label in labels}
    first_line = reply.strip().partition("\n")[0]
    for candidate in (reply, first_line, first_line.partition(":")[2]):
        if (label := by_form.get(normalised(candidate))) is not None:
            return label
    return None


def score(reply: str, expected: Json, answer_field: str | None) -> float:
    """Return 1 if the reply (or its `answer_field`, when it is JSON) is the expected answer, and 0 if not."""
    value = json_value(reply)
    wanted = json_value(expected) if isinstance(expected, str) and expected[:1] in "{[" else expected
    if wanted is None:
        wanted = expected
    if answer_field and isinstance(value, dict) and answer_field in value:
        if isinstance(wanted, dict) and answer_field in wanted:
            wanted = wanted[answer_field]
        return float(_same(value[answer_field], wanted) or _same(value[answer_field], expected))
    return float(_same(reply, expected) or (isinstance(wanted, dict | list) and _same(value, wanted)))


def _same(got: Json, wanted: Json) -> bool:
    if isinstance(got, dict) and isinstance(wanted, dict):
        return got.keys() == wanted.keys() and all(_same(got[key], wanted[key]) for key in got)
    if isinstance(got, list) and isinstance(wanted, list):
        return len(got) == len(wanted) and all(map(_same, got, wanted))
    return normalised(as_text(got)) == normalised(as_text(wanted))


def feedback_score(outcome: str | None, rating: int | None) -> float:
    """Convert a feedback outcome or rating to a score from 0 to 1."""
    if outcome in _OUTCOMES and rating is None:
        return _OUTCOMES[outcome]
    if outcome is None and type(rating) is int and 1 <= rating <= 5:
        return (rating - 1) / 4
    raise InputError("Feedback is either an outcome (success, corrected or failed) or a rating from 1 to 5.")
