"""How payloads, results and permanent errors become bytes."""

import dataclasses
import json
import logging
from collections.abc import Callable
from datetime import date, time
from decimal import Decimal
from enum import Enum
from typing import Any, Generic, TypeVar
from uuid import UUID

from ._errors import Permanent, ResultOmitted, ResultUnreadable
from .v1.idempotency_pb2 import Replay
from .v1.types_pb2 import KEY_STATE_FAILED, StoredResponse

T = TypeVar("T")
MAX_STORED_BYTES = 1 << 20

log = logging.getLogger("onceward")


@dataclasses.dataclass(frozen=True)
class Codec(Generic[T]):
    """Turns a result into the bytes that are stored, and back."""

    encode: Callable[[T], bytes]
    decode: Callable[[bytes], T]


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"a value of type {type(value).__name__} can't be written as JSON")


_encoder = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain
)


def to_json(value: Any) -> bytes:
    # For a lone surrogate, Python's escape is also JSON's.
    return _encoder.encode(value).encode(errors="backslashreplace")


def _from_json(body: bytes) -> Any:
    return json.loads(body.decode()) if body else None


JSON: Codec[Any] = Codec(to_json, _from_json)


def store_result(codec: Codec[T], value: T) -> tuple[StoredResponse, T]:
    """What to store, and the value as a replay will return it. Never raises: the work is done."""
    try:
        body = codec.encode(value)
        if len(body) <= MAX_STORED_BYTES:
            return StoredResponse(body=body), codec.decode(body)
        cause = f"it takes {len(body)} bytes"
    except Exception as error:
        cause = f"the codec raised {type(error).__name__}"
    log.warning("A result of type %s is not stored: %s", type(value).__name__, cause)
    return StoredResponse(body_omitted=True), value


def store_error(error: Permanent) -> StoredResponse:
    return store_result(JSON, {"message": str(error), "details": error.details})[0]


def read_replay(codec: Codec[T], replay: Replay) -> T:
    if replay.state == KEY_STATE_FAILED:
        raise _read_error(replay)
    if replay.response.body_omitted:
        raise ResultOmitted("the work is done, but its result was not stored")
    try:
        return codec.decode(replay.response.body)
    except Exception as error:
        raise ResultUnreadable("the work is done, but the codec can't decode its result") from error


def _read_error(replay: Replay) -> Permanent:
    try:
        stored = _from_json(replay.response.body)
        return Permanent(stored["message"], stored.get("details"))
    except (ValueError, TypeError, KeyError):
        return Permanent(replay.reason)
