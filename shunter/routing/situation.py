"""What the router is given for one task."""

from collections.abc import Mapping
from dataclasses import dataclass

from shunter.tasks.messages import Message
from shunter.tasks.model import Model
from shunter.tasks.money import Nanos
from shunter.tasks.request import Request

DEFAULT_QUALITY = 0.98


@dataclass(frozen=True, slots=True)
class Situation:
    request: Request
    models: Mapping[str, Model]
    reference: str
    quality: float = DEFAULT_QUALITY
    """The target, relative to the reference."""
    history: tuple[Message, ...] = ()
    failed_models: tuple[str, ...] = ()
    spent: Nanos = 0
    will_be_scored: bool = False
    """Whether the task has an expected answer. The answer itself never reaches the router."""
