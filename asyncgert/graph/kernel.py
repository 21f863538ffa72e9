"""Kernels: callables with default options, and the registry of the named ones."""

from __future__ import annotations

import difflib
import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import BuiltinMethodType, MethodType
from typing import Any, Generic, Literal, ParamSpec, TypedDict, TypeVar, Unpack, get_args, overload

from asyncgert.errors import GraphError
from asyncgert.graph.retry import Retry
from asyncgert.graph.sharing import Batch, Cache

USE_MEMORY = "memory"
"""The key of the built-in kernels that allocate or free device memory."""
LAUNCH = "launch"
"""The key of the built-in kernels that enqueue work on a stream."""

AnyKernel = Callable[..., Any] | str
RunsOn = Literal["loop", "thread", "compute", "pool"]
Placement = Literal["host", "device"]
P = ParamSpec("P")
T = TypeVar("T")

_registry: dict[str, Kernel[..., Any]] = {}


class _UnbatchedOptions(TypedDict, total=False):
    timeout: float | None
    retry: Retry | None
    fallback: AnyKernel | None
    cost: Mapping[str, Any] | None
    cache: Cache | None
    placement: Placement | None
    expects: Mapping[str, Placement] | None


class KernelOptions(_UnbatchedOptions, total=False):
    batch: Batch | None


class Kernel(Generic[P, T]):
    """A function, with the node type and the options that its nodes get by default."""

    def __init__(
        self,
        fn: Callable[P, T],
        *,
        type: str | None = None,
        keys: Iterable[str] = (),
        runs_on: RunsOn | None = None,
        **options: Unpack[KernelOptions],
    ) -> None:
        # A kernel that is wrapped again, by itself or in a partial, keeps its defaults.
        if isinstance(fn, functools.partial) and isinstance(inner := fn.func, Kernel):
            bound = functools.partial(_picklable(inner), *fn.args, **fn.keywords)
            fn = Kernel(bound, **_defaults(inner))
        if isinstance(fn, Kernel):
            type, keys, runs_on = type or fn.type, fn.keys + checked_keys(keys), runs_on or fn.runs_on
            options, fn = fn.options | options, fn.fn
        if unknown := options.keys() - KernelOptions.__optional_keys__:
            raise GraphError(f"unknown kernel options {sorted(unknown)}; see help(ag.kernel)")
        if not callable(fn):
            raise GraphError(
                f"a kernel must be a callable or a registered name, not {fn!r}; "
                "pass the function itself and its arguments after it"
            )
        functools.update_wrapper(self, fn, updated=())
        self.fn: Callable[P, T] = fn
        """The function itself."""
        self.options: KernelOptions = options
        """The other options that it was given, such as `timeout` and `placement`."""
        self.type: str = type or _function_name(fn)
        """The type of its nodes, which are named after it. By default, the function's name."""
        self.keys: tuple[str, ...] = checked_keys(keys)
        """The keys that each of its nodes holds."""
        self.is_async: bool = inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(fn.__call__)  # type: ignore[operator]
        """Whether the function is an `async def`."""
        self.runs_on: RunsOn = self.checked_runs_on(runs_on or ("loop" if self.is_async else "thread"))
        """Where its nodes run: "loop", "thread", "compute" or "pool"."""
        self._checked_calls: set[tuple[object, ...]] = set()
        self.identity: Hashable = id(self)  # see `identity_of`

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.fn(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Kernel[..., T]:
        if instance is None:
            return self
        bound: Kernel[..., T] = Kernel(MethodType(self.fn, instance), **_defaults(self))
        bound.identity = self, id(instance)
        return bound

    def __reduce__(self) -> str | tuple[Any, ...]:
        if _is_importable(self):
            return self.__qualname__  # type: ignore[attr-defined,no-any-return]
        return functools.partial(Kernel, **_defaults(self)), (self.fn,)

    def __repr__(self) -> str:
        return f"<Kernel {self.type!r}>"

    def checked_runs_on(self, runs_on: RunsOn) -> RunsOn:
        if runs_on not in get_args(RunsOn):
            raise GraphError(f"runs_on must be one of {get_args(RunsOn)}, not {runs_on!r}")
        if self.is_async and runs_on != "loop":
            raise GraphError(
                f"an async kernel runs on the loop, not on {runs_on!r}; drop runs_on or use a plain def"
            )
        return runs_on

    def check_call(self, positional: int, keywords: Iterable[str]) -> None:
        """Refuse now, with the line that adds the node, a call that would raise TypeError in a run."""
        shape = (positional, *keywords)
        if shape not in self._checked_calls and self._signature is not None:
            try:
                self._signature.bind(*range(positional), **dict.fromkeys(keywords))
                self._checked_calls.add(shape)
            except TypeError as error:
                raise GraphError(f"wrong arguments for {self.type}{self._signature}: {error}") from None

    def check_expects(self, name: str) -> None:
        signature = self._signature or inspect.Signature()
        # A partial may have taken the parameter away, by filling it.
        if name not in signature.parameters and not isinstance(self.fn, functools.partial):
            raise GraphError(f"expects names {name!r}, which is no parameter of {self.type}{signature}")

    def argument_for(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What a call passes to this parameter, or None. A `*rest` parameter gets a tuple."""
        return self._signature.bind(*args, **kwargs).arguments.get(name) if self._signature else None

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            # A decorator may add or supply arguments, so only the outermost signature binds.
            return inspect.signature(self.fn, follow_wrapped=False)
        except (TypeError, ValueError):  # many built-ins have none
            return None


@overload
def kernel(fn: Callable[P, T], /) -> Kernel[P, T]: ...
@overload
def kernel(  # type: ignore[overload-overlap]  # a batch's callers have no lists, as its function does
    name: str | None = None,
    keys: Iterable[str] = (),
    runs_on: RunsOn | None = None,
    *,
    batch: Batch,
    **options: Unpack[_UnbatchedOptions],
) -> Callable[[Callable[..., Any]], Kernel[..., Any]]: ...
@overload
def kernel(
    name: str | None = None,
    keys: Iterable[str] = (),
    runs_on: RunsOn | None = None,
    **options: Unpack[KernelOptions],
) -> Callable[[Callable[P, T]], Kernel[P, T]]: ...
def kernel(name: Any = None, keys: Iterable[str] = (), runs_on: RunsOn | None = None, **options: Any) -> Any:
    """Give a function defaults for the options of `g.call`, such as `keys`, `retry`, `batch` and `cache`.

    With a name, `g.call(name, ...)` finds it too. `placement` says where its results are, "host" or "device",
    and `expects` says where the arguments of its parameters must be.
    """
    if callable(name):
        return Kernel(name, keys=keys, runs_on=runs_on, **options)

    def decorate(fn: Callable[P, T]) -> Kernel[P, T]:
        new = Kernel(fn, type=name, keys=keys, runs_on=runs_on, **options)
        if name is not None:
            # The same definition may run again, as in a notebook cell.
            origin = _origin(_registry.get(name, new))
            if origin != _origin(new):
                raise GraphError(f"the kernel name {name!r} is taken by {origin}; choose another")
            _registry[name] = new
        return new

    return decorate


def _defaults(kernel: Kernel[..., Any]) -> dict[str, Any]:
    return {"type": kernel.type, "keys": kernel.keys, "runs_on": kernel.runs_on, **kernel.options}


def _picklable(kernel: Kernel[..., Any]) -> Callable[..., Any]:
    """What to call. A decorated function's name now means the kernel, so pickle finds only the kernel."""
    return kernel if kernel.runs_on == "pool" and _is_importable(kernel) else kernel.fn


def _is_importable(kernel: Kernel[..., Any]) -> bool:
    return getattr(sys.modules.get(kernel.__module__), getattr(kernel, "__qualname__", ""), None) is kernel


def as_kernel(given: AnyKernel) -> Kernel[..., Any]:
    if not isinstance(given, str):
        return given if isinstance(given, Kernel) else Kernel(given)
    if given not in _registry:
        close = difflib.get_close_matches(given, _registry, n=1)
        remedy = f"did you mean {close[0]!r}?" if close else "import the module that registers it"
        raise GraphError(f"no kernel is registered as {given!r}; {remedy}")
    return _registry[given]


def identity_of(fn: object) -> Hashable:
    """Equal for the same function of the same `self`, for as long as `fn` is kept alive."""
    if isinstance(fn, Kernel):
        return fn.identity
    return fn if isinstance(fn, MethodType | BuiltinMethodType | str) else id(fn)


def checked_keys(keys: Iterable[str]) -> tuple[str, ...]:
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise GraphError(f"keys must be a list of strings; write keys=[{keys!r}]")
    keys = tuple(keys)
    for key in keys:
        if not isinstance(key, str):
            raise GraphError(f"a key must be a string, not {key!r}")
    return tuple(dict.fromkeys(keys))


def _function_name(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")


def _origin(kernel: Kernel[..., Any]) -> str:
    return f"{kernel.__module__}.{getattr(kernel, '__qualname__', kernel.type)}"
