"""Makes a test's function-scoped fixtures afresh for each schedule.

Otherwise the first schedule's writes would hide a bug from all the others. pytest still decides which
fixtures the test needs, in which order and with which parameters. But where it would call one, it gets a
`Recipe` for a value. Each schedule then follows the recipes on its own loop, and tears down what it has made.
"""

from __future__ import annotations

import inspect
import itertools
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any

import pytest

from asyncgert.device import Device
from asyncgert.explorer.loop import as_running_loop
from asyncgert.explorer.surroundings import present

_RECIPES = pytest.StashKey[list["Recipe"]]()
_DEVICE = "ag_device"
# Plugins read these themselves, and `tmp_path` has one folder, in which each schedule gets its own.
_MADE_ONCE = _DEVICE, "anyio_backend", "event_loop_policy"
_MAKING_ONCE = "pytest_asyncio", "_pytest.tmpdir"  # modules


@dataclass(eq=False)
class Recipe:
    definition: pytest.FixtureDef[Any]
    request: pytest.FixtureRequest
    arguments: dict[str, object]  # recipes, or the values of fixtures that are made once

    @property
    def name(self) -> str:
        return self.definition.argname

    @property
    def function(self) -> Callable[..., Any]:
        """A fixture in a class is a method of the test's own instance."""
        function, instance = self.definition.func, self.request.instance
        if isinstance(function, MethodType) and isinstance(instance, type(function.__self__)):
            return MethodType(function.__func__, instance)
        return function

    def __repr__(self) -> str:
        return f"<a new {self.name} for each schedule>"


def defer(definition: pytest.FixtureDef[Any], request: pytest.FixtureRequest) -> Recipe | None:
    """Give pytest a recipe in place of the fixture's value. None if pytest is to make it, once."""
    function = inspect.unwrap(definition.func)
    module = getattr(function, "__module__", None) or ""
    is_parameter = getattr(function, "__name__", "") == "get_direct_param_fixture_func"
    if is_parameter or definition.argname in _MADE_ONCE or module.startswith(_MAKING_ONCE):
        return None
    recipe = Recipe(
        definition, request, {name: request.getfixturevalue(name) for name in definition.argnames}
    )
    definition.cached_result = recipe, definition.cache_key(request), None  # type: ignore[arg-type]
    recipes = request.node.stash.setdefault(_RECIPES, [])
    recipes.append(recipe)
    request.addfinalizer(recipes.clear)  # a plugin may run the test again
    return recipe


class FreshFixtures:
    """One test's fixtures, for one schedule after another."""

    def __init__(self, item: pytest.Function) -> None:
        self._asked_for = list(item.stash.get(_RECIPES, []))  # not those that a schedule adds later
        self._values: dict[Recipe, object] = {}
        self._device: Device | None = None
        self._stack = AsyncExitStack()
        # A schedule that hangs may never get to its end, and a `monkeypatch` must still be undone.
        self._plain_teardowns: list[ExitStack] = []
        self._folder: Path | None = None
        self._folder_numbers = itertools.count()

    @asynccontextmanager
    async def made(self, device: Device) -> AsyncIterator[None]:
        self.close()
        self._device, self._stack = device, AsyncExitStack()
        if self._asked_for:
            present()  # so that the string says that they were made inside the schedule
        async with self._stack:
            for recipe in self._asked_for:
                await self._make(recipe)
            yield

    def close(self) -> None:
        teardowns, self._plain_teardowns = self._plain_teardowns, []
        self._values.clear()
        self._folder, folder = None, self._folder
        with ExitStack() as stack:
            if folder is not None:
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
            for teardown in teardowns:
                stack.push(teardown)

    def value_of(self, name: str, value: object) -> Any:
        """This schedule's, for what pytest has under that name."""
        if isinstance(value, Recipe):
            if value not in self._values:  # it was asked for with `getfixturevalue`
                self._make_plain(value)
            return self._values[value]
        if isinstance(value, pytest.FixtureRequest):
            return _Request(value, self)
        if name == "tmp_path" and isinstance(value, Path):
            if self._folder is None:
                self._folder = value / f"schedule{next(self._folder_numbers)}"
                self._folder.mkdir()
            return self._folder
        return self._device if name == _DEVICE else value

    def at_the_end(self, sees_the_loop: bool = False) -> ExitStack:
        """A stack that is unwound with the fixtures, in its place among them."""
        self._plain_teardowns.append(stack := ExitStack())

        def unwind() -> None:
            with nullcontext() if sees_the_loop else as_running_loop(None):
                stack.close()

        self._stack.callback(unwind)
        return stack

    def _arguments(self, recipe: Recipe) -> dict[str, object]:
        return {name: self.value_of(name, recipe.arguments[name]) for name in recipe.definition.argnames}

    async def _make(self, recipe: Recipe) -> None:
        function = recipe.function
        if recipe in self._values:
            return
        if inspect.iscoroutinefunction(function):
            self._values[recipe] = await function(**self._arguments(recipe))
        elif inspect.isasyncgenfunction(function):
            manager = asynccontextmanager(function)(**self._arguments(recipe))
            self._values[recipe] = await manager.__aenter__()
            self._stack.push_async_callback(manager.__aexit__, None, None, None)  # as if the test had passed
        else:
            self._make_plain(recipe)

    def _make_plain(self, recipe: Recipe) -> None:
        function, arguments = recipe.function, self._arguments(recipe)
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            pytest.fail(f"`getfixturevalue` cannot await the fixture `{recipe.name}`; make it an argument")
        sees_the_loop = _DEVICE in arguments  # any other may call `asyncio.run`, as in any test
        with nullcontext() if sees_the_loop else as_running_loop(None):
            if inspect.isgeneratorfunction(function):
                manager = contextmanager(function)(**arguments)
                value = manager.__enter__()
                self.at_the_end(sees_the_loop).callback(manager.__exit__, None, None, None)
            else:
                value = function(**arguments)
        if isinstance(value, pytest.LogCaptureFixture):  # its records are the whole test's
            value.clear()
        self._values[recipe] = value


class _Request:
    """The `request` fixture, whose finalizers and fixtures are those of the schedule."""

    def __init__(self, request: pytest.FixtureRequest, fixtures: FreshFixtures) -> None:
        self._request, self._fixtures = request, fixtures

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)

    def addfinalizer(self, finalizer: Callable[[], object]) -> None:
        self._fixtures.at_the_end().callback(finalizer)

    def getfixturevalue(self, name: str) -> Any:
        with as_running_loop(None):  # pytest may have to make one of a wider scope
            value = self._request.getfixturevalue(name)
        return self._fixtures.value_of(name, value)
