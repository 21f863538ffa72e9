import asyncio
import random
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import asyncgert as ag
from tests.device.support import assign, fill, idle, line, read, small

KIB = 1024


def span(buffer):
    return range(buffer.allocation.address, buffer.allocation.address + buffer.nbytes)


def overlap(a, b):
    return a.start < b.stop and b.start < a.stop


async def test_fresh_memory_is_poisoned_and_a_reused_block_keeps_its_bytes():
    device = ag.Device()
    assert np.isnan(device.alloc_host(3).read()).all()
    assert (await read(device, device.alloc(3, "int64")) == -1).all()
    x = device.alloc(8)
    device.default_stream.launch(fill(7), writes=[x])
    device.free(x)
    assert (await read(device, device.alloc(8)) == 7).all()


@pytest.mark.parametrize("cure", [None, "record_stream", "wait", "another pool"])
async def test_a_block_that_another_stream_still_reads(cure):
    device = ag.Device()
    a, b = device.stream(), device.stream()
    x, seen = device.alloc(8, stream=a), device.alloc(8, stream=b)
    a.launch(fill(1), writes=[x])
    b.wait_stream(a)
    b.launch(assign, reads=[x], writes=[seen], duration=10)
    if cure == "record_stream":
        x.record_stream(b)
    device.free(x)
    if cure == "wait":
        a.wait_stream(b)
    a.launch(fill(2), writes=[device.alloc(8, stream=device.stream() if cure == "another pool" else a)])
    assert (await read(device, seen) == (1 if cure else 2)).all()


async def test_a_marked_block_comes_back_when_the_other_stream_has_passed_the_free():
    device = ag.Device()
    other, x = device.stream(), device.alloc(128)
    x.record_stream(other)
    other.launch(None, duration=5)
    device.free(x)
    other.launch(None, duration=50)
    assert device.usage().memory.awaiting_streams == 512
    assert not other.query()
    assert (device.now, device.usage().memory.awaiting_streams) == (5, 0)
    assert span(device.alloc(128)) == span(x)


def test_blocks_split_and_merge():
    device = ag.Device()
    whole = device.alloc(4096 * KIB, "uint8")
    device.free(whole)
    parts = [device.alloc(1024 * KIB, "uint8") for _ in range(4)]
    assert [span(part).start - span(whole).start for part in parts] == [n * 1024 * KIB for n in range(4)]
    for index in 0, 2, 3, 1:
        device.free(parts[index])
    again = device.alloc(4096 * KIB, "uint8")
    assert (span(again), device.usage().memory.peak_reserved) == (span(whole), 4096 * KIB)
    device.free(again), device.empty_cache()
    assert device.usage().memory.reserved == 0


@pytest.mark.parametrize("seed", range(12))
async def test_the_allocator_against_a_list_of_who_may_touch_what(seed):
    rng, limit = random.Random(seed), 256 * KIB
    device = ag.Device(small(memory=limit), seed=seed if seed % 2 else None)
    streams = [device.stream() for _ in range(3)]
    live, queued, wrong, peak = {}, {}, [], 0

    def use(buffer, stream, value, first):
        token = object()
        queued[token] = buffer, stream

        def body(array):
            del queued[token]
            if first:
                array.fill(value)
            wrong.extend(array[array != value][:1])

        stream.launch(body, writes=[buffer], duration=rng.randrange(20))

    for step in range(300):
        if live and rng.random() < 0.45:
            buffer = rng.choice(list(live))
            (home, value), other = live.pop(buffer), rng.choice(streams)
            other.wait_stream(home), use(buffer, other, value, first=False), buffer.record_stream(other)
            device.free(buffer)
        else:
            home = rng.choice(streams)
            try:
                buffer = device.alloc(rng.choice([1, 100, 128, 1000, 5000, 20_000]), "int32", home)
            except ag.ExhaustedError:
                assert live
                continue
            assert not any(overlap(span(buffer), span(other)) for other in live)
            assert all(on is home for other, on in queued.values() if overlap(span(buffer), span(other)))
            live[buffer] = home, step
            use(buffer, home, step, first=True)
        expected = sum(-(-buffer.nbytes // 512) * 512 for buffer in live)
        peak, stats = max(peak, expected), device.usage().memory
        assert (stats.allocated, stats.peak_allocated, stats.live_buffers) == (expected, peak, len(live))
        assert stats.allocated + stats.awaiting_streams <= stats.reserved <= limit

    for buffer in live:
        device.free(buffer)
    device.alloc(limit, "uint8")  # only if every piece has merged again
    await device.synchronize()
    assert wrong == []


async def test_running_out_names_the_holders_and_leaves_the_device_usable():
    device = ag.Device(small(memory=8 * KIB))
    at, weights = line(), device.alloc(6 * KIB, "uint8", name="weights")
    device.default_stream.launch(None, duration=5)
    with pytest.raises(
        ag.ExhaustedError, match=rf"(?s)'big' needs 4,096.*8,192.*'weights', 6,144 bytes.*:{at}"
    ):
        device.alloc(KIB, name="big")
    assert device.now == 0
    device.free(weights)
    device.alloc(KIB, stream=device.stream())
    assert device.now == 5  # another stream's block is taken only once its work has ended


async def test_only_the_awaiting_allocation_can_outlast_a_stall():
    device = ag.Device(small(memory=KIB))
    a, b = device.stream(), device.stream()
    x = device.alloc(KIB, "uint8", a)
    stall = device.inject.stall(a)
    device.free(x)
    with pytest.raises(ag.ExhaustedError, match="in use by queued work"):
        device.alloc(1, stream=b)
    allocating = asyncio.create_task(device.alloc_when_ready(1, stream=b))
    await idle()
    assert not allocating.done()
    stall.release()
    assert (await allocating).shape == (1,)


async def test_memory_costs_nothing_until_it_is_used():
    tracemalloc.start()
    try:
        device = ag.Device()
        huge = device.alloc((1 << 20, 4096))
        device.default_stream.launch(None, writes=[huge])
        rows = huge[[3, 9]].byte_ranges()
        await device.synchronize()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert rows == [(3 * 16384, 4 * 16384), (9 * 16384, 10 * 16384)]
    assert device.usage().memory.allocated == 16 << 30
    assert peak < 16 << 20


@st.composite
def index_chains(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5))
    array, keys = np.empty(shape), []
    for _ in range(draw(st.integers(1, 3))):
        options = [hnp.basic_indices(array.shape, allow_newaxis=True), st.just("flatten")]
        if array.ndim and array.size:
            rows = st.lists(st.integers(-len(array), len(array) - 1), min_size=1, max_size=4)
            options += [rows, hnp.integer_array_indices(array.shape), hnp.arrays(bool, array.shape)]
        keys.append(draw(st.one_of(options)))
        array = np.asarray(array.reshape(-1) if isinstance(keys[-1], str) else array[keys[-1]])
    return shape, keys


@given(index_chains())
def test_views_name_exactly_the_elements_that_numpy_picks(chain):
    shape, keys = chain
    view = whole = ag.Device().alloc_host(shape, "int16")
    picked = numbers = np.arange(int(np.prod(shape)), dtype="int16").reshape(shape)
    whole.write(numbers)
    for key in keys:
        view = view.reshape(-1) if isinstance(key, str) else view[key]
        picked = np.asarray(picked.reshape(-1) if isinstance(key, str) else picked[key])
    np.testing.assert_array_equal(view.read(), picked, strict=True)

    ranges = view.byte_ranges()
    covered = [byte for start, stop in ranges for byte in range(start, stop)]
    assert covered == sorted({2 * int(number) + half for number in picked.flat for half in (0, 1)})
    assert all(first[1] < second[0] for first, second in pairwise(ranges))

    view.write(-5)
    np.testing.assert_array_equal(whole.read(), np.where(np.isin(numbers, picked), -5, numbers))


async def test_launches_and_copies_write_through_views():
    device = ag.Device()
    x, stream = device.alloc((4, 3), "int32"), device.default_stream
    stream.launch(fill(0), writes=[x])
    stream.launch(fill(1), writes=[x[[0, 3]]])
    stream.copy(np.array([5, 6, 7, 8], "int32"), x[::-1, 1])
    stream.launch(assign, reads=[x[0, 1]], writes=[x[2, 2]])
    assert (await read(device, x)).tolist() == [[1, 8, 1], [0, 7, 0], [0, 6, 8], [1, 5, 1]]
