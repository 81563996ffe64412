"""Stripe's own library and the sidecar example, each against the real proxy and server."""

import contextlib
import json
import os
import re
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import stripe
import yaml
from rig.processes import CLIENTS, Process, client_env, start_server
from rig.wire import exchange


class Shop(BaseHTTPRequestHandler):
    """Knows nothing of idempotency: each POST is a new charge."""

    def do_POST(self):
        self.server.effects.append(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps({"object": "charge", "id": f"ch_{len(self.server.effects)}"}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)


class LossyLink(socketserver.BaseRequestHandler):
    """Hangs up in place of the first reply."""

    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            threading.Thread(target=copy, args=(self.request, far), daemon=True).start()
            if self.server.dropped:
                copy(far, self.request)
            else:
                self.server.dropped = far.recv(65536)


def copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)


@contextlib.contextmanager
def serving(handler, **state):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def shop():
    with serving(Shop, effects=[]) as server:
        yield server


@pytest.fixture
def start_proxy(tmp_path):
    with contextlib.ExitStack() as stack:
        env = client_env(stack.enter_context(start_server(tmp_path)).port(), "shop")

        def start(*arguments):
            command = [Path(os.environ["ONCEWARD_BIN"]).resolve(), *arguments]
            return stack.enter_context(Process(command, tmp_path / "proxy", env)).port()

        yield start


@pytest.mark.parametrize(("guarded", "effects"), [(True, 1), (False, 2)], ids=["proxy", "control"])
def test_stripe_retries_a_charge_whose_reply_was_dropped(shop, start_proxy, guarded, effects):
    port = shop.server_port
    if guarded:
        listen = ["--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0"]
        port = start_proxy("proxy", *listen, f"--upstream=127.0.0.1:{port}", "--shared-tenant")
    stripe.enable_telemetry = False
    with serving(LossyLink, target=port, dropped=None) as link:
        client = stripe.StripeClient(
            "not-a-key",
            base_addresses={"api": f"http://127.0.0.1:{link.server_port}"},
            max_network_retries=2,
        )
        charge = client.v1.charges.create({"amount": 100, "currency": "eur"})
    assert b" 200 " in link.dropped
    assert shop.effects == [b"amount=100&currency=eur"] * effects
    assert charge.id == f"ch_{effects}"
    assert ("idempotent-replayed" in charge.last_response.headers) == guarded


def test_the_sidecars_arguments_guard_its_app(shop, start_proxy):
    manifest = (CLIENTS.parent / "examples/sidecar/shop.yaml").read_text()
    manifest = re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", manifest)
    manifest = manifest.replace(":3000", f":{shop.server_port}")
    pod = next(yaml.safe_load_all(manifest))["spec"]["template"]["spec"]
    port = start_proxy(*pod["initContainers"][0]["args"])

    def order(user, *headers):
        return exchange(port, "POST", "/orders", [("X-User-Id", user), *headers], b"tea")

    assert order("ann").problem == (400, "key-missing")
    replies = [order(user, ("Idempotency-Key", "1")) for user in ("ann", "bob", "ann")]
    assert [json.loads(reply.body)["id"] for reply in replies] == ["ch_1", "ch_2", "ch_1"]
