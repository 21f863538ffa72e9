"""Which operators make the host wait for the current stream.

An operator waits when its C++ code needs a value from the device: a count that gives the result its shape,
an error code, or a tensor that it takes as a plain number. An ordinary upload of a CPU argument waits too.
Many return early, as for an empty input, and then do not. The CPU's kernels show none of this, so these
tables hold what the source of torch and of torch_npu says.

A wait that is wrongly counted hides races. So one that depends on the chip or on the choice of a library,
such as MAGMA's, is left out: a program cannot rely on it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from asyncgert.frontends.torch.private import input_shape, node_name, saved_dim
from asyncgert.frontends.torch.regions import is_mask

_LONGEST_FUSED_MODE = 2048


@dataclass(frozen=True, slots=True)
class Arguments:
    """Those of one call, by their names in the operator's schema. One that this overload lacks is None."""

    values: Mapping[str, Any]
    on_device: Callable[[Tensor], bool]

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name)

    def has_elements(self, name: str) -> bool:
        return isinstance(value := self[name], Tensor) and value.numel() > 0

    def is_on_device(self, name: str) -> bool:
        return isinstance(value := self[name], Tensor) and self.on_device(value)

    @property
    def indices(self) -> list[Tensor]:
        return [index for index in self["indices"] if index is not None]


@dataclass(frozen=True, slots=True)
class Wait:
    applies: Callable[[Arguments], bool] = lambda call: True
    is_last: bool = False  # otherwise kernels follow it, and the results are not ready on return


def _unless_empty(name: str, is_last: bool = False) -> Wait:
    return Wait(lambda call: call.has_elements(name), is_last)


def _if_on_device(*names: str) -> Wait:
    return Wait(lambda call: any(map(call.is_on_device, names)))


def _compares_values(call: Arguments) -> bool:
    """`equal` knows its answer without them if the shapes differ, or if both are the same view."""
    one, other = call["self"], call["other"]
    is_same_view = (
        one.is_set_to(other)
        and one.dtype == other.dtype
        and (one.is_conj(), one.is_neg()) == (other.is_conj(), other.is_neg())
    )
    return one.shape == other.shape and one.numel() > 0 and not is_same_view


def _sorts_to_find_members(call: Arguments) -> bool:
    """`isin` calls `unique` when it has many candidates. The bound is torch's."""
    if not call.has_elements("elements") or call["assume_unique"]:
        return False
    few = int(10 * call["elements"].numel() ** 0.145)
    return call.has_elements("test_elements") and call["test_elements"].numel() >= few


def _fills_by_mask(call: Arguments) -> bool:
    """`x[mask] = number` becomes a `masked_fill_`, which need not count the mask."""
    [mask, *others] = call.indices
    is_one_mask = not others and is_mask(mask) and call.on_device(mask)
    is_number = call["values"].numel() == 1 and not call.is_on_device("values")
    return is_one_mask and is_number and not call["accumulate"]


def _cuda_prepares_indices(call: Arguments) -> bool:
    """It counts a mask on the device, and uploads positions. A CPU mask goes through pinned memory."""
    return any(
        call.on_device(index) if is_mask(index) else not call.on_device(index) and index.numel() > 0
        for index in call.indices
    )


def _npu_prepares_indices(call: Arguments) -> bool:
    """It uploads every index, and then counts the masks."""
    return any(is_mask(index) or (not call.on_device(index) and index.numel() > 0) for index in call.indices)


def _cuda_assigns(call: Arguments) -> bool:
    uploads_value = call["values"].dim() == 0 and not call.is_on_device("values")
    return not _fills_by_mask(call) and (uploads_value or _cuda_prepares_indices(call))


def _npu_assigns(call: Arguments) -> bool:
    return not _fills_by_mask(call) and _npu_prepares_indices(call)


def _has_long_slices(call: Arguments) -> bool:
    tensor = call["self"]
    return bool(tensor.numel() and tensor.dim() and tensor.shape[call["dim"]] > _LONGEST_FUSED_MODE)


_INDEX = ["index", "_unsafe_index"]
_INDEX_PUT = ["index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"]
_UNIQUE = ["_unique", "_unique2", "unique_consecutive", "unique_dim", "unique_dim_consecutive"]

_BOTH: Mapping[str, Wait] = {
    **dict.fromkeys(["_local_scalar_dense", "allclose", "_linalg_check_errors"], Wait(is_last=True)),
    **dict.fromkeys(["nonzero", "masked_select", "masked_scatter_backward"], Wait()),
    **dict.fromkeys(["index_fill", "index_fill_"], _if_on_device("value")),
    **dict.fromkeys(["linspace", "logspace"], _if_on_device("start", "end")),
    "bincount": _unless_empty("self"),
    "histc": Wait(lambda call: call.has_elements("self") and call["min"] == call["max"]),
    "normal": Wait(lambda call: call.is_on_device("std") and call.has_elements("std")),
    "repeat_interleave": Wait(lambda call: call.has_elements("repeats") and call["output_size"] is None),
}

ON_CUDA: Mapping[str, Wait] = {
    **_BOTH,
    **dict.fromkeys(_INDEX, Wait(_cuda_prepares_indices)),
    **dict.fromkeys(_INDEX_PUT, Wait(_cuda_assigns)),
    **dict.fromkeys(_UNIQUE, _unless_empty("self")),
    **dict.fromkeys(["masked_fill", "masked_fill_"], _if_on_device("value")),
    **dict.fromkeys(["_ctc_loss", "_ctc_loss_backward"], Wait()),
    **dict.fromkeys(  # the answer for an empty input is a NaN from the CPU
        ["median", "nanmedian"], Wait(lambda call: call["dim"] is None and not call.has_elements("self"))
    ),
    "equal": Wait(_compares_values, is_last=True),
    "where": Wait(lambda call: not all(map(call.is_on_device, ("condition", "self", "other")))),
    "isin": Wait(_sorts_to_find_members),
    "mode": Wait(_has_long_slices),
    "searchsorted": _unless_empty("sorter"),
    "segment_reduce": Wait(lambda call: call["lengths"] is not None and not call["unsafe"]),
    "_nested_tensor_from_mask_left_aligned": Wait(is_last=True),
    # Linear algebra reads its error codes.
    **dict.fromkeys(["linalg_lstsq", "cholesky_inverse"], Wait(is_last=True)),
    **dict.fromkeys(["_linalg_svd", "_linalg_eigh"], _unless_empty("A", is_last=True)),
    **dict.fromkeys(["linalg_eig", "linalg_eigvals", "_linalg_eigvals"], Wait()),
    **dict.fromkeys(["cholesky", "linalg_pinv"], _unless_empty("self")),
    **dict.fromkeys(
        ["linalg_inv_ex", "_linalg_solve_ex"], Wait(lambda call: call["check_errors"], is_last=True)
    ),
    **dict.fromkeys(
        ["linalg_cholesky_ex", "linalg_lu_factor_ex", "linalg_ldl_factor_ex"],
        Wait(lambda call: call["check_errors"] and any(map(call.has_elements, ("self", "A"))), is_last=True),
    ),
    "linalg_matrix_exp": Wait(lambda call: call.has_elements("self") and call["self"].shape[-1] > 1),
    # Quantisation reads its scales and ranges.
    **dict.fromkeys(["quantize_per_tensor_dynamic", "_fake_quantize_learnable_per_channel_affine"], Wait()),
    **dict.fromkeys(
        [
            "quantize_per_tensor",
            "_fake_quantize_learnable_per_tensor_affine",
            "_fake_quantize_learnable_per_tensor_affine_backward",
        ],
        _if_on_device("scale", "zero_point"),
    ),
    "fake_quantize_per_channel_affine_cachemask": Wait(
        lambda call: not call["zero_point"].is_floating_point()
    ),
    "_fused_moving_avg_obs_fq_helper": Wait(lambda call: call["per_row_fake_quant"]),
}

ON_NPU: Mapping[str, Wait] = {
    **_BOTH,
    **dict.fromkeys(_INDEX, Wait(_npu_prepares_indices)),
    **dict.fromkeys(_INDEX_PUT, Wait(_npu_assigns)),
    **dict.fromkeys(_UNIQUE, Wait()),
    "equal": Wait(is_last=True),
    "_ctc_loss": Wait(lambda call: call.is_on_device("input_lengths") or call.is_on_device("target_lengths")),
}


def derivative_waits(node: Any) -> bool:
    """Whether an autograd node begins with a wait that we would not see.

    Under a mode such as ours, torch computes these derivatives in another way, which needs no wait.
    """
    name = node_name(node)
    if name == "MaskedFillBackward1":  # it selects the gradient of the value
        return node.next_functions[1][0] is not None
    if name not in ("ProdBackward0", "ProdBackward1", "CumprodBackward0"):  # these look for zeros
        return False
    shape = input_shape(node)
    if not shape or name != "CumprodBackward0":
        return bool(shape)
    return bool(0 not in shape and shape[saved_dim(node)] > 1)
