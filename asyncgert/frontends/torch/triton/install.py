"""Changes to Triton for the length of a check. This module does not import it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.simulation import Simulation


def install(patches: Patches, simulation: Simulation) -> None:
    patch = partial(_patch, patches.enter_context(Patches()), simulation)
    if (triton := sys.modules.get("triton")) is not None:
        patch(triton)
    else:
        sys.meta_path.insert(0, watcher := _ImportWatcher(patch))
        patches.callback(watcher.stop)


class _ImportWatcher:
    def __init__(self, on_import: Callable[[ModuleType], None]) -> None:
        self._on_import, self._is_finding = on_import, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "triton" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self._on_import(module)

        spec.loader.exec_module = exec_module
        found: ModuleSpec = spec
        return found

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def _patch(patches: Patches, simulation: Simulation, triton: Any) -> None:
    if "triton.runtime.autotuner" not in sys.modules:  # a library's placeholder for a missing Triton
        return
    tuners: set[Any] = set()

    def run(own_run: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        if Simulation.current is not simulation:
            return own_run(kernel, *args, **kwargs)
        try:
            from asyncgert.frontends.torch.triton.launches import launch
        except (ImportError, AttributeError) as error:
            simulation.refuse(f"a kernel of Triton {triton.__version__} ({error})", "Use Triton 3.7.")
        return launch(simulation, kernel, *args, **kwargs)

    def tune(own_run: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Nothing can be timed, so the first configuration wins. That choice must not outlast the check."""
        if tuner not in tuners:
            tuners.add(tuner)
            patches.set(tuner, "cache", {})
            patches.set(tuner, "cache_results", False)
            patches.set(tuner, "_bench", lambda *args, **kwargs: [1.0, 1.0, 1.0])
        return own_run(tuner, *args, **kwargs)

    patches.wrap(triton.JITFunction, "run", run)
    if hasattr(triton, "knobs") and triton.knobs.runtime.interpret:  # `TRITON_INTERPRET=1`
        patches.wrap(importlib.import_module("triton.runtime.interpreter").InterpretedFunction, "run", run)
    patches.wrap(triton.runtime.Autotuner, "run", tune)
    patches.set(triton.runtime.driver, "_active", _driver(triton))


def _driver(triton: Any) -> SimpleNamespace:
    """Triton's own would load CUDA's library. Programs ask it about the card, to size their grids."""

    def target() -> Any:
        major, minor = torch.cuda.get_device_capability()
        return triton.backends.compiler.GPUTarget("cuda", 10 * major + minor, 32)

    def properties(device: int) -> dict[str, int]:
        return {
            "multiprocessor_count": torch.cuda.get_device_properties(device).multi_processor_count,
            "max_shared_mem": 163 << 10,
            "max_num_regs": 1 << 16,
            "warpSize": 32,
        }

    return SimpleNamespace(
        get_current_target=target,
        get_current_device=lambda: torch.cuda.current_device(),
        set_current_device=lambda device: torch.cuda.set_device(device),
        get_current_stream=lambda device=None: torch.cuda.current_stream(device).cuda_stream,
        get_device_capability=lambda device=None: torch.cuda.get_device_capability(device),
        get_active_torch_device=lambda: torch.device("cuda", torch.cuda.current_device()),
        get_device_interface=lambda: torch.cuda,
        get_benchmarker=lambda: triton.testing.do_bench,
        get_empty_cache_for_benchmark=lambda: None,
        clear_cache=lambda cache: None,
        utils=SimpleNamespace(get_device_properties=properties),
    )
