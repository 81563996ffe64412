"""A client's connection and its background thread, which renews leases and resends writes.

It is a thread even for asyncio callers, so that work which blocks its loop keeps its lease.
"""

import asyncio
import atexit
import contextvars
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from ._channel import Endpoint
from ._errors import OncewardError, Rejected
from ._io import Asyncio, resend
from ._transport import Call, Transport

if TYPE_CHECKING:
    from ._lease import Lease

BACKGROUND_SECONDS = 300.0
CLOSE_SECONDS = 10.0
MAX_PENDING_WRITES = 10_000
# In an outage every call leaves a release behind. They must not crowd out results.
MAX_PENDING_RELEASES = 1000
POLL_SECONDS = 0.01

log = logging.getLogger("onceward")


class Runtime:
    def __init__(self, endpoint: Endpoint, retry_seconds: float) -> None:
        self.transport = Transport(endpoint)
        self.retry_seconds = retry_seconds
        self.host = socket.gethostname()
        self.pid = os.getpid()
        self.closing = False
        self.leases: set[Lease] = set()
        self._writes: set[Call] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_scan = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._lock = threading.Lock()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._run, name="onceward", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def scan_by(self, moment: float) -> None:
        """Makes sure that due leases are renewed at that moment. Usually one is already planned."""
        with self._lock:
            if moment >= self._next_scan:
                return
            self._next_scan = moment
        self._soon(self._plan_scan)

    def write_later(self, call: Call) -> None:
        if not self._admit(call, MAX_PENDING_WRITES):
            log.error("Too many writes are pending: %s is left in doubt", _describe(call))
            return
        self._soon(lambda: self._spawn(self._write(call, after=None)))

    def release_later(self, call: Call, begin: Call) -> None:
        if self._admit(call, MAX_PENDING_RELEASES):
            self._soon(lambda: self._spawn(self._write(call, after=begin)))

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        self.closing = True
        give_up = time.monotonic() + CLOSE_SECONDS
        while (self.leases or self._writes) and time.monotonic() < give_up:
            time.sleep(POLL_SECONDS)
        if unfinished := len(self.leases) + len(self._writes):
            log.error("Closed with %d attempts unfinished, which may be left in doubt", unfinished)
        atexit.unregister(self.close)
        self.transport.close()
        self._soon(self._loop.stop)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()

    def _soon(self, callback: Any) -> None:
        try:
            # An empty context, so that the background keeps no caller's span or attempt alive.
            self._loop.call_soon_threadsafe(callback, context=contextvars.Context())
        except RuntimeError:
            if not self.closing:
                raise

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _plan_scan(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._next_scan < math.inf:
            self._timer = self._loop.call_at(self._next_scan, self._scan)

    def _scan(self) -> None:
        with self._lock:
            self._next_scan = math.inf
        now = time.monotonic()
        earliest = math.inf
        for lease in self.leases.copy():
            # Renewing a little early lets neighbours share one scan and one Batch.
            if lease.renew_at <= now + lease.renew_every / 8:
                lease.renew_at = math.inf
                self._spawn(lease.renew())
            earliest = min(earliest, lease.renew_at)
        self.scan_by(earliest)

    def _admit(self, call: Call, limit: int) -> bool:
        with self._lock:
            if admitted := len(self._writes) < limit:
                self._writes.add(call)
            return admitted

    async def _write(self, call: Call, after: Call | None) -> None:
        try:
            if after:
                await _settled(after)
            await resend(Asyncio, self.transport, call, BACKGROUND_SECONDS)
        except OncewardError as error:
            never_acquired = after and isinstance(error, Rejected)
            if not never_acquired:
                log.error("Gave up on %s: %s", _describe(call), error)
        finally:
            self._writes.discard(call)


async def _settled(begin: Call) -> None:
    """A release that overtook its Begin would release nothing."""
    if begin.rpc:
        begin.rpc.cancel()
    give_up = time.monotonic() + CLOSE_SECONDS
    while begin.outcome is None and time.monotonic() < give_up:
        await asyncio.sleep(POLL_SECONDS)


def _describe(call: Call) -> str:
    return f"the {call.method} call of {call.request.id.operation!r}, key {call.request.id.key!r}"
