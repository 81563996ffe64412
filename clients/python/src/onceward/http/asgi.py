"""Middleware for ASGI applications on asyncio, such as FastAPI's and Starlette's."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, Unpack
from urllib.parse import unquote_to_bytes

from .._attempt import Working
from .._client import AsyncClient
from .._errors import LeaseLost
from .._io import Asyncio
from .._lease import Lease
from ._exchange import Recording, begin
from ._requests import Incoming, check_size, check_tenant, read_key
from ._responses import Headers, Problem, Reply, in_progress, incomplete
from ._routes import Route, Routes, Scope, Tenant

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

# These would send part of the response past the middleware.
_BYPASSES = {"http.response.pathsend", "http.response.trailers", "http.response.zerocopysend"}


class AsgiMiddleware:
    """`tenant` and a route's `recover` get the scope, and may be async.

    `recover` returns an ASGI application, such as a Starlette response. A replay never reaches the
    application or its dependencies, so `tenant` must name a caller that is authenticated.
    """

    def __init__(
        self, app: App, client: AsyncClient, *, tenant: Tenant, **scope: Unpack[Scope]
    ) -> None:
        self._app = app
        self._client = client
        self._routes = Routes(tenant, **scope)
        self._running: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        route = self._route(scope)
        try:
            key = route and read_key(route, _header(scope, route.key_header))
            if not route or not key:
                return await self._app(scope, receive, send)
            tenant = check_tenant(await _resolved(self._routes.tenant_of(route, scope)))
            body = await _read_body(receive, self._routes.max_request_bytes)
        except Problem as problem:
            return await _send(send, problem.reply)
        if body is None:
            return
        if not body and (_header(scope, "content-length") or "").strip("0"):
            return await _send(send, incomplete())

        raw_path = scope.get("raw_path")
        path = unquote_to_bytes(raw_path) if raw_path else scope["path"].encode()
        content_type = _header(scope, "content-type") or ""
        incoming = Incoming(scope["method"], path, scope["query_string"], content_type, body)
        begun = await begin(self._client, Asyncio, route, tenant, key, incoming)
        if isinstance(begun, Reply):
            return await _send(send, begun)

        # Some servers cancel this call when the caller disconnects.
        task = asyncio.create_task(self._serve(begun, route, scope, _Relay(begun, body, send)))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        await asyncio.shield(task)

    def _route(self, scope: Message) -> Route | None:
        if scope["type"] != "http":
            return None
        path, root = scope["path"], scope.get("root_path", "")
        inner = path.removeprefix(root) if path.startswith(root + "/") else path
        return self._routes.find(scope["method"], inner)

    async def _serve(self, lease: Lease, route: Route, scope: Message, relay: "_Relay") -> None:
        try:
            with Working(lease) as attempt:
                _prepare(scope)
                app = None
                if route.recover and lease.checking:
                    app = await _resolved(route.recover(scope, attempt))
                if app is None:
                    attempt.raise_if_lost()
                    app, lease.checking = self._app, False
                await app(scope, relay.receive, relay.send)
            if lease.working:
                raise RuntimeError("the application returned before the end of its response")
        except BaseException as error:
            # An error after the response, such as a background task's, changes nothing.
            if not lease.working:
                raise
            try:
                await lease.abort(error)
            except LeaseLost:
                if await relay.replace(in_progress().reply):
                    return
            raise


class _Relay:
    """Stands between the handler and a caller that may leave at any time."""

    def __init__(self, lease: Lease, body: bytes, send: Send) -> None:
        self._lease = lease
        self._body: bytes | None = body
        self._send = send
        self._recording: Recording | None = None
        self._started = False
        self._ended = asyncio.Event()

    async def receive(self) -> Message:
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body, "more_body": False}
        await self._ended.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start" and not self._recording:
            lines = message.get("headers", ())
            headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in lines]
            self._recording = Recording(self._lease, message["status"], headers)
        elif message["type"] == "http.response.body" and self._recording and self._lease.working:
            self._recording.add(message.get("body", b""))
            if not message.get("more_body"):
                await self._end(self._recording)
            elif self._recording.outgrown:
                await self._flush(self._recording, more=True)
        elif message["type"] in ("http.response.start", "http.response.body"):
            raise RuntimeError(f"the application sent {message['type']} out of turn")
        else:
            await self._forward(message)

    async def replace(self, reply: Reply) -> bool:
        """Answers in place of the handler, unless its response is already on its way."""
        if not self._started:
            await _send(self._forward, reply)
        return not self._started

    async def _end(self, recording: Recording) -> None:
        try:
            await recording.save()
        except LeaseLost:
            if not await self.replace(in_progress().reply):
                await self._flush(recording, more=False)
        else:
            await self._flush(recording, more=False)
        self._ended.set()

    async def _flush(self, recording: Recording, *, more: bool) -> None:
        if not self._started:
            self._started = True
            await self._forward(_start(recording.status, recording.headers))
        body = recording.take()
        await self._forward({"type": "http.response.body", "body": body, "more_body": more})

    async def _forward(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # The caller has left.
            await self._send(message)


def _header(scope: Message, name: str) -> str | None:
    wanted = name.lower().encode()
    lines = [value for key, value in scope["headers"] if key.lower() == wanted]
    return b",".join(lines).decode("latin-1") if lines else None


def _prepare(scope: Message) -> None:
    others = [line for line in scope["headers"] if line[0].lower() != b"accept-encoding"]
    scope["headers"] = [*others, (b"accept-encoding", b"identity")]
    if extensions := scope.get("extensions"):
        scope["extensions"] = {k: v for k, v in extensions.items() if k not in _BYPASSES}


async def _resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


async def _read_body(receive: Receive, limit: int) -> bytes | None:
    """The whole body, or None if the caller left before its end."""
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        check_size(len(body), limit)
        if not message.get("more_body"):
            return bytes(body)
    return None


def _start(status: int, headers: Headers) -> Message:
    lines = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]
    return {"type": "http.response.start", "status": status, "headers": lines}


async def _send(send: Send, reply: Reply) -> None:
    await send(_start(reply.status, reply.headers))
    await send({"type": "http.response.body", "body": reply.body})
