"""Mistakes that build and run. Each warns at the user's line, and the graph stays what it was."""

import collections
import contextlib
import dataclasses
import functools
import operator
import string
import types
from typing import Any, NamedTuple

import attrs
import pydantic
import pytest

import asyncgert as ag
from tests.helpers import identity, run_once


@dataclasses.dataclass
class Request:
    topic: Any

    def send(self):
        return self.topic


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    topic: Any


@attrs.define
class Attrs:
    topic: Any


class Model(pydantic.BaseModel):
    topic: Any


class Pair(NamedTuple):
    topic: Any


class Service:
    def __init__(self, topic):
        self.topic = topic


async def tokens(*_):
    yield 1


def lines(*_):
    yield 1


class Tokens:
    async def __call__(self):
        yield 1


@types.coroutine
def old_style():
    yield


TEXT, COMPARED, HIDDEN, GENERATOR = (
    r"g\.format",
    "operator.eq",
    "Make that object",
    "generator function",
)
MISTAKES = [
    (TEXT, lambda g, h: f"about {h}"),
    (TEXT, lambda g, h: str(h)),
    (TEXT, lambda g, h: operator.mod("about %s", h)),
    (TEXT, lambda g, h: string.Template("$h").substitute(h=h)),
    (COMPARED, lambda g, h: h == "cats"),
    (COMPARED, lambda g, h: h != "cats"),
    (COMPARED, lambda g, h: operator.eq(0, h)),
    (COMPARED, lambda g, h: h in ["cats"]),
    (COMPARED, lambda g, h: h == g.feed("other")),
    (HIDDEN, lambda g, h: g.call(identity, Request(h))),
    (HIDDEN, lambda g, h: g.call(identity, [h, {"deep": Slotted([h])}])),
    (HIDDEN, lambda g, h: g.call(identity, kwargs={"value": Attrs(h)})),
    (HIDDEN, lambda g, h: g.call(identity, Model(topic=h))),
    (HIDDEN, lambda g, h: g.call(identity, collections.deque([h]))),
    (HIDDEN, lambda g, h: g.call(identity, slice(0, h))),
    (HIDDEN, lambda g, h: g.call(functools.partial(identity, h))),
    (HIDDEN, lambda g, h: g.call(Request(h).send)),
    (HIDDEN, lambda g, h: g.call(identity, fallback=functools.partial(identity, h))),
    (HIDDEN, lambda g, h: g.call(identity, collections.UserDict(topic=h))),
    (HIDDEN, lambda g, h: g.call(identity, {"topic": h}.values())),
    (HIDDEN, lambda g, h: g.const(types.SimpleNamespace(topic=h))),
    (HIDDEN, lambda g, h: g.feed("other", Request(h))),
    (HIDDEN, lambda g, h: g.map(lambda item: item, [Request(h)])),
    (HIDDEN, lambda g, h: g.call(print).append_inputs(1, [Request(h)])),
    (HIDDEN, lambda g, h: g.build({"out": Request(h)})),
    (GENERATOR, lambda g, h: g.call(tokens, keys=["llm"])),
    (GENERATOR, lambda g, h: g.call(tokens, keys=[h])),
    (GENERATOR, lambda g, h: g.call(lines, timeout=1)),
    (GENERATOR, lambda g, h: g.call(Tokens(), retry=ag.Retry())),
    (GENERATOR, lambda g, h: g.call(ag.kernel(keys=["llm"])(functools.partial(tokens, 1)))),
    (GENERATOR, lambda g, h: g.call(contextlib.asynccontextmanager(tokens), keys=["llm"])),
    (GENERATOR, lambda g, h: g.guard(h, tokens)),
]


@pytest.mark.parametrize(("remedy", "mistake"), MISTAKES)
def test_a_mistake_warns_at_its_line(remedy, mistake):
    g = ag.GraphBuilder()
    with pytest.warns(ag.GraphWarning, match=remedy) as caught:
        mistake(g, g.feed("topic"))
    [warning] = caught
    assert (warning.filename, warning.lineno) == (__file__, mistake.__code__.co_firstlineno)


def test_correct_uses_are_silent():
    g = ag.GraphBuilder()
    topic, other, ring = g.feed("topic"), g.feed("other"), Request(None)
    ring.topic = [ring]
    assert topic in [other, topic] and {topic: 1}[topic] and g.const_data("w") == g.const_data("w")
    assert repr(topic) == "<ValueHolder of feed 'topic'>"
    g.call(identity, Pair(topic), Service(topic), ring, Request, [Request(1), topic])
    g.call(tokens, topic)
    g.call(Tokens, keys=["gpu"])
    g.call(old_style, keys=["llm"], runs_on="loop")
    g.build()


async def test_the_graph_is_what_it_was_and_the_remedies_work():
    g = ag.GraphBuilder()
    topic = g.feed("topic")
    with pytest.warns(ag.GraphWarning):
        wrong = {"text": f"about {topic}", "equal": topic == "cats"}
    right = {"text": g.call("about {}".format, topic), "equal": g.call(operator.eq, topic, "cats")}
    feeds = {"topic": "cats"}
    assert await run_once(g.build(wrong), feeds) == {"text": "about feed 'topic'", "equal": False}
    assert await run_once(g.build(right), feeds) == {"text": "about cats", "equal": True}


def test_a_record_that_leads_to_a_large_table_is_not_read_whole():
    class Table(list):
        def __iter__(self):
            for row in super().__iter__():
                read.append(row)
                yield row

    read = []
    ag.GraphBuilder().call(identity, Request(Table(range(100_000))))
    assert 0 < len(read) < 1000
