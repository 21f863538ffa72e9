"""One check's device, and every call that is made on it in the name of the user's line."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Token
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from asyncgert.device import Buffer, Device, DeviceProfile, Event, Stream
from asyncgert.device.lowlevel import Blame, DeviceControls, Owner, owner_context
from asyncgert.errors import StateError, UnsupportedError
from asyncgert.frontends.torch.aliases import Aliases
from asyncgert.frontends.torch.pools import PinnedPools, StreamPools
from asyncgert.frontends.torch.source import assigned_name, user_frame, user_site
from asyncgert.frontends.torch.spares import Spares
from asyncgert.frontends.torch.storages import Block, Place, Storages
from asyncgert.frontends.torch.vendors import CUDA, NPU, vendor_of
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.edits import Site
from asyncgert.trace import Trace

if TYPE_CHECKING:
    from asyncgert.frontends.torch.backward import BackwardPass

_QUEUE_DEPTH = 512  # device calls after which the clock catches up, so that the queues stay short
_SWITCHES_KEPT = 4096
_BYTE = np.dtype("uint8")


class HostThread(threading.local):
    """What torch keeps for each thread, and what the calls under way have asked for."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.switches = [(0, stream)]  # the autograd node from which on each stream was current
        self.backward: BackwardPass | None = None
        self.target: Place | None = None  # from a `device=` or `pin_memory=` argument
        self.arguments: Any = None  # those of the torch function that is running
        self.in_kernel = False
        self.is_indexing = False  # a device tensor, so the numbers and lists in the call become tensors


class Simulation:
    """Its methods that reach the device are called inside `with simulation:`, which finds the user's line."""

    current: Simulation | None = None  # process-wide, as the changes to torch are

    def __init__(self, profile: str | DeviceProfile, trace: Trace) -> None:
        self.device = Device(profile, check=True, trace=trace)
        self.controls = DeviceControls(self.device)
        vendor = vendor_of(self.device.profile)
        self.vendor = vendor or CUDA
        self.offers_npu = vendor is not CUDA
        self.streams = StreamPools(self._new_stream)
        self.asked_for_fills = False
        self.storages = Storages()
        self.aliases = Aliases()
        self.spares = Spares(self.controls, self._free)
        self.thread = HostThread(self.device.default_stream)
        self.unchecked: dict[str, None] = {}
        self.has_launched = False
        self._pinned = PinnedPools(self.controls)
        self._blame = Blame(self.controls)
        self._lock = threading.RLock()
        self._first_thread = threading.get_ident()
        self._entries: list[Token[Owner | None]] = []
        self._name: str | None = None
        self._names: Counter[str] = Counter(default=1)
        self._unsynchronized: dict[Stream, None] = {}
        self._caught_up = 0

    def __enter__(self) -> None:
        self._lock.acquire()
        self._entries.append(owner_context.set(self._blame))
        if len(self._entries) > 1:
            return
        self.controls.move_to_this_thread()  # the lock makes all threads one host
        if self.storages.dead:
            self._release_dead()
        frame = user_frame()
        self._blame.site = frame.f_code.co_filename, frame.f_lineno
        self._name = assigned_name(frame)

    def __exit__(self, *exception: object) -> None:
        owner_context.reset(self._entries.pop())
        self._lock.release()

    @property
    def device_type(self) -> str:
        return self.vendor.device_type

    def choose_npu(self) -> None:
        """The program has named the NPU. If the profile has no vendor, that decides, until work begins."""
        if self.offers_npu and not self.has_launched:
            self.vendor = NPU

    @property
    def site(self) -> Site:
        return self._blame.site

    @property
    def stream(self) -> Stream:
        """The calling thread's current stream."""
        thread = self.thread
        if thread.backward is not None:
            thread.backward.follow_engine()
        return thread.stream

    @property
    def fills_empty(self) -> bool:
        """Deterministic mode fills new memory with NaN, or with the largest integer."""
        return (
            torch._C._get_deterministic_algorithms()
            and torch._C._get_deterministic_fill_uninitialized_memory()
            and (self.asked_for_fills or self.vendor.fills_empty_unasked)
        )

    def switch_to(self, stream: Stream) -> None:
        thread, next_node = self.thread, torch._C._autograd._get_sequence_nr()
        thread.stream, switches = stream, thread.switches
        if switches[-1][0] == next_node:
            switches.pop()
        if not switches or switches[-1][1] is not stream:
            switches.append((next_node, stream))
            if len(switches) > _SWITCHES_KEPT:
                del switches[0]

    def new_event(self) -> Event:
        return self.device.event(self._name_or("event"))

    def adopt(self, storage: UntypedStorage, place: Place, filled_on: Stream | None = None) -> Block:
        """Give `storage` a buffer. `filled_on` is the stream that is about to write all of it, if any is."""
        name, nbytes = self._name_or("tensor"), storage.nbytes()
        if place is not Place.DEVICE:
            buffer = self.device.alloc_host(nbytes, _BYTE, name)
            if place is Place.PINNED:
                self.look_at_aliases()  # which lets go of the blocks whose NumPy arrays have died
                self._release_dead()
                self._pinned.add(buffer)
            return self.storages.add(storage, place, buffer)
        if filled_on is None or self.thread.in_kernel:
            self.spares.free_all()
        elif spare := self.spares.take(nbytes, filled_on, name):
            return self.storages.add(storage, place, spare)
        return self.storages.add(
            storage, place, self.device.alloc(nbytes, _BYTE, filled_on or self.stream, name)
        )

    @contextmanager
    def temporary(self, nbytes: int) -> Iterator[Buffer]:
        """Device memory that torch takes from the current stream's pool for the length of one call."""
        storage = UntypedStorage(nbytes)  # type: ignore[no-untyped-call]
        yield self.adopt(storage, Place.DEVICE, self.stream).buffer

    def resized(self, storage: UntypedStorage, block: Block) -> Block:
        """A storage that changes its size gets new memory, on the current stream, and frees the old."""
        self._name = block.buffer.name
        new = self.adopt(storage, block.place)
        if block.place is Place.DEVICE and block.nbytes and new.nbytes:
            self.launch("resize_", [block.buffer], [new.buffer])
        self._release(block, self.site)
        return new

    def launch(
        self,
        name: str,
        reads: Sequence[Buffer],
        writes: Sequence[Buffer],
        duration: float = 1,
        stream: Stream | None = None,
    ) -> None:
        if self.thread.in_kernel:
            return
        self.enqueue_on(stream or self.stream).launch(None, reads, writes, duration, name)
        self.has_launched = True
        if self.controls.call_count > self._caught_up + _QUEUE_DEPTH:
            self.catch_up()

    def kernel_duration(self, nbytes: int) -> float:
        profile = self.device.profile
        return profile.launch_overhead + nbytes / profile.memory_bandwidth

    def latest_step(self, stream: Stream) -> CheckedOp | None:
        return self.controls.latest_checked_op(stream)

    def in_flight(self, block: Block) -> None:
        """The latest work of the current stream uses this host memory."""
        stream = self.stream
        if step := self.latest_step(stream):
            block.device_uses[stream] = step
        self.aliases.in_flight(block)

    def enqueue_on(self, stream: Stream) -> Stream:
        """Return `stream`, which is about to get work."""
        self._unsynchronized[stream] = None
        if threading.get_ident() != self._first_thread:
            self.skip("device work on another thread is judged only in the order that the threads ran", False)
        return stream

    def catch_up(self) -> None:
        """Let the queued work end. The host learns nothing from this, so it gives no order."""
        self._caught_up = self.controls.call_count
        self.controls.end_all()

    def host_touches(self, name: str, region: Any, writes: bool) -> None:
        if not self.thread.in_kernel:
            self._blame.label = name
            self.controls.host_access(region, "write" if writes else "read")
            self._blame.label = None

    def query(self, what: Stream | Event) -> bool:
        self.look_at_aliases()
        return what.query()

    def synchronize(self, what: Stream | Event | None = None) -> None:
        """Wait for a stream, an event or the device. Polling needs no event loop, and orders as much."""
        if self.thread.in_kernel:
            return
        self.look_at_aliases()
        for each in list(self._unsynchronized) if what is None else [what]:
            while not each.query():
                pass
            if isinstance(each, Stream):
                self._unsynchronized.pop(each, None)

    def download(self, name: str, region: Buffer) -> None:
        """A blocking copy to memory that nothing else can see."""
        if region.byte_ranges():
            self.launch(name, [region], [])
            self.synchronize(self.stream)

    def look_at_aliases(self, blocks: Iterable[Block | None] | None = None) -> None:
        """Report what has been written through NumPy."""
        if self.aliases:
            here = self.site
            for region, site in self.aliases.writes(blocks):
                self._blame.site = site
                self.host_touches("a write through numpy", region, writes=True)
            self._blame.site = here

    def on_device(self, tensor: Tensor) -> bool:
        return self.storages.place(tensor) is Place.DEVICE

    def skip(self, what: str, with_line: bool = True) -> None:
        """List `what` as unchecked."""
        self.unchecked[_at_users_line(what) if with_line else what] = None

    def refuse(self, what: str, remedy: str) -> NoReturn:
        self.skip(what)  # in case the program catches the error
        raise UnsupportedError(f"Cannot check {_at_users_line(what)}. {remedy}")

    def _new_stream(self) -> Stream:
        name = self._name or "stream"
        earlier = self._names[name]
        self._names[name] += 1
        if name.endswith("[]"):
            return self.device.stream(f"{name[:-2]}[{earlier}]")
        return self.device.stream(f"{name}_{earlier + 1}" if earlier else name)

    def _name_or(self, default: str) -> str:
        return (self._name or default).replace("[]", "[i]")

    def _release_dead(self) -> None:
        dead = self.storages.dead
        while dead:
            self._release(*dead.popleft())

    def _release(self, block: Block, site: Site) -> None:
        if block.place is Place.DEVICE:
            self.spares.give(block, site)
        elif block.met_a_kernel:  # pinned memory that only copies have used is always safe to drop
            for stream in block.copied_on:
                block.buffer.record_stream(stream)
            self._free(block.buffer, site)

    def _free(self, buffer: Buffer, site: Site) -> None:
        here, self._blame.site = self.site, site
        self.device.free(buffer)
        self._blame.site = here


def _at_users_line(what: str) -> str:
    file, line = user_site()
    return f"{what} ({file}:{line})"


def active() -> Simulation:
    if Simulation.current is None:
        raise StateError(
            "this stand-in for a part of torch has outlived its check; use it inside check_torch"
        )
    return Simulation.current


if hasattr(os, "register_at_fork"):  # a loader's worker has no device, and must not wait for our lock
    os.register_at_fork(after_in_child=lambda: setattr(Simulation, "current", None))
