"""Dataflow graphs of coroutines for asyncio, on the host or on simulated NPU streams."""

# The names are listed in `_public.py`. They load on first use, because every pytest run imports this
# package for its plugin, and should not pay for NumPy.

import importlib.util as _util
import typing as _typing
from importlib import import_module as _import

from asyncgert.compiling import choose as _choose_compiled_or_not

_choose_compiled_or_not()

if _typing.TYPE_CHECKING:
    from asyncgert._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name.isidentifier() and not name.startswith("__") and _util.find_spec(f"{__name__}.{name}"):
            return _import(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            _load()
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        _load()
        return list(globals())

    def _load() -> None:
        names = vars(_import(f"{__name__}._public"))
        public = {name: value for name, value in names.items() if name[0].isalpha()}  # pytest adds "@..."
        globals().update(public, __all__=sorted(public))
