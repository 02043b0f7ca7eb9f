"""Shunter routes LLM tasks through durable queues. The names here are its whole Python interface."""

from typing import TYPE_CHECKING, Any

from shunter.tasks.errors import ConfigError, InputError, NotFoundError, ShunterError, UnavailableError

if TYPE_CHECKING:
    from shunter.client import Client
    from shunter.tasks.result import Receipt, Result

__all__ = [
    "Client",
    "ConfigError",
    "InputError",
    "NotFoundError",
    "Receipt",
    "Result",
    "ShunterError",
    "UnavailableError",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `shunter --help` does not wait for SQLAlchemy.
    if name not in __all__:
        raise AttributeError(f"module 'shunter' has no attribute {name!r}")
    from shunter import client

    return getattr(client, name)
