"""What peers share, and what each has of its own."""

import asyncio

import numpy as np
import pytest

import asyncgert as ag
from tests.device.support import assign, boom, fill, filled, idle, kinds, peers, read, small


async def test_peers_share_a_clock_and_each_synchronises_alone():
    async with ag.Device("cuda") as first:
        second, log = first.add_peer(), []
        third = second.add_peer()
        assert [device.index for device in third.peers] == [0, 1, 2]
        assert (first.peers, third.profile) == ((first, second, third), first.profile)
        for device, duration in (first, 3), (second, 2), (first, 3), (second, 2), (second, 9):
            device.default_stream.launch(lambda d=device: log.append((d.index, d.now)), duration=duration)
        await first.synchronize()
        assert log == [(1, 2), (0, 3), (1, 4), (0, 6)]
        await second.synchronize()
        assert (log[4:], third.now) == ([(1, 13)], 13)


async def test_each_peer_has_its_own_limits_and_memory():
    async with ag.Device(small(max_streams=2, max_notifies=1, memory=1024)) as first:
        for value, device in enumerate(peers(first, 2)):
            stream, _ = device.stream(), device.notify()
            x = filled(stream, [value] * 256)
            for more in device.stream, device.notify, lambda device=device: device.alloc(1):
                with pytest.raises(ag.ExhaustedError):
                    more()
            assert (device.usage().streams, device.usage().memory.allocated) == (2, 1024)
            assert (await read(device, x) == value).all()


async def test_a_peer_lends_its_own_streams():
    async with ag.Device(small(max_streams=2)) as first:
        second = first.add_peer()
        with await first.lease(streams=1):
            held = await second.lease(streams=1)
            waiting = asyncio.create_task(second.lease(streams=1))
            await idle()
        await idle()
        assert not waiting.done()
        held.release()
        assert (await waiting).streams[0].device is second


def order_by_stream(a, b):
    b.wait_stream(a)


def order_by(make):
    def order(a, b):
        a.record(marker := make(a.device))
        b.wait(marker)

    return order


@pytest.mark.parametrize("copies", ["pushes", "pulls"])
@pytest.mark.parametrize(
    "order", [order_by_stream, order_by(ag.Device.event), order_by(ag.Device.notify), None]
)
async def test_a_copy_between_peers_needs_a_wait(order, copies):
    async with ag.Device(small(link_bandwidth=8), check=True) as first:
        second, seen = first.add_peer(), np.zeros(4, "float32")
        a, b, x, y = first.default_stream, second.default_stream, first.alloc(4), second.alloc(4)
        a.launch(fill(7), writes=[x], duration=5)
        if copies == "pushes":
            a.copy(x, y)
        if order:
            order(a, b)
        if copies == "pulls":
            b.copy(x, y)
        b.launch(assign, reads=[y], writes=[seen])
        await second.synchronize()
        assert (seen == 7).all() == bool(order)
        assert not order or second.now == 5 + 16 / 8 + 1
    assert kinds(first) == kinds(second) == ([] if order else ["race"])


async def test_equal_addresses_on_two_peers_are_not_the_same_memory():
    async with ag.Device("cuda", check=True) as first:
        for device in peers(first, 2) * 2:
            device.free(filled(device.default_stream, [1]))
    assert first.findings == []


@pytest.mark.parametrize("is_marked", [False, True])
async def test_a_block_that_a_peer_still_reads_is_held_back_only_if_marked(is_marked):
    async with ag.Device(check=True) as first:
        second = first.add_peer()
        x = filled(first.default_stream, [1])
        second.default_stream.wait_stream(first.default_stream)
        second.default_stream.copy(x, second.alloc(1))
        if is_marked:
            x.record_stream(second.default_stream)
        first.free(x)
        filled(first.default_stream, [2])
    assert kinds(first) == ([] if is_marked else ["use-after-free"])


async def test_the_default_stream_rule_stops_at_its_device():
    async with ag.Device("cuda", check=True) as first:
        second, shared = first.add_peer(), first.alloc_host(1)
        first.stream(blocking=True).launch(None, writes=[shared])
        second.default_stream.launch(None, writes=[shared])
    assert kinds(first) == ["race"]


async def test_one_seed_decides_the_timing_of_all_peers():
    async def order(seed):
        log = []
        async with ag.Device(seed=seed) as first:
            for device in peers(first, 3):
                device.default_stream.launch(lambda device=device: log.append(device.index))
                assert device.rng is first.rng
        return tuple(log)

    orders = [await order(seed) for seed in range(60)]
    assert len(set(orders)) == 6
    assert orders[:10] == [await order(seed) for seed in range(10)]


@pytest.mark.parametrize("on_fault", ["continue", "sticky", "stop"])
async def test_a_fault_stays_on_its_peer_and_the_checker_goes_on(on_fault):
    async with ag.Device(small(on_fault=on_fault), check=True) as first:
        second = first.add_peer()
        second.inject.launch_failure()
        x = first.alloc(1)
        first.default_stream.launch(fill(3), writes=[x], duration=2)
        second.default_stream.launch(None)
        await first.synchronize()
        with pytest.raises(ag.DeviceError, match="injected"):
            await second.synchronize()
        assert (first.healthy, first.first_error, second.healthy) == (True, None, on_fault == "continue")
        assert await read(first, x) == 3
        for stream in first.stream(), first.stream():
            stream.launch(None, writes=[x])
    assert kinds(first) == ["race"]


@pytest.mark.parametrize("on_fault", ["continue", "sticky"])
@pytest.mark.parametrize("is_failed_launchs_own", [False, True])
async def test_reading_what_a_peers_fault_left_is_never_silent(on_fault, is_failed_launchs_own):
    async with ag.Device(small(on_fault=on_fault)) as first:
        second = first.add_peer()
        x, y = second.alloc(1), second.alloc(1)
        second.default_stream.launch(boom, writes=[x])
        second.default_stream.copy(x, y)
        first.default_stream.wait_stream(second.default_stream)
        first.default_stream.copy(x if is_failed_launchs_own else y, first.alloc(1))
        with pytest.raises(ag.DeviceError, match=r"(?s)read what failed work left.*boom"):
            await first.synchronize()
        with pytest.raises(ag.DeviceError, match="boom"):
            await second.synchronize()


@pytest.mark.parametrize("closer", [0, 1])
async def test_peers_close_together(closer):
    devices, log = peers(ag.Device(), 2), []
    for device in devices:
        device.default_stream.launch(lambda device=device: log.append(device.index))
    devices[1 - closer].default_stream.launch(boom)
    with pytest.raises(ag.DeviceError, match="boom"):
        await devices[closer].aclose()
    assert log == [0, 1]
    for device in devices:
        for call in device.stream, device.add_peer, lambda: ag.Communicator(devices):
            with pytest.raises(ag.StateError, match="closed"):
                call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, peer, alien: s.launch(None, reads=[peer.alloc(1)]), "the peer 1; first `copy`"),
        (lambda s, peer, alien: s.record(peer.event()), "another device"),
        (lambda s, peer, alien: s.device.free(peer.alloc(1)), "free it where it was made"),
        (lambda s, peer, alien: s.device.alloc(1, stream=peer.stream()), "another device"),
        (lambda s, peer, alien: s.device.inject.stall(peer.stream()), "another device"),
        (lambda s, peer, alien: s.device.event().elapsed_time(peer.event()), "the same device"),
        (lambda s, peer, alien: s.wait(alien.event()), "another device"),
        (lambda s, peer, alien: s.wait_stream(alien.stream()), "another device"),
        (lambda s, peer, alien: s.copy(alien.alloc(1), s.device.alloc(1)), "through an array"),
    ],
)
async def test_what_may_not_cross_devices_is_refused(call, message):
    async with ag.Device(check=True) as first:
        stream = first.stream()
        with pytest.raises(ag.DeviceArgumentError, match=message):
            call(stream, first.add_peer(), ag.Device())
        assert await read(first, filled(stream, [4])) == 4
    assert first.findings == []
