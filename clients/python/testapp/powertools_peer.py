"""The benchmark's peer: aws-lambda-powertools on a Redis at the given port, behind POST /bench."""

import json
import sys
import uuid
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import load
import redis
from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

client = redis.Redis("127.0.0.1", int(sys.argv[1]), decode_responses=True, max_connections=1024)
config = IdempotencyConfig(
    event_key_jmespath="key",
    payload_validation_jmespath="payload",
    lambda_context=SimpleNamespace(get_remaining_time_in_millis=lambda: 30_000),
)


@idempotent_function(
    data_keyword_argument="request",
    persistence_store=CachePersistenceLayer(client=client),
    config=config,
)
def work(request):
    return load.RESULT


def cycle():
    work(request={"key": str(uuid.uuid4()), "payload": load.PAYLOAD})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        measured = load.in_threads(cycle, **order)
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(measured).encode())


server = HTTPServer(("127.0.0.1", 0), Handler)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
