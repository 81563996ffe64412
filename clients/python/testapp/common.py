"""What the blocking and the asyncio test app share. The suite's README describes them."""

import base64
import os
import socket

import onceward
from onceward.http import SHARED, Route

SUITE_URL = os.environ.get("SUITE_URL", "")
BENCH_BODY = b"x" * 256


class Listed(Exception):
    pass


def listen():
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    return listener


def routes(recover):
    return {
        "/http/required": Route(require_key=True),
        "/http/wait": Route(wait=20),
        "/http/short": Route(lease=1.5),
        "/http/rerun": Route(rerun=True),
        "/http/recover": Route(recover=recover),
        "/http/webhook": Route(
            operation="webhook", key_header="Webhook-Id", key_only=True, tenant=SHARED
        ),
    }


def job(order, perform):
    """`perform(attempt, phase)` asks the suite what to do, and does it."""

    def phase(name):
        def start(attempt):
            order.get("payload", {}).clear()
            return perform(attempt, name)

        return start

    durations = ("lease", "wait", "retention")
    return onceward.Job(
        order["operation"],
        order["key"],
        work=phase("work"),
        recover=phase("recover") if order.get("recover") else None,
        retryable=(Listed,),
        **{name: order[name] for name in ("tenant", "payload", "rerun") if name in order},
        **{name: order[f"{name}_ms"] / 1000 for name in durations if f"{name}_ms" in order},
    )


def jobs(order, perform):
    return [job({"operation": order["operation"], "key": key}, perform) for key in order["keys"]]


def question(attempt, phase):
    return {
        "key": attempt.key,
        "phase": phase,
        "attempt_number": attempt.number,
        "fencing_token": attempt.fencing_token,
        "checkpoint": attempt.last_checkpoint.decode(),
        "child_key": attempt.child_key("sms"),
    }


def conclude(step):
    match step["do"]:
        case "return":
            return step["value"]
        case "nothing":
            return None
        case "unserialisable":
            return Listed
        case "permanent":
            raise onceward.Permanent(step["message"], step["details"])
        case "retryable":
            raise onceward.Retryable("try again")
        case "listed":
            raise Listed
    raise RuntimeError("told to throw")


def ask_for_retry(_attempt):
    raise onceward.Retryable("try again")


def report(result):
    if isinstance(result, onceward.Outcome):
        value = None if result.value is Listed else result.value
        return {"value": value, "replayed": result.replayed, "recorded": result.recorded}
    code = result.code if isinstance(result, onceward.OncewardError) else "other"
    return {"error": code, "message": str(result), "details": getattr(result, "details", None)}


def forwarded(headers):
    return {"X-Case": headers["X-Case"], "X-Accept-Encoding": headers.get("Accept-Encoding", "")}


def body_of(step):
    """The bytes, or a generator of them where the suite asks for a stream."""
    if step["do"] == "throw":
        raise RuntimeError("told to throw")
    chunks = [base64.b64decode(chunk) for chunk in step["chunks"]]

    def stream():
        yield from chunks
        if step.get("then_throw"):
            raise RuntimeError("told to throw")

    return stream() if len(chunks) > 1 else chunks[0]
