"""A group of peers, as its users see it. Each method checks its arguments, and enqueues one rank's part."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, reduce
from operator import itemgetter
from typing import Any, Literal

import numpy as np

from asyncgert.arguments import is_count
from asyncgert.device.collectives.calls import Call
from asyncgert.device.collectives.meeting import Group, Request, prepare_part
from asyncgert.device.commands import enqueue_wait_stream
from asyncgert.device.core.operation import Operation
from asyncgert.device.launch import checked_operands, sized
from asyncgert.device.memory.buffer import Array, Operand
from asyncgert.device.state import DeviceHandle, DeviceState
from asyncgert.device.stream import Stream
from asyncgert.errors import DeviceArgumentError
from asyncgert.hooks import Replayed
from asyncgert.source import users_line

Reduction = Literal["sum", "prod", "min", "max", "avg"]
_UFUNCS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum, "avg": np.add}
_Batch = list[tuple[Stream, Call, tuple[str, int]]]
# A context variable, so that one task's batch does not take in the sends of another.
_batches: ContextVar[tuple[tuple[Communicator, _Batch], ...]] = ContextVar("asyncgert.batches", default=())


class Communicator:
    """Peers that exchange data. A device's rank is its place in `devices`.

    Each call enqueues the part of the rank that `stream` is on, and returns. The nth collective of each rank
    goes with the nth of the others, and none ends until all have begun.
    """

    def __init__(self, devices: Iterable[DeviceHandle], name: str | None = None) -> None:
        self.devices: tuple[Any, ...] = tuple(devices) if isinstance(devices, Iterable) else ()
        """Its devices, by rank."""
        if not self.devices or not all(isinstance(device, DeviceHandle) for device in self.devices):
            raise DeviceArgumentError(f"a communicator needs a list of devices, not {devices!r}")
        states: list[DeviceState] = [device.state for device in self.devices]
        if any(state.engine is not states[0].engine for state in states):
            raise DeviceArgumentError("a communicator's devices must be peers; make them with `add_peer()`")
        if len(set(states)) < len(states):
            raise DeviceArgumentError("a device can have only one rank in a communicator; list each once")
        states[0].admit()
        self.name = states[0].engine.new_name("communicator") if name is None else name
        """What errors, findings and traces call it."""
        self.group = Group(states, self.name, states[0].host_call("create").owner)
        self._open_batches: set[int] = set()  # by id. A task that was started inside one may outlive it.

    def all_reduce(self, stream: Stream, buffer: Operand, op: Reduction = "sum") -> None:
        """In place: every rank gets the sum, product, least, greatest or average of all ranks' buffers."""
        self._rank(stream, buffer, buffer)
        terms = _terms(buffer, op=op)
        self._enqueue(stream, Call("all_reduce", terms, None, None, buffer, buffer, _reducer(op, buffer)))

    def reduce(self, stream: Stream, buffer: Operand, root: int, op: Reduction = "sum") -> None:
        """As `all_reduce`, but only `root` gets the result. The other ranks only read their buffers."""
        dst = buffer if self._rank(stream, buffer) == self._checked_rank(root, "root") else None
        self._rank(stream, dst=dst)
        terms = _terms(buffer, op=op)
        self._enqueue(stream, Call("reduce", terms, int(root), None, buffer, dst, _reducer(op, buffer)))

    def broadcast(self, stream: Stream, buffer: Operand, root: int) -> None:
        """In place: every rank gets the buffer of `root`, which only reads its own."""
        is_root = self._rank(stream, buffer) == self._checked_rank(root, "root")
        src, dst = (buffer, None) if is_root else (None, buffer)
        self._rank(stream, dst=dst)
        self._enqueue(stream, Call("broadcast", _terms(buffer), int(root), None, src, dst, itemgetter(root)))

    def all_gather(self, stream: Stream, src: Operand, dst: Operand) -> None:
        """`dst` gets every rank's `src`, in rank order."""
        self._rank(stream, src, dst)
        self._check_parts("all_gather", src, dst, 1, len(self.devices))
        self._enqueue(stream, Call("all_gather", _terms(src), None, None, src, dst, np.concatenate))

    def reduce_scatter(self, stream: Stream, src: Operand, dst: Operand, op: Reduction = "sum") -> None:
        """All ranks' `src` are reduced and cut into equal parts, and `dst` gets this rank's."""
        rank = self._rank(stream, src, dst)
        part = self._check_parts("reduce_scatter", src, dst, len(self.devices), 1)
        share = slice(rank * part, (rank + 1) * part)
        terms = _terms(src, op=op)
        self._enqueue(stream, Call("reduce_scatter", terms, None, None, src, dst, _reducer(op, src), share))

    def all_to_all(self, stream: Stream, src: Operand, dst: Operand) -> None:
        """Each `src` is cut into equal parts, and `dst` gets this rank's part of each, in rank order."""
        rank = self._rank(stream, src, dst)
        part = self._check_parts("all_to_all", src, dst, len(self.devices), len(self.devices))
        share = np.s_[:, rank * part : (rank + 1) * part]
        self._enqueue(stream, Call("all_to_all", _terms(src), None, None, src, dst, np.stack, share))

    def send(self, stream: Stream, buffer: Operand, to: int) -> None:
        """Give `buffer` to the rank `to`. It ends only once that rank has begun its `recv`."""
        self._rank(stream, buffer)
        self._transfer(stream, Call("send", _terms(buffer), self._checked_rank(to, "to"), src=buffer))

    def recv(self, stream: Stream, buffer: Operand, source: int) -> None:
        """Fill `buffer` from the next `send` of the rank `source` to this one."""
        self._rank(stream, dst=buffer)
        peer = self._checked_rank(source, "source")
        self._transfer(stream, Call("recv", _terms(buffer), peer, dst=buffer, combine=itemgetter(0)))

    @contextmanager
    def batch(self) -> Iterator[None]:
        """At the block's end, each rank's sends and receives become one operation, and so can overlap.

        Collectives in the block are enqueued at once, as ever. If the block raises, no transfer is.
        """
        if self._batch() is not None:
            yield
            return
        batch: _Batch = []
        token = _batches.set((*_batches.get(), (self, batch)))
        self._open_batches.add(id(batch))
        try:
            yield
        finally:
            self._open_batches.remove(id(batch))
            _batches.reset(token)
        by_device: dict[object, _Batch] = {}
        for entry in batch:
            self._rank(entry[0], entry[1].src, entry[1].dst)  # again, so that it is all or nothing
            by_device.setdefault(entry[0].device, []).append(entry)
        for entries in by_device.values():
            streams, calls, sites = zip(*entries, strict=True)
            first, *others = dict.fromkeys(streams)
            # The user cannot remove these waits. Under one name, none counts as needless, as the last is not.
            wait = partial(enqueue_wait_stream, site=sites[0], label="wait for the batch")
            for other in others:
                wait(first.state, other)
            enqueue_part(self.group, first, calls, sites[0])
            for other in others:
                wait(other.state, first)

    def _batch(self) -> _Batch | None:
        mine = (batch for owner, batch in _batches.get() if owner is self and id(batch) in self._open_batches)
        return next(mine, None)

    def _transfer(self, stream: Stream, call: Call) -> None:
        if (batch := self._batch()) is None:
            self._enqueue(stream, call)
            return
        if stream.device.profile.vendor == "ascend":
            refuse_repeats([*(other for on, other, _ in batch if on.device is stream.device), call])
        batch.append((stream, call, users_line()))

    def _enqueue(self, stream: Stream, call: Call) -> None:
        enqueue_part(self.group, stream, [call], users_line())

    def _rank(self, stream: Stream, src: Operand | None = None, dst: Operand | None = None) -> int:
        """That of the stream's device, which must be able to read `src` and write `dst`."""
        if not isinstance(stream, Stream):
            raise DeviceArgumentError(f"a communicator's call takes a Stream first, not {stream!r}")
        device: DeviceState = stream.state.device
        if device not in self.group.ranks:
            raise DeviceArgumentError(
                f"{stream!r} is on a device that is not in {self!r}; use a stream of one of its `devices`"
            )
        device.admit(stream.state)
        for operand, role in (src, "reads"), (dst, "writes"):
            if operand is not None:
                checked_operands(device, [operand], role)
        return self.group.ranks[device]

    def _checked_rank(self, rank: int, role: str) -> int:
        if not (is_count(rank, 0) and rank < len(self.devices)):
            raise DeviceArgumentError(
                f"`{role}` must be a rank of {self!r}, from 0 to {len(self.devices) - 1}, not {rank!r}"
            )
        return int(rank)

    def _check_parts(self, kind: str, src: Operand, dst: Operand, in_src: int, in_dst: int) -> int:
        """The number of elements in a part, of which `src` must hold `in_src`, and `dst` `in_dst`."""
        part = _size(src) // in_src
        if (_size(src), _size(dst)) != (part * in_src, part * in_dst) or src.dtype != dst.dtype:
            raise DeviceArgumentError(
                f"`{kind}` on {len(self.devices)} ranks cannot go from {sized(src)} to {sized(dst)}; "
                f"give them one dtype, and room for {in_src} and {in_dst} parts of equal size"
            )
        return part

    def __repr__(self) -> str:
        return f"<Communicator {self.name!r}>"


def enqueue_part(
    group: Group,
    stream: Stream,
    calls: Sequence[Call],
    site: tuple[str, int],
    replayed: Replayed | None = None,
) -> Operation:
    device: DeviceState = stream.state.device
    reads = tuple([call.src for call in calls if call.src is not None])
    writes = tuple([call.dst for call in calls if call.dst is not None])
    nbytes = max([operand.nbytes for operand in reads + writes], default=0)
    duration = device.profile.launch_overhead + nbytes / device.profile.link_bandwidth
    request = Request(group, group.ranks[device], calls, replayed)
    name = calls[0].kind if len(calls) == 1 else "batch"
    return device.submit(
        stream.state, "collective", site, request, prepare_part, None, name, duration, reads, writes
    )


def refuse_repeats(batch: Sequence[Call]) -> None:
    """HCCL's rule for one rank's batch."""
    transfers = [(call.kind, call.peer) for call in batch]
    if len(set(transfers)) < len(transfers):
        kind, peer = next(each for each in transfers if transfers.count(each) > 1)
        raise DeviceArgumentError(
            f"on Ascend a batch may hold only one `{kind}` for rank {peer}; put the second in another batch"
        )


def _size(operand: Operand) -> int:
    if operand is None:
        raise DeviceArgumentError("a communicator's call needs a buffer or a NumPy array, not None")
    return math.prod(operand.shape)


def _terms(operand: Operand, **more: object) -> dict[str, object]:
    return {"size": _size(operand), "dtype": operand.dtype, **more}


def _reducer(op: str, operand: Operand) -> Callable[[list[Array]], Array]:
    if not isinstance(op, str) or op not in _UFUNCS:
        raise DeviceArgumentError(f"`op` is one of {', '.join(map(repr, _UFUNCS))}, not {op!r}")
    # Number types from other packages, such as bfloat16, have the kind "V" too.
    if operand.dtype.kind in "OSUTMm" or issubclass(operand.dtype.type, np.void):
        raise DeviceArgumentError(f"cannot take the {op} of {sized(operand)}; use a number type")
    return partial(_reduced, op)


def _reduced(op: str, arrays: list[Array]) -> Array:
    """In rank order, and in their own dtype. Like a device, it is silent on overflow."""
    with np.errstate(all="ignore"):
        total: Array = reduce(_UFUNCS[op], arrays)
        if op != "avg":
            return total
        if total.dtype.kind in "iu":  # as in C, the quotient is rounded towards zero
            count = np.dtype(f"{total.dtype.kind}8").type(len(arrays))  # which may not fit their own dtype
            return np.asarray((total - np.fmod(total, count)) // count, total.dtype)
        return (total / len(arrays)).astype(total.dtype)
