"""Server-sent events, as providers stream them."""

import json
from collections.abc import Callable
from typing import Protocol, TypeAlias

from shunter.tasks.text import Json

Emit: TypeAlias = Callable[[str], None]
"""Takes each piece of a reply's text as it comes."""


class Gatherer(Protocol):
    """Puts a stream's events together again, as the body that the call would have had without streaming."""

    def take(self, event: Json) -> str:
        """Returns the text that the event adds."""

    def body(self) -> Json:
        """None if the stream broke off."""


class EventReader:
    def __init__(self, gatherer: Gatherer, emit: Emit) -> None:
        self._gatherer, self._emit = gatherer, emit
        self._rest, self._data = b"", list[bytes]()
        self._garbled = False
        self.error: Json = None
        """What the provider sent in place of the rest, with status 200."""

    def feed(self, data: bytes) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[5:].strip())
            elif not line.strip() and self._data:
                event, self._data = b"\n".join(self._data), []
                self._take(event)

    def body(self) -> Json:
        self.feed(b"\n\n")
        return None if self._garbled or self.error else self._gatherer.body()

    def _take(self, data: bytes) -> None:
        if data in (b"[DONE]", b"") or self._garbled:
            return
        try:
            event = json.loads(data.decode(errors="replace"), strict=False, parse_constant=lambda _: None)
            if event.get("error"):
                self.error = event["error"]
            elif text := "" + self._gatherer.take(event):
                self._emit(text)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
            self._garbled = True
