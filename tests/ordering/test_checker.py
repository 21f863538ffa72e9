import asyncio
import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import asyncgert as ag
from asyncgert.ordering.edits import WORDING
from asyncgert.ordering.history import History
from asyncgert.ordering.ledger import MOST_PER_PLACE
from tests.device.support import boom, line
from tests.ordering.support import listed, on_new_loop


@pytest.fixture
async def device():
    async with ag.Device(check=True) as device:
        yield device


@pytest.fixture
def a(device):
    return device.stream("a")


@pytest.fixture
def b(device):
    return device.stream("b")


async def test_a_race_shows_both_accesses_and_is_there_before_anything_runs(device, a, b):
    x = device.alloc((4, 4), name="x")
    a.launch(None, writes=[x[:, 1]], name="column")
    b.launch(None, reads=[x], name="all")
    first, second = line() - 2, line() - 1
    [finding] = device.findings
    assert device.now == 0
    assert str(finding).splitlines() == [
        "race: nothing orders 'column' and 'all', which both use bytes 4:8, 20:24, 36:40 and 1 more of 'x'",
        "  on stream 'a', 'column' writes them",
        f'    {__file__}:{first}: a.launch(None, writes=[x[:, 1]], name="column")',
        "  on stream 'b', 'all' reads them",
        f'    {__file__}:{second}: b.launch(None, reads=[x], name="all")',
        f"  fix: put `b.wait_stream(a)` before 'all' ({__file__}:{second})",
    ]
    await device.aclose()
    assert device.findings == [finding]


async def test_a_front_end_can_reword_the_fix(device, a):
    x, side = device.alloc(1), device.stream("side stream")
    device.default_stream.launch(None, writes=[x])
    side.launch(None, writes=[x])
    [finding] = device.findings
    assert "`side_stream.wait_stream(device.default_stream)`" in finding.fix
    assert finding.edit.render({**WORDING, "wait_stream": "{stream} waits at {before.site[1]}"}) == (
        f"side_stream waits at {finding.sites[1][1]}"
    )


async def test_a_report_is_printable_and_plain_data(device, a):
    x = device.alloc(1, name="\x1b[2J")
    a.launch(None, reads=[x], name="two\nlines")
    device.free(x)
    device.stream("\x07").launch(None, writes=[device.alloc(1)])
    report = ag.Report([dataclasses.replace(device.findings[0], schedule="s")], unchecked=["a\x00"])
    assert str(report).replace("\n", "").isprintable()
    assert str(report).endswith("1 finding and 0 warnings in 1 schedule")
    [plain] = json.loads(json.dumps(report.to_dict()))["findings"]
    assert (plain["kind"], plain["ops"][0], plain["schedule"]) == ("use-after-free", "two\nlines", "s")


async def test_the_verdict_on_reuse_does_not_depend_on_the_block(device, a, b):
    x, _keeps_it_from_merging = device.alloc(8, stream=a, name="x"), device.alloc(8, stream=a)
    b.launch(None, reads=[x], name="read")
    device.free(x)
    a.launch(None, writes=[device.alloc(4096, stream=a)], name="elsewhere")
    a.launch(None, writes=[device.alloc(8, stream=a)], name="same block")
    elsewhere, same = device.findings
    assert "share no bytes" in elsewhere.message
    assert "shared 32 bytes" in same.message


async def test_a_closed_streams_blocks_reach_every_pool(device, a, b):
    x = device.alloc(8, stream=a, name="x")
    b.launch(None, reads=[x], name="read")
    device.free(x)
    a.close()
    device.default_stream.launch(None, writes=[device.alloc(8)], name="write")
    assert listed(device.findings) == [("use-after-free", "read", "free x", "write")]
    assert "shared 32 bytes" in device.findings[0].message


async def test_record_stream_and_empty_views_are_no_accesses(device, a, b):
    x, empty = device.alloc(8, stream=a), device.alloc(0)
    a.launch(None, writes=[x, empty])
    x.record_stream(b)
    b.launch(None, writes=[x[3:3], empty])
    assert device.findings == []


async def test_sleeping_and_false_queries_give_no_order_but_a_true_query_does(device, a):
    host = device.alloc_host(1, name="host")
    a.launch(None, writes=[host], name="first")
    assert not a.query()  # which ends the launch
    await asyncio.sleep(0)
    host.read()
    a.launch(None, writes=[host], name="second")
    while not a.query():
        pass
    host.read()
    assert listed(device.findings) == [("race", "first", "read host")]


async def test_a_callback_reads_for_its_stream_and_tells_the_host_nothing(device, a):
    host, done = device.alloc_host(1, name="host"), asyncio.Event()

    async def consume():
        await asyncio.to_thread(host.read)
        done.set()

    a.launch(None, writes=[host])
    a.callback(consume)
    await done.wait()
    host.write(1)
    await a.synchronize()
    assert listed(device.findings) == [("race", "launch", "write host"), ("race", "consume", "write host")]


async def test_the_close_orders_the_host_after_everything(device, a):
    host = device.alloc_host(1)
    a.launch(None, writes=[host])
    await device.aclose()
    host.read()
    assert device.findings == []


async def test_work_that_a_fatal_fault_skips_is_not_judged():
    device = ag.Device("cuda", check=True)
    a, b, x, go = device.stream(), device.stream(), device.alloc(1), device.notify()
    b.wait(go)
    b.launch(None, reads=[x])
    a.launch(boom, writes=[x])
    a.record(go)
    with pytest.raises(ag.DeviceError):
        await device.aclose()
    assert device.findings == []


slices = st.builds(
    slice, st.none() | st.integers(0, 5), st.none() | st.integers(0, 5), st.sampled_from([1, 2, -1, -3])
)


@st.composite
def views(draw, array):
    view = draw(
        st.sampled_from([array, array.T, array.view("int8"), array.reshape(2, -1), array.view("int64")])
    )
    view = view[draw(slices), draw(slices)]
    return np.broadcast_to(view, (2, *view.shape)) if draw(st.booleans()) else view


@given(st.data())
def test_plain_arrays_race_exactly_when_numpy_says_that_they_share_memory(data):
    array = np.zeros((4, 6), "int32")
    written, read = array[data.draw(slices), data.draw(slices)], data.draw(views(array))
    device = ag.Device(check=True)
    device.stream().launch(None, writes=[written])
    device.stream().launch(None, reads=[read])
    assert bool(device.findings) == np.shares_memory(written, read)


async def test_an_array_at_a_dead_ones_address_is_other_memory(device, a, b):
    for stream in (a, b) * 5:
        stream.launch(None, writes=[np.zeros(4)])
        stream.query()  # false, and it ends the launch, which lets go of the array
    assert device.findings == []


async def test_needless_waits(device, a, b):
    c, first, second = device.stream("c"), device.event("first"), device.event("second")
    a.launch(None)
    a.record(first)
    b.wait(first)
    b.launch(None)
    b.record(second)
    c.wait(second)
    c.wait(first)
    b.wait_stream(a)  # a new record, of no new work
    assert listed(device.warnings) == [("needless-wait", "wait first"), ("needless-wait", "wait a")]
    assert [warning.sites[0][1] for warning in device.warnings] == [line() - 3, line() - 2]


async def test_a_wait_is_not_needless_if_only_the_host_implies_it_or_its_line_is_ever_needed(device, a, b):
    a.launch(None)
    b.wait_stream(a)
    for _ in range(2):
        b.wait_stream(a)
        a.launch(None)
    await a.synchronize()
    b.wait_stream(a)
    assert device.warnings == []


async def test_a_wait_is_not_needless_if_its_call_is_a_barrier_by_the_default_stream_rule():
    async with ag.Device("cuda", check=True) as device:
        a, b, x = device.stream(blocking=True), device.stream(blocking=True), device.alloc(1)
        a.launch(None, writes=[x])
        device.default_stream.wait_stream(device.default_stream)
        b.launch(None, reads=[x])
    assert device.findings == device.warnings == []


@pytest.mark.parametrize("heed", ["nobody", "stream", "query", "synchronize", "elapsed_time"])
async def test_a_record_that_nobody_heeded_is_replaced(device, a, b, heed):
    event = device.event("e")
    a.record(event)
    await a.synchronize()
    if heed == "stream":
        b.wait(event)
    elif heed == "query":
        event.query()
    elif heed == "synchronize":
        await event.synchronize()
    elif heed == "elapsed_time":
        event.elapsed_time(event)
    a.record(event)
    assert listed(device.warnings) == [("replaced-record", "record e", "record e")] * (heed == "nobody")


async def test_a_record_that_only_some_rounds_need_is_not_to_be_removed(device, a, b):
    event = device.event("e")
    for step in range(4):
        a.launch(None)
        a.record(event)
        if step % 2:
            b.wait(event)
    [warning] = device.warnings
    assert (warning.kind, warning.edit.action) == ("replaced-record", "heed_record")
    assert warning.fix.startswith("wait for 'record e'")


async def test_an_endless_racy_loop_lists_few_findings(device, a, b):
    x = device.alloc(1)
    for i in range(4 * MOST_PER_PLACE):
        a.launch(None, writes=[x], name=f"write {i}")
        b.launch(None, reads=[x], name=f"read {i}")
        b.wait(device.event())
    assert len(device.findings) == len(device.warnings) == MOST_PER_PLACE
    a.launch(None, writes=[x], name="another line")
    assert device.findings[-1].ops[1] == "another line"


async def test_asking_an_unchecked_device_is_refused():
    with pytest.raises(ag.StateError, match="check=True"):
        ag.Device().findings  # noqa: B018
    with pytest.raises(ag.DeviceArgumentError, match="`check` must be True or False"):
        ag.Device("cuda", 7)
    with pytest.raises(ag.DeviceArgumentError, match=r"ag\.Trace"):
        ag.Device(trace="run.json")


@pytest.mark.interpreted
async def test_a_checker_that_broke_gives_no_clean_verdict(device, a, monkeypatch, caplog):
    monkeypatch.setattr(History, "access", boom)
    a.launch(None, writes=[device.alloc(1)])
    a.launch(None)
    a.close()
    with pytest.raises(ag.StateError, match="no verdict"):
        device.findings  # noqa: B018
    assert "ZeroDivisionError" in caplog.text


def test_the_pages_program_prints_what_it_shows(capsys):
    page = (Path(__file__).parents[2] / "docs" / "stream-bugs.md").read_text()
    program, shown = re.findall(r"(?s)```(?:python|text)\n(.*?)```", page)[:2]
    names = {}
    exec(compile(program.replace("asyncio.run(main())", ""), "bug.py", "exec"), names)
    on_new_loop(names["main"]())
    without_source = re.sub(r"(bug\.py:(\d+)): (.*)", r"\1", shown)
    assert capsys.readouterr().out == without_source
    for number, source in re.findall(r"bug\.py:(\d+): (.*)", shown):
        assert program.splitlines()[int(number) - 1].strip() == source
