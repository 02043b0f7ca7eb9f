"""The public spelling of row numbers in the database: `task_12`, `batch_3`."""

import re
from typing import Literal

from shunter.tasks.errors import NotFoundError, quoted


def task_id(number: int) -> str:
    return f"task_{number}"


def batch_id(number: int) -> str:
    return f"batch_{number}"


def number_of(kind: Literal["task", "batch"], public_id: str) -> int:
    found = re.fullmatch(rf"(?:{kind}_)?([0-9]{{1,18}})", str(public_id).strip().lower())
    if not found:
        raise NotFoundError(f"{quoted(public_id)} is not a {kind} id; those look like {kind}_12.")
    return int(found[1])


def is_task(name: str) -> bool:
    """For commands that take a task or a batch. A bare number is a batch."""
    return str(name).strip().lower().startswith("task")
