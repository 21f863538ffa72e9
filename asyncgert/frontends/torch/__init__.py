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
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from asyncgert.arguments import checked_count
from asyncgert.device import DeviceProfile
from asyncgert.errors import DeviceArgumentError
from asyncgert.extras import require_extra
from asyncgert.ordering.findings import Report
from asyncgert.trace import Trace

if TYPE_CHECKING:
    from torch import Tensor

_SPANS_KEPT = 2000


def check_torch(
    fn: Callable[[], object],
    profile: str | DeviceProfile = "cuda",
    *,
    trace: Trace | None = None,
    devices: int = 1,
) -> Report:
    """Call `fn()`, ordinary `torch.cuda` or `torch.npu` code, on the CPU, and judge the order of its work.

    The report's `unchecked` lists what could not be modelled. Its `trace` is the one given, or else has the
    newest few thousand spans. An exception of `fn` passes through, with the findings so far as notes, unless
    it is itself a finding, as an illegal capture is. `device_count()` is `devices`.

    Raises:
        UnsupportedError: `fn` needs something that it cannot go on without, such as one more device.
    """
    if not callable(fn):
        raise DeviceArgumentError(f"`check_torch` needs a function, not {fn!r}; pass it without calling it")
    devices = checked_count(devices, "`devices`", DeviceArgumentError)
    require_extra("torch", "Checking PyTorch code")
    from asyncgert.frontends.torch.running import run_checked

    return run_checked(fn, profile, Trace(_SPANS_KEPT) if trace is None else trace, devices)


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
    require_extra("torch", "Checking PyTorch code")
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
