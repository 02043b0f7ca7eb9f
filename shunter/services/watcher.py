"""Waiting for tasks in an event loop. One poll serves everyone who waits, so waiting takes no thread."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from shunter.services.deployment import Deployment
from shunter.services.waiting import next_look_s
from shunter.storage.records import chunks
from shunter.storage.records.chunks import Chunk
from shunter.storage.reports import results
from shunter.tasks.errors import UnavailableError
from shunter.tasks.ids import number_of
from shunter.tasks.result import Result

__all__ = ["Chunk", "News", "StoppingError", "Watcher"]

News: TypeAlias = "asyncio.Queue[Chunk | Result | Exception]"

_STREAMS_EVERY_S = 0.015


class StoppingError(Exception):
    """The wait is over, since the server stops."""


@dataclass(slots=True, eq=False)
class _Follower:
    task: int
    cursor: int | None
    """The last chunk that it has had, if it wants them."""
    news: News = field(default_factory=asyncio.Queue)
    since: float = field(default_factory=time.monotonic)


class Watcher:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._followers: set[_Follower] = set()
        self._polling: asyncio.Task[None] | None = None
        self._news = asyncio.Event()

    @contextlib.contextmanager
    def follow(self, task: str, *, streamed: bool = False) -> Iterator[News]:
        """The task's chunks, if wanted, and then its result."""
        self._followers.add(follower := _Follower(number_of("task", task), 0 if streamed else None))
        if self._polling is None or self._polling.done():
            self._news = asyncio.Event()
            self._polling = asyncio.create_task(self._poll())
        try:
            self._news.set()
            yield follower.news
        finally:
            self._followers.discard(follower)

    async def finished(self, task: str, timeout_s: float | None) -> Result | None:
        """None if the time runs out first."""
        with self.follow(task) as news, contextlib.suppress(TimeoutError, StoppingError):
            if isinstance(end := await asyncio.wait_for(news.get(), timeout_s), Exception):
                raise end
            assert isinstance(end, Result)
            return end
        return None

    def interrupt(self) -> None:
        for follower in self._followers:
            follower.news.put_nowait(StoppingError())

    async def _poll(self) -> None:
        while followers := list(self._followers):
            self._news.clear()
            cursors: dict[int, int] = {}
            for follower in (each for each in followers if each.cursor is not None):
                cursors[follower.task] = min(follower.cursor or 0, cursors.get(follower.task, follower.cursor or 0))
            try:
                new, ended = await asyncio.to_thread(self._read, cursors, [follower.task for follower in followers])
            except UnavailableError:
                await asyncio.sleep(0.5)  # A wait outlasts a database that goes away for a while.
                continue
            except Exception as error:
                new, ended = [], dict.fromkeys((follower.task for follower in followers), error)
            for follower in followers:
                for number, chunk in new if follower.cursor is not None else ():
                    if chunk.task == follower.task and number > (follower.cursor or 0):
                        follower.cursor = number
                        follower.news.put_nowait(chunk)
                if follower.task in ended:
                    follower.news.put_nowait(ended[follower.task])
                    self._followers.discard(follower)
            await asyncio.sleep(len(followers) / 20_000)
            pause_s = next_look_s(time.monotonic() - max(follower.since for follower in followers))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), min(pause_s, _STREAMS_EVERY_S) if cursors else pause_s)

    def _read(
        self, cursors: Mapping[int, int], tasks: Sequence[int]
    ) -> tuple[list[tuple[int, Chunk]], Mapping[int, Result | Exception]]:
        with self._deployment.database.read() as connection:
            return chunks.after(connection, cursors), results.ended(connection, tasks)
