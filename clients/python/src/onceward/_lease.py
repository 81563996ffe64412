"""One attempt on a key, from its Begin to its Complete or Fail."""

import itertools
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from opentelemetry import trace

from ._errors import Conflict, InDoubt, InProgress, LeaseLost, OncewardError, Rejected, Unavailable
from ._io import FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS, Asyncio, Io, resend
from ._keys import new_key
from ._runtime import Runtime
from ._transport import Call, closed_error
from .v1 import idempotency_pb2 as pb
from .v1.types_pb2 import StoredResponse

MAX_WAIT_SECONDS = 60.0
MAX_REASON_BYTES = 1024
_LOST = ("LEASE_LOST", "ATTEMPT_ENDED", "ALREADY_FINISHED")

log = logging.getLogger("onceward")


def lost_error() -> LeaseLost:
    return LeaseLost("another attempt or an operator took the key; call again for its outcome")


class Lease:
    """`complete` and `fail` return whether the ending is recorded yet, or raise `LeaseLost`."""

    acquired: pb.Acquired

    def __init__(self, runtime: Runtime, io: Io, request: pb.BeginRequest, *, rerun: bool) -> None:
        self.io = io
        self.id = request.id
        self.working = False
        self.lost = False
        self.on_lost: Callable[[], None] | None = None
        # While true, an earlier attempt's effect is still being looked for.
        self.checking = False
        self.renew_at = math.inf
        self.renew_every = 0.0
        self._runtime = runtime
        self._request = request
        self._rerun = rerun
        self._sequence = itertools.count(1)

    async def acquire(self, wait_seconds: float, *, can_recover: bool) -> pb.Replay | None:
        """Returns the replay, or None once the key is held."""
        runtime, request = self._runtime, self._request
        request.attempt_id = new_key()
        request.take_over = can_recover or self._rerun
        request.labels.setdefault("host", runtime.host)
        if (span := trace.get_current_span().get_span_context()).is_valid:
            request.labels.setdefault("trace_id", trace.format_trace_id(span.trace_id))

        runtime.leases.add(self)
        try:
            response, sent_at = await self._begin(wait_seconds)
            if not response.HasField("acquired"):
                return _replay_or_raise(response)
            self.acquired = response.acquired
            self.checking = can_recover and self.acquired.recovering
            self.renew_every = self.acquired.lease.ToNanoseconds() / 3e9
            self.working = True
            self._renew_by(sent_at + self.renew_every)
            return None
        finally:
            if not self.working:
                runtime.leases.discard(self)

    async def _begin(self, wait_seconds: float) -> tuple[pb.BeginResponse, float]:
        runtime, request = self._runtime, self._request
        sent_at = time.monotonic()
        stop_waiting = sent_at + wait_seconds
        while not runtime.closing:
            call = Call("begin", request)
            retry_seconds = runtime.retry_seconds + (call.wait or 0)
            try:
                response = await resend(self.io, runtime.transport, call, retry_seconds)
            except Rejected:
                raise
            except BaseException:
                release = self._failure(pb.FAILURE_KIND_RETRYABLE, "the work never started")
                runtime.release_later(Call("fail", release), call)
                raise
            if not response.HasField("in_progress") or time.monotonic() >= stop_waiting:
                return response, sent_at
            if call.wait:
                # A server that is draining ends waits early.
                await self.io.sleep(FIRST_BACKOFF_SECONDS)
            sent_at = time.monotonic()
            wait = min(max(stop_waiting - sent_at, 0), MAX_WAIT_SECONDS)
            request.wait.FromMilliseconds(math.ceil(wait * 1000))
        raise closed_error()

    async def renew(self) -> None:
        if not self.working:
            return
        sent_at = time.monotonic()
        pause = self.renew_every
        try:
            await self._extend(Asyncio, 0)
        except LeaseLost:
            return
        except OncewardError:
            pause = min(pause / 2, MAX_BACKOFF_SECONDS)
        self._renew_by(sent_at + pause)

    async def checkpoint(self, io: Io, data: bytes) -> None:
        seconds = self._runtime.retry_seconds
        await self._extend(io, seconds, checkpoint=data, checkpoint_sequence=next(self._sequence))

    async def complete(self, response: StoredResponse) -> bool:
        request = pb.CompleteRequest(
            id=self.id, attempt_id=self._request.attempt_id, response=response
        )
        return await self._finish("complete", request)

    async def fail(
        self, kind: pb.FailureKind, reason: str, response: StoredResponse | None = None
    ) -> bool:
        return await self._finish("fail", self._ending(kind, reason, response))

    @property
    def unclassified(self) -> pb.FailureKind:
        """What a failure means when it doesn't say whether the effect happened."""
        return pb.FAILURE_KIND_RETRYABLE if self._rerun else pb.FAILURE_KIND_IN_DOUBT

    async def abort(self, error: BaseException, kind: "pb.FailureKind | None" = None) -> None:
        """Ends the attempt after the work raised. The caller then lets the error pass on."""
        request = self._ending(kind or self.unclassified, type(error).__name__)
        if not isinstance(error, Exception):
            # A caller that is being cancelled or interrupted must not be kept waiting.
            self.working = False
            self._runtime.write_later(Call("fail", request))
            self._runtime.leases.discard(self)
            return
        await self._finish("fail", request)
        if self.lost:
            raise lost_error() from error

    def _renew_by(self, moment: float) -> None:
        self.renew_at = moment
        self._runtime.scan_by(moment)

    async def _extend(self, io: Io, retry_seconds: float, **fields: Any) -> None:
        request = pb.ExtendRequest(id=self.id, attempt_id=self._request.attempt_id, **fields)
        try:
            await resend(io, self._runtime.transport, Call("extend", request), retry_seconds)
        except Rejected as error:
            if error.reason not in _LOST:
                raise
            if self.working and not self.lost:
                self.lost = True
                if self.on_lost:
                    self.on_lost()
            raise lost_error() from error

    def _ending(
        self, kind: pb.FailureKind, reason: str, response: StoredResponse | None = None
    ) -> pb.FailRequest:
        if self.checking and kind != pb.FAILURE_KIND_PERMANENT:
            kind = pb.FAILURE_KIND_IN_DOUBT
        request = self._failure(kind, reason, response)
        if kind == pb.FAILURE_KIND_RETRYABLE:
            # Past the check, a recovering attempt has found nothing or is safe to repeat.
            request.doubt_cleared = self._rerun or self.acquired.recovering
        return request

    def _failure(
        self, kind: pb.FailureKind, reason: str, response: StoredResponse | None = None
    ) -> pb.FailRequest:
        return pb.FailRequest(
            id=self.id,
            attempt_id=self._request.attempt_id,
            kind=kind,
            reason=reason.encode(errors="replace")[:MAX_REASON_BYTES].decode(errors="ignore"),
            response=response,
        )

    async def _finish(self, method: str, request: pb.CompleteRequest | pb.FailRequest) -> bool:
        runtime = self._runtime
        self.working = False
        try:
            await resend(self.io, runtime.transport, Call(method, request), runtime.retry_seconds)
            return True
        except Rejected as error:
            if error.reason in _LOST:
                self.lost = True
                raise lost_error() from error
            log.error(
                "The end of %r, key %r, was refused: %s", self.id.operation, self.id.key, error
            )
            return False
        except BaseException as error:
            runtime.write_later(Call(method, request))
            if isinstance(error, Unavailable):
                return False
            raise
        finally:
            runtime.leases.discard(self)


def _replay_or_raise(response: pb.BeginResponse) -> pb.Replay:
    match response.WhichOneof("outcome"):
        case "replay":
            return response.replay
        case "conflict":
            raise Conflict("the key was used for a different request; a new one needs a new key")
        case "in_progress":
            retry_after = response.in_progress.retry_after.ToNanoseconds() / 1e9
            raise InProgress("another attempt holds the key; call again later", retry_after)
        case "in_doubt":
            doubt = response.in_doubt
            raise InDoubt(
                f"attempt {doubt.attempt_number} may have had its effect "
                f"({doubt.reason or 'its lease lapsed'}). Pass `recover` to look for the effect, "
                "or `rerun` if the work is safe to repeat, or have an operator resolve the key",
                doubt.attempt_number,
                doubt.checkpoint,
            )
    raise Rejected("the service gave an outcome that this client doesn't know", "UNKNOWN_OUTCOME")
