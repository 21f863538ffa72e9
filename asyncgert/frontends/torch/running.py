"""One check from start to end: torch is changed, the program runs, and torch is put back."""

from __future__ import annotations

import _thread
import inspect
import multiprocessing
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

import torch

from asyncgert.errors import DeadlockError, DeviceArgumentError, DeviceError, StateError
from asyncgert.frontends.torch import autocast, bypasses, sharing, subclasses
from asyncgert.frontends.torch.backward import ENGINE_EVENT
from asyncgert.frontends.torch.citing import line_outside_torch
from asyncgert.frontends.torch.distributed.install import install as install_backends
from asyncgert.frontends.torch.distributed.world import World
from asyncgert.frontends.torch.functions import FunctionMode
from asyncgert.frontends.torch.namespaces.install import install as install_namespaces
from asyncgert.frontends.torch.operators import OperatorMode
from asyncgert.frontends.torch.options import Options
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import default_device, no_function_mode
from asyncgert.frontends.torch.ranks.job import Job
from asyncgert.frontends.torch.ranks.launch import ranks_side, start_with_ticket
from asyncgert.frontends.torch.ranks.messages import Link, Ticket
from asyncgert.frontends.torch.ranks.outcome import Outcome
from asyncgert.frontends.torch.shadows import TORCH_FOLDER, is_on_device
from asyncgert.frontends.torch.simulation import OWN_EVENT, Simulation
from asyncgert.frontends.torch.triton.install import install as install_triton
from asyncgert.frontends.torch.versions import explained, fitting_torch
from asyncgert.frontends.torch.wording import reworded
from asyncgert.ordering.findings import Finding, Report
from asyncgert.source import boundary, calls, frames_of_threads, is_users
from asyncgert.trace import Trace

_ONE_AT_A_TIME = threading.Lock()
_NOT_RANKS = "torch.utils.data.", "multiprocessing.managers"
# The order of these modules' threads cannot matter. DataParallel gives each a device and joins them all, and
# those that load a model only make blocking uploads to new memory.
_INDEPENDENT_WORKERS = "torch.nn.parallel.parallel_apply", "transformers.core_model_loading"


class Check:
    """With a `link` it is a rank's. Without, it checks the processes that the program starts as well."""

    def __init__(self, options: Options, trace: Trace, link: Link | None = None) -> None:
        self.simulation = Simulation(options, trace)
        self.world = World(self.simulation, link)
        self.job = Job(options) if link is None else None
        self._trace, self._patches = trace, Patches()
        self._earlier_jobs: list[Job] = []  # whose processes have outlived the test that started them
        self._default_device = default_device()

    def begin(self) -> None:
        if not _ONE_AT_A_TIME.acquire(blocking=False):
            raise StateError(
                "a check is already running, and there is only one torch; run them one after another"
            )
        with Patches() as patches:
            patches.callback(_ONE_AT_A_TIME.release)
            self._install(patches)
            self._patches = patches.pop_all()

    def put_torch_back(self) -> None:
        self._patches.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        device = default_device()
        self.put_torch_back()
        try:
            yield
        finally:
            self.begin()
            _restore_default_device(device)

    @boundary
    def end_after(self, fn: Callable[[], object]) -> Outcome:
        """Call `fn`, put torch back, and give the verdict on this process."""
        error = None
        try:
            with self._patches:
                _refuse_unstarted(fn())
                with self.simulation:
                    self.simulation.look_at_early_arrays(is_last_look=True)
                self.world.finish()
        except BaseException as raised:
            error = explained(raised)
        report, simulation = self.take_report(), self.simulation
        simulation.aliases.clear()
        simulation.early_arrays.clear()
        simulation.shadows.live.clear()
        return Outcome(report, error, simulation.has_launched)

    def take_jobs(self, begin_anew: bool, stop: bool) -> list[Job]:
        """Those whose processes have all ended, or with `stop` all.

        With `begin_anew`, later processes get a job of their own, so one that lives on does not hide them.
        """
        if self.job is not None and self.job.ranks and (begin_anew or self.job.has_ended):
            self._earlier_jobs.append(self.job)
            self.job = Job(self.simulation.options)
        jobs = [job for job in self._earlier_jobs if stop or job.has_ended]
        for job in jobs:
            self._earlier_jobs.remove(job)
            job.end(wait=job.has_ended)
        return jobs

    def on_finding(self, tell: Callable[[Finding], object]) -> None:
        self.simulation.controls.checker.on_finding(lambda finding: tell(self._reworded(finding)))

    def _install(self, patches: Patches) -> None:
        simulation = self.simulation
        patches.set(Simulation, "current", simulation)
        functions = FunctionMode(simulation)
        operators = OperatorMode(simulation, functions)

        @contextmanager
        def modes() -> Iterator[None]:
            if functions.is_on():
                yield
            else:
                with functions, operators.on_this_thread():
                    yield

        with fitting_torch():
            install_namespaces(patches, simulation)
            bypasses.install(patches, simulation, functions)
            autocast.install(patches, simulation)
            subclasses.install(patches, simulation, functions)
            sharing.install(patches, simulation)
            install_triton(patches, simulation)
            install_backends(patches, simulation, self.world, functions.for_callbacks)
        _follow_threads(patches, simulation, lambda work: modes()(work))
        patches.wrap(BaseProcess, "start", self._start_process)
        for name in "terminate", "kill":
            patches.wrap(BaseProcess, name, self._terminate_process)
        if self.job is not None:
            patches.enter_context(self.job.interrupting())
        patches.callback(_restore_default_device, self._default_device)
        patches.enter_context(modes())

    def _start_process(self, start: Callable[..., None], process: Any) -> None:
        if str(getattr(process._target, "__module__", "")).startswith(_NOT_RANKS):
            start(process)
        elif self.job is None or Simulation.current is None:
            self.simulation.skip("what a process does that a rank has started")
            start(process)
        elif (process._start_method or multiprocessing.get_start_method()) == "fork":
            self.job.start(process, partial(self._fork, start, process))
        else:
            self.job.start(process, partial(start_with_ticket, partial(start, process)))

    def _terminate_process(self, terminate: Callable[..., None], process: Any) -> None:
        if self.job is not None and Simulation.current is not None:
            for job in self.job, *self._earlier_jobs:
                job.before_terminating(process)
        terminate(process)

    def _fork(self, start: Callable[..., None], process: Any, ticket: Ticket) -> None:
        run = process.run
        if any(map(is_on_device, list(self.simulation.shadows.live.values()))):
            self.simulation.skip("what a forked process does with the device tensors that it inherits")

        def run_as_rank() -> None:
            self.put_torch_back()  # the copy of this check gives way to one of the rank's own
            ranks_side("run_forked_rank")(ticket, run)

        with mock.patch.object(process, "run", run_as_rank):
            start(process)

    def take_report(self, synchronize: bool = False) -> Report:
        """On what has happened since the last one. With `synchronize`, later work follows all that."""
        simulation, device = self.simulation, self.simulation.device
        with simulation, no_function_mode():
            if synchronize or Simulation.current is None:
                while simulation.recordings:
                    simulation.recordings.popitem()[1].end()
                    simulation.controls.abandon_captures()
                    simulation.skip("a capture that never ended", with_line=False)
            if synchronize:
                simulation.look_at_early_arrays(is_last_look=True)
            for each in simulation.devices if synchronize else ():
                with suppress(DeviceError, DeadlockError):  # which are findings too
                    simulation.synchronize(each)
            simulation.look_at_aliases()
            simulation.catch_up()
        findings = list(map(self._reworded, device.findings))
        # The user cannot remove a needless wait of torch's own.
        warnings = [each for each in device.warnings if not each.ops[0].endswith((ENGINE_EVENT, OWN_EVENT))]
        for finding in findings:
            self._trace.add_finding(finding.op_ids, str(finding))
        if self.world.lone is not None:
            findings += self.world.lone.take_findings()
        warnings = list(map(self._reworded, warnings))
        report = Report(findings, warnings, trace=self._trace, unchecked=list(simulation.unchecked))
        report.coverage = simulation.coverage.streams()
        simulation.controls.checker.forget_findings()
        simulation.coverage.launches.clear()
        simulation.unchecked.clear()
        return report

    def _reworded(self, finding: Finding) -> Finding:
        simulation = self.simulation
        # All ranks run one script, so a fix must not name the device that is this one's own.
        is_implied = self.job is None or len(simulation.devices) == 1
        current = simulation.thread.device if is_implied else None
        return reworded(finding, simulation.device_type, current, simulation.naming)


def run_here(fn: Callable[[], object], options: Options, trace: Trace) -> tuple[Outcome, Job]:
    check = Check(options, trace)
    assert check.job is not None
    check.begin()
    outcome = check.end_after(fn)
    check.job.end(wait=outcome.error is None)
    return outcome, check.job


def _refuse_unstarted(result: object) -> None:
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise DeviceArgumentError(
            "`check_torch` needs a plain function; for a coroutine, pass `lambda: asyncio.run(main())`"
        )


def _restore_default_device(device: torch.device | None) -> None:
    if default_device() != device:
        torch.set_default_device(device)


def _follow_threads(patches: Patches, simulation: Simulation, in_modes: Callable[[Any], Any]) -> None:
    """torch's modes hold for one thread, so each new thread enters them, and each job of a thread pool."""

    def as_worker(run: Any, target: object) -> Any:
        origin = line_outside_torch().cited(simulation.thread.origin)

        def run_checked(*args: Any, **kwargs: Any) -> Any:
            simulation.thread.is_sole_user = getattr(target, "__module__", "") in _INDEPENDENT_WORKERS
            simulation.thread.origin = origin
            return run(*args, **kwargs)

        return in_modes(run_checked)

    def start_thread(start: Callable[..., None], thread: Any) -> None:
        thread.run = as_worker(thread.run, getattr(thread, "_target", None))
        start(thread)

    def start_bare_thread(start: Callable[..., int], work: Any, *args: Any) -> int:
        return start(as_worker(work, work), *args)

    def submit(submit: Callable[..., Any], pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, as_worker(work, work), *args, **kwargs)

    for thread in _older_threads_of_torch_code():
        simulation.skip(f"what the thread {thread.name!r} does, as it is older than the check", False)
    patches.wrap(threading.Thread, "start", start_thread)
    patches.wrap(_thread, "start_new_thread", start_bare_thread)
    patches.wrap(ThreadPoolExecutor, "submit", submit)


def _older_threads_of_torch_code() -> Iterator[threading.Thread]:
    """A running thread cannot be given our modes. That matters only if it is in code that imports torch."""
    frames = frames_of_threads()
    for thread in set(threading.enumerate()) - {threading.current_thread(), threading.main_thread()}:
        frame = frames.get(thread.ident or 0)
        if frame is not None and any(
            is_users(caller.f_code, TORCH_FOLDER) and caller.f_globals.get("torch") is torch
            for caller in calls(frame)
        ):
            yield thread
