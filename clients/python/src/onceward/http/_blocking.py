"""Runs a blocking handler under its lease, for WSGI and Django."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .._attempt import Working
from .._errors import LeaseLost
from .._io import drive
from .._lease import Lease
from ._exchange import Recording
from ._responses import Headers, Reply, in_progress
from ._routes import Route


@dataclass
class Answer:
    """The handler's response, whose body may be still to come."""

    status: int
    headers: Headers
    body: Iterable[bytes]


def serve(
    lease: Lease, route: Route, request: Any, answer: Callable[[Any], Answer]
) -> Answer | Reply:
    """`answer` takes the response that `recover` found, or None to run the handler."""
    try:
        with _aborting(lease), Working(lease) as attempt:
            found = route.recover(request, attempt) if route.recover and lease.checking else None
            if found is None:
                attempt.raise_if_lost()
                lease.checking = False
            first = answer(found)
            recording = Recording(lease, first.status, first.headers)
            chunks = iter(first.body)
            for chunk in chunks:
                recording.add(chunk)
                if recording.outgrown:
                    return Answer(first.status, recording.headers, _Rest(lease, recording, chunks))
            drive(recording.save())
    except LeaseLost:
        if not lease.lost:
            raise
        return in_progress().reply
    return Answer(first.status, recording.headers, [recording.take()])


@contextlib.contextmanager
def _aborting(lease: Lease) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if lease.working:
            drive(lease.abort(error))
        raise


class _Rest:
    """A response that streams on. Closing it early runs the handler to its end all the same."""

    def __init__(self, lease: Lease, recording: Recording, chunks: Iterator[bytes]) -> None:
        self._chunks = self._stream(lease, recording, chunks)

    def __iter__(self) -> "_Rest":
        return self

    def __next__(self) -> bytes:
        return next(self._chunks)

    def close(self) -> None:
        for _ in self._chunks:
            pass

    @staticmethod
    def _stream(lease: Lease, recording: Recording, chunks: Iterator[bytes]) -> Iterator[bytes]:
        # One chunk behind, so that the caller has its last byte only after the save.
        with _aborting(lease):
            while True:
                with Working(lease):
                    chunk = next(chunks, None)
                if chunk is None:
                    break
                if chunk:
                    yield recording.take()
                    recording.add(chunk)
            with contextlib.suppress(LeaseLost):
                drive(recording.save())
        yield recording.take()
