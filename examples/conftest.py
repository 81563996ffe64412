import pytest
from rig.processes import start_server


@pytest.fixture(scope="session")
def server_port(tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("server")) as server:
        yield server.port()
