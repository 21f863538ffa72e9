import asyncio
import copy
import threading
from types import SimpleNamespace

import pytest

import asyncgert as ag
from tests.device.support import assign, boom, line


class Log(ag.Observer):
    def __init__(self, device):
        self.calls, self.ends = [], {}
        device.add_observer(self)

    def submitted(self, op):
        self.calls.append(self.snapshot(op))

    def finished(self, op):
        self.ends[op.id] = self.snapshot(op)

    def snapshot(self, op):
        fields = ["id", "kind", "name", "site", "start", "end", "error", "run"]
        return SimpleNamespace(
            **{field: getattr(op, field) for field in fields},
            stream=op.stream.name,
            after=[earlier.id for earlier in op.after],
            reads=[(region.allocation.name, region.byte_ranges()) for region in op.reads],
            writes=[(region.allocation.name, region.byte_ranges()) for region in op.writes],
        )


async def test_every_call_is_seen_in_the_hosts_order_with_the_users_line():
    device = ag.Device()
    a, b, event, log = device.stream("a"), device.stream("b"), device.event("e"), Log(device)
    first = line() + 1
    x = device.alloc((4, 2), stream=a, name="x")
    host = device.alloc_host(4, name="h")
    host[1:3].write(1)
    a.copy(host, x[:, 1])
    a.launch(assign, reads=[x[0]], writes=[x[[1, 3]]])
    a.record(event)
    b.wait(event)
    x.record_stream(b)
    device.free(x)
    await b.synchronize()
    assert event.query()
    host.read()

    kinds = "alloc alloc write copy launch record wait record_stream free synchronize query read"
    assert [call.kind for call in log.calls] == kinds.split()
    assert [call.site for call in log.calls] == [(__file__, first + offset) for offset in range(12)]
    assert [call.stream for call in log.calls] == ["host"] * 3 + ["a"] * 3 + ["b"] * 2 + ["host"] * 4
    _, _, write, copy, launch, record, wait, _, _, synchronize, query, _ = log.calls
    assert write.writes == [("h", [(4, 12)])]
    assert copy.writes == [("x", [(4, 8), (12, 16), (20, 24), (28, 32)])]
    assert (launch.reads, launch.writes) == ([("x", [(0, 8)])], [("x", [(8, 16), (24, 32)])])
    assert (wait.after, synchronize.after, query.after) == ([record.id], [wait.id], [record.id])
    assert list(log.ends) == [copy.id, launch.id, record.id, wait.id]


async def test_a_wait_names_the_very_record_that_released_it_and_how_long_it_stood():
    device = ag.Device()
    a, b, log = device.stream(), device.stream(), Log(device)
    event, notify = device.event(), device.notify()
    b.launch(None, duration=2), b.wait(notify)
    for marker in notify, event, event:
        a.launch(None, duration=5), a.record(marker)
        if marker is event:
            b.wait(event)
    await device.synchronize()
    records = [call.id for call in log.calls if call.kind == "record"]
    waits = [(end.after, end.start, end.end) for end in log.ends.values() if end.kind == "wait"]
    assert waits == [([records[0]], 2, 5), ([records[1]], 5, 10), ([records[2]], 10, 15)]


async def test_pinned_accesses_belong_to_the_callbacks_stream_or_else_the_host():
    device = ag.Device()
    stream, host, log = device.stream("a"), device.alloc_host(1), Log(device)
    stream.callback(lambda: host.write(1))
    await stream.synchronize()
    await asyncio.to_thread(host.read)
    thread = threading.Thread(target=host.write, args=[2])
    thread.start()
    thread.join()  # so the loop has not turned since
    host.read()
    assert [(call.kind, call.stream) for call in log.calls if call.reads or call.writes] == [
        ("write", "a"),
        ("read", "host"),
        ("write", "host"),
        ("read", "host"),
    ]


async def test_a_false_query_is_not_reported_and_a_fault_is():
    device = ag.Device()
    log = Log(device)
    device.default_stream.launch(boom)
    assert not device.default_stream.query()
    [launch] = log.calls
    assert isinstance(log.ends[launch.id].error, ZeroDivisionError)


async def test_work_carries_its_run_and_its_nodes_line():
    async with ag.Session(device=ag.Device()) as session:
        log, g = Log(session.device), ag.GraphBuilder("g")
        at, _ = line(), g.call("LaunchKernel", session.device.default_stream, None)
        await session.run(g.build({}), label="request")
    launch, end_of_run, close = log.calls
    assert (launch.run.label, launch.site) == ("request", (__file__, at))
    for wait in end_of_run, close:  # both order the host after the work
        assert (wait.kind, wait.after) == ("synchronize", [launch.id])


@pytest.mark.parametrize("method", ["submitted", "finished"])
async def test_a_failing_observer_is_logged_and_disabled(method, caplog):
    device = ag.Device()
    device.add_observer(type("Broken", (ag.Observer,), {method: boom})())
    log = Log(device)
    device.default_stream.launch(None), device.default_stream.launch(None)
    await device.synchronize()
    device.remove_observer(log)
    device.default_stream.launch(None)
    assert (len(caplog.records), len(log.calls), len(log.ends)) == (1, 3, 2)


async def test_a_copy_of_an_operation_keeps_what_the_device_clears():
    class Keeper(ag.Observer):
        def finished(self, op):
            kept.append(copy.copy(op))

    device, kept = ag.Device(), []
    device.add_observer(Keeper())
    x = device.alloc(4)
    device.default_stream.launch(None, writes=[x], duration=3, name="fill")
    await device.synchronize()
    assert [(op.name, op.end, op.writes) for op in kept] == [("fill", 3, (x,))]
