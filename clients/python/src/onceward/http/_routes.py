"""Which requests are guarded, and how."""

import enum
import fnmatch
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Final, TypedDict

from .._attempt import Attempt
from .._job import Seconds


class _Shared(enum.Enum):
    SHARED = enum.auto()


SHARED: Final = _Shared.SHARED
"""The tenant for keys that all callers share. Anyone who knows a key gets its response."""

Tenant = Callable[[Any], Any] | _Shared


@dataclass(frozen=True, kw_only=True)
class Route:
    """The options of some paths.

    Attributes:
        operation: Names the route in metrics, and gives it keys of its own.
        require_key: Answers 400 to a request without a key.
        key_header: Where the key is.
        key_only: Goes by the key alone, for webhooks whose redeliveries differ.
        tenant: Replaces the middleware's.
        wait: How long a repeat waits for the first request before it gets 409.
        recover: Takes the request and the attempt in doubt. Returns a response, or None.
        rerun: The handler is safe to repeat.
    """

    operation: str = "http"
    require_key: bool = False
    key_header: str = "Idempotency-Key"
    key_only: bool = False
    tenant: Tenant | None = None
    wait: Seconds = 0.0
    lease: Seconds | None = None
    retention: Seconds | None = None
    recover: Callable[[Any, Attempt], Any] | None = None
    rerun: bool = False


class Scope(TypedDict, total=False):
    """The optional arguments of `Routes`, which every middleware takes."""

    routes: Mapping[str, Route | None]
    methods: Collection[str]
    max_request_bytes: int


class Routes:
    """The first pattern of `routes` that matches a path decides. None leaves it unguarded."""

    def __init__(
        self,
        tenant: Tenant,
        routes: Mapping[str, Route | None] | None = None,
        methods: Collection[str] = ("POST", "PATCH"),
        max_request_bytes: int = 10 << 20,
    ) -> None:
        if tenant is not SHARED and not callable(tenant):
            raise TypeError("`tenant` must be a function of the request, or onceward.http.SHARED")
        if isinstance(methods, str):
            raise TypeError("`methods` must be a list of methods")
        self.max_request_bytes = max_request_bytes
        self._tenant = tenant
        self._methods = {method.upper() for method in methods}
        self._patterns = [
            (re.compile(fnmatch.translate(pattern)), route)
            for pattern, route in [*(routes or {}).items(), ("*", Route())]
        ]

    def find(self, method: str, path: str) -> Route | None:
        if method.upper() not in self._methods:
            return None
        return next(route for pattern, route in self._patterns if pattern.match(path))

    def tenant_of(self, route: Route, request: Any) -> Any:
        tenant = route.tenant or self._tenant
        return tenant if tenant is SHARED else tenant(request)
