"""Memory's figures, limits and pools, and memory that the program pins by itself."""

import random

import numpy as np
import pytest
import torch

import asyncgert as ag
from tests.frontends.torch.support import clean, kinds

MB = 1 << 20


def block(nbytes):
    return torch.ones(nbytes, dtype=torch.uint8, device="cuda")


def test_the_figures_are_those_of_the_tensors_that_live():
    def program():
        choose, live, peak, count = random.Random(0), [], 0, 0
        for step in range(300):
            if live and choose.random() < 0.5:
                live.pop(choose.randrange(len(live)))
            else:
                live.append(block(choose.choice([1, 512, 700, MB + 1])))
                count += 1
            allocated = sum(-(-len(each) // 512) * 512 for each in live)
            peak = max(peak, allocated)
            if step % 50 == 49:
                stats, segments = torch.cuda.memory_stats(), torch.cuda.memory_snapshot()
                assert stats["allocated_bytes.all.current"] == stats["active_bytes.all.current"] == allocated
                assert stats["allocated_bytes.all.peak"] == torch.cuda.max_memory_allocated() == peak
                assert stats["requested_bytes.all.current"] == sum(map(len, live))
                assert stats["allocation.large_pool.current"] == sum(len(each) > MB for each in live)
                assert stats["allocation.all.allocated"] == stats["allocation.all.freed"] + len(live) == count
                assert sum(each["allocated_size"] for each in segments) == allocated
                blocks = [each["size"] for segment in segments for each in segment["blocks"]]
                assert sum(blocks) == torch.cuda.memory_reserved() and min(blocks) > 0
                torch.cuda.reset_peak_memory_stats()
                peak = allocated

    clean(program)


def test_a_block_that_is_held_back_is_active_but_not_allocated():
    def program():
        x, side = block(512), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1).record_stream(side)
        del x
        stats = torch.cuda.memory_stats()
        return stats["allocated_bytes.all.current"], stats["active_bytes.all.current"]

    assert clean(program) == (0, 512)


def test_empty_cache_gives_memory_back_and_orders_nothing():
    def program():
        block(8 * MB)
        x = block(4)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 2 * MB and torch.cuda.max_memory_reserved() >= 8 * MB
        with torch.cuda.stream(torch.cuda.Stream()):
            return x + 1

    assert kinds(program) == ["race"]


def test_a_program_can_go_on_after_it_has_run_out_of_memory():
    def program():
        for size in range(1, 9):  # together these would not fit, but each is dead when the next is made
            block(MB // 2 + size)
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory") as raised:
            block(2 * MB)
        assert isinstance(raised.value, ag.ExhaustedError)
        return torch.cuda.memory_stats()["num_ooms"], block(4).tolist()

    assert clean(program, profile=ag.DeviceProfile.named("cuda", memory=MB)) == (1, [1] * 4)


def test_more_than_the_host_could_hold_is_out_of_memory_too():
    def program():
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            torch.empty(1 << 50, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            block(1).repeat(1 << 50)
        with pytest.raises(RuntimeError) as raised:
            torch.empty(1 << 50)
        assert not isinstance(raised.value, torch.OutOfMemoryError)

    clean(program)


@pytest.mark.parametrize("old", [None, "a", "b"])
@pytest.mark.parametrize("new", [None, "a"])
def test_a_freed_block_goes_only_to_its_own_mem_pool(old, new):
    def program():
        pools, side = {name: torch.cuda.MemPool() for name in "ab"}, torch.cuda.Stream()

        def made_in(name):
            if name is None:
                return block(4)
            with torch.cuda.use_mem_pool(pools[name]):
                return block(4)

        x = made_in(old)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x + 1
        del x
        return y, made_in(new)

    assert kinds(program) == (["use-after-free"] if old == new else [])


def test_a_mem_pool_that_a_graph_uses_too_is_listed():
    def program(shares):
        x, pool = block(4), torch.cuda.MemPool()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), pool=pool.id):
            x + 1
        with torch.cuda.use_mem_pool(pool if shares else torch.cuda.MemPool()):
            block(4)

    clean(program, shares=False)
    [entry] = ag.check_torch(lambda: program(shares=True)).unchecked
    assert "MemPool" in entry


def test_pinned_blocks_are_counted_and_used_again():
    def program():
        block(1)
        for nbytes in 600, 1000, 2000:
            torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
        stats = torch.cuda.host_memory_stats()
        return [stats[name] for name in ("allocated_bytes.current", "active_bytes.peak", "num_host_alloc")]

    assert clean(program) == [1024 + 2048, 2048, 2]


def download_to_registered(make, waits):
    host, cudart = make(), torch.cuda.cudart()
    torch.cuda.check_error(cudart.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    host.copy_(block(4), non_blocking=True)
    if waits:
        torch.cuda.synchronize()
        torch.cuda.check_error(cudart.cudaHostUnregister(host.data_ptr()))


def test_registered_memory_is_listed_only_where_it_cannot_be_followed():
    clean(download_to_registered, lambda: torch.zeros(4, dtype=torch.uint8), waits=True)
    for make, waits, why in [
        (lambda: torch.zeros(4, dtype=torch.uint8), False, "dropped"),
        (lambda: torch.from_numpy(np.zeros(4, np.uint8)), True, "array"),
    ]:
        report = ag.check_torch(lambda make=make, waits=waits: download_to_registered(make, waits))
        assert any(why in entry for entry in report.unchecked), report.unchecked


@pytest.mark.filterwarnings("ignore:.*set_default_tensor_type")
def test_the_old_types_make_and_name_device_tensors():
    def program():
        torch.set_default_tensor_type(torch.cuda.DoubleTensor)
        try:
            assert isinstance(torch.ones(2), torch.cuda.DoubleTensor)
        finally:
            torch.set_default_tensor_type(torch.FloatTensor)
        assert not isinstance(torch.ones(2), torch.cuda.FloatTensor)
        assert torch.ones(2).type(torch.cuda.HalfTensor).type() == "torch.cuda.HalfTensor"
        x = torch.cuda.FloatTensor(2, 3).zero_()
        with torch.cuda.stream(torch.cuda.Stream()):
            return x + torch.cuda.FloatTensor([1, 2, 3])

    assert kinds(program) == ["race"]
