"""Books a garage appointment and confirms it by SMS, each once and each under its own key."""

import json
import sqlite3
import urllib.request
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import onceward

Booking = dict[str, Any]

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS bookings (
    id INTEGER PRIMARY KEY,
    garage TEXT NOT NULL,
    idempotency_key TEXT NOT NULL,
    car TEXT NOT NULL,
    slot TEXT NOT NULL,
    -- What makes "nothing found" safe: a paused worker that wakes can't insert a second row.
    UNIQUE (garage, idempotency_key),
    UNIQUE (garage, slot)
);
"""


@dataclass(frozen=True)
class Wish:
    car: str
    slot: str
    phone: str


@dataclass(frozen=True)
class Appointments:
    once: onceward.Client
    database: str
    gateway_url: str
    lease_seconds: float = 30

    def create_schema(self) -> None:
        with closing(sqlite3.connect(self.database)) as db:
            db.executescript(SCHEMA)

    def create(self, garage: str, key: str, wish: Wish) -> Booking:
        booking = self.once.run(
            "appointments.create",
            key,
            tenant=garage,
            payload=wish,
            lease=self.lease_seconds,
            work=lambda _: self._book(garage, key, wish),
            recover=lambda _: self._find(garage, key, wish),
        )
        # Under the booking's key, a crash here would recover the booking and lose the SMS.
        self.once.run(
            "appointments.confirm",
            key,
            tenant=garage,
            lease=self.lease_seconds,
            work=lambda attempt: self._send_sms(attempt.child_key("sms"), wish),
            rerun=True,  # The gateway drops repeats of the child key.
        )
        return booking

    def _book(self, garage: str, key: str, wish: Wish) -> Booking:
        self._query(
            "INSERT INTO bookings (garage, idempotency_key, car, slot) VALUES (?, ?, ?, ?)"
            " ON CONFLICT DO NOTHING",
            (garage, key, wish.car, wish.slot),
        )
        booking = self._find(garage, key, wish)
        if booking is None:
            raise onceward.Permanent("The slot is taken.")
        return booking

    def _find(self, garage: str, key: str, wish: Wish) -> Booking | None:
        rows = self._query(
            "SELECT id, car, slot FROM bookings WHERE garage = ? AND idempotency_key = ?",
            (garage, key),
        )
        if not rows:
            return None
        # The row outlives the key's retention, after which the service no longer compares.
        if (rows[0]["car"], rows[0]["slot"]) != (wish.car, wish.slot):
            raise onceward.Permanent("The key belongs to another booking.")
        return dict(rows[0])

    def _send_sms(self, sms_key: str, wish: Wish) -> None:
        message = {"to": wish.phone, "text": f"{wish.car} is booked for {wish.slot}."}
        headers = {"Content-Type": "application/json", "Idempotency-Key": sms_key}
        request = urllib.request.Request(self.gateway_url, json.dumps(message).encode(), headers)
        urllib.request.urlopen(request, timeout=20).close()

    def _query(self, sql: str, values: tuple[str, ...]) -> list[sqlite3.Row]:
        with closing(sqlite3.connect(self.database, timeout=20, isolation_level=None)) as db:
            db.row_factory = sqlite3.Row
            return db.execute(sql, values).fetchall()
