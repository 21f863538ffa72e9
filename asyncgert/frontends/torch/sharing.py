"""Device tensors that go to another process. They keep their place and their values, but not their order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any
from unittest import mock

import torch

from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import no_function_mode
from asyncgert.frontends.torch.shadows import Place, is_on_device
from asyncgert.frontends.torch.simulation import Simulation

SHARED = "the order of work on device tensors that are shared between processes"


def install(patches: Patches, simulation: Simulation) -> None:
    reducers = vars(ForkingPickler)["_extra_reducers"]
    ours = {kind: partial(_send, simulation, reducers[kind]) for kind in (torch.Tensor, torch.nn.Parameter)}
    patches.enter_context(mock.patch.dict(reducers, ours))


def _send(simulation: Simulation, reduce: Callable[..., Any], tensor: torch.Tensor) -> Any:
    with no_function_mode():
        if not is_on_device(shadow := simulation.shadows.of(tensor)):
            return reduce(tensor)
        simulation.skip(SHARED, with_line=False)
        simulation.await_values(tensor)
        return _receive, (*reduce(tensor), shadow.place)


def _receive(rebuild: Callable[..., Any], arguments: Any, place: Place) -> Any:
    with no_function_mode():
        tensor = rebuild(*arguments)
        if (simulation := Simulation.current) is not None and simulation.shadows.of(tensor) is None:
            with simulation:
                simulation.skip(SHARED, with_line=False)
                simulation.adopt(tensor.untyped_storage(), place)
    return tensor
