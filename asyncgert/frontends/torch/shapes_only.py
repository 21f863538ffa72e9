"""Running operators without the values of large float tensors.

Such a tensor is still an ordinary CPU tensor, so its views, its byte ranges and its death are those of a full
run. But nothing reads or writes its memory, which therefore costs nothing. Each storage is one of these:

    computed    its values are right
    blank       it is large, and its memory is left alone
    made up     it has harmless values in place of those that would have come from a blank one

    logits = x @ w            # `w` is blank, so this is skipped, and `logits` is blank too
    token = logits.argmax()   # skipped as well; `token` is made up: 0
    following = token + 1     # really runs, and is made up: 1
    following.item()          # may steer the program, so it is listed as unchecked

Small operators do run on made-up values, so that what programs count on still holds: a sort gives a
permutation, and counts add up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from asyncgert.frontends.torch.outlines import Layout, Outline, outline_of, with_tensors
from asyncgert.frontends.torch.private import as_kernels, named_arguments, storage_of, unobserved
from asyncgert.frontends.torch.schemas import Schema, schema_of
from asyncgert.frontends.torch.shadows import tensors_in

LARGE = 1 << 20  # bytes

_OVERWRITE = {"copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_"}
_RANKINGS = {"topk", "sort"}
_TRUE = ("aten::all", "aten::ne.Scalar", "aten::eq.Tensor")  # so that a test for finite values passes
_SOURCES = {"masked_select", "_ctc_loss", "_pack_padded_sequence"}  # the first argument gives no shape
_INDICES = {"index", "indices"}


class Unknown(Enum):
    BLANK = "blank"
    MADE_UP = "made up"


class ShapesOnly:
    """Call its methods with the function mode off."""

    def __init__(self, skip: Callable[[str], object]) -> None:
        self._skip = skip
        self._unknown: WeakKeyDictionary[UntypedStorage, Unknown] = WeakKeyDictionary()

    def state(self, tensor: Tensor | UntypedStorage) -> Unknown | None:
        """None if it was computed."""
        storage = storage_of(tensor) if isinstance(tensor, Tensor) else tensor
        return None if storage is None else self._unknown.get(storage)

    def mark(self, tensor: Tensor, state: Unknown) -> None:
        if (storage := storage_of(tensor)) is not None and self._unknown.get(storage) is not Unknown.BLANK:
            self._unknown[storage] = state

    def takes_no_values(self, tensor: Tensor) -> bool:
        """Whether a write to it is left out."""
        is_large = _is_float(tensor) and tensor.untyped_storage().nbytes() >= LARGE
        return is_large or self.state(tensor) is Unknown.BLANK

    def is_skipped(self, tensor: Tensor) -> bool:
        """Whether it is too large to be worked on."""
        return tensor.nbytes >= LARGE and (_is_float(tensor) or self.state(tensor) is Unknown.BLANK)

    def steers(self, name: str, tensors: Iterable[Tensor | UntypedStorage]) -> None:
        """The host gets these values, or they pick the bytes that are touched."""
        if any(map(self.state, tensors)):
            self._skip(f"what depends on `{name}` of values that shapes-only mode never computed")

    def readable(self, tensor: Tensor) -> Tensor:
        """For a blank one, harmless values that take no memory."""
        if self.state(tensor) is not Unknown.BLANK:
            return tensor
        with unobserved():
            return torch.full((), int(_is_float(tensor)), dtype=tensor.dtype).expand(tensor.shape)

    def expose(self, tensor: Tensor) -> None:
        """Its very memory is about to be read, so a blank one gets zeros."""
        if self.state(tensor) is Unknown.BLANK:
            with as_kernels():
                tensor.data.fill_(0)

    def overwrite_with_unknown(self, tensor: Tensor) -> None:
        if tensor.nbytes >= LARGE or self.takes_no_values(tensor):
            self.mark(tensor, Unknown.BLANK)
        else:
            self.mark(tensor.fill_(int(_is_float(tensor))), Unknown.MADE_UP)

    def run(self, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        schema, tensors = schema_of(operator), tensors_in((args, *kwargs.values()))
        if not (schema.fills_results or schema.is_empty) or schema.name == "lift_fresh":
            return operator(*args, **kwargs)
        if operator.namespace in ("c10d", "profiler"):  # a real backend needs the very tensors
            self.steers(schema.name, tensors)
            return operator(*args, **kwargs)
        with unobserved():
            named = named_arguments(operator, args, kwargs)
            read, written = _used(schema, named)
            is_unknown = any(map(self.state, read))
            if is_unknown:
                self._note_steering(schema, named)
            is_plain = all(map(_is_plain, tensors)) and str(kwargs.get("device") or "cpu") == "cpu"
            outline = outline_of(operator, args, kwargs) if is_plain else None
            if outline is not None and not outline.has_views:
                resized = [
                    after for each, after in zip(tensors, outline.arguments, strict=True) if not each.numel()
                ]
                is_in_vain = bool(written) and all(map(self.takes_no_values, written))
                if is_in_vain or any(map(self.is_skipped, (*read, *written, *outline.new, *resized))):
                    return self._leave_out(operator, outline, tensors, written, named)
        if outline is not None and outline.has_views:
            return operator(*args, **kwargs)
        try:
            result = self._compute(operator, args, kwargs, read, written)
        except (IndexError, RuntimeError):
            if not is_unknown:
                raise
            if outline is None:
                self.steers(schema.name, read)
                raise
            with unobserved():  # it has refused the made-up values, as `cholesky` would
                return self._leave_out(operator, outline, tensors, written, named)
        if is_unknown:
            for tensor in (*written, *_new(result, tensors)):
                self.mark(tensor, Unknown.MADE_UP)
        elif schema.name in _OVERWRITE:
            for tensor in filter(_is_whole, written):
                if self.state(tensor) is Unknown.MADE_UP:
                    del self._unknown[tensor.untyped_storage()]
        return result

    def _note_steering(self, schema: Schema, named: dict[str, Any]) -> None:
        if schema.select is not None:
            indices = tensors_in([named[name] for name in _INDICES & named.keys()])
            self.steers(schema.name, indices)
            for index in indices:  # the selection is about to read it
                self.expose(index)
        elif schema.needs_values:
            name = "item" if schema.name == "_local_scalar_dense" else schema.name
            self.steers(name, tensors_in(list(named.values())[schema.name in _SOURCES :]))

    def _compute(
        self, operator: Any, args: Any, kwargs: Any, read: list[Tensor], written: list[Tensor]
    ) -> Any:
        """Run it, with stand-ins for the views of blank memory."""
        stand_ins = {id(each): self.readable(each) for each in read if self.state(each) is Unknown.BLANK}
        left_out = [each for each in written if _is_plain(each) and self.takes_no_values(each)]
        if not stand_ins and not left_out:
            return operator(*args, **kwargs)
        for tensor in left_out:
            self.mark(tensor, Unknown.BLANK)
            with unobserved():
                stand_ins[id(tensor)] = self.readable(tensor).clone()
        args, kwargs = with_tensors((args, kwargs), stand_ins)
        return with_tensors(operator(*args, **kwargs), {id(stand_ins[id(each)]): each for each in left_out})

    def _leave_out(
        self, operator: Any, outline: Outline, tensors: list[Tensor], written: list[Tensor], named: Any
    ) -> Any:
        schema, real = schema_of(operator), dict(zip(map(id, outline.arguments), tensors, strict=True))
        for after, tensor in zip(outline.arguments, tensors, strict=True):
            if after.shape != tensor.shape:
                tensor.resize_(after.shape)
        for tensor in written:
            if schema.name in _OVERWRITE or not schema.name.endswith("_"):
                self.overwrite_with_unknown(tensor)
            else:  # its old values are the most harmless: a flag for overflows stays down
                self.mark(tensor, Unknown.BLANK if self.takes_no_values(tensor) else Unknown.MADE_UP)
        for meta in outline.new:
            tensor = real[id(meta)] = Layout.of(meta).untouched()
            if tensor.untyped_storage().nbytes() >= LARGE:
                self.mark(tensor, Unknown.BLANK)
            else:
                self.mark(tensor, Unknown.MADE_UP)
                _fill_harmless(tensor, operator, named)
        return with_tensors(outline.result, real)


def _used(schema: Schema, named: dict[str, Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The arguments whose values it reads, and those that it writes."""
    read: list[Tensor] = []
    written: list[Tensor] = []
    for operand in schema.operands:
        tensors = tensors_in(named[operand.name])
        if operand.reads:
            read += tensors
        if operand.writes or (operand.writes_in_training and named.get("training", True)):
            written += tensors
    if schema.name.endswith("_") and schema.name not in _OVERWRITE:
        read += written
    return read, written


def _fill_harmless(tensor: Tensor, operator: Any, named: dict[str, Any]) -> None:
    """Floats are 1, which can be divided by and sampled from. Indices are 0, or distinct in a ranking."""
    if tensor.dtype is torch.int64 and tensor.dim() and schema_of(operator).name in _RANKINGS:
        along = tensor.transpose(named["dim"], -1)
        along.copy_(torch.arange(along.shape[-1]))
    elif tensor.dtype is torch.bool:
        tensor.fill_(operator.name().startswith(_TRUE))
    else:
        tensor.fill_(int(_is_float(tensor)))


def _new(result: Any, arguments: list[Tensor]) -> list[Tensor]:
    return [each for each in tensors_in(result) if not any(each is given for given in arguments)]


def _is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _is_whole(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
