"""Comparing answers: with each other, with what was expected, and by a user's feedback."""

from shunter.tasks.checks.answers import normalised, read
from shunter.tasks.errors import InputError
from shunter.tasks.text import Json, as_text, digest

_OUTCOMES = {"success": 1.0, "corrected": 0.5, "failed": 0.0}
_SHORT_ANSWER_CHARS = 60


def answer_of(reply: str, answer_field: str | None) -> tuple[str, bool]:
    """Return a digest that is equal for replies with the same answer, and whether the answer is free text."""
    answer = _canonical(read(reply, answer_field))
    return digest(answer)[:16], _is_long(answer)


def score(reply: str, expected: Json, answer_field: str | None) -> float:
    """Return 1 if the reply (or its `answer_field`, when it is JSON) is the expected answer, and 0 if not."""
    if normalised(reply) == normalised(text := as_text(expected)):
        return 1
    wanted = (expected, read(text, answer_field)) if text[:1] in "{[" else (expected,)
    return float(_canonical(read(reply, answer_field)) in map(_canonical, wanted))


def feedback_score(outcome: str | None, rating: int | None) -> float:
    """Convert a feedback outcome or rating to a score from 0 to 1."""
    if outcome in _OUTCOMES and rating is None:
        return _OUTCOMES[outcome]
    if outcome is None and type(rating) is int and 1 <= rating <= 5:
        return (rating - 1) / 4
    raise InputError("Feedback is either an outcome (success, corrected or failed) or a rating from 1 to 5.")


def _canonical(value: Json) -> Json:
    if isinstance(value, dict):
        return {key: _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return normalised(as_text(value))


def _is_long(value: Json) -> bool:
    if isinstance(value, str):
        return len(value) > _SHORT_ANSWER_CHARS
    return any(map(_is_long, value.values() if isinstance(value, dict) else value))
