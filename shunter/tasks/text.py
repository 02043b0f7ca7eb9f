"""Users' text, made safe for the places it goes to."""

import hashlib
import json
import re
from typing import Any, TypeAlias

Json: TypeAlias = Any
"""A value as `json.loads` returns it. It appears only where a format belongs to someone else."""

_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def well_formed(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot hold and providers refuse, with U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey instead of showing."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def fold(name: str) -> str:
    """The form in which names of keys, columns and models are compared."""
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def as_text(value: Json) -> str:
    """A JSON value as it would stand in a spreadsheet's cell."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def digest(*values: Json) -> str:
    """A fingerprint of JSON values. Digests are stored, so its recipe must never change."""
    canonical = _CANONICAL.encode(values)
    return hashlib.sha256(canonical.encode()).hexdigest()[:32]


def fields_of(value: Any) -> dict[str, Json]:
    """Of a dataclass with slots. `asdict` copies each one deeply, and takes ten times as long."""
    return {name: getattr(value, name) for name in value.__slots__}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def brief(text: str, chars: int = 60) -> str:
    line = " ".join(text[: 10 * chars].split())
    return line if len(line) <= chars else f"{line[: chars - 1]}…"
