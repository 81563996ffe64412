"""One scenario's view: its own key and tenant, its script, its faults, and the server's records."""

import asyncio
import base64
import inspect
import math
import secrets
import time
from collections import defaultdict

from google.protobuf import json_format

from . import wire
from .processes import PATIENCE_SECONDS, TOKEN

ID_LENGTH = 12
OPERATION = "suite.run"


def returns(value):
    return {"do": "return", "value": value}


def do(action, **fields):
    return {"do": action, **fields}


def respond(status=201, *chunks, headers=(), **fields):
    encoded = [b64(chunk) for chunk in chunks or [b"done"]]
    return do("respond", status=status, headers=headers, chunks=encoded, **fields)


def b64(data):
    return base64.b64encode(data).decode()


def stored_body(record):
    return base64.b64decode(record["response"].get("body", ""))


async def until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS / 2
    while True:
        result = condition()
        if await result if inspect.isawaitable(result) else result:
            return
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        await asyncio.sleep(0.1)


class Gate:
    """A step that holds the work until the scenario opens it."""

    def __init__(self, then):
        self._then = then
        self._reached = False
        self._opened = asyncio.Event()
        self.open = self._opened.set

    async def reached(self):
        await until(lambda: self._reached, "the work to start")

    async def __call__(self, _step):
        self._reached = True
        await self._opened.wait()
        return self._then


class Case:
    def __init__(self, stage):
        self.stage = stage
        self.app = next(iter(stage.ports))
        self.key = self.tenant = secrets.token_hex(ID_LENGTH // 2)
        self.operation = OPERATION
        self.steps = []
        self.calls = defaultdict(list)
        self._script = []
        self._faults = {}

    # What the app's work, handler and recover are told.

    def script(self, *answers):
        """Queues answers, or async functions of the step. A step past the end throws."""
        self._script += answers

    def gate(self, then):
        self.script(gate := Gate(then))
        return gate

    async def perform(self, step):
        self.steps.append(step)
        answer = self._script.pop(0) if self._script else do("throw")
        return await answer(step) if callable(answer) else answer

    @property
    def phases(self):
        return [step["phase"] for step in self.steps]

    # What happens between the client and the server.

    def lose(self, kind, what, times=math.inf):
        self._faults[kind] = (what, times)

    def heal(self):
        self._faults.clear()

    def judge(self, kind, call):
        self.calls[kind].append(json_format.MessageToDict(call))
        what, times = self._faults.get(kind, (None, 0))
        self._faults[kind] = (what, times - 1)
        return what if times > 0 else None

    # Requests to the app. Each starts at once, and can be awaited later.

    def post(self, target, document):
        return _start(wire.post_json, self.stage.ports[self.app], target, document)

    def run(self, **options):
        identity = {"operation": self.operation, "key": self.key, "tenant": self.tenant}
        return self.post("/run", {**identity, **options})

    def request(self, target="/http/plain", **options):
        return _start(wire.exchange, *self._request(target, **options))

    def request_unread(self, target="/http/plain"):
        return _start(wire.send, *self._request(target))

    def _request(self, target, method="POST", body=b'{"amount":10}', headers=None):
        """`headers` overrides the usual ones: a list makes several lines, and None makes none."""
        self.operation = "http"
        merged = {
            "Idempotency-Key": self.key,
            "X-Tenant": self.tenant,
            "X-Case": self.key,
            "Content-Type": "application/json",
            **(headers or {}),
        }
        lines = [
            (name, line)
            for name, value in merged.items()
            for line in (value if isinstance(value, list) else [value])
            if line is not None
        ]
        return self.stage.ports[self.app], method, target, lines, body

    # Calls straight to the server, as another worker or an operator.

    def rpc(self, method, identity=None, **fields):
        key_id = {
            "namespace": self.stage.namespace,
            "tenant": self.tenant,
            "operation": self.operation,
            "key": self.key,
            **(identity or {}),
        }
        return _start(
            wire.post_json,
            self.stage.server_port,
            f"/onceward.v1.IdempotencyService/{method}",
            {"id": key_id, **fields},
            [("Authorization", f"Bearer {TOKEN}")],
        )

    async def record(self, **identity):
        return (await self.rpc("Lookup", identity)).get("record")

    async def state(self, **identity):
        record = await self.record(**identity)
        return record and record["state"].removeprefix("KEY_STATE_").lower()

    async def becomes(self, state):
        async def reached():
            return await self.state() == state

        await until(reached, f"the key to become {state}")

    async def finish_elsewhere(self, method="Complete", **fields):
        begun = await self.rpc("Begin", takeOver=True)
        await self.rpc(method, attemptId=begun["acquired"]["attemptId"], **fields)

    async def crash_elsewhere(self):
        await self.rpc("Begin", lease="0.1s")
        await self.becomes("in_doubt")


def _start(function, *arguments):
    return asyncio.ensure_future(asyncio.to_thread(function, *arguments))
