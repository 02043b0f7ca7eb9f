"""What a batch API offers to the workers. Each method makes its requests once, and raises `BatchApiError`."""

import abc
import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeAlias
from urllib.parse import quote, urlencode, urlsplit

from shunter.providers.base import Fault, Remedy
from shunter.providers.http import Response
from shunter.providers.remote import RemoteProvider, parsed
from shunter.tasks.text import Json, well_formed

TIMEOUT_S = 300
CLOCK_SKEW_S = 300
"""How far the provider's clock is taken to be from ours, at most."""

Results: TypeAlias = Iterator[tuple[str, Response | None]]
"""By key, what a live call would have got. None for a request that was never run."""


class BatchApiError(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault

    @property
    def had_no_effect(self) -> bool:
        """A server that fails, or does not answer, may still have done what it was asked."""
        return self.fault.remedy is not Remedy.RETRY or self.fault.code == "unreachable"


class RemoteBatch(NamedTuple):
    """A batch at the provider."""

    id: str
    ended: bool
    problem: str | None = None
    """Why it failed as a whole."""
    too_large: bool = False
    """Whether the problem is the account's limit on queued tokens."""
    files: tuple[str, ...] = ()
    inline: Json = None


class BatchClient(abc.ABC):
    most_bytes: ClassVar[int]
    keeps_tags: ClassVar[bool] = True
    """Whether a batch can be found again by our tag. If not, only its results show whose it is."""

    def __init__(self, provider: RemoteProvider) -> None:
        self._provider, self._model = provider, provider.model

    @abc.abstractmethod
    def line(self, key: str, body: Json) -> bytes: ...

    def upload(self, tag: str, lines: Sequence[bytes]) -> str | None:
        """The file's id, where the provider wants a file."""
        return None

    @abc.abstractmethod
    def create(self, tag: str, lines: Sequence[bytes], file: str | None) -> str: ...

    @abc.abstractmethod
    def find(self, tag: str, since: float, rows: int) -> list[str]:
        """The batches that a `create` at that time may have made."""

    @abc.abstractmethod
    def look(self, remote: str) -> RemoteBatch: ...

    @abc.abstractmethod
    def results(self, remote: RemoteBatch) -> Results: ...

    @abc.abstractmethod
    def cancel(self, remote: str) -> None: ...

    def uploads(self, tag: str, since: float) -> list[str]:
        """The files that were uploaded under the tag."""
        return []

    def delete(self, file: str) -> None:
        raise NotImplementedError

    def _send(
        self,
        method: str,
        url: str,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        **query: object,
    ) -> bytes:
        parts = urlsplit(url)
        wanted = "&".join(filter(None, (parts.query, urlencode({k: v for k, v in query.items() if v is not None}))))
        response = self._provider.send(method, parts._replace(query=wanted).geturl(), body, headers or {}, TIMEOUT_S)
        if isinstance(response, Fault):
            raise BatchApiError(response)
        return response.body


@contextlib.contextmanager
def expecting_its_format() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise BatchApiError(
            Fault(Remedy.RETRY, "garbled", f"The batch API's reply has another shape ({error!r:.80}).")
        ) from None


def encoded(value: Json) -> bytes:
    return well_formed(json.dumps(value, ensure_ascii=False)).encode()


def segment(name: str) -> str:
    return quote(name, safe="")


def objects(jsonl: bytes) -> Iterable[Json]:
    """A line that cannot be read counts as a missing row."""
    return (value for value in map(parsed, jsonl.split(b"\n")) if isinstance(value, dict))


def as_response(status: int, body: Json, request_id: Json = None) -> Response:
    return Response(status, {"x-request-id": str(request_id)} if request_id else {}, json.dumps(body).encode())
