"""The asyncio client, and the ASGI middleware in FastAPI or Starlette."""

import asyncio
import contextlib
import sys
import time

import aiohttp
import common
import load
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse

import onceward
from onceward.http import AsgiMiddleware

once = onceward.AsyncClient(retry_time=3)
suite = None


@contextlib.asynccontextmanager
async def lifespan(_app):
    global suite
    async with once, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as suite:
        yield


async def ask(path, **options):
    async with suite.post(common.SUITE_URL + path, **options) as reply:
        return await reply.json()


async def perform(attempt, phase):
    while (step := await ask("/step", json=common.question(attempt, phase)))["do"] == "checkpoint":
        await attempt.acheckpoint(step["data"].encode())
    if step["do"] == "nested":
        await once.run("nested", attempt.key, work=common.ask_for_retry)
    if step["do"] == "cancel":
        asyncio.current_task().cancel()
    if step["do"] in ("cancel", "await_lost"):
        await asyncio.Event().wait()
    return common.conclude(step)


async def run(request: Request):
    call = once.execute(common.job(await request.json(), perform))
    (result,) = await asyncio.gather(call, return_exceptions=True)
    return JSONResponse(common.report(result))


async def run_many(request: Request):
    order = await request.json()
    results = await once.run_many(common.jobs(order, perform), concurrency=order["concurrency"])
    return JSONResponse({"results": [common.report(result) for result in results]})


async def bench(request: Request):
    order, latencies, start = await request.json(), [], time.monotonic()

    async def work(_attempt):
        return load.RESULT

    async def caller():
        while (began := time.monotonic()) < start + order["seconds"] or not latencies:
            await once.run("bench", onceward.new_key(), payload=load.PAYLOAD, work=work)
            latencies.append(time.monotonic() - began)

    await asyncio.gather(*(caller() for _ in range(order["callers"])))
    return JSONResponse(load.measured(latencies, time.monotonic() - start))


def respond(step):
    body = common.body_of(step)
    response = (Response if isinstance(body, bytes) else StreamingResponse)(body, step["status"])
    for name, value in step["headers"]:
        response.headers.append(name, value)
    return response


async def handle(request: Request):
    headers = common.forwarded(request.headers)
    return respond(await ask("/handle", data=await request.body(), headers=headers))


async def recover(scope, _attempt):
    step = await ask("/recover", headers=common.forwarded(Request(scope).headers))
    return None if step["do"] == "nothing" else respond(step)


async def constant(request: Request):
    return Response(common.BENCH_BODY, media_type="text/plain")


if sys.argv[1] == "fastapi":
    from fastapi import FastAPI

    app = FastAPI(lifespan=lifespan)
    add_route = app.add_api_route
else:
    app = Starlette(lifespan=lifespan)
    add_route = app.add_route

for path, endpoint in {
    "/http/bench": constant,
    "/http/{rest:path}": handle,
    "/run": run,
    "/run-many": run_many,
    "/bench": bench,
}.items():
    add_route(path, endpoint, methods=["GET", "POST", "PUT", "PATCH"])

app.add_middleware(
    AsgiMiddleware,
    client=once,
    tenant=lambda scope: Request(scope).headers.get("X-Tenant"),
    routes=common.routes(recover),
)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([common.listen()])
