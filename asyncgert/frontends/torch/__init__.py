"""PyTorch's stream code, on the simulated device. torch is an extra, so it is imported on first use.

To torch every tensor stays on the CPU, and every operator really runs there. We keep a shadow of each storage
that the program believes to be on the device, and tell the device which bytes each operator touched. The
device's checker does the rest. For `y = x * 2`:

    functions.py   sees the Python call, and takes out a `device="cuda"` if there is one
    operators.py   sees `aten.mul`, runs it, and works out that it read `x` and wrote `y`
    simulation.py  gives `y` a shadow, and launches an empty kernel with those reads and writes

`running.py` puts all that in place for the length of one check, along with our stand-ins for `torch.cuda`.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from asyncgert.device import DeviceProfile
from asyncgert.errors import DeviceArgumentError
from asyncgert.frontends.torch.options import Options, Patterns, Queries, checked_options
from asyncgert.frontends.torch.versions import is_tested, require_torch
from asyncgert.ordering.findings import Report
from asyncgert.trace import Trace

if TYPE_CHECKING:
    from torch import Tensor

    from asyncgert.frontends.torch.ranks.outcome import Outcome

_SPANS_KEPT = 2000


def check_torch(
    fn: Callable[[], object],
    profile: str | DeviceProfile = "cuda",
    *,
    trace: Trace | None = None,
    devices: int = 1,
    ranks: int | None = None,
    timeout: float | None = None,
    queries: Queries = "clock",
    shapes_only: bool = False,
    ignore: Patterns = (),
) -> Report:
    """Call `fn()`, ordinary `torch.cuda` or `torch.npu` code, on the CPU, and judge the order of its work.

    `device_count()` is `devices`. With `ranks`, so many processes each call `fn`, as under torchrun. They are
    stopped after `timeout` seconds, as are processes that `fn` starts, and TimeoutError says where each was.
    `queries` says what `query()` answers for unfinished work. With `shapes_only`, large float tensors get no
    values. Findings with a site in a file that matches a glob of `ignore` go into the report's `ignored`.

    The report's `unchecked` lists what could not be modelled. Its `trace` is the one given, or else has the
    newest few thousand spans. An exception of `fn` passes through, with the findings so far as notes, unless
    it is itself a finding, as a deadlock is.

    Raises:
        UnsupportedError: `fn` needs something that it cannot go on without, such as one more device.
    """
    outcome = outcome_of(
        fn, checked_options(profile, devices, ranks, timeout, queries, shapes_only, ignore), trace
    )
    if outcome.error is None:
        return outcome.report
    for finding in outcome.report.findings:
        outcome.error.add_note(f"Before this, check_torch found a {finding}")
    raise outcome.error


def outcome_of(fn: Callable[[], object], options: Options, trace: Trace | None) -> Outcome:
    """`check_torch`, for a caller that wants the report even if the program fails."""
    if not callable(fn):
        raise DeviceArgumentError(f"`check_torch` needs a function, not {fn!r}; pass it without calling it")
    trace = Trace(_SPANS_KEPT) if trace is None else trace
    options = replace(options, max_spans=trace.recorder().bound)
    if options.ranks is None or not is_tested():  # otherwise only the ranks need to import torch
        require_torch("Checking PyTorch code")
    from asyncgert.frontends.torch.ranks import launch, outcome

    suite = sys.modules.get(f"{__name__}.suite")  # imported only by `pytest --check-torch`
    with suite.SuiteCheck.current.set_aside() if suite and suite.SuiteCheck.current else nullcontext():
        if options.ranks is None:
            from asyncgert.frontends.torch.running import run_here

            result, job = run_here(fn, options, trace)
        else:
            result, job = launch.run_ranks(fn, options.ranks, options)
    result.report.trace = trace
    outcome.add_ranks(result, job)
    options.set_ignored_aside(result.report)
    if not result.has_launched:
        kind = "npu" if options.profile.vendor == "ascend" else "cuda"
        result.report.unchecked.append(f"everything, as the program never put work on the {kind!r} device")
    return result


def torch_launch(
    body: Callable[..., Any] | None,
    reads: Iterable[Tensor] = (),
    writes: Iterable[Tensor] = (),
    name: str | None = None,
) -> Any:
    """Stand in for a custom kernel on the current stream, which touches just `reads` and `writes`.

    It returns `body(*reads, *writes)`, or `body()` if that takes no arguments; None does no work. Outside
    `check_torch` that call is all that it does.
    """
    require_torch("Checking PyTorch code")
    from asyncgert.frontends.torch.kernels import launch_kernel, tensor_list

    if body is not None and not callable(body):
        raise DeviceArgumentError(f"a launch needs a function, or None for no work, not {body!r}")
    read, written = tensor_list(reads, "reads"), tensor_list(writes, "writes")

    def work() -> Any:
        if body is None:
            return None
        return body(*read, *written) if _takes_arguments(body) else body()

    return launch_kernel(work, read, written, name or getattr(body, "__name__", "kernel"))


def _takes_arguments(body: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(body).parameters.values()
    except ValueError:  # a built-in
        return True
    return any(parameter.default is parameter.empty for parameter in parameters)
