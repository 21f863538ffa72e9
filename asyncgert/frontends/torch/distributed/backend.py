"""One process group's backend: on which stream a collective runs, and what keeps its memory.

                        stream                          memory
    NCCL, blocking      the current one                 nothing; the stream's own order is enough
    NCCL, async         the group's own                 references, until `wait()`
    NCCL, send, recv    the group's, or the pair's      `record_stream`
    HCCL                the same, even if blocking      `record_stream`, which `wait()` erases

A stream of the backend's first waits for the current one, and `wait()` makes the current one wait for it.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from asyncgert.device import Event, Stream
from asyncgert.device.lowlevel import Call, refuse_repeats
from asyncgert.frontends.torch.distributed.exchanges import Exchange
from asyncgert.frontends.torch.distributed.futures import completed_on, wait_as_reducer
from asyncgert.frontends.torch.distributed.world import World
from asyncgert.frontends.torch.private import no_function_mode
from asyncgert.frontends.torch.ranks.messages import CommunicatorId
from asyncgert.frontends.torch.shadows import Shadow, is_on_device, tensors_in
from asyncgert.frontends.torch.simulation import Simulation

_WORKS_KEPT = 4096


class Options(SimpleNamespace):
    """For `ProcessGroupNCCL.Options`. None of them affects order."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__(
            is_high_priority_stream=is_high_priority_stream, config=SimpleNamespace(), _timeout=None
        )


class Work(dist.Work):
    """Without an event, its collective is on the caller's stream, and there is nothing to wait for."""

    def __init__(self, backend: Backend, stream: Stream, event: Event | None, outputs: Any) -> None:
        super().__init__()
        self.held: list[Tensor] = []
        self.marked: list[Shadow] = []  # by a `record_stream` that `wait` erases
        self.is_barrier = self.is_reducers = self.is_stacked = False
        self._backend, self._simulation, self.stream, self.event = backend, backend.simulation, stream, event
        self._outputs = [weakref.ref(tensor) for tensor in tensors_in(outputs)]

    def wait(self, timeout: timedelta | None = None) -> bool:
        simulation, vendor = self._simulation, self._simulation.vendor
        if self.event is None or Simulation.current is not simulation:
            return True
        with simulation:
            current = self.synchronize()
            if self.is_barrier:
                simulation.synchronize(current.device if vendor.barrier_waits_for_device else current)
            elif self._backend.blocks_in_wait or (timeout and vendor.timeout_blocks):
                simulation.synchronize(self.event)
        return True

    def synchronize(self) -> Any:
        with (simulation := self._simulation):
            current = simulation.stream_on(self.stream.device.index)
            if self.event is not None:
                simulation.enqueue_on(current).wait(self.event)
            while self.marked:
                simulation.controls.erase_mark(self.marked.pop().buffer, self.stream)
        self.held = []
        self._backend.unwaited.pop(self, None)
        return current

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        return self.event is None or self._simulation.query(self.event)

    def is_success(self) -> bool:
        return True  # a failure raises at the next synchronise

    def result(self) -> list[Tensor]:
        return [tensor for output in self._outputs if (tensor := output()) is not None]

    def get_future(self) -> Any:
        # For a list of outputs, that of `all_gather` has one tensor, with a row from each rank.
        value = [self.result()] if self.is_stacked else self.result()
        future = completed_on(self._simulation, self.stream, value, self.event)
        if self.is_reducers:
            wait_as_reducer(future)
        return future


class Backend:
    """For `ProcessGroupNCCL` and `ProcessGroupHCCL`."""

    Options = Options
    supports_coalescing = supports_splitting = True
    supports_time_estimate = supports_shrinking = False
    simulation: Simulation
    world: World

    def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
        self.store, self._rank, self._size, self.options = store, rank, size, options or Options()
        self.members: tuple[int, ...] = tuple(getattr(options, "global_ranks_in_group", None) or range(size))
        self.is_eager = False
        self.blocks_in_wait = False
        self.unwaited: dict[Work, None] = {}
        self._streams: dict[tuple[CommunicatorId, int], Stream] = {}
        self._coalesced: list[Exchange] | None = None
        # C++ may wait for one later, and would hang if its Python half had died.
        self._latest: deque[Work] = deque(maxlen=_WORKS_KEPT)

    def attach(self, simulation: Simulation, world: World) -> None:
        self.simulation, self.world = simulation, world
        world.groups[self.members] += 1
        self._id = CommunicatorId("", self.members, world.groups[self.members])
        self.blocks_in_wait = any(
            os.environ.get(name) == "1" for name in simulation.vendor.blocking_wait_flags
        )

    def take_name(self, group: Any) -> None:
        name = {"default_pg": "default", "undefined": f"ranks {list(self.members)}"}
        self._id = self._id._replace(name=name.get(group.group_desc, group.group_desc))

    def run(self, exchanges: Sequence[Exchange], is_async: bool, outputs: Any = ()) -> Work:
        simulation = self.simulation
        with simulation, no_function_mode():
            if self._coalesced is not None:
                self._coalesced += exchanges
                return self._work(simulation.stream, None, outputs)
            id = self._id
            if (call := exchanges[0].call).is_transfer and not self.is_eager:
                pair = sorted([self.members[self._rank], self.members[call.peer or 0]])
                id = id._replace(name=f"{id.name} {pair[0]}-{pair[1]}")
            return self._launch(id, exchanges, is_async or call.is_transfer, outputs)

    def barrier(self, device: int, is_async: bool) -> Work:
        simulation = self.simulation
        with simulation:
            work = self._launch(self._id, [Exchange(Call("barrier", {}))], is_async, (), device)
            work.is_barrier = True
            if work.event is None:
                simulation.synchronize(work.stream)
        return work

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> Work:
        exchanges, self._coalesced = self._coalesced or [], None
        with self.simulation, no_function_mode():
            if self.simulation.vendor.batch_refuses_repeats:
                refuse_repeats([each.call for each in exchanges if each.call.is_transfer])
            return self._launch(
                self._id, exchanges, True, [list(each.receives.values()) for each in exchanges]
            )

    def _launch(
        self,
        id: CommunicatorId,
        exchanges: Sequence[Exchange],
        is_async: bool,
        outputs: Any,
        device: Any = None,
    ) -> Work:
        simulation = self.simulation
        tensors = [tensor for each in exchanges for tensor in (*each.sends.values(), *each.receives.values())]
        shadows = list(dict.fromkeys(filter(is_on_device, map(simulation.shadows.of, tensors))))
        if len({shadow.place for shadow in shadows}) > 1:
            raise ValueError("The tensors of one collective must all be on one device.")
        if device is None:
            device = shadows[0].place.device if shadows else simulation.current_device
        self._release_ended()
        stream = current = simulation.stream_on(device)
        if is_async or not simulation.vendor.blocking_collectives_use_current_stream:
            stream = self._own_stream(id, device)
            simulation.order(current, stream)
        transfers = [each for each in exchanges if each.call.is_transfer]
        for operation in [[each] for each in exchanges if not each.call.is_transfer] + [transfers]:
            if operation:
                self.world.launch(id, stream, operation)
        if stream is current:
            return self._work(stream, None, outputs)

        work = self._work(stream, simulation.record(stream), outputs)
        keeps = simulation.vendor.collective_memory(bool(transfers))
        if keeps == "references" or not transfers:  # with a mark too, since its future needs the outputs
            work.held, self.unwaited[work] = [*tensors, *tensors_in(outputs)], None
        if keeps != "references":
            for shadow in shadows:
                shadow.buffer.record_stream(stream)
            work.marked = shadows if keeps == "erased mark" else []
        return work

    def _work(self, stream: Stream, event: Event | None, outputs: Any) -> Work:
        self._latest.append(work := Work(self, stream, event, outputs))
        return work

    def _own_stream(self, id: CommunicatorId, device: int) -> Stream:
        if (id, device) not in self._streams:
            self._streams[id, device] = self.simulation.open_hidden_stream(
                device, f"{self.name()}({id.name})"
            )
        return self._streams[id, device]

    def _release_ended(self) -> None:
        """The watchdog lets go of the tensors of work that nobody waits for, once it has seen that end."""
        while work := next(iter(self.unwaited), None):
            assert work.event is not None
            record = self.simulation.controls.latest_checked_op(work.event)
            if record is not None and not record.is_settled and len(self.unwaited) < _WORKS_KEPT:
                break
            for shadow in filter(is_on_device, map(self.simulation.shadows.of, work.held)):
                shadow.buffer.record_stream(work.stream)
            work.held = []
            del self.unwaited[work]

    # What torch and libraries ask of a backend, besides its collectives

    def name(self) -> str:
        return self.simulation.vendor.backend

    _get_backend_name = name

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.is_eager = True

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    def _is_initialized(self) -> bool:
        return True

    def _do_nothing(self, *args: Any, **kwargs: Any) -> None:
        """Timeouts and the setting up of connections do not affect order."""

    _set_sequence_number_for_group = perform_nocolor_split = _set_default_timeout = _do_nothing
    _add_ephemeral_timeout = set_timeout = shutdown = abort = _do_nothing
