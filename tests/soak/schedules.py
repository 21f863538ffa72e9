"""Fuzz the schedule string and its replay: `python -m tests.soak.schedules COUNT [FIRST_SEED]`.

Each text is refused with its cause and a remedy, or is a schedule that prints as it was given and whose
replay ends. Ending is counted in steps, and memory in bytes for each character.
"""

import asyncio
import random
import re
import sys
import tracemalloc
import zlib
from collections import Counter
from contextlib import suppress

import asyncgert as ag
from asyncgert.explorer.harness import Harness
from asyncgert.explorer.schedule import Schedule
from asyncgert.explorer.strategies import Uniform
from tests.explorer.scenarios import lucky_number, missing_wait, two_delays
from tests.helpers import add, identity

MAX_STEPS = 2000
# Each cause, and the remedy that goes with it.
REFUSALS = {
    "is a string": "pass `finding.schedule`",
    "version of asyncgert": "replay it with that version",
    "no schedule has": "copy only the schedule",
    "cut short or mistyped": "copy all of it",
    "not built in": "pass that as `profile`",
    "does not fit": "explore it again",
}
WRAPPINGS = ["{}\n", " \t{}\r\n", "'{}'", '"{}"', "`{}`", "\u201c{}\u201d", "\u2018{}\u2019", "\xa0'{}' "]
STRAYS = [*"\u0663\uff11\xb2\u2013\u2011\u200b\ufeff\ud800\0\x1b_+,=xAF", "0x", "--", "schedule: "]


async def served(device):
    """Keys, threads, a timeout and a cancellation."""
    g = ag.GraphBuilder()
    parts = g.call(identity, 1, keys=["db"]), g.call(abs, -2, keys=["db"]), g.call(asyncio.sleep, 1, 3)
    graph = g.build({"sum": g.call(add, *parts, timeout=5)})
    async with ag.Session(device=device) as session:
        kept, dropped = (asyncio.create_task(session.run(graph)) for _ in range(2))
        await asyncio.sleep(0.5)
        dropped.cancel()
        assert await kept == {"sum": 6}
        with suppress(asyncio.CancelledError):
            await dropped


async def signalled(device):
    """Polling, a callback, and two records that may merge and leave a wait stuck."""
    a, b, ready, done = device.stream(), device.stream(), device.notify(), device.event()
    for _ in range(2):
        a.record(ready)
        b.wait(ready)
    a.callback(identity)
    a.record(done)
    while not done.query():
        await asyncio.sleep(0)


SCENARIOS = [missing_wait, two_delays, lucky_number, served, signalled]


def sealed(body):
    """With the right check digits, or nearly every mutant would stop at those."""
    return f"{body}-{zlib.crc32(body.encode(errors='replace')) & 0xFFF:03x}"


def number(rng):
    digits = f"{rng.getrandbits(rng.choice([1, 2, 4, 24, 48, 49, 64, 20_000])):x}"
    return rng.choice(["", "", "", "", "0", "-", "+"]) + digits


def made_up(rng):
    version = rng.choice(["1"] * 12 + ["0", "01", "2", "\u0661", "9" * 5000, ""])
    profile = rng.choice([""] * 6 + ["cuda-", "custom-", "ascend-", "tpu-"])
    departures = "".join(f"-{number(rng)}.{number(rng)}" for _ in range(rng.randrange(3)))
    return sealed(f"s{version}-{profile}{rng.getrandbits(24):06x}{departures}")


def mutated(rng, text):
    start = rng.randrange(len(text) + 1)
    head, tail = text[:start], text[start:]
    match rng.randrange(7):
        case 0:
            return rng.choice([head, tail])
        case 1:
            return head + rng.choice(STRAYS) + tail[rng.randrange(2) :]
        case 2:
            return head + rng.choice("0123456789abcdef.-") + tail[rng.randrange(2) :]
        case 3:
            return head + tail[rng.randint(1, 4) :]
        case 4:
            return head + number(rng) + tail
        case 5:
            return text + "-0.1" * rng.choice([1, 1, 10, 100, 5000])
    return head + tail[:4] * rng.choice([2, 2, 10, 5000]) + tail[4:]


def parse_within_memory(text):
    tracemalloc.start()
    try:
        return Schedule.parse(text)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 100_000 + 60 * len(text), f"{peak:,} bytes for {len(text):,} characters"


def judge(scenario, text):
    """Returns the cause for which `text` is refused, or "replayed"."""
    try:
        if isinstance(text, str):
            assert str(parse_within_memory(text)) == text.strip(), "it does not print as it was given"
        report = ag.replay(scenario, text, max_steps=MAX_STEPS)
    except ag.ScheduleError as error:
        message = str(error)
        assert len(message) < 500 and message.isprintable(), f"unreadable: {message!a:.600}"
        causes = [cause for cause, remedy in REFUSALS.items() if cause in message and remedy in message]
        assert len(causes) == 1, f"no cause or no remedy: {message}"
        if causes == ["cut short or mistyped"]:
            assert re.fullmatch(r"[-.0-9a-z\s]*", text), f"a stray character is not named: {message}"
        if causes == ["version of asyncgert"]:
            assert re.match(r"s[1-9]", text), f"there never was such a version: {message}"
        return causes[0]
    assert {finding.schedule for finding in report.findings} <= {text.strip()}
    return "replayed"


def check(seed):
    """Try one real schedule as it may be pasted, and texts that are more or less like it."""
    rng = random.Random(seed)
    scenario = rng.choice(SCENARIOS)
    outcome = Harness(scenario, rng.choice(["ascend", "cuda"]), MAX_STEPS).run(Uniform(rng))
    real = str(outcome.schedule)
    cut = rng.randrange(len(real))
    pasted = rng.choice(WRAPPINGS).format(real[:cut] + rng.choice(["", "\n  "]) + real[cut:])
    report = ag.replay(scenario, pasted, max_steps=MAX_STEPS)
    assert {each.key for each in report.findings} == {each.key for each in outcome.findings}

    body = real.rpartition("-")[0]
    texts = [mutated(rng, real), sealed(mutated(rng, body)), sealed(mutated(rng, mutated(rng, body)))]
    texts += made_up(rng), rng.choice([None, real.encode(), [real], report, 10 ** rng.choice([1, 5000])])
    return [judge(scenario, text) for text in texts] + [judge(rng.choice(SCENARIOS), real)]


def soak(count, first=0):
    verdicts = Counter()
    for seed in range(first, first + count):
        try:
            verdicts.update(check(seed))
        except Exception as error:
            error.add_note(f"repeat it with: python -m tests.soak.schedules 1 {seed}")
            raise
    return verdicts


if __name__ == "__main__":
    verdicts = soak(*map(int, sys.argv[1:]))
    print(f"{verdicts.total():,} texts: {dict(verdicts)}")
