"""Autocast that tells the device's tensors from the host's.

torch casts in a layer of its dispatcher. There is one such layer for CUDA and one for the CPU, each with its
own switch and its own list of operators, and a tensor passes through the layer of its device. To torch all
ours are on the CPU, so `autocast("cuda")` would cast none of them, and `autocast("cpu")` all.

So when a switch is first turned on, we replace the kernels of its layer. The CPU's let device tensors pass.
CUDA's, through which we then send every tensor, cast only those. The switches stay torch's own, and an
operator outside `autocast` meets neither layer. The NPU uses CUDA's.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from asyncgert.frontends.torch import private
from asyncgert.frontends.torch.devices import place_of
from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.private import call_past_modes, no_function_mode
from asyncgert.frontends.torch.shadows import tensors_in
from asyncgert.frontends.torch.simulation import Simulation

Original = Callable[..., Any]
_CPU_LAYER, _CUDA_LAYER = torch.DispatchKey.AutocastCPU, torch.DispatchKey.AutocastCUDA

# CUDA's lists, as in ATen/autocast_mode.h. Every other operator of its layer gets its arguments in float32.
_IN_LOW_PRECISION = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
    prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention cudnn_convolution
    cudnn_convolution_transpose lstm gru rnn_tanh rnn_relu
"""
_IN_WIDEST_DTYPE = (
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)
_WITH_FLOAT32_RESULT = "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum"
# CUDA casts these inside cuDNN's operator, which the CPU never reaches.
_RECURRENT = [
    f"aten::{name}.{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
]


def install(patches: Patches, simulation: Simulation) -> None:
    layers = _Layers(simulation)
    patches.callback(layers.patches.close)
    if torch.is_autocast_enabled("cpu"):
        layers.replace(_CPU_LAYER)
    for name in "set_autocast_enabled", "set_autocast_cpu_enabled":
        patches.wrap(torch, name, layers.switch)
    patches.wrap(torch, "clear_autocast_cache", layers.clear_cache)
    if simulation.offers_npu:
        patches.wrap(torch.autocast, "__init__", partial(_begin_for_npu, simulation))
        for name in "is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype":
            patches.wrap(torch, name, _with_cuda_for_npu)


def _with_cuda_for_npu(original: Original, *args: Any, **kwargs: Any) -> Any:
    def renamed(value: Any) -> Any:
        return "cuda" if value == "npu" else value

    return original(*map(renamed, args), **{name: renamed(value) for name, value in kwargs.items()})


def _begin_for_npu(
    simulation: Simulation,
    init: Original,
    self: Any,
    device_type: Any,
    dtype: Any = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    """torch would turn CUDA's autocast off, as CUDA is not available."""
    is_simulated = isinstance(device_type, str) and place_of(simulation, device_type)
    init(self, "cuda" if is_simulated else device_type, dtype, enabled and not is_simulated, cache_enabled)
    if is_simulated:
        self._enabled = enabled


class _Layers:
    def __init__(self, simulation: Simulation) -> None:
        self.patches = Patches()
        self._simulation = simulation
        self._replaced: set[torch.DispatchKey] = set()
        self._lock = threading.Lock()
        # As on CUDA, a weight is cast once in an `autocast` block, so other streams may race with that cast.
        self._cast_weights: dict[int, tuple[Tensor, Tensor]] = {}  # each with its cast, by its id

    def switch(self, set_enabled: Original, *args: Any, **kwargs: Any) -> None:
        set_enabled(*args, **kwargs)
        for device_type, layer in ("cpu", _CPU_LAYER), ("cuda", _CUDA_LAYER):
            if torch.is_autocast_enabled(device_type):
                self.replace(layer)
        private.send_all_tensors_through(_CUDA_LAYER, torch.is_autocast_enabled("cuda"))

    def clear_cache(self, clear: Original) -> None:
        clear()
        self._cast_weights.clear()

    def replace(self, layer: torch.DispatchKey) -> None:
        with self._lock:
            if layer in self._replaced:
                return
            library = self.patches.enter_context(private.scoped_library("aten", "IMPL"))
            names = private.operators_with_kernel(layer) + (_RECURRENT if layer == _CUDA_LAYER else [])
            with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
                for name in names:
                    namespace, _, overload = name.partition("::")
                    if namespace == "aten":
                        packet, _, form = overload.partition(".")
                        operator = getattr(getattr(torch.ops.aten, packet), form or "default")
                        kernel = (
                            self._cpu_kernel(operator) if layer == _CPU_LAYER else self._cuda_kernel(operator)
                        )
                        library.impl(operator, kernel, layer.name, with_keyset=True)
            self._replaced.add(layer)

    def _cpu_kernel(self, operator: Any) -> Original:
        original = torch.library.get_kernel(operator, _CPU_LAYER)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            with no_function_mode():
                is_on_device = self._simulation.shadows.first_device(args) is not None
            if is_on_device:
                return _call_below(_CPU_LAYER, operator, args, kwargs)
            return original.call_boxed(keys, *args, **kwargs)

        return kernel

    def _cuda_kernel(self, operator: Any) -> Original:
        name = operator.overloadpacket.__name__
        is_low, is_widest, sets_result = (
            name in names.split() for names in (_IN_LOW_PRECISION, _IN_WIDEST_DTYPE, _WITH_FLOAT32_RESULT)
        )

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            dtypes = self._castable((*args, *kwargs.values()))
            if not dtypes:
                pass
            elif name == "binary_cross_entropy":
                raise RuntimeError(
                    "`binary_cross_entropy` and `BCELoss` are unsafe to autocast, so CUDA refuses them. "
                    "Use `binary_cross_entropy_with_logits` or `BCEWithLogitsLoss`."
                )
            elif sets_result:
                if private.named_arguments(operator, args, kwargs)["dtype"] is None:
                    kwargs["dtype"] = torch.float32
            else:
                is_lowered = is_low or (is_widest and torch.float32 not in dtypes.values())
                cast = partial(
                    self._cast, dtypes, torch.get_autocast_dtype("cuda") if is_lowered else torch.float32
                )
                args, kwargs = cast(args), {key: cast(value) for key, value in kwargs.items()}
            return _call_below(_CUDA_LAYER, operator, args, kwargs)

        return kernel

    def _castable(self, values: Any) -> dict[int, torch.dtype]:
        """The dtypes of the tensors that autocast may change, by their ids."""
        with no_function_mode():
            return {
                id(tensor): tensor.dtype
                for tensor in tensors_in(values)
                if tensor.is_floating_point()
                and tensor.dtype != torch.float64
                and self._simulation.on_device(tensor)
            }

    def _cast(self, dtypes: dict[int, torch.dtype], dtype: torch.dtype, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._cast(dtypes, dtype, each) for each in value]
        if dtypes.get(id(value), dtype) == dtype:
            return value
        with no_function_mode():
            is_weight = value.dtype == torch.float32 and value.requires_grad and private.is_whole_leaf(value)
        is_kept = is_weight and torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if is_kept and (kept := self._cast_weights.get(id(value))):
            return kept[1]
        cast = call_past_modes(torch.ops.aten.to.dtype, (), (value, dtype), {})
        if is_kept:
            self._cast_weights[id(value)] = value, cast
        return cast


def _call_below(layer: torch.DispatchKey, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with private.without_layers(torch.DispatchKeySet(layer)):
        return call_past_modes(operator, (), tuple(args), kwargs)
