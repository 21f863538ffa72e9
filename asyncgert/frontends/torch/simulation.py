"""One check's device, and every call that is made on it.

The other modules work out what a torch call does, and say so here: `adopt` a new storage, `launch` a kernel,
`synchronize`. Each such call must be inside `with simulation:`, which may be nested. The outermost one

- takes a lock, so that the device sees all the program's threads as one host;
- frees the storages that have died since the last call;
- finds the user's line, which every device call in the block will cite, and the variable that it assigns.

No event loop runs the device. Its queues advance when the host polls, or in `catch_up`.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Token
from typing import NoReturn

import numpy as np
from torch import Tensor, UntypedStorage

from asyncgert.device import Buffer, Device, DeviceProfile, Event, Stream
from asyncgert.device.lowlevel import Blame, DeviceControls, Owner, owner_context
from asyncgert.errors import StateError, UnsupportedError
from asyncgert.frontends.torch.aliases import Aliases
from asyncgert.frontends.torch.names import assigned_name
from asyncgert.frontends.torch.pools import PinnedPools, StreamPools
from asyncgert.frontends.torch.private import fills_new_memory
from asyncgert.frontends.torch.shadows import TORCH_FOLDER, Shadow, Shadows, Space
from asyncgert.frontends.torch.spares import Spares
from asyncgert.frontends.torch.threads import HostThread
from asyncgert.frontends.torch.vendors import CUDA, NPU, vendor_of
from asyncgert.ordering.edits import Site
from asyncgert.source import line_of, users_frame
from asyncgert.trace import Trace

_QUEUE_DEPTH = 512  # device calls after which the clock catches up, so that the queues stay short
_BYTE = np.dtype("uint8")


class Simulation:
    current: Simulation | None = None  # process-wide, as the changes to torch are

    def __init__(self, profile: str | DeviceProfile, trace: Trace) -> None:
        self.device = Device(profile, check=True, trace=trace)
        self.controls = DeviceControls(self.device)
        vendor = vendor_of(self.device.profile)
        self.vendor = vendor or CUDA
        self.offers_npu = vendor is not CUDA
        self.streams = StreamPools(self._new_stream)
        self.asked_for_fills = False  # by setting `fill_uninitialized_memory`
        self.shadows = Shadows()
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
        self._name: str | None = None  # of the variable that the user's line assigns
        self._names: Counter[str] = Counter(["default"])  # how many streams have each name
        self._unsynchronized: dict[Stream, None] = {}
        self._caught_up = 0  # the device's call count at the last `catch_up`

    def __enter__(self) -> None:
        self._lock.acquire()
        self._entries.append(owner_context.set(self._blame))
        if len(self._entries) > 1:
            return
        self.controls.move_to_this_thread()  # the lock makes all threads one host
        if self.shadows.dead:
            self._release_dead()
        frame = users_frame(TORCH_FOLDER)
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
        """Whether `torch.empty` and its like launch a kernel."""
        return fills_new_memory() and (self.asked_for_fills or self.vendor.fills_empty_unasked)

    def new_event(self) -> Event:
        return self.device.event(self._name_or("event"))

    def adopt(self, storage: UntypedStorage, space: Space, filled_on: Stream | None = None) -> Shadow:
        """Give `storage` a buffer. `filled_on` is the stream that is about to write all of it, if any is."""
        name, nbytes = self._name_or("tensor"), storage.nbytes()
        if space is not Space.DEVICE:
            buffer: Buffer = self.device.alloc_host(nbytes, _BYTE, name)
            if space is Space.PINNED:
                self.look_at_aliases()  # which lets go of the memory whose NumPy arrays have died
                self._release_dead()
                self._pinned.add(buffer)
            return self.shadows.add(storage, space, buffer)
        if filled_on is None or self.thread.in_kernel:
            self.spares.free_all()
        elif spare := self.spares.take(nbytes, filled_on, name):
            return self.shadows.add(storage, space, spare)
        buffer = self.device.alloc(nbytes, _BYTE, filled_on or self.stream, name)
        return self.shadows.add(storage, space, buffer)

    @contextmanager
    def temporary(self, nbytes: int) -> Iterator[Buffer]:
        """Device memory that torch takes from the current stream's pool for the length of one call."""
        storage = UntypedStorage(nbytes)  # type: ignore[no-untyped-call]
        yield self.adopt(storage, Space.DEVICE, self.stream).buffer

    def resized(self, storage: UntypedStorage, shadow: Shadow) -> Shadow:
        """A storage that changes its size gets new memory, on the current stream, and frees the old."""
        self._name = shadow.buffer.name
        new = self.adopt(storage, shadow.space)
        if shadow.space is Space.DEVICE and shadow.nbytes and new.nbytes:
            self.launch("resize_", [shadow.buffer], [new.buffer])
        self._release(shadow, self.site)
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
        self.controls.declare_launch(self.enqueue_on(stream or self.stream), name, reads, writes, duration)
        self.has_launched = True
        if self.controls.call_count > self._caught_up + _QUEUE_DEPTH:
            self.catch_up()

    def kernel_duration(self, nbytes: int) -> float:
        profile = self.device.profile
        return profile.launch_overhead + nbytes / profile.memory_bandwidth

    def in_flight(self, shadow: Shadow) -> None:
        """The latest work of the current stream uses this host memory."""
        stream = self.stream
        if latest := self.controls.latest_checked_op(stream):
            shadow.device_uses[stream] = latest
        self.aliases.in_flight(shadow)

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

    def host_touches(self, name: str, regions: Iterable[Buffer], writes: bool) -> None:
        for region in () if self.thread.in_kernel else regions:
            self._blame.label = name
            self.controls.host_access(region, "write" if writes else "read")
            self._blame.label = None

    def query(self, what: Stream | Event) -> bool:
        with self:
            self.look_at_aliases()
            return what.query()

    def synchronize(self, what: Stream | Event | None = None) -> None:
        """Wait for a stream, an event or the device. A query that answers true orders as a wait would."""
        if self.thread.in_kernel:
            return
        with self:
            self.look_at_aliases()
            for each in list(self._unsynchronized) if what is None else [what]:
                while not each.query():
                    pass
                if isinstance(each, Stream):
                    self._unsynchronized.pop(each, None)

    def host_reads(self, name: str, shadow: Shadow, region: Buffer) -> None:
        """The host needs these values now. From the device that takes a blocking copy."""
        with self:
            if shadow.space is not Space.DEVICE:
                self.host_touches(name, [region], writes=False)
            elif region.byte_ranges():
                self.launch(name, [region], [])
                self.synchronize(self.stream)

    def look_at_aliases(self, shadows: Iterable[Shadow | None] | None = None) -> None:
        """Report what has been written through NumPy."""
        if self.aliases:
            here = self.site
            for region, site in self.aliases.writes(shadows):
                self._blame.site = site
                self.host_touches("a write through numpy", [region], writes=True)
            self._blame.site = here

    def on_device(self, tensor: Tensor) -> bool:
        return self.shadows.space(tensor) is Space.DEVICE

    def skip(self, what: str, with_line: bool = True) -> None:
        """List `what` as unchecked."""
        self.unchecked[f"{what} ({line_of(users_frame(TORCH_FOLDER))})" if with_line else what] = None

    def skip_raw_use(self, what: str) -> None:
        """The program has got hold of an address or a handle, which it may pass to a kernel of its own."""
        if not self.thread.in_kernel:
            self.skip(f"{what}; describe it with ag.torch_launch")

    def refuse(self, what: str, remedy: str) -> NoReturn:
        self.skip(what)  # in case the program catches the error
        raise UnsupportedError(f"Cannot check {what} ({line_of(users_frame(TORCH_FOLDER))}). {remedy}")

    def _new_stream(self) -> Stream:
        """Named `side`, `side_2` and so on, or `streams[0]`, `streams[1]` if they go into a list."""
        name = self._name or "stream"
        earlier = self._names[name]
        self._names[name] += 1
        if name.endswith("[]"):
            return self.device.stream(f"{name[:-2]}[{earlier}]")
        return self.device.stream(f"{name}_{earlier + 1}" if earlier else name)

    def _name_or(self, default: str) -> str:
        return (self._name or default).replace("[]", "[i]")

    def _release_dead(self) -> None:
        dead = self.shadows.dead
        while dead:
            self._release(*dead.popleft())

    def _release(self, shadow: Shadow, site: Site) -> None:
        if shadow.space is Space.DEVICE:
            self.spares.give(shadow, site)
        elif shadow.used_by_kernel:  # pinned memory that only copies have used is always safe to drop
            for stream in shadow.copied_on:
                shadow.buffer.record_stream(stream)
            self._free(shadow.buffer, site)

    def _free(self, buffer: Buffer, site: Site) -> None:
        here, self._blame.site = self.site, site
        self.device.free(buffer)
        self._blame.site = here


def active() -> Simulation:
    if Simulation.current is None:
        raise StateError(
            "this stand-in for a part of torch has outlived its check; use it inside check_torch"
        )
    return Simulation.current


# A forked DataLoader worker has no device, and must not wait for our lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(Simulation, "current", None))
