"""The old types that name both a dtype and a device, such as `torch.cuda.FloatTensor` and `FloatStorage`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.simulation import active


class _TensorType(type):
    dtype: torch.dtype
    layout, is_cuda, is_sparse = torch.strided, True, False

    def __instancecheck__(cls, instance: object) -> bool:
        is_tensor = isinstance(instance, Tensor) and instance.dtype == cls.dtype
        return is_tensor and active().on_device(instance)  # type: ignore[arg-type]

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        """It takes sizes, or values, or the memory of a tensor or a storage."""
        return torch.empty(0, dtype=cls.dtype, device="cuda" if device is None else device).new(*args)


TENSOR_TYPES = {
    name: _TensorType(name, (), {"dtype": kind.dtype, "__module__": "torch.cuda"})
    for name, kind in vars(torch.cuda).items()
    if type(kind) is type(torch.FloatTensor)
}
STORAGE_TYPES = {
    name: kind
    for name, kind in vars(torch.cuda).items()
    if name.endswith("Storage") and isinstance(kind, type)
}


def _new_storage(kind: Any, *args: Any, wrap_storage: Any = None) -> Any:
    if wrap_storage is not None:
        return torch.TypedStorage(wrap_storage=wrap_storage, dtype=kind._dtype, _internal=True)  # type: ignore[no-untyped-call]
    return torch.empty(0, dtype=kind._dtype, device="cuda").new(*args)._typed_storage()  # type: ignore[no-untyped-call]


def _set_default_type(set_type: Callable[[Any], None], t: Any) -> None:
    """A type of the host takes back the default device that one of the device has set."""
    name = t if isinstance(t, str) else f"{t.__module__}.{t.__name__}"
    is_on_device = name.startswith(("torch.cuda.", "torch.npu."))
    set_type(f"torch.{name.rpartition('.')[2]}" if is_on_device else t)
    if is_on_device or torch.get_default_device().type != "cpu":
        torch.set_default_device("cuda" if is_on_device else None)


def install(patches: Patches) -> None:
    for kind in STORAGE_TYPES.values():
        patches.set(kind, "__new__", staticmethod(_new_storage))
    patches.wrap(torch, "set_default_tensor_type", _set_default_type)
