"""A stand-in for an SMS gateway which, like real ones, takes an idempotency key."""

from typing import Any

from flask import Flask, request


def create_app() -> Flask:
    app = Flask(__name__)
    sent: dict[str, Any] = {}

    @app.post("/messages")
    def send() -> Any:
        return sent.setdefault(request.headers["Idempotency-Key"], request.get_json())

    @app.get("/messages")
    def messages() -> list[Any]:
        return list(sent.values())

    return app
