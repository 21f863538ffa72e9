"""SQLite connections that wait for a locked database in virtual time.

SQLite waits for a lock inside its C code, for five seconds by default. Here the lock's holder would have no
turn meanwhile, so two correct writers would end in "database is locked". So a scenario's connections tell
SQLite not to wait, and retry in Python, as SQLite itself would: after growing pauses, up to their timeout.
"""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

from asyncgert.explorer.surroundings import Surroundings, present
from asyncgert.explorer.threads import never

_PARAMETERS = "database timeout detect_types isolation_level check_same_thread factory cached_statements uri"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


def connect(here: Surroundings, real: Callable[..., Any], *args: Any, **options: Any) -> Any:
    options = dict(zip(_PARAMETERS.split(), args, strict=False)) | options
    options["factory"] = _with_base(options.get("factory", sqlite3.Connection), Connection)
    connection = real(options.pop("database"), **options)
    if isinstance(connection, Connection):
        connection.take_over_waiting()
    return connection


@functools.lru_cache(maxsize=64)
def _with_base(factory: Any, ours: type) -> Any:
    """A subclass of the user's keeps its own methods, whose `super()` then leads to ours."""
    if factory is ours.__base__:
        return ours
    if isinstance(factory, type) and issubclass(factory, ours.__bases__) and not issubclass(factory, ours):
        return type(factory.__name__, (factory, ours), {})
    return factory


class Cursor(sqlite3.Cursor):
    connection: Connection

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        self.connection.patiently(functools.partial(super().execute, sql, parameters), sql)
        return self

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Self:
        self.connection.patiently(functools.partial(super().executemany, sql, list(rows)))
        return self

    def executescript(self, script: str, /) -> Self:
        connection, run = self.connection, super().executescript
        if connection.in_transaction and getattr(connection, "autocommit", -1) == -1:
            connection.commit()  # as the real method does first
        was_in_transaction = connection.in_transaction

        def attempt() -> None:
            if connection.in_transaction and not was_in_transaction:  # the last attempt's BEGIN
                sqlite3.Connection.execute(connection, "ROLLBACK")
            run(script)

        connection.patiently(attempt, script)
        return self


class Connection(sqlite3.Connection):
    _timeout = 0.0
    _last_turn: object = None  # in which it ran a statement

    def take_over_waiting(self) -> None:
        cursor = sqlite3.Cursor(self)  # without the user's row factory
        if milliseconds := cursor.execute("PRAGMA busy_timeout").fetchone()[0]:
            self._timeout = milliseconds / 1000
            cursor.execute("PRAGMA busy_timeout = 0")
        cursor.close()

    def patiently(self, attempt: Callable[[], object], sql: str = "") -> None:
        if (here := present()) is None:
            return self._for_real(attempt)
        if self._last_turn == here.loop.threads.turns:  # others may come between two statements
            here.let_others_go()
        left, pause = self._timeout, _FIRST_PAUSE
        while True:
            self._last_turn = here.loop.threads.turns
            try:
                attempt()
                break
            except sqlite3.OperationalError as error:
                # Its other kinds, such as a snapshot that is out of date, do not pass by waiting.
                if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY or left <= 0:
                    vars(error)["has_waited"] = True  # so it is the scenario's fault, and no reason to refuse
                    raise
            here.pass_time(here.wait(never, pause))
            left, pause = left - pause, min(2 * pause, _LONGEST_PAUSE)
        if "busy_timeout" in sql.lower():
            self.take_over_waiting()
        return None

    def _for_real(self, attempt: Callable[[], object]) -> None:
        """It has outlived its run, or gone to a thread that the run does not control."""
        if self._timeout:
            sqlite3.Connection.execute(self, f"PRAGMA busy_timeout = {round(self._timeout * 1000)}")
            self._timeout = 0
        attempt()

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        return super().cursor(_with_base(factory, Cursor))

    def execute(self, sql: str, parameters: Any = (), /) -> Any:
        return Connection.cursor(self).execute(sql, parameters)

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Any:
        return Connection.cursor(self).executemany(sql, rows)

    def executescript(self, script: str, /) -> Any:
        return Connection.cursor(self).executescript(script)

    def commit(self) -> None:
        self.patiently(super().commit)

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Literal[False]:
        try:
            if kind is None:
                Connection.commit(self)
        except BaseException:
            self.rollback()
            raise
        return super().__exit__(kind, error, traceback)
