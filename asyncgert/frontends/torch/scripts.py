"""Running a script or a module as `python` would, in this process or in a rank."""

from __future__ import annotations

import runpy
import sys
from contextlib import chdir
from pathlib import Path


def run_as_main(program: Path | str, arguments: list[str]) -> None:
    """`program` is a script's path or a module's name. An exit with status 0 is a normal end."""
    argv, path = sys.argv, sys.path[:]
    sys.argv = [str(program), *arguments]
    sys.path.insert(0, str(program.resolve().parent if isinstance(program, Path) else Path.cwd()))
    try:
        with chdir(Path.cwd()):  # the program may move, and --trace is relative to where we began
            if isinstance(program, Path):
                runpy.run_path(str(program), run_name="__main__")
            else:
                runpy.run_module(program, run_name="__main__", alter_sys=True)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    finally:
        sys.argv, sys.path[:] = argv, path
