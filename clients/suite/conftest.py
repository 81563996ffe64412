"""Runs an app's scenarios concurrently, since they mostly wait, and reports each as a test."""

import asyncio
import inspect

import pytest

pytest.register_assert_rewrite("rig")

from rig.faults import compile_messages  # noqa: E402
from rig.processes import registered_apps, start_server  # noqa: E402
from rig.stage import open_stage  # noqa: E402

TOGETHER = "together"
SCENARIOS_AT_ONCE = 12


def pytest_addoption(parser):
    parser.addoption("--language", required=True, help=f"a folder of clients/, or {TOGETHER}")


def pytest_ignore_collect(collection_path, config):
    if collection_path.name.startswith("test_"):
        wanted = config.getoption("language") == TOGETHER
        return (collection_path.name == "test_together.py") != wanted
    return None


def apps_of(config):
    language = config.getoption("language")
    apps = registered_apps("*" if language == TOGETHER else language)
    if not apps:
        raise pytest.UsageError(f"clients/{language}/testapp/suite.toml registers no app")
    return apps


def pytest_generate_tests(metafunc):
    """Parametrises `case` with the apps on stage. The scenario gets a Case in their place."""
    if "case" not in metafunc.fixturenames:
        return
    apps = apps_of(metafunc.config)
    if metafunc.config.getoption("language") == TOGETHER:
        metafunc.parametrize("case", [tuple(apps)], ids=[TOGETHER])
    else:
        metafunc.parametrize("case", [(app,) for app in apps], ids=[app.name for app in apps])


def pytest_collection_modifyitems(items):
    def applies(item):
        part = item.get_closest_marker("part")
        return not part or part.args[0] in cast_of(item)[0].parts

    items[:] = sorted(filter(applies, items), key=lambda item: [a.name for a in cast_of(item)])


def cast_of(item):
    return item.callspec.params.get("case", ())


class Director:
    def __init__(self, session, server_port, folder):
        self._session = session
        self._server_port = server_port
        self._folder = folder
        self._messages = compile_messages(folder)
        self._outcomes = {}

    def outcome(self, item):
        if item not in self._outcomes:
            items = [other for other in self._session.items if cast_of(other) == cast_of(item)]
            try:
                asyncio.run(self._play(cast_of(item), items))
            except Exception as error:
                pytest.exit(f"the apps could not be run: {error}", returncode=1)
        return self._outcomes[item]

    async def _play(self, apps, items):
        places = asyncio.Semaphore(SCENARIOS_AT_ONCE)

        async def play(item):
            async with places:
                try:
                    await item.obj(**{**item.callspec.params, "case": stage.new_case()})
                    self._outcomes[item] = None
                except Exception as error:
                    self._outcomes[item] = error
                    for app, process in stage.processes.items():
                        item.add_report_section("call", f"stderr of {app.name}", process.log())

        last = [item for item in items if item.get_closest_marker("last")]
        setting = (self._server_port, self._messages, self._folder)
        async with open_stage(apps, apps[0].name, *setting) as stage:
            await asyncio.gather(*(play(item) for item in items if item not in last))
            for item in last:
                await play(item)


@pytest.fixture(scope="session", autouse=True)
def director(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    with start_server(folder) as server:
        yield Director(request.session, server.port(), folder)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    if error := pyfuncitem.funcargs["director"].outcome(pyfuncitem):
        raise error
    return True
