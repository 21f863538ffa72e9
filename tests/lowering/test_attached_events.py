"""GE's cases 1 to 5, and the rest of AssignAttachedEventPass."""

import copy

import numpy as np
import pytest

import asyncgert as ag
from asyncgert import ops
from asyncgert.lowering import assign_attached_events
from tests.lowering.support import own_operators, serve  # noqa: F401

V1, V2 = "_attached_sync_res_info", "_attached_sync_res_info_list"


def v1(*keys, type="event"):
    entries = [{"_attached_sync_res_key": key} if key is not None else {} for key in keys]
    return {V1: [{"_attached_sync_res_type": type, **entry} for entry in entries]}


def v2(name, key="", type=0, required=True):
    fields = {"type": type, "name": name, "reuse_key": key, "required_flag": required}
    return {V2: [{f"_attached_resource_{field}": value for field, value in fields.items()}]}


def relus(*attrs):
    model = ag.ComputeGraph()
    for number, own in enumerate([*attrs, {}, {}, {}][:4], 1):
        x = model.input(f"data{number}", "float32", (2,))
        model.output(f"y{number}", model.op("Relu", x, name=f"relu{number}", attrs=own))
    return model


def ids(model):
    def of(attrs):
        stamped = [entry for entry in attrs.get(V2, ()) if entry.get("_attached_resource_is_valid")]
        return attrs.get("event_id", []) + [entry["_attached_resource_id"] for entry in stamped]

    return [of(node.attrs) for node in model.walk() if node.type == "Relu"]


@pytest.mark.parametrize(
    ("requests", "expected", "count"),
    [
        pytest.param([v1(None)] * 2, [[0], [1]], 2, id="1 V1"),
        pytest.param([v2("group0")] * 2, [[0], [1]], 2, id="1 V2"),
        pytest.param([v1("res_key")] * 2, [[0], [0]], 1, id="2 V1"),
        pytest.param([v2("event", "res_key")] * 2, [[0], [0]], 1, id="2 V2"),
        pytest.param([v1("key", type="notify")], [[], []], 0, id="3 V1"),
        pytest.param([v2("n", "key", type=1)], [[], []], 0, id="3 V2"),
        pytest.param([v2("event", "res_key", required=False)] * 2, [[], []], 0, id="4"),
        pytest.param([v1("k"), v2("", "k")], [[0], [1]], 2, id="groups share nothing"),
        pytest.param([v1("b9", "a"), v1("b10", "Z")], [[1, 3], [0, 2]], 4, id="bytewise order"),
        pytest.param([v1(""), v1(None, None)], [[], [0, 1]], 2, id="empty and absent keys"),
        pytest.param([v1("k") | {"_attached_stream_info_list": []}], [[], []], 0, id="V2 hides V1"),
        pytest.param([v1("k") | {"_disable_attached_resource": True}], [[], []], 0, id="disabled"),
    ],
)
def test_ids_and_count_and_that_a_second_run_changes_nothing(requests, expected, count):
    model = relus(*requests)
    assert assign_attached_events(model) == count
    assert ids(model) == [*expected, [], []]

    once = copy.deepcopy([node.attrs for node in model.nodes])
    assert assign_attached_events(model) == assign_attached_events(model, count) == count
    assert [node.attrs for node in model.nodes] == once


def test_v2_stores_its_key_and_v1_loses_its_request():
    model = relus(v2("event", "res_key"), v1("k"))
    assert assign_attached_events(model, event_num=7) == 9
    assert model.node("relu1").attrs[V2][0]["_attached_resource_reuse_key"] == "eventres_key"
    assert model.node("relu2").attrs == {"event_id": [7]}


@pytest.mark.parametrize("asks", [v1("res_key"), v2("event", "res_key")])
@pytest.mark.parametrize(("rows", "expected"), [(2, [[0], [1], [1]]), ("batch", [[0], [], []])])
def test_case_5_a_static_subgraph_has_ids_of_its_own_and_a_dynamic_one_is_skipped(asks, rows, expected):
    """An If stands in for GE's PartitionedCall."""
    model = ag.ComputeGraph()
    x = model.op("Relu", model.input("x", "float32", (rows,)), attrs=asks)
    then, otherwise = model.subgraph("then"), model.subgraph("otherwise")
    then.output("y", then.op("Relu", then.op("Relu", x, attrs=asks), attrs=asks))
    otherwise.output("y", x)
    model.op("If", model.input("flag", "bool"), attrs={"then_branch": then, "else_branch": otherwise})
    assert assign_attached_events(model) == 1 + (rows == 2)
    assert ids(model) == expected


def test_a_lowered_graph_is_no_model():
    with pytest.raises(ag.ModelError, match="takes a ComputeGraph, not ExecuteGraph"):
        assign_attached_events(ag.lower(relus({})))


def test_the_count_stops_at_uint32_and_a_failure_changes_nothing():
    model = relus(v1("a"), v1("b"))
    with pytest.raises(ag.ModelError, match="uint32"):
        assign_attached_events(model, 2**32 - 2)
    assert model.node("relu1").attrs == v1("a")
    assert assign_attached_events(model, 2**32 - 3) == 2**32 - 1


@pytest.mark.parametrize(
    ("attrs", "named"),
    [
        ({V1: "event"}, V1),
        (v1(3), "_attached_sync_res_key"),
        (v1("k", type="evnet"), "_attached_sync_res_type"),
        ({V2: [1]}, V2),
        ({"_attached_stream_info_list": 3}, "_attached_stream_info_list"),
        (v2("n", type="event"), "_attached_resource_type"),
        (v2("n", required="yes"), "_attached_resource_required_flag"),
        (v2(None), "_attached_resource_name"),
        ({"event_id": [-1]}, "event_id"),
        ({"_stream_label": 3}, "_stream_label"),
        ({"_workspace_bytes": [-2]}, "_workspace_bytes"),
    ],
)
def test_a_malformed_attribute_is_named_with_its_node(attrs, named):
    with pytest.raises(ag.ModelError, match=f"'relu2'.*'{named}'"):
        ag.lower(relus({}, attrs), "device")


@pytest.mark.usefixtures("own_operators")
@pytest.mark.parametrize("assigned_from", [None, 1000])
async def test_a_launch_gets_its_events_and_each_run_has_its_own(assigned_from):
    got = []
    ops.operator("Relu")(lambda x, /: np.maximum(x, 0))
    ops.on_device("Relu", shape=lambda op, x: x, launch=lambda at: (got.append(at.events), at.enqueue()))
    model = relus(v1("a"), v1("b", "a"), v2("n", "a"))
    if assigned_from:
        assign_attached_events(model, assigned_from)
    before = copy.deepcopy([node.attrs for node in model.nodes])

    graph = ag.lower(model, "device")
    assert [node.attrs for node in model.nodes] == before
    for _ in range(2):
        await serve(graph, [dict.fromkeys(model.inputs, (1, 2))])
    (a,), (also_a, b), (c,), none = got[:4]
    assert a is also_a and len({a, b, c, got[4][0]}) == 4 and not none
