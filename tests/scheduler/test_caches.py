import asyncio
import collections
import contextvars
import dataclasses
import enum
import functools
import os
import subprocess
import sys
from decimal import Decimal

import cachetools
import diskcache
import numpy as np
import pytest

import asyncgert as ag
from asyncgert.graph.digest import digest
from tests.helpers import Gate, add, assert_nothing_left, cancel, identity, settle, single

start = asyncio.ensure_future


class Counted:
    def __init__(self, store=None, is_open=True, **options):
        self.calls, self.gate, self.store = [], Gate(), {} if store is None else store
        self.kernel = ag.Kernel(self.call, cache=ag.Cache(self.store, name="counted"), **options)
        if is_open:
            self.gate.open()

    async def call(self, value):
        self.calls.append(value)
        await self.gate.wait()
        if value == "bad":
            raise OSError
        return value


async def started(work):
    task = start(work)
    await settle()
    return task


@pytest.mark.parametrize("kind", ["dict", "cachetools", "diskcache"])
async def test_a_hit_calls_nothing_and_takes_no_key(kind, tmp_path):
    with diskcache.Cache(tmp_path) as on_disk:
        store = {"dict": {}, "cachetools": cachetools.TTLCache(9, 600), "diskcache": on_disk}[kind]
        counted = Counted(store, keys=["k"])
        for _ in range(2):
            async with ag.Session() as session:
                assert [await session.call(counted.kernel, x) for x in (None, 1, 1.0, 1)] == [None, 1, 1.0, 1]
                async with session.critical_section("k"):
                    assert await session.call(counted.kernel, 1) == 1
        assert counted.calls == [None, 1, 1.0] and all(isinstance(key, str) for key in store)


async def test_errors_and_fallback_values_are_not_kept():
    counted = Counted(fallback=lambda error, value: "instead", retry=ag.Retry(2, backoff=0))
    async with ag.Session() as session:
        for _ in range(2):
            assert (
                await asyncio.gather(*[session.call(counted.kernel, "bad") for _ in range(3)])
                == ["instead"] * 3
            )
    assert (len(counted.calls), counted.store) == (4, {})


async def test_only_the_caller_whose_arguments_are_used_waits_when_cancelled():
    counted = Counted(is_open=False)
    async with ag.Session() as session:
        first, second, third = [await started(session.call(counted.kernel, 1)) for _ in range(3)]
        await cancel(second)
        first.cancel()
        await settle()
        assert not first.done()
        counted.gate.open()
        await asyncio.wait([first, third])
        assert third.result() == 1 and first.cancelled() and counted.calls == [1]


async def test_it_is_cancelled_when_all_are_and_a_newcomer_starts_afresh():
    ending = Gate()

    async def slow_to_end(value):
        if not ending.entered.is_set():
            try:
                await asyncio.Event().wait()
            finally:
                await ending.wait()
        return value

    kernel = ag.Kernel(slow_to_end, cache=ag.Cache({}, name="slow"))
    async with ag.Session() as session:
        first, second = [await started(session.call(kernel, 1)) for _ in range(2)]
        first.cancel()
        await cancel(second)
        await ending.entered.wait()
        assert await session.call(kernel, 1) == 1
        ending.open()
        await asyncio.wait([first])
        assert_nothing_left(session)


async def test_it_runs_in_the_sessions_context():
    user = contextvars.ContextVar("user", default="nobody")
    async with ag.Session() as session:
        user.set("ann")
        assert await session.options(cache=ag.Cache({}, name="user")).call(user.get) == "nobody"


async def test_only_misses_go_into_a_batch():
    batches = []

    @ag.kernel(batch=ag.Batch(8), cache=ag.Cache({}, name="double"))
    async def double(items):
        batches.append(items)
        return [ValueError() if item < 0 else 2 * item for item in items]

    async with ag.Session() as session:
        for items in [1, 2, 1, -1], [2, 3, -1]:
            results = await asyncio.gather(*[session.call(double, x) for x in items], return_exceptions=True)
            assert results[:-1] == [2 * x for x in items[:-1]] and isinstance(results[-1], ValueError)
    assert batches == [[1, 2, -1], [3, -1]]


async def test_deadlocks_through_a_shared_call():
    @ag.kernel(cache=ag.Cache({}, name="itself"))
    async def itself():
        return await session.call(itself)

    counted = Counted(keys=["k"])
    async with ag.Session() as session:
        with pytest.raises(ag.DeadlockError):
            await session.call(itself)
        async with session.critical_section("k"):
            other = await started(session.options(detached=True).call(counted.kernel, 1))
            with pytest.raises(ag.DeadlockError, match="holds 'k'"):
                await session.call(counted.kernel, 1)
        assert await other == 1


async def test_bad_arguments_and_a_broken_store_name_the_node_and_the_remedy():
    class Broken(dict):
        def __setitem__(self, key, value):
            raise OSError("disk full")

    class Unreadable(dict):
        def __getitem__(self, key):
            raise OSError("disk gone")

    async with ag.Session() as session:
        with pytest.raises(ag.InputError, match=r"'look'.*type object.*key="):
            await session.run(single(identity, [object()], cache=ag.Cache({}), name="look"))
        assert await session.run(single(identity, 5, object(), cache=ag.Cache({}, key=lambda n, _: n))) == {
            "out": 5
        }
        for store, problem in (
            (Broken(), "write to its store: OSError: disk full"),
            (Unreadable(), "read from"),
        ):
            with pytest.raises(ag.KernelError, match=f"'look'.*{problem}.*mend the store"):
                await session.run(single(identity, cache=ag.Cache(store), name="look", fallback=identity))


async def test_kernels_that_share_a_store_do_not_share_results():
    cache = ag.Cache({})
    async with ag.Session() as session:
        assert [await session.options(cache=cache).call(fn, 1, 2) for fn in (identity, add, max)] == [1, 3, 2]


def wrapped(fn):
    @functools.wraps(fn)
    def wrapper():
        return fn()

    return wrapper


@ag.kernel
@wrapped
def decorated():
    return 1


def test_a_kernel_that_its_name_does_not_identify_needs_a_name():
    def closure():
        return cache

    def local():
        return 1

    def with_default(value=1):
        return value

    cache = ag.Cache({})
    for fn in (
        closure,
        with_default,
        lambda: 1,
        functools.partial(identity),
        Gate().wait,
        {}.copy,
        wrapped(local),
    ):
        with pytest.raises(ag.GraphError, match="name="):
            single(fn, cache=cache)
        single(fn, cache=ag.Cache({}, name="named"))
    for fn in local, identity, decorated, os.getcwd, dict:
        single(fn, cache=cache)
    g = ag.GraphBuilder()
    with pytest.raises(ag.GraphError, match="cached"):
        g.guard(g.call(identity, cache=cache), identity)
    with pytest.raises(ag.GraphError, match="mapping"):
        ag.Cache([])


@dataclasses.dataclass
class Point:
    x: object
    y: object = 0


Colour = enum.Enum("Colour", "red green")
Pair = collections.namedtuple("Pair", "a b")
DIFFERENT = [
    *[
        None,
        True,
        1,
        1.0,
        0.0,
        -0.0,
        1j,
        Decimal(1),
        10**5000,
        "1",
        "\ud800",
        b"1",
        bytearray(b"1"),
        "",
        b"",
        range(2),
    ],
    *[
        [],
        (),
        {},
        set(),
        frozenset(),
        [[]],
        ["a", "b"],
        ["ab"],
        ["b", "a"],
        ("a", "b"),
        Pair("a", "b"),
        {"a": "b"},
    ],
    *[
        {"a", "b", "c", 1},
        {"b": "a"},
        Point(1),
        Point(0, 1),
        Colour.red,
        Colour.green,
        np.int64(1),
        np.array(1),
    ],
    *[np.zeros(4, dtype) for dtype in ("i4", "f4", ">i4")],
    *[np.arange(4).reshape(2, 2), np.arange(4).reshape(2, 2).T, np.arange(4), np.array(["a", None])],
    *[collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)],
]


def test_digests_tell_values_apart_and_are_the_same_in_another_process():
    digests = list(map(digest, DIFFERENT))
    assert len(set(digests)) == len(digests)
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})
    assert digest(np.arange(6)[::2]) == digest(np.array([0, 2, 4]))
    code = f"from {__name__} import *; print(*map(digest, DIFFERENT))"
    other = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": "7"})
    assert other.decode().split() == digests


async def test_a_trace_tells_hits_from_misses():
    counted, trace = Counted(), ag.Trace()
    async with ag.Session(trace=trace) as session:
        await asyncio.gather(*[session.call(counted.kernel, 1) for _ in range(2)])
        await session.call(counted.kernel, 1)
    shared = [(span.details["cache"], span.blocked_by) for span in trace.spans if span.kind == "shared"]
    [kernel] = [span for span in trace.spans if span.kind == "kernel"]
    assert shared == [("miss", kernel), ("joined", kernel), ("hit", None)]


def test_a_digest_covers_what_a_dataclass_keeps_beside_its_fields():
    @dataclasses.dataclass
    class Query:
        text: dataclasses.InitVar[str]

        def __post_init__(self, text):
            self.words = text.split()

        @functools.cached_property
        def client(self):
            return object()

    class Rounded(float):
        def __str__(self):
            return "about 1"

    used = Query("a")
    assert used.client
    assert digest(used) == digest(Query("a")) != digest(Query("b"))
    assert digest(Rounded(1.1)) != digest(Rounded(1.2))


def test_a_part_of_a_cached_result_cannot_be_guarded():
    g = ag.GraphBuilder()
    with pytest.raises(ag.GraphError, match="is cached"):
        g.guard(g.call(identity, cache=ag.Cache({}))["files"][0], identity)
