"""Output, exit statuses and the event loop, for every command."""

import asyncio
import functools
import os
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn, TypeVar

import typer
from rich.cells import cell_len
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from asyncgert.errors import Error
from asyncgert.text import columns, printable

T = TypeVar("T")


class BadInput(Error):
    """An argument or a file that the command cannot use."""


def console(*, stderr: bool = False) -> Console:
    """It reads no markup, since most of what it prints are users' names."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str, *, style: str = "", stderr: bool = False) -> None:
    console(stderr=stderr).print("\n".join(map(printable, text.split("\n"))), style=style, soft_wrap=True)


def table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> list[str]:
    """Its lines. Unlike rich's tables it never folds a name, so that one can be copied and searched for."""
    return columns([headers, *rows], width=cell_len)


def show_table(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    head, *body = table(headers, rows)
    say(head, style="bold")
    say("\n".join(body))


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for a JSON report, also from C code and child processes, which know no `sys.stdout`."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the count done so far. The bar shows on stderr, if that is a terminal."""
    screen = console(stderr=True)
    parts = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(
        *parts, console=screen, transient=True, redirect_stdout=False, disable=not screen.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done)


def stop(status: int, message: str) -> NoReturn:
    say(message, style="red", stderr=True)
    raise typer.Exit(status)


def reporting_bad_input(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def reporting(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # as under `| head`; typer ends quietly
        except (Error, OSError) as error:
            stop(2, "\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
        except MemoryError:
            stop(2, "error: this machine ran out of memory. Use a smaller input, or free some memory.")

    return reporting


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)
