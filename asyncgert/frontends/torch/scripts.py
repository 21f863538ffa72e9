"""Running a script as `python` would, in this process or in a rank."""

from __future__ import annotations

import runpy
import sys
from contextlib import chdir
from pathlib import Path


def run_script(script: Path, arguments: list[str]) -> None:
    """An exit with status 0 is a normal end."""
    argv, path = sys.argv, sys.path[:]
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with chdir(Path.cwd()):  # the script may move, and --trace is relative to where we began
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    finally:
        sys.argv, sys.path[:] = argv, path
