"""GE's AssignAttachedEventPass: events that operators ask for, to record and wait on by themselves.

An operator asks through an attribute, in one of GE's two forms, V1 and V2 (docs/lowering.md has their
fields). Each request comes down to a string key. Within one graph and one form, equal keys get the same
event, and ids are handed out in the byte order of the keys, as in GE.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from asyncgert.errors import ModelError
from asyncgert.graph.compute import ComputeGraph, Operator, Value
from asyncgert.graph.compute_types import TensorType, ValueType
from asyncgert.lowering.attributes import COUNTS, EVENT_IDS, FLAG, RECORDS, TEXT, Form, is_int, read

_V1, _V1_KIND = "_attached_sync_res_info", "_attached_sync_res_type"
_V2, _V2_STREAMS = "_attached_sync_res_info_list", "_attached_stream_info_list"
_FIELD = "_attached_resource_"
_V1_TYPE: Form = "'event' or 'notify'", lambda value: isinstance(value, str) and value in ("event", "notify")
_V2_TYPE: Form = "0 (event), 1 (notify) or 2 (invalid)", lambda value: is_int(value) and value < 3
_V2_ID: Form = "an integer, -1 or more", lambda value: is_int(value, -1)
_MOST_EVENTS = 2**32 - 1


class _EventRequest(NamedTuple):
    node: Operator
    attribute: str  # _V1 or _V2
    position: int  # in that attribute's list
    key: str
    id: int | None = None  # None until it is assigned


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
            others = [entry for entry in node.attrs.pop(_V1, ()) if entry.get(_V1_KIND) != "event"]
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
    requests, _ = _assign(model, 0)
    # A node's V1 events are in the order of their keys, and its V2 events in the order of its entries.
    for request in sorted(requests, key=lambda request: request.position if request.attribute == _V2 else 0):
        ids[request.node].append(request.id)
    dense = {id: index for index, id in enumerate(sorted(set(itertools.chain(*ids.values()))))}
    return {node: [dense[id] for id in own] for node, own in ids.items() if own}, len(dense)


def _assign(model: ComputeGraph, event_num: int) -> tuple[list[_EventRequest], int]:
    """Every request with its id, and the new count of events. The model is only read."""
    if not is_int(event_num):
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


def _requests(node: Operator, unkeyed: Iterator[int]) -> Iterator[_EventRequest]:
    if "_disable_attached_resource" in node.attrs:
        return
    if _V2 in node.attrs or _V2_STREAMS in node.attrs:
        read(node, _V2_STREAMS, RECORDS, ())  # only to check it
        for index in range(len(read(node, _V2, RECORDS, ()))):
            yield from _v2_request(node, index, unkeyed)
        return
    entries = range(len(read(node, _V1, RECORDS, ())))
    events = [i for i in entries if read(node, _V1_KIND, _V1_TYPE, "", _V1, i) == "event"]
    for number, index in enumerate(events):
        if key := read(node, "_attached_sync_res_key", TEXT, f"{node.name}_attr_{number}", _V1, index):
            yield _EventRequest(node, _V1, index, key)


def _v2_request(node: Operator, index: int, unkeyed: Iterator[int]) -> Iterator[_EventRequest]:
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
    if kind == 0 and required and is_valid and id >= 0:  # assigned before, which put the name in its key
        yield _EventRequest(node, _V2, index, key or f"{node.name}_id_{id}", id)
    elif kind == 0 and required:
        yield _EventRequest(node, _V2, index, name + (key or f"{node.name}_attr_{next(unkeyed)}"))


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
    return isinstance(declared, TensorType) and any(isinstance(d, str | None) for d in declared.shape or ())
