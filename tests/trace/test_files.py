import gzip
import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import asyncgert as ag
from asyncgert.cli import app
from asyncgert.cli.terminal import BadInput
from asyncgert.cli.trace import tracing_to
from asyncgert.text import printable
from asyncgert.trace import perfetto
from tests.helpers import fail, run_once, single
from tests.trace.support import (
    HOSTILE,
    assert_same,
    everything,
    hostile,
    named,
    names,
    random_program,
    serving,
)

SAMPLE = Path(__file__).with_name("format-1.json")  # never to be saved again: later versions must read it
TEXT = SAMPLE.read_text()


def reloaded(trace, tmp_path):
    trace.save(tmp_path / "run.json")
    return ag.Trace.load(tmp_path / "run.json")


async def test_load_gives_the_same_trace_back(tmp_path):
    traces = [await everything(), await hostile(), await serving(), ag.Trace()]
    for seed in range(20):
        traces.append(ag.Trace(max_spans=seed % 7 or None))
        await random_program(random.Random(seed), traces[-1])
    for durations in [1 / 7] * 5, [468.948, 854598765992706.0 - 468.948]:  # neither fits in `ts` and `dur`
        traces.append(ag.Trace())
        async with ag.Device(trace=traces[-1]) as device:
            for duration in durations:
                device.default_stream.launch(None, duration=duration)
    for trace in traces:
        assert_same(reloaded(trace, tmp_path), trace)


async def test_names_and_sizes_of_other_types_are_saved_as_text_and_numbers(tmp_path):
    async def allocate(device):
        device.free(device.alloc(np.int64(2)))

    g, trace = ag.GraphBuilder(Path("graph")), ag.Trace()
    with g.compute_node(Path("operator")):
        g.call(allocate, g.device())
    async with ag.Session(device=ag.Device(), trace=trace) as session:
        await session.run(graph := g.build())
    assert graph.name == "graph"
    assert (trace.runs[0].graph, trace.spans[0].details["operator"]) == ("graph", "operator")
    assert_same(reloaded(trace, tmp_path), trace)


async def test_runs_may_nest_deeper_than_the_recursion_limit(tmp_path):
    async def descend(depth):
        if depth:
            await executor.run({"depth": depth - 1})

    g, trace = ag.GraphBuilder(), ag.Trace()
    g.call(descend, g.feed("depth"))
    async with ag.Session() as session:
        executor = await session.load(g.build())
        await executor.run({"depth": 1100}, trace=trace)
    assert len(set(trace.runs)) == 1101
    assert_same(reloaded(trace, tmp_path), trace)


def test_the_first_format_is_still_read():
    trace = ag.Trace.load(SAMPLE)
    assert [run.label for run in trace.runs] == [None, "req-42", None, "req-43"]
    assert [(span.name, span.track, span.start, span.end) for span in trace.critical_path()] == [
        ("upload", "a", 0, 0.16),
        ("produce", "a", 0.16, 30.16),
        ("consume", "b", 30.16, 50.16),
    ]
    assert named(trace, "waiter waits for db").blocked_by.name == "holder"
    assert {"item[1]", "flaky (attempt 3)"} < set(map(str, trace.spans))
    with pytest.raises(ag.TraceError, match="loaded trace cannot record"):
        ag.Session(trace=trace)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_that_an_editor_saved_again_loads_the_same(tmp_path, encoding):
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(json.loads(TEXT), indent=4, sort_keys=True), encoding, newline="\r\n")
    assert_same(ag.Trace.load(path), ag.Trace.load(SAMPLE))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT[: len(TEXT) // 2], "is truncated"),
        ("", "is truncated"),
        ("<!doctype html>", "give a trace that was saved as .json"),
        ("[" * 100_000, "is not whole JSON"),
        ('[{"ph": "X", "ts": 0, "dur": 1}]', "another tool's trace"),
        ('{"traceEvents": []}', "another tool's trace"),
        (TEXT.replace('"format": 1', '"format": 3'), "format version 3.*upgrade"),
        (TEXT.replace('"format": 1', '"format": "1"'), "damaged trace .its format version"),
        (TEXT.replace('"spans": ', '"spans": 1'), "damaged trace .it has"),
        (TEXT.replace('"dur":30.0', '"dur":"long"'), "damaged trace .'long' is not a time"),
        (TEXT.replace('"track":', '"lane":'), "damaged trace .'track' is missing"),
        (TEXT.replace('"format": 1', '"format": true'), "its format version is True"),
        (
            TEXT.replace('"findings": []', '"findings": "none"'),
            "'none' is not a list of texts, in 'findings'",
        ),
        (TEXT.replace('"bytes":4000,', '"bytes":NaN,'), r"nan is not text, .* in 'bytes' of event \d+"),
        (TEXT.replace('"dur":30.0', '"dur":1e308'), "is not a time, in 'dur'"),
        (TEXT.replace('"after":13', '"after":-1'), "-1 is not one of its spans, in 'after'"),
        (TEXT.replace('"parent":2', '"parent":3'), "3 is not an earlier run, in 'parent'"),
        (TEXT.replace('"id":4,"graph"', '"id":1,"graph"'), "two runs have the id 1"),
        (TEXT.replace('"id":14,', '"id":13,'), "two spans have the id 13"),
        (TEXT.replace('"ts":111.79', '"ts":999'), "span 1 is out of order"),
        (TEXT.replace('"attempt":2', '"attempt":0'), "0 is not a whole number from 1, in 'attempt'"),
        (TEXT.replace("holder", "\ud83d\ude00"), "truncated or damaged .*can't decode"),
    ],
    ids=range(22),
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, cause):
    path = tmp_path / "bad.json"
    path.write_text(content, "utf-8", "surrogatepass")
    with pytest.raises(ag.TraceError, match=f"^{re.escape(str(path))} .*{cause}"):
        ag.Trace.load(path)
    result = CliRunner().invoke(app, ["trace", str(path)])
    assert result.exit_code == 2 and re.search(cause, result.output)


def test_a_gzipped_trace_is_the_plain_one_packed(tmp_path):
    trace, plain, packed = ag.Trace.load(SAMPLE), tmp_path / "run.json", tmp_path / "run.json.gz"
    trace.save(plain)
    assert CliRunner().invoke(app, ["trace", str(SAMPLE), "-o", str(packed)]).exit_code == 0
    assert gzip.decompress(packed.read_bytes()) == plain.read_bytes()
    packed.write_bytes(gzip.compress(SAMPLE.read_bytes()))
    assert_same(ag.Trace.load(packed), trace)


def test_the_content_says_whether_a_trace_is_gzipped(tmp_path):
    for name, content in ("plain.json.gz", TEXT.encode()), ("packed.json", gzip.compress(TEXT.encode())):
        (tmp_path / name).write_bytes(content)
        assert_same(ag.Trace.load(tmp_path / name), ag.Trace.load(SAMPLE))


def test_a_damaged_gzip_file_is_refused(tmp_path):
    path, whole = tmp_path / "run.json.gz", gzip.compress(TEXT.encode())
    for content in whole[:5], whole[:-9], whole[:50] + bytes(50) + whole[100:], whole[:-8] + bytes(8):
        path.write_bytes(content)
        with pytest.raises(ag.TraceError, match=r"run\.json\.gz is not a whole gzip file"):
            ag.Trace.load(path)


def test_a_failed_save_leaves_the_good_file(tmp_path, monkeypatch):
    def fill_the_disk(recording, file):
        file.write("{")
        raise OSError(28, "No space left on device")

    path = tmp_path / "run.json"
    path.write_text(TEXT)
    monkeypatch.setattr(perfetto, "write", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*run\.json"):
        ag.Trace().save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == (TEXT, [path])


@pytest.mark.skipif(os.name != "posix", reason="needs file modes and named pipes")
def test_saving_keeps_a_private_file_private_and_a_pipe_a_pipe(tmp_path):
    private, pipe = tmp_path / "private.json", tmp_path / "pipe.json"
    private.touch(mode=0o600)
    ag.Trace().save(private)
    assert private.stat().st_mode & 0o777 == 0o600
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        ag.Trace().save(pipe)
        assert pipe.is_fifo() and reader.read() == private.read_bytes()


async def test_a_finding_is_marked_and_kept(tmp_path):
    class Ids(ag.Observer, dict):
        def submitted(self, op):
            self[op.name] = op.id

    trace, ids = ag.Trace(), Ids()
    for names_used in ("x", "y"), ("write", "read", "other"):  # ids repeat from device to device
        async with ag.Device(trace=trace) as device:
            device.add_observer(ids)
            for name in names_used:
                device.default_stream.launch(None, name=name)
    trace.add_finding([ids["write"], ids["read"], 999], "race on 'x'")
    loaded = reloaded(trace, tmp_path)
    assert names(span for span in loaded.spans if span.details.get("finding")) == ["write", "read"]
    assert "Finding: race on 'x'" in loaded.summary()


def test_the_command_summarises_and_converts(tmp_path):
    page = tmp_path / "run.html"
    result = CliRunner().invoke(app, ["trace", str(SAMPLE), "-o", str(page)])
    assert result.exit_code == 0 and ag.Trace.load(SAMPLE).summary() in result.output
    assert page.read_text().startswith("<!doctype html>")
    assert (
        CliRunner().invoke(app, ["trace", str(SAMPLE), "--run", "req-43"]).output.startswith("req-43: 1 span")
    )
    for bad in [str(tmp_path / "none.json")], [str(SAMPLE), "--run", "x"], [str(SAMPLE), "-o", "page.txt"]:
        assert CliRunner().invoke(app, ["trace", *bad]).exit_code == 2


async def test_names_stay_text_in_json_and_the_terminal(tmp_path):
    assert names(reloaded(await hostile(), tmp_path).spans).count(HOSTILE) == 5
    output = CliRunner().invoke(app, ["trace", str(tmp_path / "run.json")]).output
    assert r"[red]&amp; $data \n\x1b[2J\u2028\ud800" in output
    assert output.replace("\n", "").isprintable()


async def test_the_trace_option_checks_first_and_saves_a_failed_run(tmp_path):
    with pytest.raises(BadInput, match="folder that exists"), tracing_to(tmp_path / "no" / "run.json"):
        pytest.fail("the work began")
    with pytest.raises(KeyError), tracing_to(tmp_path / "run.json") as trace:
        await run_once(single(fail, KeyError()), trace=trace)
    assert [span.outcome for span in ag.Trace.load(tmp_path / "run.json").spans] == ["failed"]


def test_joiners_are_kept_only_inside_a_symbol():
    family, flag = "\U0001f469\u200d\U0001f467", "\U0001f3f4\U000e0067\U000e0062\U000e007f"
    assert printable(f"{family}\n{flag}") == rf"{family}\n{flag}"
    assert printable("a\u200db\U000e0067\u202e") == r"a\u200db\U000e0067\u202e"
