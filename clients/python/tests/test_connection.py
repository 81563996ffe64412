import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import trustme
from opentelemetry.sdk.trace import TracerProvider
from rig.processes import start_server

import onceward
from onceward.v1 import idempotency_pb2 as pb


def run_script(code):
    env = {**os.environ, "PYTHONPATH": str(Path(onceward.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", code], env=env, check=True, timeout=90)


@pytest.fixture
def listener():
    """Starts gRPC servers that answer Lookup, and keep the metadata of each call."""
    servers = []

    def start(address):
        seen = []

        def lookup(_request, context):
            seen.append(dict(context.invocation_metadata()))
            return b""

        methods = {"Lookup": grpc.unary_unary_rpc_method_handler(lookup)}
        service = grpc.method_handlers_generic_handler("onceward.v1.IdempotencyService", methods)
        servers.append(server := grpc.server(ThreadPoolExecutor(1), [service]))
        port = server.add_insecure_port(address)
        server.start()
        return port, seen

    yield start
    for server in servers:
        server.stop(None)


def test_tls_with_a_private_ca_and_a_client_certificate(tmp_path, monkeypatch):
    ca = trustme.CA()
    ours, theirs = ca.issue_cert("client"), ca.issue_cert("127.0.0.1")
    files = {
        "CERT": theirs.cert_chain_pems[0],
        "KEY": theirs.private_key_pem,
        "CLIENT_CA": ca.cert_pem,
    }
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
        monkeypatch.setenv(f"ONCEWARD_TLS_{name}", str(tmp_path / name))
    identity = (ours.cert_chain_pems[0].bytes(), ours.private_key_pem.bytes())

    with start_server(tmp_path) as server:
        url = f"https://127.0.0.1:{server.port()}"
        with onceward.Client(url, tls=onceward.Tls(ca.cert_pem.bytes(), *identity)) as once:
            assert once.run("o", "k", work=lambda _: 1) == 1
        for tls in onceward.Tls(ca.cert_pem.bytes()), onceward.Tls(None, *identity):
            with onceward.Client(url, tls=tls) as once, pytest.raises(onceward.Unavailable):
                once.lookup(pb.LookupRequest())


def test_a_wrong_token_is_rejected():
    with onceward.Client(token="wrong") as once, pytest.raises(onceward.Rejected) as refusal:
        once.run("o", "k", work=pytest.fail)
    assert refusal.value.reason == "UNAUTHENTICATED"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": "grpc://127.0.0.1:1"}, "host:port"),
        ({"url": "http://127.0.0.1:1/path"}, "host:port"),
        ({"url": "127.0.0.1:1", "tls": onceward.Tls()}, "https"),
        ({"token": "two words"}, "visible ASCII"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        onceward.Client(**options)


def test_calls_are_balanced_over_the_addresses_of_a_name(listener):
    port, first = listener("127.0.0.1:0")
    _, second = listener(f"127.0.0.2:{port}")
    deadline = time.monotonic() + 60
    with onceward.Client() as once:
        # What gRPC's resolver gives for a name with two addresses.
        once._endpoint._target = f"ipv4:127.0.0.1:{port},127.0.0.2:{port}"
        while min(len(first), len(second)) < 3:
            assert time.monotonic() < deadline
            once.lookup(pb.LookupRequest())


def test_the_trace_reaches_the_metadata_and_the_labels(listener, once, record):
    port, seen = listener("127.0.0.1:0")
    with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
        once.run("o", "k", work=lambda _: 1, labels={"host": "mine"})
        with onceward.Client(f"127.0.0.1:{port}") as other:
            other.lookup(pb.LookupRequest())
    trace_id = f"{span.get_span_context().trace_id:032x}"
    assert dict(record().labels) == {"host": "mine", "trace_id": trace_id}
    assert trace_id in seen[0]["traceparent"]


def test_a_closed_client_runs_nothing(once):
    once.run("o", "k", work=lambda _: 1)
    once.close()
    with pytest.raises(onceward.Rejected, match="closed"):
        once.run("o", "other", work=pytest.fail)


def test_exit_waits_for_work_that_is_running(becomes):
    run_script("""
import threading, time, onceward
started = threading.Event()
call = lambda: onceward.Client().run("o", "k", work=lambda _: started.set() or time.sleep(0.3))
threading.Thread(target=call, daemon=True).start()
started.wait()
""")
    becomes("COMPLETED")


def test_a_client_made_before_a_fork_works_on_both_sides(once):
    run_script("""
import os, onceward
once = onceward.Client()
side = "parent" if os.fork() else "child"
once.run("o", side, work=lambda _: side)
if side == "parent":
    assert os.wait()[1] == 0
""")
    assert [once.run("o", side, work=pytest.fail) for side in ("parent", "child")] == [
        "parent",
        "child",
    ]
