"""What `asyncgert check --ranks` costs: time against torchrun with gloo, and the memory of many ranks."""

import math
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.harness import Figure, interleave, ratio, timed

JOB = str(Path(__file__).with_name("fsdp_job.py"))
COMMANDS = Path(sys.executable).parent
ON_THIS_MACHINE = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
SAMPLE_SECONDS = 0.2


def check(ranks: int) -> list[str]:
    """It exits with 0 only if it finds nothing and leaves nothing unchecked."""
    return [str(COMMANDS / "asyncgert"), "check", "--ranks", str(ranks), JOB]


def torchrun(ranks: int) -> list[str]:
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [str(COMMANDS / "torchrun"), *rendezvous, f"--nproc-per-node={ranks}", JOB]


def time_against_torchrun(ranks: int, rounds: int) -> float:
    losses = {}

    def run(command: list[str]) -> None:
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ON_THIS_MACHINE)
        assert done.returncode == 0, done.stdout + done.stderr
        losses.update(re.findall(r"loss on (\w+): (\S+)", done.stdout))

    engines = {command.__name__: timed(partial(run, command(ranks))) for command in (check, torchrun)}
    samples = interleave(engines, rounds)
    assert math.isclose(float(losses["cuda"]), float(losses["cpu"]), rel_tol=1e-4), losses
    return ratio(samples, "check", "torchrun")


def peak_bytes(ranks: int) -> int:
    """Of all the command's processes together. PSS splits a shared page among those that share it."""
    peak = most_processes = 0
    with psutil.Popen(check(ranks), stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            with suppress(psutil.NoSuchProcess):  # one has just ended, so this is no peak
                usage = [each.memory_full_info() for each in (command, *command.children(recursive=True))]
                peak = max(peak, sum(getattr(each, "pss", each.rss) for each in usage))  # only Linux has PSS
                most_processes = max(most_processes, len(usage))
            time.sleep(SAMPLE_SECONDS)
    assert command.returncode == 0 and most_processes > ranks
    return peak


def figures() -> Iterator[Figure]:
    what = "a small FSDP2 job on 4 ranks, over torchrun with gloo, start-up included"
    yield Figure(what, time_against_torchrun(4, rounds=3), at_most=3)
    yield Figure(
        "the same job on 16 ranks: peak memory of all processes", peak_bytes(16) / 1e9, "GB", at_most=8
    )
