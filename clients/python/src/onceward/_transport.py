"""Sends calls from any thread. Calls that queue while the lanes are busy share one Batch."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import grpc
from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ._channel import Endpoint
from ._errors import OncewardError, Rejected, Unavailable
from .v1 import idempotency_pb2 as pb

LANES = 2
DEADLINE_SECONDS = 5.0
MAX_BATCH_CALLS = 500
MAX_BATCH_BYTES = 3 << 20

_METHODS = ("Begin", "Complete", "Fail", "Extend", "Lookup", "Batch")
_IN_TRANSIT = {
    grpc.StatusCode[name].value[0]
    for name in ("UNAVAILABLE", "DEADLINE_EXCEEDED", "CANCELLED", "UNKNOWN", "INTERNAL", "ABORTED")
}
_w3c = TraceContextTextMapPropagator()


class Call:
    """One request. `outcome` is None until it is the response or an error; then `notify` runs."""

    __slots__ = ("method", "notify", "outcome", "request", "rpc", "size", "span", "wait")
    notify: Callable[[], object]

    def __init__(self, method: str, request: Any) -> None:
        self.method = method
        self.request = request
        self.size: int = request.ByteSize()
        self.span = trace.get_current_span()
        waits = method == "begin" and request.HasField("wait")
        self.wait: float | None = request.wait.ToNanoseconds() / 1e9 if waits else None
        self.outcome: Any = None
        self.rpc: grpc.Future[Any] | None = None

    def finish(self, outcome: Any) -> None:
        notify = self.notify  # Once there is an outcome, the caller may send the call again.
        self.outcome = outcome
        notify()

    def result(self) -> Any:
        if isinstance(self.outcome, OncewardError):
            raise self.outcome
        return self.outcome


class Transport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._channel = endpoint.open()
        self._metadata = endpoint.metadata
        self._methods: dict[str, grpc.UnaryUnaryMultiCallable[Any, Any]] = {
            name.lower(): self._channel.unary_unary(
                f"/onceward.v1.IdempotencyService/{name}",
                getattr(pb, f"{name}Request").SerializeToString,
                getattr(pb, f"{name}Response").FromString,
            )
            for name in _METHODS
        }
        self._queue: deque[Call] = deque()
        self.sleepers: deque[threading.Lock] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._in_flight = 0
        self._closed = False
        for _ in range(LANES):
            threading.Thread(target=self._run_lane, name="onceward-lane", daemon=True).start()

    def submit(self, call: Call, *, may_block: bool) -> None:
        call.outcome = None
        if call.wait is not None or call.method == "batch":
            self._start_alone(call)
            return
        with self._changed:
            # A caller that would only wait for an idle lane saves two thread switches this way.
            here = self._closed or (may_block and not self._in_flight and not self._queue)
            if not here:
                self._queue.append(call)
                if len(self._queue) == 1:
                    self._changed.notify()
                return
            self._in_flight += 1
        self._send([call])

    def wake_next(self) -> None:
        """Answered threads wake one another in turn: all at once, they fight for the GIL."""
        with contextlib.suppress(IndexError):
            self.sleepers.popleft().release()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._channel.close()

    def _run_lane(self) -> None:
        while calls := self._take():
            self._send(calls)

    def _take(self) -> list[Call]:
        queue = self._queue
        with self._changed:
            while not queue and not self._closed:
                self._changed.wait()
            calls: list[Call] = []
            size = 0
            while queue and len(calls) < MAX_BATCH_CALLS:
                size += queue[0].size
                if calls and size > MAX_BATCH_BYTES:
                    break
                calls.append(queue.popleft())
            if queue:
                self._changed.notify()
            self._in_flight += 1
            return calls

    def _send(self, calls: list[Call]) -> None:
        outcomes: list[Any] = []
        try:
            outcomes = self._exchange(calls)
        except Exception as error:
            outcomes = [self._translate(error) for _ in calls]
        finally:
            with self._changed:
                self._in_flight -= 1
            # Only a signal in the caller's own thread leaves no outcome.
            for call, outcome in zip(calls, outcomes or [Unavailable("interrupted")], strict=True):
                if outcome is None:
                    self._start_alone(call)
                else:
                    call.finish(outcome)
            self.wake_next()

    def _exchange(self, calls: list[Call]) -> list[Any]:
        if len(calls) == 1:
            call = calls[0]
            return [self._methods[call.method](call.request, DEADLINE_SECONDS, self._traced(call))]
        batch = pb.BatchRequest()
        for call in calls:
            getattr(batch.calls.add(), call.method).CopyFrom(call.request)
        results = self._methods["batch"](batch, DEADLINE_SECONDS, self._metadata).results
        return [_unpack(call, result) for call, result in zip(calls, results, strict=True)]

    def _start_alone(self, call: Call) -> None:
        def done(rpc: "grpc.Future[Any]") -> None:
            try:
                outcome = rpc.result()
            except Exception as error:
                outcome = self._translate(error)
            call.finish(outcome)
            self.wake_next()

        deadline = DEADLINE_SECONDS + (call.wait or 0)
        try:
            call.rpc = self._methods[call.method].future(call.request, deadline, self._traced(call))
        except Exception as error:
            call.finish(self._translate(error))
            self.wake_next()
        else:
            call.rpc.add_done_callback(done)

    def _traced(self, call: Call) -> tuple[tuple[str, str], ...]:
        if not call.span.get_span_context().is_valid:
            return self._metadata
        carrier: dict[str, str] = {}
        _w3c.inject(carrier, trace.set_span_in_context(call.span))
        return (*self._metadata, *carrier.items())

    def _translate(self, error: Exception) -> OncewardError:
        if self._closed:
            return closed_error()
        if not isinstance(error, grpc.RpcError):
            return Unavailable(f"the call to the service broke off: {error!r}")
        trailers: Any = error.trailing_metadata() or ()
        reason = dict(trailers).get("onceward-reason", error.code().name)
        return _error(error.code().value[0], reason, error.details() or reason)


def closed_error() -> Rejected:
    return Rejected("the client is closed", "CLIENT_CLOSED")


def _unpack(call: Call, result: pb.BatchResult) -> Any:
    """The response or the error, or None if the call must go again alone."""
    if result.HasField(call.method):
        return getattr(result, call.method)
    error = result.error
    if error.reason == "REPLY_TOO_LARGE":
        return None
    return _error(error.code, error.reason, error.message)


def _error(code: int, reason: str, message: str) -> OncewardError:
    if code in _IN_TRANSIT:
        return Unavailable(f"the service is unavailable: {message}")
    return Rejected(message, reason)
