"""One check's devices, and every call that is made on them.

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
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import Token
from functools import cached_property
from typing import Any, NoReturn, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor, UntypedStorage

from asyncgert.device import Buffer, CapturedGraph, Device, Event, GraphPool, Stream
from asyncgert.device.lowlevel import Blame, DeviceControls, Owner, device_of, owner_context
from asyncgert.errors import ExhaustedError, StateError, UnsupportedError
from asyncgert.frontends.torch.accounts import DeviceAccount, PinnedAccount
from asyncgert.frontends.torch.aliases import Aliases
from asyncgert.frontends.torch.citing import line_outside_torch, with_choice
from asyncgert.frontends.torch.early_arrays import EarlyArrays
from asyncgert.frontends.torch.naming import Naming
from asyncgert.frontends.torch.options import Options
from asyncgert.frontends.torch.pools import PinnedPools, StreamPools
from asyncgert.frontends.torch.private import fills_new_memory, no_function_mode
from asyncgert.frontends.torch.randomness import RandomState
from asyncgert.frontends.torch.recording import Recording
from asyncgert.frontends.torch.shadows import DEVICE, TORCH_FOLDER, Address, Place, Shadow, Shadows, Space
from asyncgert.frontends.torch.shapes_only import ShapesOnly
from asyncgert.frontends.torch.spares import Spares
from asyncgert.frontends.torch.threads import HostThread
from asyncgert.frontends.torch.vendors import CUDA, NPU, vendor_of
from asyncgert.ordering.clocks import CheckedOp
from asyncgert.ordering.coverage import Coverage
from asyncgert.ordering.edits import Site
from asyncgert.source import Location, line_of, users_frame
from asyncgert.trace import Trace

_QUEUE_DEPTH = 512  # device calls after which the clock catches up, so that the queues stay short
OWN_EVENT = "torch's event"  # the user can neither see nor remove a wait for one of these
_BYTE = np.dtype("uint8")


class OtherRanks(Protocol):
    """What the simulation asks of a process group's other ranks. See `distributed/world.py`."""

    def await_values(self, where: Address | Shadow) -> None: ...
    def await_work(self, op: CheckedOp, what: str) -> None: ...
    def has_ended(self, op: CheckedOp) -> bool: ...


class Simulation:
    current: Simulation | None = None  # process-wide, as the changes to torch are

    def __init__(self, options: Options, trace: Trace) -> None:
        self.options, devices = options, options.devices
        self.device = Device(options.profile, check=True, trace=trace)  # the first
        self.coverage = Coverage()
        self.device.add_observer(self.coverage)
        self.naming = Naming(devices)
        self.devices = self.device, *(self.device.add_peer() for _ in range(1, devices))
        self.default_streams = tuple(device.default_stream for device in self.devices)
        self.controls = DeviceControls(self.device)
        self.controls.checker.on_finding(lambda finding: None)  # the trace gets each in torch's words, later
        self._profile = self.device.profile
        vendor = vendor_of(self._profile)
        self.vendor = vendor or CUDA
        self.offers_npu = vendor is not CUDA
        self.streams = StreamPools(lambda device: self.open_stream(device, self.naming.new_stream(device)))
        self.asked_for_fills = False  # by setting `fill_uninitialized_memory`
        self.sync_debug_mode = 0  # 1 warns of each wait for a stream, and 2 refuses it
        self.accounts = [DeviceAccount(device) for device in self.devices]
        self.pinned_account = PinnedAccount()
        self.raw_memory: dict[int, UntypedStorage] = {}  # from `caching_allocator_alloc`, by address
        self.shadows = Shadows()
        self.shapes_only = ShapesOnly(self.skip) if options.shapes_only else None
        self.aliases = Aliases()
        self.early_arrays = EarlyArrays()
        self.random = RandomState()
        self.spares = Spares(self.controls, self._free)
        self.thread = HostThread(self.default_streams)
        self.by_handle = {self.controls.stream_id(stream): stream for stream in self.default_streams}
        self.handle_notes: dict[int, str] = {}  # the entry of `unchecked` for each handle's latest reading
        self.recordings: dict[object, Recording] = {}  # by their captures, while those are under way
        self.graph_pools: dict[tuple[int, int], GraphPool] = {}  # by handle
        self.dead_graphs: deque[CapturedGraph] = deque()
        self.working_threads: set[threading.Thread] = set()  # besides the first, those that have enqueued
        self.other_ranks: OtherRanks | None = None
        self.awaited: dict[Shadow, Any] = {}  # the memory that is yet to get values from other ranks
        # By namespace. Each takes the operator and its arguments, and may return NotImplemented.
        self.operator_handlers: dict[str, Callable[..., Any]] = {}
        self.unchecked: dict[str, None] = {}
        self.has_launched = False
        self._pinned = PinnedPools(self.controls)
        self._blame = Blame(self.controls)
        self._lock = threading.RLock()
        self._first_thread = threading.get_ident()
        self._entries: list[Token[Owner | None]] = []
        self._queried: WeakKeyDictionary[Stream | Event, CheckedOp] = WeakKeyDictionary()  # and what was last
        self._unsynchronized: dict[Stream, None] = {}
        self._caught_up = 0  # the device's call count at the last `catch_up`

    def __enter__(self) -> None:
        self._lock.acquire()
        self._entries.append(owner_context.set(self._blame))
        if len(self._entries) > 1:
            return
        self.controls.move_to_this_thread()  # the lock makes all threads one host
        if self.shadows.dead or self.dead_graphs:
            self._release_dead()
        line = line_outside_torch()
        self._blame.site, self.naming.assignment = line.cited(self.thread.origin), line.assignment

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
        """The calling thread's current stream on its current device."""
        return self.stream_on(self.current_device)

    @property
    def current_device(self) -> int:
        thread = self.thread
        if thread.backward is not None:
            thread.backward.follow_engine()
        return thread.device

    def stream_on(self, device: int) -> Stream:
        thread = self.thread
        if thread.backward is not None:
            thread.backward.follow_engine()
        return thread.streams[device]

    @cached_property
    def shared_capture_stream(self) -> Stream:
        with self:
            return self.open_stream(
                self.current_device, self.naming.new_stream(self.current_device, "capture")
            )

    def recording_on(self, device: int) -> Recording | None:
        """That of the capture which the device's current stream takes part in."""
        return self.recordings.get(self.controls.capture_of(self.stream_on(device)))

    @property
    def is_first_thread(self) -> bool:
        return threading.get_ident() == self._first_thread

    @property
    def fills_empty(self) -> bool:
        """Whether `torch.empty` and its like launch a kernel."""
        return fills_new_memory() and (self.asked_for_fills or self.vendor.fills_empty_unasked)

    def adopt(
        self, storage: UntypedStorage, place: Place, filled_on: Stream | None = None, name: str = ""
    ) -> Shadow:
        """Give `storage` a buffer. `filled_on` is the stream that is about to write all of it, if any is."""
        name, nbytes = name or self.naming.new_tensor(), storage.nbytes()
        if place.space is not DEVICE:
            buffer: Buffer = self.controls.declare_host_memory(nbytes, name)
            if place.space is Space.PINNED:
                self.look_at_aliases()  # which lets go of the memory whose NumPy arrays have died
                self._release_dead()
                self._pinned.add(buffer)
                self.pinned_account.take(buffer.allocation.id, nbytes)
            return self.shadows.add(storage, place, buffer)
        thread, spare = self.thread, None
        if filled_on is None or thread.in_kernel or self.recordings or thread.mem_pools:
            self.spares.free_all()
        else:
            spare = self.spares.take(nbytes, filled_on, name)
        buffer = (
            spare
            if spare is not None
            else self._allocate(nbytes, filled_on or self.stream_on(place.device), name)
        )
        self.accounts[place.device].blocks.append(nbytes)
        return self.shadows.add(storage, place, buffer)

    def _allocate(self, nbytes: int, stream: Stream, name: str) -> Buffer:
        device = stream.device
        try:
            buffer: Buffer = device.alloc(nbytes, _BYTE, stream, name)
        except ExhaustedError as error:
            if self.spares.free_all():
                return self._allocate(nbytes, stream, name)
            raise self.accounts[device.index].failure(self.device_type, error) from None
        if self.thread.mem_pools and (add_to_pool := self.thread.mem_pools.get(device.index)):
            add_to_pool(buffer, stream)
        return buffer

    @contextmanager
    def temporary(self, nbytes: int, stream: Stream) -> Iterator[Buffer]:
        """Device memory that torch takes from the stream's pool for the length of one call."""
        storage = UntypedStorage(nbytes)  # type: ignore[no-untyped-call]
        yield self.adopt(storage, Place(DEVICE, stream.device.index), stream).buffer

    def resized(self, storage: UntypedStorage, shadow: Shadow) -> Shadow:
        """A storage that changes its size gets new memory, on the current stream, and frees the old."""
        new = self.adopt(storage, shadow.place, name=shadow.buffer.name)
        if shadow.space is DEVICE and shadow.nbytes and new.nbytes:
            self.launch(self.stream_on(shadow.place.device), "resize_", [shadow.buffer], [new.buffer])
            if recording := self.recording_on(shadow.place.device):
                recording.add_resize(shadow, new)
        self._release(shadow, self.site)
        return new

    def launch(
        self,
        stream: Stream,
        name: str,
        reads: Sequence[Buffer],
        writes: Sequence[Buffer],
        duration: float = 1,
    ) -> None:
        if not self.thread.in_kernel:
            self.controls.declare_launch(self.enqueue_on(stream), name, reads, writes, duration)
            self.has_launched = True
            self.catch_up_if_behind()

    def record(self, stream: Stream, name: str = OWN_EVENT) -> Event:
        event: Event = stream.device.event(name)
        self.enqueue_on(stream).record(event)
        return event

    def order(self, earlier: Stream, later: Stream) -> None:
        """A wait that torch makes by itself."""
        if earlier is not later:
            self.enqueue_on(later).wait(self.record(earlier))

    def kernel_duration(self, nbytes: int) -> float:
        return self._profile.launch_overhead + nbytes / self._profile.memory_bandwidth

    def in_flight(self, shadow: Shadow, stream: Stream) -> None:
        """The latest work of `stream` uses this host memory."""
        if latest := self.controls.latest_checked_op(stream):
            shadow.device_uses[stream] = latest
        self.aliases.in_flight(shadow)

    def enqueue_on(self, stream: Stream) -> Stream:
        """Return `stream`, which is about to get work."""
        self._unsynchronized[stream] = None
        if (choice := self.thread.choice) is not None and choice[0] is stream:
            self._blame.site = with_choice(self.site, choice[1])
        if threading.get_ident() != self._first_thread and not self.thread.is_sole_user:
            self.working_threads.add(threading.current_thread())
            self.skip("device work on another thread is judged only in the order that the threads ran", False)
        return stream

    def catch_up(self) -> None:
        """Let the queued work end. The host learns nothing from this, so it gives no order."""
        self._caught_up = self.controls.call_count
        self.controls.end_all()
        for account in self.accounts:
            account.keep_short()

    def catch_up_if_behind(self) -> None:
        if self.controls.call_count > self._caught_up + _QUEUE_DEPTH:
            self.catch_up()

    def await_values(self, where: Tensor | Address | Shadow) -> None:
        """Its bytes are about to be used, so get those that other ranks are to send."""
        if self.awaited and self.other_ranks is not None:
            with no_function_mode():
                found = self.shadows.address_of(where) if isinstance(where, Tensor) else where
            if found is not None:
                self.other_ranks.await_values(found)

    def host_touches(self, name: str, regions: Iterable[Buffer], writes: bool) -> None:
        for region in () if self.thread.in_kernel else regions:
            self._blame.label = name
            self.controls.host_access(region, "write" if writes else "read")
            self._blame.label = None

    def query(self, what: Stream | Event) -> bool:
        with self:
            self.look_at_aliases()
            if self.recordings:
                self._wait_during_capture(what)
            latest, mode = self.controls.latest_checked_op(what), self.options.queries
            if latest is None or latest.is_settled:
                return what.query()
            if mode == "late" and self._queried.get(what) is not latest:
                self._queried[what] = latest
                return False
            if self.other_ranks is not None and not self.other_ranks.has_ended(latest):
                return False
            if mode != "clock":
                self.catch_up()
            return what.query()

    def synchronize(self, what: Stream | Event | Device) -> None:
        """A query that answers true orders as a wait would."""
        if self.thread.in_kernel:
            return
        if self.sync_debug_mode and isinstance(what, Stream):
            self._object_to_wait()
        with self:
            self.look_at_aliases()
            if self.recordings:
                self._wait_during_capture(what)
            is_device = isinstance(what, Device)
            awaited: list[Any] = (
                [each for each in self._unsynchronized if each.device is what] if is_device else [what]
            )
            for each in awaited:
                if self.other_ranks is not None and (latest := self.controls.latest_checked_op(each)):
                    kind = "stream" if isinstance(each, Stream) else "event"
                    self.other_ranks.await_work(
                        latest, "the device" if is_device else f"{kind} {each.name!r}"
                    )
                while not each.query():
                    pass
                if isinstance(each, Stream):
                    self._unsynchronized.pop(each, None)

    def _object_to_wait(self) -> None:
        message, frame = (
            f"called a synchronizing {self.device_type.upper()} operation",
            users_frame(TORCH_FOLDER),
        )
        if self.sync_debug_mode > 1:
            raise RuntimeError(message)
        warnings.warn_explicit(message, UserWarning, frame.f_code.co_filename, frame.f_lineno)

    def _wait_during_capture(self, what: Stream | Event | Device) -> None:
        self.controls.refuse_wait_in_capture(what)
        if any(recording.restricts_this_thread for recording in self.recordings.values()):
            self.skip('a wait or query during a capture, which may be refused unless its mode is "relaxed"')

    def host_reads(self, name: str, shadow: Shadow, region: Buffer) -> None:
        """The host needs these values now. From the device that takes a blocking copy."""
        with self:
            if shadow.space is not DEVICE:
                self.host_touches(name, [region], writes=False)
            elif region.byte_ranges():
                stream = self.stream_on(shadow.place.device)
                if self.thread.in_kernel and stream.is_capturing:
                    self.skip_captured_read(name)
                self.launch(stream, name, [region], [])
                self.synchronize(stream)
                self.await_values(shadow)

    def look_at_aliases(self, shadows: Iterable[Shadow | None] | None = None) -> None:
        """Report what has been written through NumPy."""
        if self.early_arrays:
            self.look_at_early_arrays()
        if self.aliases:
            here = self.site
            for region, site in self.aliases.writes(shadows):
                self._blame.site = site
                self.host_touches("a write through numpy", [region], writes=True)
            self._blame.site = here

    def look_at_early_arrays(self, is_last_look: bool = False) -> None:
        here = self.site
        for early in self.early_arrays.take_decided(is_last_look):
            if early.has_arrived:
                what = "reads by compiled code of this NumPy array, which was made before its copy had ended"
                self.skip(f"{what} ({Location(*early.site)})", with_line=False)
            else:
                self._blame.site = early.site
                self.host_touches("numpy", [early.region], writes=False)
        self._blame.site = here

    def on_device(self, tensor: Tensor) -> bool:
        return self.shadows.place(tensor).space is DEVICE

    def skip(self, what: str, with_line: bool = True) -> str:
        """List `what` as unchecked, and return that entry."""
        entry = f"{what} ({line_of(users_frame(TORCH_FOLDER))})" if with_line else what
        self.unchecked[entry] = None
        return entry

    def skip_raw_use(self, what: str) -> str:
        """The program has got hold of an address or a handle, which it may pass to a kernel of its own."""
        return "" if self.thread.in_kernel else self.skip(f"{what}; describe it with ag.torch_launch")

    def explain_handle(self, handle: int) -> None:
        """A handle or an address has come back to torch, so it was not read for a kernel."""
        self.unchecked.pop(self.handle_notes.pop(handle, ""), None)

    def skip_captured_read(self, name: str) -> None:
        self.skip(f"the result of `{name}` in a captured kernel, which replays take as fixed")

    def refuse(self, what: str, remedy: str) -> NoReturn:
        self.skip(what)  # in case the program catches the error
        raise UnsupportedError(f"Cannot check {what} ({line_of(users_frame(TORCH_FOLDER))}). {remedy}")

    def open_stream(self, device: int, name: str) -> Stream:
        stream = self.devices[device].stream(name)
        self.by_handle[self.controls.stream_id(stream)] = stream
        return stream

    def open_hidden_stream(self, device: int, name: str) -> Stream:
        self.naming.hidden_streams.add(name)
        return self.devices[device].stream(name)

    def _release_dead(self) -> None:
        dead = self.shadows.dead
        while dead:
            self._release(*dead.popleft())
        while self.dead_graphs and not self.recordings:
            self.dead_graphs.popleft().close()

    def _release(self, shadow: Shadow, site: Site) -> None:
        if shadow.space is DEVICE:
            self.accounts[shadow.place.device].blocks.append(-shadow.nbytes)
            self.spares.give(shadow, site)
            return
        self.pinned_account.give(shadow.buffer.allocation.id)
        if shadow.used_by_kernel:  # pinned memory that only copies have used is always safe to drop
            for stream in shadow.copied_on:
                shadow.buffer.record_stream(stream)
            self._free(shadow.buffer, site)

    def _free(self, buffer: Buffer, site: Site) -> None:
        here, self._blame.site = self._blame.site, site
        device_of(buffer).free(buffer)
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
