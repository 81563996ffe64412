"""The blocking client, with the WSGI middleware in Flask or Django's own middleware."""

import json
import logging
import signal
import sys
import urllib.request
from concurrent.futures import CancelledError

import common
import load
import waitress

import onceward
from onceward.http import WsgiMiddleware

once = onceward.Client(retry_time=3)
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
urlpatterns = []


def ask(path, data=b"", headers=None):
    with opener.open(urllib.request.Request(common.SUITE_URL + path, data, headers or {})) as reply:
        return json.load(reply)


def perform(attempt, phase):
    while True:
        step = ask("/step", json.dumps(common.question(attempt, phase)).encode())
        if step["do"] != "checkpoint":
            break
        attempt.checkpoint(step["data"].encode())
    if step["do"] == "nested":
        once.run("nested", attempt.key, work=common.ask_for_retry)
    if step["do"] == "cancel":
        raise KeyboardInterrupt
    if step["do"] == "await_lost":
        attempt.lost.wait()
        raise CancelledError
    return common.conclude(step)


def run(order):
    try:
        return common.report(once.execute(common.job(order, perform)))
    except (Exception, KeyboardInterrupt) as error:
        return common.report(error)


def run_many(order):
    results = once.run_many(common.jobs(order, perform), concurrency=order["concurrency"])
    return {"results": [common.report(result) for result in results]}


def bench(order):
    def cycle():
        once.run("bench", onceward.new_key(), payload=load.PAYLOAD, work=lambda _: load.RESULT)

    return load.in_threads(cycle, **order)


def flask_app():
    from flask import Flask, Request, Response, request

    def respond(step):
        return Response(common.body_of(step), step["status"], list(map(tuple, step["headers"])))

    def handle(rest):
        if rest == "bench":
            return Response(common.BENCH_BODY, mimetype="text/plain")
        return respond(ask("/handle", request.get_data(), common.forwarded(request.headers)))

    def recover(environ, _attempt):
        step = ask("/recover", headers=common.forwarded(Request(environ).headers))
        return None if step["do"] == "nothing" else respond(step)

    app = Flask(__name__)
    app.route("/http/<path:rest>", methods=["GET", "POST", "PUT", "PATCH"])(handle)
    commands = {"run": run, "run-many": run_many, "bench": bench}
    app.post("/<name>")(lambda name: commands[name](request.json))
    app.wsgi_app = WsgiMiddleware(
        app.wsgi_app,
        once,
        tenant=lambda environ: environ.get("HTTP_X_TENANT"),
        routes=common.routes(recover),
    )
    return app


def django_app():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse, StreamingHttpResponse
    from django.urls import path

    from onceward.http.django import middleware

    def respond(step):
        body = common.body_of(step)
        kind = HttpResponse if isinstance(body, bytes) else StreamingHttpResponse
        headers = {}
        for name, value in step["headers"]:
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        return kind(body, status=step["status"], headers=headers)

    def handle(request, rest):
        if rest == "bench":
            return HttpResponse(common.BENCH_BODY, "text/plain")
        return respond(ask("/handle", request.body, common.forwarded(request.headers)))

    def recover(request, _attempt):
        step = ask("/recover", headers=common.forwarded(request.headers))
        return None if step["do"] == "nothing" else respond(step)

    global idempotency
    idempotency = middleware(
        once, tenant=lambda request: request.headers.get("X-Tenant"), routes=common.routes(recover)
    )
    urlpatterns.append(path("http/<path:rest>", handle))
    settings.configure(
        ROOT_URLCONF=__name__,
        MIDDLEWARE=["django.middleware.gzip.GZipMiddleware", f"{__name__}.idempotency"],
        SECRET_KEY="test",
        DATA_UPLOAD_MAX_MEMORY_SIZE=11 << 20,
    )
    return get_wsgi_application()


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
logging.getLogger("waitress.queue").setLevel(logging.ERROR)
with once:
    waitress.serve(
        {"flask": flask_app, "django": django_app}[sys.argv[1]](),
        sockets=[common.listen()],
        threads=300,
        connection_limit=1000,
        asyncore_use_poll=True,
    )
