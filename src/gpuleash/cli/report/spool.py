"""Lists that may be larger than memory, because a cluster's logs can hold millions of leaks."""

from __future__ import annotations

import pickle
import sqlite3
from collections.abc import Iterator
from typing import Generic

from gpuleash.cli.report.fields import Value

CACHE_KIB = 12 << 10  # A sort may take as much again.


def temporary_database() -> sqlite3.Connection:
    """It stays in memory until it outgrows the cache. SQLite then moves it to a private file that has no name."""
    database = sqlite3.connect("")
    database.execute(f"PRAGMA cache_size = -{CACHE_KIB}")
    database.execute("PRAGMA journal_mode = OFF")
    return database


class Spool(Generic[Value]):
    """Values that go in with a key for each column, and come out sorted. Raises sqlite3.Error if the disk is full."""

    def __init__(self, database: sqlite3.Connection, *columns: str) -> None:
        self._database, self._columns = database, columns
        self._table = f"spool{database.execute('SELECT count(*) FROM sqlite_master').fetchone()[0]}"
        self._insert = f"INSERT INTO {self._table} VALUES (?{', ?' * len(columns)})"
        self._length = 0
        database.execute(f"CREATE TABLE {self._table} (value, {', '.join(columns)})")

    def add(self, value: Value, *keys: str | float) -> None:
        """Pass users' text through ascii() to make a key of it: SQLite refuses a lone surrogate."""
        self._database.execute(self._insert, (pickle.dumps(value), *keys))
        self._length += 1

    def sorted_by(self, *columns: str) -> Iterator[Value]:
        rows = self._database.execute(f"SELECT value FROM {self._table} ORDER BY {', '.join(columns)}")
        return (pickle.loads(value) for (value,) in rows)

    def __iter__(self) -> Iterator[Value]:
        return self.sorted_by(*self._columns)

    def __len__(self) -> int:
        return self._length
