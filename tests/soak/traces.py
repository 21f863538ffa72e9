"""Saved traces, damaged at random: `python -m tests.soak.traces COUNT [FIRST_SEED]`.

Each must be refused with its cause, or else work with every tool and survive being saved again.
"""

import asyncio
import io
import itertools
import json
import math
import random
import re
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import typer

import asyncgert as ag
from asyncgert.cli import app
from tests.trace.support import HOSTILE, assert_same, hang, random_program, training

# Kept as files, since a new recording has other times and would make a seed mean something else.
RECORDED = [Path(__file__).parents[1] / "trace" / "format-1.json", Path(__file__).with_name("troubled.json")]
# A string like "raw:..." is written without its quotes, for what `json.dumps` cannot make.
ODD_VALUES = [
    *[None, True, False, 0, 1, -1, 2, 1000, 0.5, -0.0, 1e-320, 2**53 + 1, 2**64, 1e15, -1e15, 1e99, 10**99],
    *[1e305, 1.7e308, -1.7e308, 10**400, math.nan, math.inf, -math.inf, "raw:1e999", "raw:" + "9" * 5000],
    *["", "1", "X", "C", "run", "key-wait", "kernel", "launch", "failed", "cancelled", "x" * 5000, HOSTILE],
    *["\ud83d", "\ude00\ud83d", [], {}, [[]], [None], ["a"], [1, 2], [2, 1], [math.nan], {"a": math.nan}],
    *["raw:" + "[" * depth + "]" * depth for depth in (30, 400, 900, 5000)],
]
ODD_BYTES = [b"\0", b"\xff", b"\xed\xa0\xbd\xed\xb8\x80", rb"\ud800", b"\\", b'"', b"-", b"e300", b"0" * 30]
PYTHONS_WORDS = "' object |operand|supported between|indices must|index out|to unpack|recursion"
OPTIONAL_ARGS = ["after", "blocked_by", "run", "parent", "label", "ready", "position", "attempt", "exact"]
DETAILS = ["holding", "loop_blocked", "released_at", "meetings", "absent", "late_device", "unknown", HOSTILE]
DETAILS += ["error", "raised_at", "message", "finding", "batch", "cache", "items"]


def originals(folder):
    texts = [path.read_text() for path in RECORDED] * 4
    programs = [partial(random_program, random.Random(seed)) for seed in range(3)]
    for program in *programs, partial(training, steps=1), hang:
        asyncio.run(program(trace := ag.Trace()))
        trace.save(folder / "original.json")
        texts.append((folder / "original.json").read_text())
    return texts


def places(value):
    """Every container under `value`, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def replace_a_value(rng, document, slices):
    container, key = rng.choice(list(places(rng.choice([document["asyncgert"], *slices]))))
    container[key] = odd_value(rng)


def add_an_argument(rng, document, slices):
    rng.choice(slices)["args"][rng.choice(OPTIONAL_ARGS + DETAILS)] = odd_value(rng)


def copy_an_argument(rng, document, slices):
    """Makes duplicate ids, and details on a kind of span that never has them."""
    source, target = rng.choice(slices)["args"], rng.choice(slices)["args"]
    key = rng.choice(list(source))
    target[key] = source[key]


def relink(rng, document, slices):
    """Makes cycles, links from one clock to the other, and links to nothing."""
    for event in rng.choices(slices, k=rng.choice([1, 2, 10])):
        key = "parent" if event["cat"] == "run" else rng.choice(["after", "blocked_by"] * 3 + ["run"])
        event["args"][key] = rng.choice([event["args"]["id"], rng.randint(-1, len(slices)), 1, 2])


def move_in_time(rng, document, slices):
    event, other = rng.choices(slices, k=2)
    times = [0, other["ts"], other["dur"], -other["dur"], 10 ** rng.uniform(-9, rng.choice([20, 308]))]
    event[rng.choice(["ts", "dur"])] = rng.choice(times)


def change_a_kind(rng, document, slices):
    rng.choice(slices)["cat"] = rng.choice(slices)["cat"]


def nest_runs(rng, document, slices):
    depth = 1100 if rng.random() < 0.02 else 5  # past the recursion limit, which is slow
    last = max((event["args"]["id"] for event in slices if event["cat"] == "run"), default=0)
    for id in range(last + 1, last + depth):
        args = {"id": id, "graph": "deep", "part": "main", "outcome": "ok"}
        args |= {"parent": id - 1} if id > 1 else {}
        document["traceEvents"].append({"ph": "X", "cat": "run", "ts": 1e6, "dur": 1, "args": args})


def reorder_or_repeat(rng, document, slices):
    document["traceEvents"] += rng.choices(document["traceEvents"], k=rng.randint(0, 2))
    rng.shuffle(document["traceEvents"])


def break_anything(rng, document, slices):
    parts = [[document, "asyncgert"], [document, "traceEvents"], *places(document)]
    container, key = rng.choice(parts if rng.random() < 0.9 else parts[:6])
    if rng.random() < 0.5:
        del container[key]
    else:
        container[key] = odd_value(rng)


# In this order, as each leaves the document in a state that those after it can work on.
MUTATIONS = [
    *[nest_runs, reorder_or_repeat, move_in_time, relink, change_a_kind],
    *[copy_an_argument, add_an_argument, replace_a_value, break_anything],
]


def odd_value(rng):
    return json.loads(json.dumps(rng.choice(ODD_VALUES)))  # a copy, as a later mutation may change it


def with_damaged_structure(rng, text):
    document = json.loads(text)
    slices = [event for event in document["traceEvents"] if event["ph"] in "XC"]
    for event in slices:  # so that a counter can be treated as a slice
        event.setdefault("cat", "counter"), event.setdefault("dur", 0), event["args"].setdefault("id", 0)
    for mutate in sorted(rng.sample(MUTATIONS, rng.choice([1, 1, 2, 3])), key=MUTATIONS.index):
        mutate(rng, document, slices)
    return re.sub(r'"raw:(.*?)"', r"\1", json.dumps(document)).encode()


def with_damaged_bytes(rng, text):
    content = bytearray(text.encode(rng.choice(["utf-8"] * 8 + ["utf-8-sig", "utf-16"])))
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(content) + 1), rng.randrange(len(content) + 1)
        pieces = [b"", rng.randbytes(1), b"%d" % rng.randrange(10), content[other : other + 20], *ODD_BYTES]
        content[at : at + rng.choice([0, 0, 0, 1, 1, 1, 20, len(content)])] = rng.choice(pieces)
    return bytes(content)


def strict_json(text):
    """As a browser reads it."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def check_analysis(rng, trace):
    order = [(span.clock == "virtual", span.start) for span in trace.spans]
    assert order == sorted(order) and all(each.duration >= 0 for each in trace.spans + trace.runs)
    for run in None, *trace.runs[-1:], *rng.sample(trace.runs, min(2, len(trace.runs))):
        summary = trace.summary(run)
        assert summary.replace("\n", "").isprintable() and not re.search(r"\b(nan|inf) ", summary)
        for clock in "wall", "virtual":
            path = trace.critical_path(run, clock)
            assert len(set(path)) == len(path) and all(span.clock == clock for span in path)


def check_page(trace, path):
    trace.save(path)
    data = strict_json(re.search(r'<script id="data"[^>]*>(.*?)</script>', path.read_text("utf-8"))[1])
    spans, runs = data["spans"], data["runs"]
    assert all(isinstance(strict_json(text), dict) for text in spans["details"]["pool"])
    assert all(parent < index for index, parent in enumerate(runs["parent"]))  # or the page would hang
    lanes = [lane for track in data["tracks"] for lane in track["lanes"]]
    assert sorted(itertools.chain(*lanes)) == list(range(len(trace.spans)))
    for columns, lane in [(spans, lane) for lane in lanes] + [(runs, lane) for lane in data["runLanes"]]:
        assert all(columns["end"][a] <= columns["start"][b] + 0.001 for a, b in itertools.pairwise(lane))


def check_json(trace, path):
    trace.save(path)
    events = strict_json(path.read_text("utf-8"))["traceEvents"]
    assert all(event["dur"] >= 0 for event in events if event["ph"] == "X")
    assert_same(ag.Trace.load(path), trace)


def try_file(rng, path, command):
    """Returns what became of it."""
    with redirect_stdout(output := io.StringIO()), redirect_stderr(output):
        status = command(["trace", str(path)], standalone_mode=False)
    try:
        trace = ag.Trace.load(path)
    except ag.TraceError as error:
        assert status == 2 and str(error) in output.getvalue()
        message = str(error).removeprefix(str(path))
        assert message.isprintable() and len(message) < 300 and re.fullmatch(" .+; .+", message), message
        assert not re.search(PYTHONS_WORDS, message), message
        return "refused"
    assert not status and trace.summary() in output.getvalue()
    check_analysis(rng, trace)
    check_page(trace, path.with_name("again.html"))
    check_json(trace, path.with_name("again.json"))
    return "loaded"


def soak(seeds, folder):
    """Returns how many files met each fate. After a failure, the file at fault is still in `folder`."""
    texts, path, fates = originals(folder), folder / "damaged.json", Counter()
    command = typer.main.get_command(app)
    for seed in seeds:
        rng = random.Random(seed)
        kind, damage = ("structure", with_damaged_structure) if seed % 4 else ("bytes", with_damaged_bytes)
        path.write_bytes(damage(rng, rng.choice(texts)))
        try:
            fates[kind, try_file(rng, path, command)] += 1
        except Exception as error:
            error.add_note(f"The file is {path}. To repeat: python -m tests.soak.traces 1 {seed}")
            raise
    return fates


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    folder = Path(tempfile.mkdtemp())
    for (kind, fate), number in sorted(soak(range(first, first + count), folder).items()):
        print(f"{number:9,} with damaged {kind} were {fate}")
    shutil.rmtree(folder)
