import collections
import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest

import asyncgert as ag
from tests.helpers import add, identity, note, run_once, settle, single


async def test_holders_are_resolved_inside_containers_and_constants_keep_their_identity():
    Point = collections.namedtuple("Point", "x y")
    g, log = ag.GraphBuilder(), []
    log.append(log)
    x = g.feed("x")
    args = [[x, log], Point(x, (x, 2)), collections.OrderedDict(a={"b": x}), log]
    out = g.call(lambda *args, **kwargs: (args, kwargs), *args, kwargs={"name": x, "log": log})
    (pair, point, ordered, same), kwargs = (await run_once(g.build({"out": out}), {"x": 1}))["out"]
    assert pair[0] == kwargs["name"] == 1
    assert pair[1] is same is kwargs["log"] is log
    assert (point.x, point.y) == (1, (1, 2))
    assert type(ordered) is collections.OrderedDict and ordered == {"a": {"b": 1}}


async def test_outputs_may_be_several_none_feeds_or_constants():
    g, log = ag.GraphBuilder(), []
    x = g.feed("x", default=7)
    quotient, remainder = g.call(divmod, x, 2, outputs=2)
    done = g.call(note, log, "first", outputs=0)
    g.call(note, log, "unused", after=[done])
    graph = g.build({"q": quotient, "r": remainder, "again": remainder, "x": x, "c": g.const(None)})
    assert await run_once(graph) == {"q": 3, "r": 1, "again": 1, "x": 7, "c": None}
    assert log == ["first", "unused"]
    assert await run_once(ag.GraphBuilder().build({})) == {}


async def test_control_edges_and_last_nodes_order_the_run():
    async def slow(entry):
        await settle()
        log.append(entry)

    g, log = ag.GraphBuilder(), []
    with g.last():
        g.guard(g.call(note, log, "last"), lambda _: log.append("released"))
    second = g.call(note, log, "second")
    g.add_dependency(g.call(slow, "first"), second)
    g.cond(True, lambda: g.call(slow, "third"), lambda: g.call(slow, "no"))
    await run_once(g.build())
    assert log.index("first") < log.index("second")
    assert log[3:] == ["last", "released"]


def test_names_types_and_placement():
    g = ag.GraphBuilder()
    g.call(identity)
    g.call(identity, name="identity")
    with g.compute_node("relu1"):
        on_device = g.call(functools.partial(add, 1), placement="device")
    graph = g.build()
    assert [(node.name, node.type) for node in graph.nodes] == [
        ("identity_2", "identity"),
        ("identity", "identity"),
        ("add_relu1", "add"),
    ]
    assert (on_device.placement, g.feed("x").placement) == ("device", "host")


def test_each_kernel_numbers_its_own_nodes_from_the_second():
    g = ag.GraphBuilder()
    for kernel in add, identity, ag.Kernel(identity, type="identity_2"), identity, add:
        g.call(kernel, 1)
    assert [node.name for node in g.build().nodes] == ["add", "identity", "identity_2", "identity_3", "add_2"]


async def test_a_built_graph_is_immutable_and_the_builder_goes_on():
    g = ag.GraphBuilder()
    one = g.call(identity, 1)
    first = g.build({"out": one})
    with pytest.raises(ag.GraphError):
        g.call(identity, one, keys="db", name="two")
    second = g.build({"out": g.call(add, one, 1, name="two")})
    assert (len(first.nodes), len(second.nodes)) == (1, 2)
    assert (await run_once(first), await run_once(second)) == ({"out": 1}, {"out": 2})
    with pytest.raises(AttributeError):
        first.nodes[0].name = "other"


@ag.kernel(name="TestDouble", keys=["math"], runs_on="compute")
def double(value):
    return 2 * value


class Client:
    @ag.kernel(keys=["client"])
    async def get(self, value):
        return type(self).__name__, value

    async def __call__(self):
        return "called"


async def test_kernels_carry_defaults_and_stay_callable():
    g = ag.GraphBuilder()
    outputs = {
        "by name": g.call("TestDouble", 2, keys=["more"]),
        "overridden": g.call(double, 3, runs_on="loop"),
        "method": g.call(Client().get, 4),
        "object": g.call(Client()),
        "bare": g.call(ag.kernel(abs), -5),
    }
    graph = g.build(outputs)
    assert [(node.keys, node.runs_on) for node in graph.nodes] == [
        (("math", "more"), "compute"),
        (("math",), "loop"),
        (("client",), "loop"),
        ((), "loop"),
        ((), "thread"),
    ]
    assert list((await run_once(graph)).values()) == [4, 6, ("Client", 4), "called", 5]
    assert (double(1), double.__name__) == (2, "double")
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(pickle.dumps(ag.kernel(keys=["k"])(abs))).keys == ("k",)
    options = {"timeout": 3, "retry": ag.Retry(2), "fallback": repr}
    assert pickle.loads(pickle.dumps(ag.kernel(**options)(abs))).options == options
    with pytest.raises(ag.GraphError, match=r"taken by .*double"):
        ag.kernel(name="TestDouble")(identity)


async def test_a_partial_keeps_its_kernels_defaults():
    graph = single(functools.partial(double, 4))
    assert (graph.nodes[0].keys, graph.nodes[0].runs_on) == (("math",), "compute")
    assert await run_once(graph) == {"out": 8}


async def test_a_graph_can_be_pickled():
    g = ag.GraphBuilder()
    copied = pickle.loads(pickle.dumps(g.build({"out": g.call(double, g.feed("x"))})))
    assert await run_once(copied, {"x": 2}) == {"out": 4}


async def test_a_decorator_may_supply_arguments():
    def needs_two(connection, value):
        return connection, value

    injected = functools.wraps(needs_two)(lambda value: needs_two("db", value))
    assert await run_once(single(injected, 1)) == {"out": ("db", 1)}


def leak_from_branch(g):
    leaked = []
    g.cond(True, lambda: leaked.append(g.call(identity, name="inner")), lambda: None)
    return leaked[0]


def inside(block, action):
    with block:
        return action()


def cycle(g):
    first = g.call(identity, name="a")
    g.add_dependency(g.call(identity, g.call(identity, first, name="b"), name="c"), first)


def guard_with_a_sibling_output(g):
    resource, argument = g.cond(True, lambda: (1, 2), lambda: (3, 4))
    g.guard(resource, add, argument)


def nest(g, depth):
    return g.cond(True, lambda: nest(g, depth - 1), lambda: 0) if depth else 1


MISTAKES = {
    "(?s)cycle.*'b'.*'c'.*'a'.*'b'": cycle,
    "(?s)cycle.*'self'.*'self'": lambda g: g.add_dependency(*[g.call(identity, name="self")] * 2),
    "another builder": lambda g: g.call(identity, ag.GraphBuilder().feed("x")),
    "'inner'.*not visible.*return it": lambda g: g.call(identity, leak_from_branch(g)),
    "'inner'.*not visible in 'Main'": lambda g: g.build({"out": leak_from_branch(g)}),
    "feed 'x'.*not visible in 'Init'": lambda g: inside(g.init(), lambda: g.call(identity, g.feed("x"))),
    "'a'.*already used": lambda g: [g.call(identity, name="a") for _ in range(2)],
    "declared twice": lambda g: [g.feed("x"), g.feed("x")],
    "missing a required argument: 'entry'": lambda g: g.call(note, []),
    "too many positional": lambda g: g.call(double, 1, 2),
    "unexpected keyword argument 'nope'": lambda g: g.call(identity, kwargs={"nope": 1}),
    r"unknown options \['value'\].*kwargs": lambda g: g.call(identity, value=1),
    "no truth value": lambda g: bool(g.feed("x")),
    "cannot be unpacked": lambda g: [*g.call(identity)],
    r"keys=\['db'\]": lambda g: g.call(identity, keys="db"),
    "key must be a string": lambda g: g.call(identity, keys=[1]),
    "did you mean 'TestDouble'": lambda g: g.call("TestDoubel"),
    "must be a callable": lambda g: g.call(42),
    "runs_on must be one of": lambda g: g.call(abs, 1, runs_on="gpu"),
    "async kernel runs on the loop": lambda g: g.call(identity, runs_on="thread"),
    "outputs must be a count": lambda g: g.call(identity, outputs=-1),
    "placement must be": lambda g: g.call(identity, placement="npu"),
    "non-empty string": lambda g: g.call(identity, name=""),
    "has no output": lambda g: g.call(identity, g.call(identity, outputs=0)),
    "in a set": lambda g: g.call(identity, {g.feed("x")}),
    "dict's key": lambda g: g.call(identity, {g.feed("x"): 1}),
    "expected a ValueHolder": lambda g: g.call(identity, after=["a"]),
    "not a node": lambda g: g.add_dependency(g.call(identity), g.feed("x")),
    "contain a holder": lambda g: g.build({"out": [g.feed("x")]}),
    "takes a dict": lambda g: g.build([g.feed("x")]),
    "leave that block": lambda g: inside(g.init(), g.build),
    "runs last": lambda g: g.call(identity, inside(g.last(), lambda: g.call(identity))),
    "for the main graph": lambda g: inside(g.init(), g.last),
    r"as many values.*\[1, 2\]": lambda g: g.cond(True, lambda: 1, lambda: (1, 2)),
    r"needs branches.*\[\]": lambda g: g.case(0, []),
    "must be a function": lambda g: g.cond(True, g.const(1), g.const(2)),
    "body must be a function": lambda g: g.map(identity, [1]),
    "called an async function": lambda g: g.map(lambda item: identity(item), [1]),
    "list of branches": lambda g: g.case(0, 3),
    "takes a name": lambda g: g.feed([]),
    "inside its subgraph": guard_with_a_sibling_output,
    "state must be a tuple": lambda g: g.while_loop(identity, identity, g.const(1)),
    "must return one holder": lambda g: g.while_loop(lambda i: i == 3, lambda i: (i,), (0,)),
    "the 1 values of the state, not 2": lambda g: g.while_loop(lambda i: i, lambda i: (i, i), (0,)),
    "While.*wrong arguments": lambda g: g.while_loop(lambda: g.const(1), lambda i: (i,), (0,)),
    "more than 100 deep": lambda g: nest(g, 101),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.filterwarnings("ignore:state 0 has no value:asyncgert.errors.GraphWarning")
def test_mistakes_are_refused_with_their_line(message):
    g = ag.GraphBuilder()
    with pytest.raises(ag.GraphError, match=message) as caught:
        MISTAKES[message](g)
        g.build()
    assert f"{__file__}:" in str(caught.value)


async def test_the_deepest_nesting_runs_and_exports():
    g = ag.GraphBuilder()
    graph = g.build({"out": nest(g, 100)})
    assert await run_once(graph) == {"out": 1}
    assert str(graph).count("If(") == graph.to_dot().count("/then") == 100


@pytest.mark.parametrize(("pred", "taken"), [([], "no"), ("0", "yes"), (np.array([0]), "no"), (1e-30, "yes")])
async def test_cond_runs_only_the_branch_that_python_truth_picks(pred, taken):
    g, log = ag.GraphBuilder(), []
    out = g.cond(g.feed("pred"), lambda: g.call(note, log, "yes"), lambda: g.call(note, log, "no"))
    assert await run_once(g.build({"out": out}), {"pred": pred}) == {"out": taken}
    assert log == [taken]


@pytest.mark.parametrize(("index", "taken"), [(0, 0), (np.int32(1), 1), (3, 2), (-1, 2), (-3, 2)])
async def test_case_takes_the_last_branch_out_of_range(index, taken):
    g = ag.GraphBuilder()
    [out] = g.case(g.feed("index"), [lambda n=n: (g.const(n),) for n in range(3)])
    assert await run_once(g.build({"out": out}), {"index": index}) == {"out": taken}


async def test_a_predicate_without_a_truth_value_names_its_node():
    g = ag.GraphBuilder()
    g.while_loop(lambda x: x, lambda x: (x,), (np.ones(2),), name="spin")
    with pytest.raises(ValueError, match="raised by node 'spin'"):
        await run_once(g.build())


@pytest.mark.parametrize(("count", "fibonacci"), [(0, 0), (10, 55)])
async def test_while_loop_reads_outer_and_init_values(count, fibonacci):
    g = ag.GraphBuilder()
    limit = g.feed("count")

    def body(i, a, b):
        with g.init():
            one = g.call(identity, 1)
        return g.call(add, i, one), b, g.call(add, a, b)

    _, out, _ = g.while_loop(lambda i, a, b: g.call(int.__lt__, i, limit), body, (0, 0, 1))
    assert await run_once(g.build({"out": out}), {"count": count}) == {"out": fibonacci}


async def test_a_branch_may_wait_for_an_outer_node():
    g, log = ag.GraphBuilder(), []
    slow = g.call(note, log, "outer", g.call(settle))
    g.cond(True, lambda: g.call(note, log, "inner", after=slow, outputs=0), lambda: None)
    await run_once(g.build())
    assert log == ["outer", "inner"]


def test_containers_gain_one_input_per_outer_value():
    """GE's case 24. A container's first input is its predicate."""
    g = ag.GraphBuilder()
    d0, d1, d2, d3 = (g.feed(f"d{i}") for i in range(4))

    def innermost():
        g.call(add, d1), g.call(add, d3, d2), g.call(add, d3)

    g.cond(d0, lambda: g.cond(d1, innermost, lambda: None), lambda: None)
    [foo] = g.build().nodes
    [sub_foo] = foo.subgraphs[0].nodes
    _, both, only_d3 = sub_foo.subgraphs[0].nodes
    assert (len(foo.inputs), len(sub_foo.inputs)) == (4, 3)
    assert both.inputs[0] == only_d3.inputs[0]

    siblings = []
    with pytest.raises(ag.GraphError, match="not visible"):
        g.cond(d0, lambda: siblings.append(g.call(add)), lambda: g.call(add, siblings[0]))


async def test_every_node_runs_so_there_are_no_targets():
    """GE's case 25. There is no NetOutput node: outputs are named slots, and Foo runs either way."""
    g, log = ag.GraphBuilder(), []
    d0, d1 = g.feed("d0"), g.feed("d1")
    foo = g.call(note, log, d0, d1)
    assert await run_once(g.build({}), {"d0": "a", "d1": 0}) == {}
    assert await run_once(g.build({"d0": d0, "foo": foo}), {"d0": "b", "d1": 0}) == {"d0": "b", "foo": "b"}
    assert log == ["a", "b"]


def test_holders_are_typed_after_their_kernels(tmp_path):
    program = """
from typing import Any, assert_type
import asyncgert as ag

async def fetch(user: int) -> str: ...
@ag.kernel(keys=["k"])
def score(text: str) -> float: ...

g = ag.GraphBuilder()
text = assert_type(g.call(fetch, g.feed("user"), keys=["db"]), ag.ValueHolder[str])
assert_type(g.call(score, text), ag.ValueHolder[float])
assert_type(g.cond(text, lambda: text, lambda: g.const("")), ag.ValueHolder[str])
assert_type(score("direct"), float)

@ag.kernel(retry=ag.Retry(on=lambda error: error.status > 499, backoff=lambda attempt, error: 1))
async def ask(question: str, *, tokens: int = 9) -> bytes: ...
@ag.kernel(batch=ag.Batch(8), cache=ag.Cache({}))
def embed(texts: list[str]) -> list[float]: ...

async def serve(session: ag.Session) -> None:
    assert_type(await session.call(fetch, 7), str)
    assert_type(await session.call(score, "text"), float)
    assert_type(await session.options(keys=["k"], priority=1).call(ask, "why", tokens=1), bytes)
    assert_type(await session.call(embed, "one text"), Any)
    await session.call(ask, 7)  # type: ignore[call-overload]
    async with (await session.load(g.build())).each([{"user": 7}]) as results:
        async for feeds, outputs in results:
            print(feeds["user"], outputs["out"], session.stats().keys["k"].waited + 1)
"""
    (tmp_path / "program.py").write_text(f"# mypy: disable-error-code=empty-body\n{program}")
    command = [sys.executable, "-m", "mypy"]  # with the options of `make lint`, so that its cache serves
    result = subprocess.run([*command, tmp_path / "program.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


async def test_short_lived_partials_of_a_kernel_are_not_mixed_up():
    g = ag.GraphBuilder()
    graph = g.build({str(n): g.call(functools.partial(double, n)) for n in range(20)})
    assert list((await run_once(graph)).values()) == list(range(0, 40, 2))


def test_a_refused_call_shows_its_line_once():
    with pytest.raises(ag.GraphError, match=r"'reader'.*another builder") as caught:
        ag.GraphBuilder().call(identity, ag.GraphBuilder().feed("x"), name="reader")
    assert str(caught.value).count(__file__) == 1
