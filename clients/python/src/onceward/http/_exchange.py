"""The HTTP rules, for every framework: what a request is answered, and what ends its key."""

import logging
import math

from .._client import BaseClient
from .._codec import MAX_STORED_BYTES
from .._errors import Conflict, InDoubt, InProgress, Rejected, Unavailable
from .._io import Io
from .._job import seconds, set_durations
from .._lease import Lease
from ..v1 import idempotency_pb2 as pb
from ._requests import Incoming
from ._responses import OUTCOME_HEADER, Headers, Problem, Reply, in_progress, replay, store
from ._routes import Route

_RELEASING = {401, 403, 408, 409, 423, 425, 429}

log = logging.getLogger("onceward")


async def begin(
    client: BaseClient, io: Io, route: Route, tenant: str, key: str, incoming: Incoming
) -> Lease | Reply:
    """The right to run the handler, or the answer to give instead."""
    request = pb.BeginRequest()
    key_id = request.id
    key_id.namespace, key_id.tenant = client.namespace, tenant
    key_id.operation, key_id.key = route.operation, key
    if not route.key_only:
        request.fingerprint, request.json_payload = incoming.identify()
    set_durations(request, route.lease, route.retention)
    try:
        lease = Lease(client._runtime(), io, request, rerun=route.rerun)
        stored = await lease.acquire(seconds(route.wait), can_recover=route.recover is not None)
    except Conflict:
        return Problem("conflict", "This key was used with another method, URL or body.").reply
    except InProgress as error:
        return in_progress(math.ceil(error.retry_after)).reply
    except InDoubt:
        detail = "An earlier request with this key may have had its effect. It was not run again."
        return Problem("outcome-unknown", detail).reply
    except (Unavailable, Rejected) as error:
        log.error("Answered 503 to a request with a key: %s", error)
        detail = "The request was not processed. Send it again with the same key."
        return Problem("unavailable", detail, ("retry-after", "1")).reply
    return lease if stored is None else replay(stored)


class Recording:
    """The handler's response. It is held back until it is saved, or has outgrown the store."""

    def __init__(self, lease: Lease, status: int, headers: Headers) -> None:
        self.status = status
        self.headers = [line for line in headers if line[0].lower() != OUTCOME_HEADER]
        self._overrides = {
            value.strip().lower() for name, value in headers if name.lower() == OUTCOME_HEADER
        }
        self._lease = lease
        self._held: list[bytes] = []
        self._size = 0

    @property
    def outgrown(self) -> bool:
        return self._size > MAX_STORED_BYTES

    def add(self, chunk: bytes) -> None:
        if chunk:
            self._held.append(bytes(chunk))
            self._size += len(chunk)

    def take(self) -> bytes:
        held, self._held = self._held, []
        return b"".join(held)

    async def save(self) -> None:
        """Ends the attempt as the response says. Raises `LeaseLost` if it is too late."""
        lease, reason = self._lease, f"HTTP {self.status}"
        if kind := self._unfinished():
            await lease.fail(kind, reason)
            return
        stored = store(self.status, self.headers, None if self.outgrown else b"".join(self._held))
        if self.status < 400:
            await lease.complete(stored)
        else:
            await lease.fail(pb.FAILURE_KIND_PERMANENT, reason, stored)

    def _unfinished(self) -> "pb.FailureKind | None":
        if self._overrides == {"final"}:
            return None
        if self._overrides == {"retryable"}:
            return pb.FAILURE_KIND_RETRYABLE
        if self._overrides:
            return pb.FAILURE_KIND_IN_DOUBT
        if self.status in _RELEASING:
            return pb.FAILURE_KIND_RETRYABLE
        return self._lease.unclassified if self.status >= 500 else None
