"""The helper: one piece of work under one key."""

import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, Generic, TypedDict, TypeVar

from ._attempt import Attempt, Working
from ._codec import JSON, Codec, read_replay, store_error, store_result, to_json
from ._errors import Permanent, Retryable
from ._io import Asyncio, Io
from ._lease import Lease
from ._runtime import Runtime
from .v1 import idempotency_pb2 as pb

T = TypeVar("T")
Seconds = float | timedelta
_NOT_STARTED = (CoroutineType, GeneratorType, AsyncGeneratorType)


class Policy(TypedDict, total=False):
    """The options of `Job` that don't depend on the request."""

    rerun: bool
    retryable: tuple[type[Exception], ...]
    lease: Seconds | None
    retention: Seconds | None
    wait: Seconds
    labels: Mapping[str, str] | None
    codec: Codec[Any]


class Options(Policy, total=False):
    tenant: str
    payload: Any
    fingerprint: str


@dataclass(frozen=True, slots=True)
class Outcome(Generic[T]):
    value: T
    replayed: bool
    """An earlier call stored the value."""
    recorded: bool
    """False while the service hasn't confirmed the value. A lost write is resent."""


def seconds(duration: Seconds) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


def set_durations(
    request: pb.BeginRequest, lease: Seconds | None, retention: Seconds | None
) -> None:
    if lease is not None:
        request.lease.FromNanoseconds(round(seconds(lease) * 1e9))
    if retention is not None:
        request.retention.FromNanoseconds(round(seconds(retention) * 1e9))


class Job(Generic[T]):
    """Work under a key. Its identity and payload are fixed when it is made.

    Args:
        operation: The kind of command, such as `orders.create`.
        key: The caller's idempotency key.
        work: Does the effect. It runs only while this call holds the key.
        recover: Looks for the effect of an attempt in doubt. None means "nothing found".
        tenant: The end user or business whose key this is.
        payload: The request, compared as JSON. Another one under the key is a `Conflict`.
        fingerprint: Any string that stands for the request, such as the hash of a file.
        rerun: The work is safe to repeat, so doubt is settled by running it again.
        retryable: Errors that mean the work left nothing half done.
        lease: How long this process may stay silent before the key is in doubt.
        retention: How long the finished key is kept.
        wait: How long to wait for another attempt before raising `InProgress`.
        labels: Hints for an operator who must settle the key.
        codec: Stores the result. The first call returns it decoded too, as a replay will.
    """

    def __init__(
        self,
        operation: str,
        key: str,
        *,
        work: Callable[[Attempt], Awaitable[T] | T],
        recover: Callable[[Attempt], Awaitable[T | None] | T | None] | None = None,
        tenant: str = "",
        payload: Any = None,
        fingerprint: str = "",
        rerun: bool = False,
        retryable: tuple[type[Exception], ...] = (),
        lease: Seconds | None = None,
        retention: Seconds | None = None,
        wait: Seconds = 10.0,
        labels: Mapping[str, str] | None = None,
        codec: Codec[T] = JSON,
    ) -> None:
        if not (isinstance(key, str) and isinstance(tenant, str) and isinstance(operation, str)):
            raise TypeError("`operation`, `key` and `tenant` must be strings")
        if not callable(work) or not (recover is None or callable(recover)):
            raise TypeError("`work` and `recover` must be functions of the attempt")
        if not all(isinstance(kind, type) for kind in retryable):
            raise TypeError("`retryable` must be a tuple of exception types")
        self._wait = seconds(wait)
        if not self._wait >= 0:
            raise ValueError("`wait` must not be negative")
        request = self._request = pb.BeginRequest(fingerprint=fingerprint, labels=labels)
        key_id = request.id
        key_id.tenant, key_id.operation, key_id.key = tenant, operation, key
        if payload is not None:
            request.json_payload = to_json(payload).decode()
        set_durations(request, lease, retention)
        self._work = work
        self._recover = recover
        self._rerun = rerun
        self._retryable = tuple(retryable)
        self._codec = codec


async def execute(job: Job[T], runtime: Runtime, io: Io, namespace: str) -> Outcome[T]:
    request = pb.BeginRequest()
    request.CopyFrom(job._request)
    request.id.namespace = namespace
    lease = Lease(runtime, io, request, rerun=job._rerun)
    replay = await lease.acquire(job._wait, can_recover=job._recover is not None)
    if replay is not None:
        return Outcome(read_replay(job._codec, replay), True, True)

    started = time.perf_counter()
    try:
        with Working(lease) as attempt:
            value: Any = None
            if job._recover and lease.checking:
                value = await _call(job._recover, attempt, io)
            if value is None:
                attempt.raise_if_lost()
                lease.checking = False
                value = await _call(job._work, attempt, io)
    except Permanent as error:
        await lease.fail(pb.FAILURE_KIND_PERMANENT, str(error), store_error(error))
        raise
    except BaseException as error:
        nothing_done = isinstance(error, job._retryable)
        if isinstance(error, Retryable):
            # One from a call inside the work speaks for that call's key alone.
            nothing_done |= error._passed_at < started
            error._passed_at = time.perf_counter()
        await lease.abort(error, pb.FAILURE_KIND_RETRYABLE if nothing_done else None)
        raise

    response, value = store_result(job._codec, value)
    return Outcome(value, False, await lease.complete(response))


async def _call(function: Callable[[Attempt], Any], attempt: Attempt, io: Io) -> Any:
    value = function(attempt)
    if io is Asyncio and inspect.isawaitable(value):
        value = await value
    if isinstance(value, _NOT_STARTED):
        # Completing the key now would record work that is still to be done.
        if isinstance(value, CoroutineType):
            value.close()
        raise TypeError(
            f"the work returned a {type(value).__name__} instead of its result. "
            "Use AsyncClient for async functions, and return a list in place of a generator"
        )
    return value
