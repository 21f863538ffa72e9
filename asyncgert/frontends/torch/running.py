"""One check from start to end: torch is changed, the program runs, and torch is put back."""

from __future__ import annotations

import _thread
import inspect
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from asyncgert.device import DeviceProfile
from asyncgert.errors import DeadlockError, DeviceArgumentError, DeviceError, StateError, UnsupportedError
from asyncgert.frontends.torch import bypasses, namespaces, subclasses
from asyncgert.frontends.torch.backward import ENGINE_EVENT
from asyncgert.frontends.torch.functions import FunctionMode
from asyncgert.frontends.torch.operators import OperatorMode
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import default_device, no_function_mode
from asyncgert.frontends.torch.shadows import TORCH_FOLDER
from asyncgert.frontends.torch.simulation import OWN_EVENT, Simulation
from asyncgert.frontends.torch.wording import reworded
from asyncgert.ordering.findings import Report
from asyncgert.source import calls, frames_of_threads, is_users
from asyncgert.trace import Trace

_ONE_AT_A_TIME = threading.Lock()
_DATA_PARALLEL = "torch.nn.parallel.parallel_apply"


def run_checked(fn: Callable[[], object], profile: str | DeviceProfile, trace: Trace, devices: int) -> Report:
    simulation = Simulation(profile, trace, devices)
    try:
        with _installed(simulation):
            result = fn()
    except BaseException as error:
        if Simulation.current is None:
            report = _report(simulation, trace)
            if is_finding(error):
                report.unchecked.append("the rest of the program, which that finding ended")
                return report
            for finding in report.findings:
                error.add_note(f"Before this, check_torch found a {finding}")
        raise
    if inspect.iscoroutine(result) or inspect.isgenerator(result):
        result.close()
        raise DeviceArgumentError(
            "`check_torch` needs a plain function; for a coroutine, pass `lambda: asyncio.run(main())`"
        )
    return _report(simulation, trace)


def is_finding(error: BaseException | None) -> bool:
    """Whether it is the error that goes with a finding, or was raised while one such was being handled."""
    while isinstance(error, Exception):
        if isinstance(error, DeviceError | DeadlockError) and error.finding is not None:
            return True
        error = error.__cause__ or error.__context__
    return False


@contextmanager
def _installed(simulation: Simulation) -> Iterator[None]:
    if not _ONE_AT_A_TIME.acquire(blocking=False):
        raise StateError(
            "a check is already running, and there is only one torch; run them one after another"
        )
    with Patches() as patches:
        patches.callback(_ONE_AT_A_TIME.release)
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

        try:
            namespaces.install(patches, simulation)
            bypasses.install(patches, simulation, functions)
            subclasses.install(patches, simulation, functions)
        except AttributeError as error:
            raise UnsupportedError(
                f"torch {torch.__version__} lacks something that a check needs: {error}. Use torch 2.13."
            ) from error
        _follow_threads(patches, simulation, lambda work: modes()(work))
        patches.callback(_restore_default_device, default_device())
        patches.enter_context(modes())
        yield


def _restore_default_device(device: torch.device | None) -> None:
    if default_device() != device:
        torch.set_default_device(device)


def _follow_threads(patches: Patches, simulation: Simulation, in_modes: Callable[[Any], Any]) -> None:
    """torch's modes hold for one thread, so each new thread enters them, and each job of a thread pool."""

    def start_thread(start: Callable[..., None], thread: Any) -> None:
        run = thread.run
        # DataParallel gives each of its threads a device, and joins them all, so their order cannot matter.
        is_sole_user = getattr(getattr(thread, "_target", None), "__module__", "") == _DATA_PARALLEL

        def run_checked() -> None:
            simulation.thread.is_sole_user = is_sole_user
            run()

        thread.run = in_modes(run_checked)
        start(thread)

    def start_bare_thread(start: Callable[..., int], work: Any, *args: Any) -> int:
        return start(in_modes(work), *args)

    def submit(submit: Callable[..., Any], pool: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, in_modes(work), *args, **kwargs)

    def start_process(start: Callable[..., None], process: Any) -> None:
        is_loaders_worker = str(getattr(process._target, "__module__", "")).startswith("torch.utils.data.")
        if not is_loaders_worker:
            simulation.skip("what another process does")
        start(process)

    for thread in _older_threads_of_torch_code():
        simulation.skip(f"what the thread {thread.name!r} does, as it is older than the check", False)
    patches.wrap(threading.Thread, "start", start_thread)
    patches.wrap(_thread, "start_new_thread", start_bare_thread)
    patches.wrap(ThreadPoolExecutor, "submit", submit)
    patches.wrap(BaseProcess, "start", start_process)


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


def _report(simulation: Simulation, trace: Trace) -> Report:
    device, kind = simulation.device, simulation.device_type
    with simulation, no_function_mode():
        for recording in simulation.recordings.values():
            recording.end()
            simulation.skip("a capture that never ended", with_line=False)
        simulation.look_at_aliases()
        simulation.catch_up()
        simulation.aliases.clear()
        simulation.shadows.live.clear()
    reword = partial(reworded, device_type=kind, has_peers=len(simulation.devices) > 1)
    findings = list(map(reword, device.findings))
    # The user cannot remove a needless wait of torch's own.
    warnings = [
        reword(each) for each in device.warnings if not each.ops[0].endswith((ENGINE_EVENT, OWN_EVENT))
    ]
    for finding in findings:
        trace.add_finding(finding.op_ids, str(finding))
    unchecked = list(simulation.unchecked)
    if not simulation.has_launched:
        unchecked.append(f"everything, as the program never put work on the {kind!r} device")
    return Report(findings, warnings, trace=trace, unchecked=unchecked)
