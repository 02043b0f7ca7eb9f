"""Blocking calls that a coroutine waits for, and that stop when it is cancelled."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_cancelled = contextvars.ContextVar[threading.Event]("cancelled")


async def in_thread(call: Callable[[], T]) -> T:
    """Run a call in a thread. If the caller is cancelled, the call stops at its next `pause`."""
    cancelled = threading.Event()

    def run() -> T:
        _cancelled.set(cancelled)
        return call()

    try:
        return await asyncio.to_thread(run)
    finally:
        cancelled.set()


def pause(seconds: float) -> None:
    """Sleep, unless the coroutine that waits for this thread is cancelled."""
    if _cancelled.get(threading.Event()).wait(seconds):
        raise asyncio.CancelledError
