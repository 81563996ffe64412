"""A stand-in for a queue that delivers at least once: what isn't acknowledged comes again."""

import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Delivery:
    receipt: int
    message_id: str
    body: str


def query(database: str, sql: str, *values: object) -> list[Any]:
    with closing(sqlite3.connect(database, timeout=20, isolation_level=None)) as db:
        return db.execute(sql, values).fetchall()


class Broker:
    def __init__(self, database: str, redeliver_after: float = 1) -> None:
        self._database = database
        self._redeliver_after = redeliver_after
        query(
            database,
            "CREATE TABLE IF NOT EXISTS queue (receipt INTEGER PRIMARY KEY AUTOINCREMENT,"
            " message_id, body, due DEFAULT 0, dead_because)",
        )

    def publish(self, message_id: str, body: str) -> None:
        sql = "INSERT INTO queue (message_id, body) VALUES (?, ?)"
        query(self._database, sql, message_id, body)

    def receive(self, limit: int) -> list[Delivery]:
        sql = (
            "UPDATE queue SET due = ? WHERE receipt IN"
            " (SELECT receipt FROM queue WHERE due <= ? AND dead_because IS NULL LIMIT ?)"
            " RETURNING receipt, message_id, body"
        )
        now = time.time()
        rows = query(self._database, sql, now + self._redeliver_after, now, limit)
        return [Delivery(*row) for row in rows]

    def acknowledge(self, delivery: Delivery) -> None:
        query(self._database, "DELETE FROM queue WHERE receipt = ?", delivery.receipt)

    def bury(self, delivery: Delivery, reason: str) -> None:
        sql = "UPDATE queue SET dead_because = ? WHERE receipt = ?"
        query(self._database, sql, reason, delivery.receipt)

    def dead_letters(self) -> dict[str, str]:
        sql = "SELECT message_id, dead_because FROM queue WHERE dead_because IS NOT NULL"
        return dict(query(self._database, sql))

    def is_empty(self) -> bool:
        return not query(self._database, "SELECT 1 FROM queue WHERE dead_because IS NULL LIMIT 1")
