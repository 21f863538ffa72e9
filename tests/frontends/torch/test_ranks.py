"""Ranks as processes: how they start, what they print and report, and how they stop."""

import atexit
import ctypes
import gc
import json
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from typer.testing import CliRunner

import asyncgert as ag
from asyncgert.cli import app
from asyncgert.frontends.torch import simulation
from asyncgert.frontends.torch.distributed import backend, world
from asyncgert.frontends.torch.ranks import job, launch
from asyncgert.frontends.torch.ranks.judge import Judge
from asyncgert.frontends.torch.sharing import SHARED
from tests.frontends.torch.ranked import TIMEOUT, clean_on_ranks, join, on_ranks
from tests.frontends.torch.test_collectives import (
    differs,
    dropped_after_a_wait_elsewhere,
    flag_read_before_the_wait,
    skips_a_barrier,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:barrier")


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(job, "GRACE", 0.2)


def told(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def block():
    threading.Event().wait()


def races():
    x = torch.ones(2, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x.sum()
    torch.cuda.synchronize()


def kinds_and_ranks(report):
    return [(finding.kind, finding.ranks) for finding in report.findings]


# Starting


def has_torchruns_environment(me):
    assert dist.is_torchelastic_launched() and me.api.device_count() == 3
    assert os.environ["LOCAL_RANK"] == str(dist.get_rank()) and os.environ["LOCAL_WORLD_SIZE"] == "3"
    assert os.environ["SET_LATE"] == "yes" and torch.get_num_threads() == 1
    dist.all_gather_object(seen := [None] * 3, (os.getpid(), torch.rand(1).item()))
    assert [len(set(each)) for each in zip(*seen, strict=True)] == [3, 3]


def test_ranks_are_processes_as_under_torchrun(monkeypatch):
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    clean_on_ranks(has_torchruns_environment, ranks=3)


def listens_on_loopback(me):
    dist.new_group(backend="gloo")
    me.full(1)
    listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::1"} and (listening or me.rank)


def test_ranks_listen_only_on_loopback():
    clean_on_ranks(listens_on_loopback)
    clean_on_ranks(listens_on_loopback, environment={"MASTER_PORT": free_port()})


def loads(me):
    for batch in torch.utils.data.DataLoader(range(2), batch_size=2, num_workers=1, pin_memory=True):
        dist.all_reduce(x := batch.cuda(non_blocking=True))
        assert x.tolist() == [0, 2]


def test_a_loaders_workers_are_not_ranks():
    clean_on_ranks(loads)


def test_a_function_must_pickle():
    with pytest.raises(ag.DeviceArgumentError, match="top level of a module"):
        ag.check_torch(lambda: None, ranks=2)


def test_a_program_that_expects_torchrun_is_told_to_pass_ranks():
    with pytest.raises(ag.UnsupportedError, match="--ranks N"):
        ag.check_torch(lambda: dist.init_process_group("nccl"))


# The program's own processes


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def joins_by_itself(rank, port, fn, *args):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT=port)
    me = join()
    listens_on_loopback(me)
    fn(me, *args)
    dist.destroy_process_group()


def spawns(method, fn, *args):
    mp.start_processes(joins_by_itself, (free_port(), fn, *args), nprocs=2, start_method=method)


def check_here(fn, *args, timeout=TIMEOUT):
    return ag.check_torch(partial(fn, *args), devices=2, timeout=timeout)


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_a_programs_own_processes_are_ranks(method):
    report = check_here(spawns, method, flag_read_before_the_wait, False)
    assert (kinds_and_ranks(report), report.unchecked) == ([("race", (0, 1))], [])


def test_a_program_may_start_ranks_twice_and_a_hang_ends_it():
    def twice():
        spawns("fork", skips_a_barrier, True)
        spawns("fork", skips_a_barrier, False)

    assert kinds_and_ranks(check_here(twice)) == [("deadlock", (0, 1))]


def doubles(value):
    return (torch.tensor(value).cuda() * 2).item()


def test_pools_queues_and_managers_work():
    def program():
        context = mp.get_context("fork")
        with context.Pool(2) as pool:
            assert pool.map(doubles, range(4)) == [0, 2, 4, 6]
            pool.apply(races)
        with ProcessPoolExecutor(2, context) as executor:
            assert list(executor.map(doubles, [1, 2])) == [2, 4]
        with context.Manager() as manager:
            shared, queue = manager.list(), context.Queue()
            process = context.Process(target=lambda: (shared.append(doubles(1)), queue.put(doubles(2))))
            process.start()
            assert (queue.get(), process.join(), list(shared)) == (4, None, [2])

    report = check_here(program)
    assert ([finding.kind for finding in report.findings], report.unchecked) == (["race"], [])


def test_a_daemon_is_stopped_at_the_end_and_its_findings_are_kept():
    context = mp.get_context("fork")
    ready = context.Event()
    daemon = context.Process(target=lambda: (races(), ready.set(), block()), daemon=True)
    report = check_here(lambda: (daemon.start(), ready.wait()))
    assert kinds_and_ranks(report) == [("race", (0,))] and "did not reach its end" in report.unchecked[0]
    assert not daemon.is_alive()


def increments(tensor):
    assert tensor.is_cuda
    tensor.add_(1)


def test_a_shared_device_tensor_is_unchecked():
    def shares(method, target):
        x = torch.ones(2, device="cuda")
        process = mp.get_context(method).Process(target=target, args=(x,))
        process.start()
        process.join()
        assert x.tolist() == [2 if target is increments else 1] * 2

    assert check_here(shares, "forkserver", increments).unchecked == [SHARED]
    assert "that it inherits" in check_here(shares, "fork", torch.sum).unchecked[0]


def test_the_programs_own_ranks_are_stopped_if_one_never_joins(short_grace):
    def program():
        context, port = mp.get_context("fork"), free_port()
        started = context.Event()
        first = context.Process(target=joins_by_itself, args=(0, port, print))
        second = context.Process(target=lambda: (started.wait(), 1 / 0))
        first.start(), second.start(), started.set(), first.join(), second.join()

    assert "rank 1 raised ZeroDivisionError" in check_here(program).unchecked[0]


def test_a_timeout_also_ends_a_program_that_waits_for_its_processes(short_grace, request):
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))

    def program():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # as in a shell's background job
        mp.get_context("fork").Process(target=block).start()
        try:
            block()
        except KeyboardInterrupt as interrupt:  # and not pytest's own timeout
            interrupts.append(interrupt)
            raise

    interrupts = []
    with pytest.raises(TimeoutError):
        check_here(program, timeout=0.2)
    assert interrupts


# One report, one trace, and the output


def races_apart_from_rank_1(me):
    dist.barrier()
    if me.rank != 1:
        races()


def test_equal_findings_are_listed_once_and_the_trace_has_every_rank():
    report = on_ranks(races_apart_from_rank_1, ranks=3)
    assert kinds_and_ranks(report) == [("race", (0, 2))]
    assert list(report.to_dict()["findings"][0]["ranks"]) == [0, 2]
    barriers = [span for span in report.trace.spans if (span.kind, span.name) == ("collective", "barrier")]
    assert sorted(span.device for span in barriers) == ["rank 0", "rank 1", "rank 2"]
    assert "default (rank 0)" in {span.track for span in barriers}


def prints(me):
    print("half", end="")
    dist.barrier()
    print(" a line\ncafé")
    os.write(2, b"odd \xff\n")
    atexit.register(print, "at exit")
    ctypes.CDLL(None).printf(b"from C, unfinished")


def test_output_is_labelled_by_rank(capsys):
    clean_on_ranks(prints)
    out, err = capsys.readouterr()
    for label in "[rank 0] ", "[rank 1] ":
        own = {line.removeprefix(label) for line in out.splitlines() if line.startswith(label)}
        assert own in (
            {"half a line", "café", "at exit", "from C, unfinished"},
            {"half a line", "café", "from C, unfinishedat exit"},  # if C's output is unbuffered
        )
        assert f"{label}odd \\xff" in err.splitlines()


def test_the_command_prints_json_and_the_output_on_stderr(tmp_path):
    (script := tmp_path / "train.py").write_text(
        f"import sys, {__name__} as t\nt.races()\nprint(sys.argv[1])"
    )
    result = CliRunner().invoke(app, ["check", "--ranks", "2", "--json", str(script), "hello"])
    assert result.exit_code == 1
    assert [finding["ranks"] for finding in json.loads(result.stdout)["findings"]] == [[0, 1]]
    assert "[rank 1] hello" in result.stderr


def test_the_guide_and_the_readme_show_what_the_example_does():
    root = Path(__file__).parents[3]
    example, guide = root / "examples" / "skipped_step.py", (root / "docs" / "distributed.md").read_text()
    assert all(code in example.read_text() for code in re.findall(r"(?s)```python\n(.*?)```", guide))
    hung, fixed = (
        CliRunner().invoke(app, ["check", "--ranks", "2", str(example), *more]) for more in ([], ["--fixed"])
    )
    assert (hung.exit_code, fixed.exit_code) == (1, 0)
    for page in guide, (root / "README.md").read_text():
        [shown] = re.findall(r"(?s)```text\n(deadlock.*?)```", page)
        assert all(part in hung.stdout.replace(str(example), example.name) for part in shown.split("  ...\n"))


# The mark


def captures_a_wait(me, _):
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("program", "argument"),
    [
        pytest.param(program, argument, marks=pytest.mark.check_torch(ranks=2, expect=kind), id=str(kind))
        for program, argument, kind in [
            (flag_read_before_the_wait, True, None),
            (flag_read_before_the_wait, False, "race"),
            (dropped_after_a_wait_elsewhere, False, "use-after-free"),
            (skips_a_barrier, False, "deadlock"),
            (differs, "size", "collective-mismatch"),
            (captures_a_wait, None, "illegal-capture"),
        ]
    ],
)
def test_a_marked_test_runs_on_ranks(program, argument):
    program(join(), argument)


def ends_with(name):
    getattr(pytest, name)("the reason")


@pytest.mark.parametrize("name", ["skip", "xfail", "fail"])
def test_a_rank_may_give_pytests_verdicts(request, name):
    item = pytest.Function.from_parent(request.node.parent, name="test", callobj=partial(ends_with, name))
    item.add_marker(pytest.mark.check_torch(ranks=2))
    item.funcargs, item._fixtureinfo = {}, type("Info", (), {"argnames": ()})
    with pytest.raises(getattr(pytest, name).Exception, match="the reason"):
        item.runtest()


def test_a_fixture_must_pickle(request):
    item = pytest.Function.from_parent(request.node.parent, name="test", callobj=ends_with)
    item.add_marker(pytest.mark.check_torch(ranks=2))
    item.funcargs = {"name": threading.Lock()}
    with pytest.raises(pytest.fail.Exception, match="fixture `name`"):
        item.runtest()


# Bad input

FAULTS = {
    "raises": (lambda: 1 / 0, "raised on rank 1"),
    "exits": (lambda: sys.exit(3), "Rank 1 called sys.exit(3)"),
    "vanishes": (lambda: os._exit(0), "Rank 1 exited with status 0"),
    "crashes": (lambda: os.kill(os.getpid(), signal.SIGTERM), "Rank 1 was killed by SIGTERM"),
    "is killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 was killed by SIGKILL"),
    "returns": (lambda: None, "Rank 1 exited w"),
}


def fails(fault, other_waits):
    is_failing = os.environ["RANK"] == "1"
    if other_waits != "to join" or not is_failing:
        me = join("gloo" if other_waits == "in gloo" else "own")
    if is_failing:
        races()
        try:
            FAULTS[fault][0]()
        finally:
            if other_waits == "in gloo":  # so that the other is the first to complain
                dist.destroy_process_group()
    elif other_waits == "for nothing":
        block()
    else:
        dist.all_reduce(torch.ones(1) if other_waits == "in gloo" else me.full(1))
        dist.barrier()


@pytest.mark.parametrize(
    ("fault", "other_waits"),
    [
        *((fault, "in nccl") for fault in FAULTS if fault != "returns"),
        *((fault, "in gloo") for fault in ("raises", "is killed", "returns")),
        *((fault, "to join") for fault in ("raises", "returns")),
        ("is killed", "for nothing"),
    ],
)
def test_a_rank_that_fails_is_named_and_the_others_stop(request, fault, other_waits):
    if other_waits != "in gloo":
        request.getfixturevalue("short_grace")
    with pytest.raises(ZeroDivisionError if fault == "raises" else RuntimeError) as info:
        ag.check_torch(partial(fails, fault, other_waits), ranks=2, timeout=TIMEOUT)
    assert FAULTS[fault][1] in told(info.value) and "found a race" in told(info.value)
    assert not multiprocessing.active_children()


def waits_on_the_store(me):
    if me.rank == 0:
        dist.group.WORLD.get_group_store().get("never set")
    dist.barrier()


def test_a_timeout_says_where_each_rank_is(monkeypatch):
    hear = Judge.hear
    jobs, init = [], job.Job.__init__
    monkeypatch.setattr(job.Job, "__init__", lambda self, *args: jobs.append(self) or init(self, *args))

    def time_out_at_the_barrier(judge, rank, message):
        hear(judge, rank, message)
        if judge.hosts[1].waiting:
            jobs[0]._deadline = 0

    monkeypatch.setattr(Judge, "hear", time_out_at_the_barrier)
    with pytest.raises(TimeoutError) as info:
        on_ranks(waits_on_the_store)
    *_, first, second = told(info.value).splitlines()
    assert first.startswith("  rank 0 was ")
    assert second.startswith("  rank 1 was waiting for") and second.endswith("dist.barrier()")


@pytest.mark.parametrize("own", [False, True])
def test_a_fault_of_the_judge_is_never_a_verdict(monkeypatch, own):
    monkeypatch.setattr(Judge, "hear", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        check_here(spawns, "fork", skips_a_barrier, True) if own else on_ranks(skips_a_barrier, True)


def test_ctrl_c_in_the_middle_of_starting_a_rank_leaves_none(monkeypatch):
    started, start = [], launch.start_with_ticket

    def interrupt_the_second(begin, *args, **kwargs):
        start(begin, *args, **kwargs)
        started.append(begin.__self__)
        if len(started) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(launch, "start_with_ticket", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        ag.check_torch(block, ranks=3)
    for process in started:
        process.join()


def runs_long():
    backend._WORKS_KEPT = world._MOST_AHEAD = simulation._QUEUE_DEPTH = 10
    me, counts = join(), []
    for _ in range(3):
        for step in range(200):
            dist.all_reduce(me.full(1))  # whose values nothing reads
            if len(counts) and step % 50 == 0:
                dist.all_reduce(x := me.full(1), async_op=True).wait()
                x.tolist()
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[2] - counts[0] < 800, counts  # what is in flight varies by a few hundred


def test_memory_stays_flat(monkeypatch):
    held, hear = [], Judge.hear

    def note(judge, rank, message):
        hear(judge, rank, message)
        held.append(len(judge._posted) + sum(len(host.inbox) + len(host.queued) for host in judge.hosts))

    monkeypatch.setattr(Judge, "hear", note)
    report = ag.check_torch(runs_long, ranks=2, trace=ag.Trace(max_spans=10), timeout=TIMEOUT)
    assert not report.findings and max(held) < 100


STUCK = """
import multiprocessing, signal, sys, threading
import asyncgert as ag

def stuck():
    print("ready")
    threading.Event().wait()

def forks():
    processes = [multiprocessing.get_context("fork").Process(target=stuck) for _ in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # the tests may run in a shell's background
    for line in sys.stdin:
        try:
            ag.check_torch(stuck, ranks=2) if line == "ranks\\n" else ag.check_torch(forks)
        except KeyboardInterrupt as interrupt:
            print(*interrupt.__notes__, "done", sep="\\n", flush=True)
"""


@contextmanager
def python(script):
    environment = os.environ | {"PYTHONPATH": str(Path(ag.__file__).parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options = {"env": environment, "text": True, "bufsize": 1, "start_new_session": True}
    with subprocess.Popen([sys.executable, script], **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def read_until(process, ending):
    lines = []
    while not lines or not lines[-1].endswith(f"{ending}\n"):
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


@pytest.mark.parametrize("how", ["ranks", "forks"])
def test_ctrl_c_says_where_each_rank_is_and_no_process_is_left(tmp_path, how):
    (script := tmp_path / "stuck.py").write_text(STUCK)
    with python(script) as parent:

        def start():
            print(how, file=parent.stdin)
            read_until(parent, "ready"), read_until(parent, "ready")
            return psutil.Process(parent.pid).children(recursive=True)

        for send in os.kill, os.killpg:
            before = start()
            send(parent.pid, signal.SIGINT)
            said = read_until(parent, "done")
            assert "rank 0 was running at" in said and "rank 1 was running at" in said
            assert sum(not is_alive(each) for each in before) == 2  # the rest are multiprocessing's servers
        children = start()
        parent.kill()
        while children := [each for each in children if is_alive(each)]:
            psutil.wait_procs(children, 0.05)


def test_a_script_without_a_guard_is_told_so(tmp_path, monkeypatch):
    script = tmp_path / "bare.py"
    script.write_text("import asyncgert as ag\ndef step(): pass\nag.check_torch(step, ranks=2)\n")
    monkeypatch.setitem(sys.modules, "__main__", main := type(sys)("__main__"))
    main.__file__ = str(script)
    with pytest.raises(ag.StateError, match='under `if __name__ == "__main__":`'):
        exec(script.read_text(), vars(main))
