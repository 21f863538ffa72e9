"""GE's AssignAttachedEventPass: events that operators ask for, to record and wait on by themselves."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from asyncgert.errors import ModelError
from asyncgert.graph.compute import ComputeGraph, Operator, Value
from asyncgert.graph.compute_types import TensorType, ValueType
from asyncgert.lowering.attributes import COUNTS, EVENT_IDS, FLAG, RECORDS, TEXT, Form, is_count, read

_V1, _V2, _V2_STREAMS = (
    "_attached_sync_res_info",
    "_attached_sync_res_info_list",
    "_attached_stream_info_list",
)
_FIELD = "_attached_resource_"
_V1_TYPE: Form = "'event' or 'notify'", lambda value: isinstance(value, str) and value in ("event", "notify")
_V2_TYPE: Form = "0 (event), 1 (notify) or 2 (invalid)", lambda value: is_count(value) and value < 3
_V2_ID: Form = "an integer, -1 or more", lambda value: is_count(value, -1)
_MOST_EVENTS = 2**32 - 1


class _Request(NamedTuple):
    node: Operator
    attribute: str  # each of the two is a group, and groups never share an id
    position: int
    key: str
    id: int | None = None


def assign_attached_events(model: ComputeGraph, event_num: int = 0) -> int:
    """Give each request in the nodes' attributes an event id from `event_num` up, and return the new count.

    Requests keep the ids that they have, so a second call changes nothing. Nor does one that fails.
    """
    if not isinstance(model, ComputeGraph):
        raise ModelError(f"assign_attached_events() takes a ComputeGraph, not {type(model).__name__}.")
    requests, count = _assign(model, event_num)
    for node, attribute, index, key, id in requests:
        if attribute == _V1:
            node.attrs[EVENT_IDS] = [*node.attrs.get(EVENT_IDS, ()), id]
            others = [entry for entry in node.attrs.pop(_V1, ()) if _v1_type(entry) != "event"]
            node.attrs.update({_V1: others} if others else {})
        else:
            # Copies, because the caller may have given several nodes the same list.
            entries = node.attrs[_V2] = list(node.attrs[_V2])
            stamp = {"reuse_key": key, "id": id, "is_valid": True}
            entries[index] = entries[index] | {_FIELD + name: value for name, value in stamp.items()}
    return count


def attached_events(model: ComputeGraph) -> tuple[dict[Operator, list[int]], int]:
    """Each node's events as that pass would leave them, renumbered without gaps, and how many there are."""
    ids = {node: list(read(node, EVENT_IDS, COUNTS, ())) for node in model.walk()}
    requests = _assign(model, 0)[0]
    for request in sorted(requests, key=lambda request: request.position if request.attribute == _V2 else 0):
        ids[request.node].append(request.id)
    dense = {id: index for index, id in enumerate(sorted(set(itertools.chain(*ids.values()))))}
    return {node: [dense[id] for id in own] for node, own in ids.items() if own}, len(dense)


def _assign(model: ComputeGraph, event_num: int) -> tuple[list[_Request], int]:
    if not is_count(event_num):
        raise ModelError(f"event_num must be an integer, 0 or more, not {event_num!r}.")
    taken = [id for node in model.walk() for id in read(node, EVENT_IDS, COUNTS, ())]
    unkeyed = itertools.count()
    graphs = [
        [request for node in graph.nodes for request in _requests(node, unkeyed)]
        for graph in _static_graphs(model, set())
    ]
    taken += [request.id for requests in graphs for request in requests if request.id is not None]
    count, assigned = max(event_num, max(taken, default=-1) + 1), []
    for requests in graphs:
        ids = {(r.attribute, r.key): r.id for r in requests if r.id is not None}
        for request in sorted(requests, key=lambda r: (r.attribute, r.key.encode(errors="surrogatepass"))):
            if request.id is None and (request.attribute, request.key) not in ids:
                ids[request.attribute, request.key], count = count, count + 1
            assigned.append(request._replace(id=ids[request.attribute, request.key]))
    if count > _MOST_EVENTS:
        raise ModelError(
            f"{model.name!r} would need {count} events, but their count is a uint32. Share keys."
        )
    return assigned, count


def _requests(node: Operator, unkeyed: Iterator[int]) -> Iterator[_Request]:
    if "_disable_attached_resource" in node.attrs:
        return
    if _V2 in node.attrs or _V2_STREAMS in node.attrs:
        read(node, _V2_STREAMS, RECORDS, ())
        for index in range(len(read(node, _V2, RECORDS, ()))):
            yield from _v2_request(node, index, unkeyed)
        return
    entries = range(len(read(node, _V1, RECORDS, ())))
    events = [i for i in entries if read(node, "_attached_sync_res_type", _V1_TYPE, "", _V1, i) == "event"]
    for number, index in enumerate(events):
        if key := read(node, "_attached_sync_res_key", TEXT, f"{node.name}_attr_{number}", _V1, index):
            yield _Request(node, _V1, index, key)


def _v2_request(node: Operator, index: int, unkeyed: Iterator[int]) -> Iterator[_Request]:
    kind, name, key, required, id, is_valid = (
        read(node, _FIELD + field, form, default, _V2, index)
        for field, form, default in [
            ("type", _V2_TYPE, 2),
            ("name", TEXT, ""),
            ("reuse_key", TEXT, ""),
            ("required_flag", FLAG, False),
            ("id", _V2_ID, -1),
            ("is_valid", FLAG, False),
        ]
    )
    if kind == 0 and required and is_valid and id >= 0:
        yield _Request(node, _V2, index, key or f"{node.name}_id_{id}", id)  # its key has the name in it
    elif kind == 0 and required:
        yield _Request(node, _V2, index, name + (key or f"{node.name}_attr_{next(unkeyed)}"))


def _v1_type(entry: dict[str, object]) -> object:
    return entry.get("_attached_sync_res_type")


def _static_graphs(graph: ComputeGraph, dynamic: set[Value]) -> Iterator[ComputeGraph]:
    """`graph`, and its subgraphs that neither declare a free dimension nor read what comes from one."""
    yield graph
    dynamic.update(value for value in graph.inputs.values() if _is_free(value.type))
    for node in graph.nodes:
        for inner in node.subgraphs:
            declared = [value.type for value in (*inner.inputs.values(), *inner.outputs.values())]  # type: ignore[attr-defined]
            if dynamic.isdisjoint([*node.inputs, *inner.captures()]) and not any(map(_is_free, declared)):
                yield from _static_graphs(inner, dynamic)
        if not dynamic.isdisjoint(node.reads):
            dynamic.update(node.outputs)


def _is_free(declared: ValueType) -> bool:
    if not isinstance(declared, TensorType):
        return False
    return any(isinstance(dim, str | None) for dim in declared.shape or ())
