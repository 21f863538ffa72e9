"""What one `copy_` between the host and a device, or between two devices, puts on the streams.

The hardware moves only one dense run of bytes, unchanged. So if an end is strided or has the wrong dtype,
torch puts a temporary in its place:

    source --gather--> temporary --transfer--> temporary --scatter--> target

A gather or a scatter is a kernel at the device's end, and CPU work during the call at the host's end. A
blocking copy waits for the transfer alone, so the kernel that scatters an upload is still pending on return.
The dtype is converted at the host's end if the copy blocks, and at the device's end if it does not.
A temporary on the host is pageable.
"""

from __future__ import annotations

from torch import Tensor

from asyncgert.device import Buffer
from asyncgert.frontends.torch.private import storage_of
from asyncgert.frontends.torch.shadows import HOST, Space, is_on_device
from asyncgert.frontends.torch.simulation import Simulation


class Copy:
    """A copy that has run on the CPU. Report it inside `with simulation:`."""

    def __init__(self, simulation: Simulation, target: Tensor, source: Tensor, non_blocking: bool) -> None:
        self._simulation, self._target, self._source = simulation, target, source
        self._non_blocking = non_blocking
        self._target_shadow, self._source_shadow = map(simulation.shadows.of, (target, source))
        self._is_upload = is_on_device(self._target_shadow)
        self._name = "copy to the device" if self._is_upload else "copy to the host"
        self._host = source if self._is_upload else target
        host_shadow = self._source_shadow if self._is_upload else self._target_shadow
        on_device = self._target_shadow if self._is_upload else self._source_shadow
        assert on_device is not None
        self._stream = simulation.stream_on(on_device.place.device)
        self._is_pinned = host_shadow is not None and host_shadow.space is Space.PINNED
        # The transfer has the dtype of the end that does not convert.
        self._converts_target = self._is_upload == non_blocking
        self._nbytes = target.numel() * (source if self._converts_target else target).element_size()

    def report(self) -> None:
        simulation, target, source = self._simulation, self._target, self._source
        if storage_of(target) is None or storage_of(source) is None:
            simulation.skip(f"a {self._name} of a tensor with the layout {source.layout}")
            return
        if simulation.thread.in_kernel and self._stream.is_capturing and not self._is_upload:
            simulation.skip_captured_read(self._name)
        if not target.numel() or simulation.thread.in_kernel:
            return
        if self._stream.is_capturing and not self._is_pinned:
            problem = f"a {self._name} with pageable memory cannot be captured"
            fix = "pin the host's tensor and pass `non_blocking=True`, or copy before the capture"
            simulation.controls.refuse_in_capture(self._stream, self._name, problem, fix)
        if self._non_blocking and not self._is_pinned and simulation.aliases.contain(self._host):
            simulation.skip(
                f"a {self._name} of pinned memory that came back from NumPy; copy the pinned tensor"
            )
        gathers = source.numel() != target.numel() or not source.is_contiguous()
        scatters = not target.is_contiguous()
        if source.dtype != target.dtype:
            if self._converts_target:
                scatters = True
            else:
                gathers = True
        elif gathers and simulation.vendor.copies_any_dense_layout and _share_dense_layout(target, source):
            gathers = scatters = False
        (self._upload if self._is_upload else self._download)(gathers, scatters)

    def _upload(self, gathers: bool, scatters: bool) -> None:
        reads, writes = self._regions()
        is_pinned = self._is_pinned and not gathers
        if not is_pinned:  # the CPU reads it, into torch's temporary or the driver's
            self._simulation.host_touches(self._name, reads, writes=False)
            reads = []
        if scatters:
            with self._simulation.temporary(self._nbytes, self._stream) as temporary:
                self._transfer(reads, [temporary], self._waits(is_pinned), is_pinned)
                self._kernel([temporary], writes)
        else:
            self._transfer(reads, writes, self._waits(is_pinned), is_pinned)
        if self._flips_sign:
            self._kernel([], writes)

    def _download(self, gathers: bool, scatters: bool) -> None:
        simulation = self._simulation
        # torch scatters as soon as the transfer's call returns: it counts on a pageable download to wait.
        waits = scatters or self._waits(self._is_pinned)
        if not waits and self._target_shadow is None:
            self._target_shadow = simulation.adopt(self._target.untyped_storage(), HOST)
        if not waits and self._target_shadow is not None:
            self._target_shadow.is_download_target = True
        if not waits and self._target_shadow in simulation.aliases:
            simulation.skip("reads through a NumPy array of the pinned memory that this copy writes")
        reads, writes = self._regions()
        transferred = [] if scatters else writes
        if gathers:
            with simulation.temporary(self._nbytes, self._stream) as temporary:
                self._kernel(reads, [temporary])
                self._transfer([temporary], transferred, waits, uses_host_tensor=not scatters)
        else:
            self._transfer(reads, transferred, waits, uses_host_tensor=not scatters)
        if scatters or self._flips_sign:
            simulation.host_touches(self._name, writes, writes=True)

    @property
    def _flips_sign(self) -> bool:
        """A lazy conjugation or negation is carried out on the target, afterwards."""
        target, source = self._target, self._source
        return target.is_conj() != source.is_conj() or target.is_neg() != source.is_neg()

    def _waits(self, is_pinned: bool) -> bool:
        return not self._non_blocking or (not is_pinned and self._simulation.vendor.pageable_copy_waits)

    def _transfer(
        self, reads: list[Buffer], writes: list[Buffer], waits: bool, uses_host_tensor: bool
    ) -> None:
        simulation = self._simulation
        stream, duration = self._stream, self._nbytes / simulation.device.profile.copy_bandwidth
        simulation.launch(stream, self._name, reads, writes, duration)
        if waits:
            simulation.synchronize(stream)
        elif uses_host_tensor and (shadow := self._source_shadow if self._is_upload else self._target_shadow):
            simulation.in_flight(shadow, stream)
            if stream not in shadow.copied_on:
                shadow.copied_on += (stream,)

    def _kernel(self, reads: list[Buffer], writes: list[Buffer]) -> None:
        simulation = self._simulation
        simulation.launch(
            self._stream, self._name, reads, writes, simulation.kernel_duration(2 * self._nbytes)
        )

    def _regions(self) -> tuple[list[Buffer], list[Buffer]]:
        """Those of the source and of the target. Plain host memory that nothing is using has none."""
        source, target = self._source_shadow, self._target_shadow
        reads = [source.region(self._source)] if source else []
        return reads, [target.region(self._target)] if target else []


def copy_between_devices(simulation: Simulation, target: Tensor, source: Tensor) -> None:
    """It runs on the source's current stream, between two waits that tie it to the target's."""
    to, start = simulation.shadows.of(target), simulation.shadows.of(source)
    assert to is not None and start is not None
    if not target.numel() or simulation.thread.in_kernel:
        return
    stream, other = simulation.stream_on(start.place.device), simulation.stream_on(to.place.device)
    name = f"copy to device {to.place.device}"
    captured, outside = (stream, other) if stream.is_capturing else (other, stream)
    if captured.is_capturing and outside in simulation.default_streams:
        problem = "a captured copy between devices involves a device's default stream"
        fix = "make a stream that takes part in the capture current on both devices, or copy outside it"
        simulation.controls.refuse_in_capture(captured, name, problem, fix)
    simulation.order(other, stream)
    duration = target.nbytes / simulation.device.profile.link_bandwidth
    simulation.launch(stream, name, [start.region(source)], [to.region(target)], duration)
    simulation.order(stream, other)
    if simulation.vendor.peer_copy_waits:
        simulation.synchronize(other)


def _share_dense_layout(target: Tensor, source: Tensor) -> bool:
    """Whether one order of the dimensions makes both contiguous."""
    order = sorted(range(target.dim()), key=target.stride, reverse=True)
    return all(tensor.expand_as(target).permute(order).is_contiguous() for tensor in (target, source))
