"""Chooses between the compiled modules and their Python source, once, as the package is imported.

A module that has a `.pxd` file beside it is compiled by `build.py`, into a folder of its own. Python would
never look there, so without this module everything runs interpreted.

Compiled modules reach into each other's objects as C structs. One that was built from other source, or an
interpreted one among them, would read the wrong fields. So either all of them are used or none, and only if
every file that they were built from still has the same contents.
"""

from __future__ import annotations

import os
import sys
import warnings
from importlib import machinery, util
from types import ModuleType

# Every pytest run imports this, so it does without `pathlib`, `json` and `hashlib`.
PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
# Several versions of Python may share a checkout.
BUILT = os.path.join(
    PACKAGE, "compiling", "built", "".join(machinery.EXTENSION_SUFFIXES[:1])[1:].replace(".", "-")
)
MANIFEST = "manifest.txt"  # a line for each module: its name, the digest of its files, and its library

_libraries: dict[str, str] = {}  # of the modules that run compiled
_why_interpreted = "no build for this Python"


def is_compiled() -> bool:
    return bool(_libraries)


def describe() -> str:
    return "compiled" if _libraries else f"interpreted: {_why_interpreted}"


def is_refused() -> bool:
    return os.environ.get("ASYNCGERT_INTERPRETED", "") not in ("", "0")


def modules() -> dict[str, str]:
    """The modules to compile, each with its path less the suffix."""
    found = {}
    for folder, folders, files in os.walk(PACKAGE):
        folders[:] = [name for name in folders if name not in ("__pycache__", "built")]
        for stem in [os.path.join(folder, name[:-4]) for name in files if name.endswith(".pxd")]:
            found[f"asyncgert{stem[len(PACKAGE) :].replace(os.sep, '.')}"] = stem
    return dict(sorted(found.items()))


def digest(stem: str, suffixes: tuple[str, ...] = (".py", ".pyx", ".pxd")) -> str:
    contents = []
    for suffix in suffixes:
        if os.path.exists(stem + suffix):
            with open(stem + suffix, "rb") as file:
                contents += [suffix.encode(), file.read()]
    return util.source_hash(b"\0".join(contents)).hex()


def choose() -> None:
    """Call this before any module that has a `.pxd` is imported."""
    global _why_interpreted
    if is_refused():
        _why_interpreted = "ASYNCGERT_INTERPRETED is set"
        return
    try:
        with open(os.path.join(BUILT, MANIFEST), encoding="utf-8", errors="replace") as file:
            rows = [row for row in map(str.split, file) if len(row) == 3]
    except OSError:
        return
    libraries = {name: os.path.join(BUILT, library) for name, _, library in rows}
    built = {(name, was) for name, was, _ in rows if os.path.exists(libraries[name])}
    if stale := built ^ {(name, digest(stem)) for name, stem in modules().items()}:
        _why_interpreted = f"the build of {min(stale)[0]} is out of date"
        remedy = "Run `make compile` in its checkout, or install it again"
        warnings.warn(f"asyncgert runs interpreted: {_why_interpreted}. {remedy}.", RuntimeWarning, 2)
        return
    _libraries.update(libraries)
    # A hook for our folders, and not in `sys.meta_path`, where pytest's could get ahead and load the source.
    sys.path_hooks.insert(0, _Finder)
    for folder in list(filter(_is_ours, sys.path_importer_cache)):
        del sys.path_importer_cache[folder]


def _is_ours(folder: str) -> bool:
    return (os.path.abspath(folder) + os.sep).startswith(PACKAGE + os.sep)


class _Finder(machinery.FileFinder):
    def __init__(self, folder: str) -> None:
        if not _is_ours(folder):
            raise ImportError("not a folder of asyncgert", path=folder)
        super().__init__(folder, (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES))

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        if (library := _libraries.get(fullname)) is None:
            return super().find_spec(fullname, target)
        return util.spec_from_file_location(fullname, library, loader=_Loader(fullname, library))


class _Loader(machinery.ExtensionFileLoader):
    def create_module(self, spec: machinery.ModuleSpec) -> ModuleType:
        try:
            return super().create_module(spec)
        except ImportError as error:  # it is damaged, or from another system. Others may be in use already
            raise ImportError(
                f"asyncgert's compiled build cannot be loaded: {error}. Set ASYNCGERT_INTERPRETED=1, or "
                f"delete {BUILT} and then run `make compile` in its checkout, or install it again.",
                name=self.name,
                path=self.path,
            ) from None

    def exec_module(self, module: ModuleType) -> None:
        # So that `inspect` and editors still find the source.
        module.__file__ = os.path.join(PACKAGE, *self.name.split(".")[1:]) + ".py"
        super().exec_module(module)
