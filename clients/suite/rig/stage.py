"""Runs apps behind the fault proxy, and answers their callbacks from each scenario's script."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web

from .case import ID_LENGTH, Case
from .faults import FaultProxy, serve_routes
from .processes import Process, client_env
from .upstream import serve_upstream


class Stage:
    def __init__(self, server_port, namespace):
        self.server_port = server_port
        self.namespace = namespace
        self.processes = {}
        self.ports = {}
        self._cases = {}

    def new_case(self):
        case = Case(self)
        self._cases[case.key] = case
        return case

    def judge(self, kind, call):
        case = self._cases.get(call.id.key[:ID_LENGTH]) or self._cases.get(call.id.tenant)
        return case.judge(kind, call) if case else None

    async def on_step(self, request):
        step = await request.json()
        return web.json_response(await self._cases[step["key"][:ID_LENGTH]].perform(step))

    async def on_request(self, request):
        step = {
            "phase": request.match_info["phase"],
            "body": await request.read(),
            "accept_encoding": request.headers.get("X-Accept-Encoding", ""),
        }
        return web.json_response(await self._cases[request.headers["X-Case"]].perform(step))


@contextlib.asynccontextmanager
async def open_stage(apps, namespace, server_port, messages, folder):
    # Each request in flight holds a thread.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(400))
    stage = Stage(server_port, namespace)
    async with contextlib.AsyncExitStack() as stack:
        stage.proxy = FaultProxy(messages, server_port, stage.judge)
        routes = [
            web.post("/step", stage.on_step),
            web.post("/{phase:handle|recover}", stage.on_request),
        ]
        suite_port = await serve_routes(stack, routes)
        upstream_port = stack.enter_context(serve_upstream(suite_port))
        env = {
            **client_env(await stage.proxy.start(stack), namespace),
            "SUITE_URL": f"http://127.0.0.1:{suite_port}",
            "SUITE_UPSTREAM_URL": f"http://127.0.0.1:{upstream_port}",
        }
        for app in apps:
            process = Process(app.command, folder / app.name, env, app.folder)
            stage.processes[app] = stack.enter_context(process)
        for app, process in stage.processes.items():
            stage.ports[app] = await asyncio.to_thread(process.port)
        yield stage
