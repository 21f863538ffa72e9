import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import diskcache

from examples.ingest import IN_FLIGHT

ROOT = Path(__file__).parents[2]


def test_a_killed_job_resumes_and_repeats_only_the_calls_in_flight(tmp_path):
    command, log = [sys.executable, "-m", "examples.ingest", tmp_path], tmp_path / "calls.log"
    # The log is a pipe, so the test hears of each call, and the job cannot end before it is killed.
    os.mkfifo(log)
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as job:
        try:
            with log.open() as calls:
                before = [int(calls.readline()) for _ in range(1500)]
                job.kill()
                before += map(int, calls)
        finally:
            job.kill()
    assert job.returncode == -signal.SIGKILL
    with diskcache.Cache(tmp_path / "cache") as store:
        in_flight = set(before) - {store[entry]["number"] for entry in store}
    assert len(in_flight) <= IN_FLIGHT

    log.unlink()
    count = max(before) + 1500
    resumed = subprocess.run([*command, f"--count={count}"], cwd=ROOT, capture_output=True, text=True)
    assert resumed.returncode == 0, resumed.stderr
    after = [int(line) for line in log.read_text().split()]
    assert sorted(before + after) == sorted([*range(count), *in_flight])

    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    refusal = {"error": "the API refused it: no text"}
    expected = [{"number": n} | ({"words": n % 500} if n % 500 else refusal) for n in range(count)]
    assert sorted(rows, key=lambda row: row["number"]) == expected
    assert f"{count}/{count}" in resumed.stderr  # the progress bar
    assert f"and {len(range(0, count, 500))} failed" in resumed.stdout
