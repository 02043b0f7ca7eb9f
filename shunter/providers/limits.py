"""The rate limits that providers announce in the headers of their replies."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

_METERS = ("requests", "tokens", "input-tokens", "output-tokens")

_HEADER_FORMATS = ("x-ratelimit-{field}-{meter}", "anthropic-ratelimit-{meter}-{field}")
_HEADERS = [
    (meter, *(header.format(field=field, meter=meter) for field in ("limit", "remaining", "reset")))
    for header in _HEADER_FORMATS
    for meter in _METERS
]
_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}


class Allowance(NamedTuple):
    limits: Mapping[str, int]
    """The limit per minute of each meter, such as requests or tokens."""
    wait_s: float
    """The seconds until every meter that is used up has room again."""


NOTHING_ANNOUNCED = Allowance({}, 0)


def allowance(headers: Mapping[str, str]) -> Allowance:
    limits, wait_s = {}, 0.0
    for meter, limit, remaining, reset in _HEADERS:
        if re.fullmatch(r"[1-9][0-9]{0,14}", value := headers.get(limit, "")):
            if meter != "requests" or "x-groq-region" not in headers:  # Groq's limit on requests is for a day.
                limits[meter] = int(value)
            if headers.get(remaining) == "0":
                # The reset time is when the meter is completely refilled. It has some room within a minute.
                wait_s = max(wait_s, min(60, _seconds(headers.get(reset, ""))))
    return Allowance(limits, wait_s)


def _seconds(reset: str) -> float:
    """Return the seconds until a reset. OpenAI gives a span such as 6m0s, and Anthropic a timestamp."""
    try:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    except ValueError:
        return sum(float(n) * _UNITS[unit] for n, unit in re.findall(r"([0-9]+(?:\.[0-9]+)?)(ms|[hms])", reset))
