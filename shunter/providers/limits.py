"""The rate limits that providers announce in the headers of their replies."""

import re
import time
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

_METERS = ("requests", "tokens", "input-tokens", "output-tokens")

_SPELLINGS = ("x-ratelimit-{field}-{meter}", "anthropic-ratelimit-{meter}-{field}")
_HEADERS = [
    (meter, *(spelling.format(field=field, meter=meter) for field in ("limit", "remaining", "reset")))
    for spelling in _SPELLINGS
    for meter in _METERS
]
_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001}


class Allowance(NamedTuple):
    limits: Mapping[str, int]
    """By meter, for a minute."""
    wait_s: float
    """Until a meter that is used up has room again."""


NO_WORD = Allowance({}, 0)


def allowance(headers: Mapping[str, str]) -> Allowance:
    limits, wait_s = {}, 0.0
    for meter, limit, remaining, reset in _HEADERS:
        if re.fullmatch(r"[1-9][0-9]{0,14}", said := headers.get(limit, "")):
            limits[meter] = int(said)
            if headers.get(remaining) == "0":
                # A reset is when the meter is full again. It has some room within a minute.
                wait_s = max(wait_s, min(60, _seconds(headers.get(reset, ""))))
    return Allowance(limits, wait_s)


def _seconds(reset: str) -> float:
    """OpenAI writes a span such as 6m0s, and Anthropic a moment."""
    try:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    except ValueError:
        return sum(float(n) * _UNITS[unit] for n, unit in re.findall(r"([0-9]+(?:\.[0-9]+)?)(ms|[hms])", reset))
