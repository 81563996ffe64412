"""Middleware for Django. Unlike a wrapper around its WSGI application, it sees `request.user`."""

from collections.abc import Callable
from typing import Any, Unpack

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpRequest, HttpResponse

from .._client import Client
from .._io import Blocking, drive
from ._blocking import Answer, serve
from ._exchange import begin
from ._requests import Incoming, check_size, check_tenant, read_key
from ._responses import OUTCOME_HEADER, Problem, Reply, incomplete
from ._routes import Routes, Scope, Tenant

View = Callable[[HttpRequest], Any]


def middleware(client: Client, *, tenant: Tenant, **scope: Unpack[Scope]) -> Callable[[View], View]:
    """Name the result in MIDDLEWARE, after whatever authenticates.

    `tenant` and a route's `recover` get the HttpRequest. `recover` returns an HttpResponse.
    """
    routes = Routes(tenant, **scope)
    return lambda get_response: lambda request: _handle(client, routes, get_response, request)


def _handle(client: Client, routes: Routes, get_response: View, request: Any) -> Any:
    route = routes.find(request.method, request.path_info)
    if route is None:
        return get_response(request)
    try:
        key = read_key(route, request.headers.get(route.key_header))
        if key is None:
            return get_response(request)
        body = _read_body(request, routes.max_request_bytes)
        if body is None:
            return _response(incomplete())
        tenant = check_tenant(routes.tenant_of(route, request))
    except Problem as problem:
        return _response(problem.reply)

    incoming = Incoming(
        request.method,
        request.path.encode(),
        request.META.get("QUERY_STRING", "").encode("latin-1", "backslashreplace"),
        request.META.get("CONTENT_TYPE", ""),
        body,
    )
    begun = drive(begin(client, Blocking, route, tenant, key, incoming))
    if isinstance(begun, Reply):
        return _response(begun)

    response: Any = None

    def answer(found: Any) -> Answer:
        nonlocal response
        accepted = request.META.get("HTTP_ACCEPT_ENCODING", "")
        _accept(request, "identity")
        try:
            response = get_response(request) if found is None else found
        finally:
            # GZipMiddleware further out reads the header after the view has run.
            _accept(request, accepted)
        return Answer(response.status_code, list(response.items()), iter(response))

    result = serve(begun, route, request, answer)
    if isinstance(result, Reply):
        return _response(result)
    del response[OUTCOME_HEADER]
    if response.streaming:
        response.streaming_content = result.body
    else:
        # A body that outgrew the store is saved when it has been read to its end.
        for _ in result.body:
            pass
    return response


def _accept(request: Any, encodings: str) -> None:
    request.META["HTTP_ACCEPT_ENCODING"] = encodings
    vars(request).pop("headers", None)  # Django caches them.


def _read_body(request: Any, limit: int) -> bytes | None:
    """The whole body, or None if the caller left before its end."""
    length = str(request.META.get("CONTENT_LENGTH") or 0)
    if not length.isdecimal():
        return None
    check_size(int(length), limit)
    try:
        body: bytes = request.body
    except RequestDataTooBig:
        detail = f"A request with a key may hold {settings.DATA_UPLOAD_MAX_MEMORY_SIZE} bytes."
        raise Problem("request-too-large", detail) from None
    check_size(len(body), limit)
    return body if len(body) >= int(length) else None


def _response(reply: Reply) -> Any:
    response: Any = HttpResponse(reply.body, status=reply.status)
    del response["Content-Type"]
    for name, value in reply.headers:
        # Django holds one line for each name.
        response[name] = f"{response[name]}, {value}" if name in response else value
    return response
