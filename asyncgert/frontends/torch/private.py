"""The private parts of torch that we call, under plain names. Those that we replace are in `bypasses.py`,
`autocast.py`, `namespaces/`, `randomness.py` and `subclasses.py`. A new version of torch is most
likely to break these.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._higher_order_ops.out_dtype import out_dtype_dense
from torch._subclasses import fake_tensor
from torch.utils import _device, _pytree

# Inside these, our own calls of torch are not taken for the program's.
no_function_mode = torch._C.DisableTorchFunction
no_operator_mode = torch._C._DisableTorchDispatch
no_autocast = torch._C._DisableAutocast
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
has_function_mode = torch._C._is_torch_function_mode_enabled
push_operator_mode = torch._C._push_on_torch_dispatch_stack
pop_operator_mode = torch._C._pop_torch_dispatch_stack

subclasses_have_a_say = (
    torch._C._is_torch_function_enabled
)  # false while one calls on to torch's own function
# Takes a function, `()` and its arguments, and calls it past the function modes, which stay on inside it.
call_past_modes: Callable[..., Any] = torch._C._skip_one_hop_torch_function
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
is_below_autograd = partial(
    torch._C._dispatch_tls_is_dispatch_key_excluded, torch.DispatchKey.AutogradFunctionality
)

FakeTensor = fake_tensor.FakeTensor
fake_mode = partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)  # or None

# Autograd numbers its nodes in the order in which each thread makes them.
next_node_number = torch._C._autograd._get_sequence_nr
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
running_node = torch._C._current_autograd_node
node_of = torch.autograd.graph._get_grad_fn_or_grad_acc
Accumulator = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]

Operator = torch._ops.OpOverload
arguments_of: Callable[[Any], Any] = attrgetter("_schema.arguments")
storage_key: Callable[[UntypedStorage], int] = attrgetter("_cdata")  # the same for each object of one storage
generator_key: Callable[[torch.Generator], int] = attrgetter("_cdata")
overrides_stale_streams = torch._C._override_stale_capture_stream
parse_to = torch._C._nn._parse_to
to_copy = torch.ops.aten._to_copy
pinned_copy = torch.ops.aten._pin_memory
device_query = torch.ops.prim.device.default  # how C++ asks a subclass where it is
run_with_out_dtype = out_dtype_dense
negated_view = torch._neg_view
map_leaves = _pytree.tree_map


@contextmanager
def unobserved() -> Iterator[None]:
    with no_function_mode(), no_operator_mode():
        yield


@contextmanager
def as_kernels() -> Iterator[None]:
    """For calls that only compute values: autograd and autocast have had their say already."""
    with unobserved(), no_autocast(), torch.inference_mode():
        yield


def has_operator_mode() -> bool:
    """False inside an operator that a mode is running, and when `unobserved`."""
    is_off = torch._C._dispatch_tls_is_dispatch_key_excluded(torch.DispatchKey.Python)
    return not is_off and torch._C._len_torch_dispatch_stack() > 0


def bytes_of(storage: UntypedStorage) -> Tensor:
    """Call this `unobserved`."""
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def default_device() -> torch.device | None:
    return _device.CURRENT_DEVICE


def takes_default_device(function: Any) -> bool:
    return function in _device._device_constructors()


def is_composite(operator: Any) -> bool:
    """Whether on the CPU it is only a sequence of other operators."""
    name, has_kernel = operator.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, torch.DispatchKey.CompositeImplicitAutograd)
        and not has_kernel(name, torch.DispatchKey.CPU)
    )


def run_parts(composite: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return composite._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def fills_new_memory() -> bool:
    """Deterministic mode fills it with NaN, or with the largest integer."""
    return (
        torch._C._get_deterministic_algorithms() and torch._C._get_deterministic_fill_uninitialized_memory()
    )


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    """None for a tensor without one plain storage, such as a sparse one."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        functorch = torch._C._functorch
        is_wrapped = functorch.is_functorch_wrapped_tensor(tensor)
        return storage_of(functorch.get_unwrapped(tensor)) if is_wrapped else None


def has_bytes(tensor: Tensor) -> bool:
    with no_function_mode():
        try:
            return tensor.data_ptr() != 0
        except RuntimeError:
            return False


def node_name(node: Any) -> str:
    """Asked of the class, as a custom function's node is its `ctx`, which may hold a `name` of its own."""
    name: str = type(node).name(node)
    return name.rpartition("::")[2]


def input_shape(node: Any) -> Any:
    """That of the first input of an autograd node's forward operator."""
    producer, slot = node.next_functions[0]
    return producer._input_metadata[slot].shape


def saved_dim(node: Any) -> int:
    return ctypes.c_int64(node._saved_dim).value  # a negative one is shown unsigned


# For autocast, which is a layer of the dispatcher

without_layers = torch._C._ExcludeDispatchKeyGuard
send_all_tensors_through = torch._C._dispatch_tls_set_dispatch_key_included


def operators_with_kernel(layer: torch.DispatchKey) -> list[str]:
    return list(torch._C._dispatch_get_registrations_for_dispatch_key(layer.name))


def is_whole_leaf(tensor: Tensor) -> bool:
    return tensor.is_leaf and not tensor._is_view()


# For process groups

no_torch_function = torch._C._disabled_torch_function_impl
scoped_library = torch.library._scoped_library
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of them, in order."""
    defaults = {argument.name: argument.default_value for argument in arguments_of(operator)}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def result_count(operator: Any) -> int:
    return len(operator._schema.returns)


def own_kernel(operator: Any) -> Callable[..., Any] | None:
    """What runs it on the CPU, without passing through our mode again."""
    for key in torch.DispatchKey.CPU, torch.DispatchKey.CompositeExplicitAutograd:
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
            return partial(operator._op_dk, key)
    return None


def idle_backend(rank: int, size: int) -> Any:
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def set_up_group(group: Any, name: str, description: str, kind: Any) -> None:
    group._set_default_backend(kind)
    group._set_group_name(name)
    group._set_group_desc(description)


def register_backend(group: Any, device: Any, kind: Any, backend: Any) -> None:
    group._register_backend(device, kind, backend)
