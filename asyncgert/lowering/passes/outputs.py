"""ZeroCopy and TrustOutTensor: two passes that shorten the way to the caller's `out` arrays.

Lowering gives each output a buffer of its own, and then a copy. Each pass takes something away:

    lowering           InferShape - size - AllocMemory ---------------- launch - EnsureTensorAtOutMemory
    zero_copy          InferShape - size - SplitTensorForOutputData --- launch - EnsureTensorAtOutMemory
    trust_out_tensor                       SplitTensorForOutputData --- launch

The split hands on the caller's array, and allocates only if there is none. The copy then finds that it has
nothing to do. Both passes start from that copy, whose inputs are (shape, data, stream, out, name).
"""

from asyncgert.graph.draft import DraftNode, ValueHolder
from asyncgert.graph.toposort import reachable
from asyncgert.lowering.passes.editor import Editor
from asyncgert.lowering.passes.pruner import prune

_ENSURE, _SPLIT = "EnsureTensorAtOutMemory", "SplitTensorForOutputData"


def zero_copy(editor: Editor) -> bool:
    """Have a launch write into the caller's array, unless the check of those arrays needs that launch."""
    copies = [copy for copy in editor.of_type(_ENSURE) if _producer(copy.inputs[1], "AllocMemory")]
    checks = editor.of_type("CheckOutputs")
    # The check runs after these, so they cannot also wait for it, as a write to an `out` array must.
    too_early = set(reachable(checks, editor.predecessors) if copies else ())
    changed = False
    for copy in copies:
        _, data, _, out, _ = copy.inputs
        if (alloc := _producer(data, "AllocMemory")) and alloc not in too_early:
            stream, size, _, name = alloc.inputs
            editor.set_kernel(alloc, _SPLIT, [out, stream, name, size])
            editor.order(checks, alloc)
            if data.guarder is not None and (free := data.guarder.node):
                editor.set_kernel(free, "FreeOwnMemory", [data, out, *free.inputs[1:]])
            changed = True
    return changed


def trust_out_tensor(editor: Editor) -> bool:
    """Take the outputs' shapes from the caller's arrays, and drop what then has nothing to do."""
    copies = editor.of_type(_ENSURE)
    outs: dict[ValueHolder, ValueHolder] = {}
    for copy in copies:
        outs.setdefault(copy.inputs[0], copy.inputs[3])
    changed = False
    for copy in copies:
        changed |= _drop_infer_shape(editor, copy, outs)
        changed |= _drop_copy_and_size(editor, copy)
    return changed


def _drop_infer_shape(editor: Editor, copy: DraftNode, outs: dict[ValueHolder, ValueHolder]) -> bool:
    """InferShape can go if each of its shapes that is used is an output's, for which `outs` has the array."""
    infer = _producer(copy.inputs[0], "InferShape")
    used = [shape for shape in infer.outputs if editor.is_used(shape)] if infer else []
    if infer is None or not all(shape in outs for shape in used):
        return False
    for shape in used:
        editor.replace(shape, outs[shape])
    prune(editor, infer)
    return True


def _drop_copy_and_size(editor: Editor, copy: DraftNode) -> bool:
    """A launch that always writes into the caller's array needs no copy, and no size for an allocation."""
    shape, data, _, out, _ = copy.inputs
    split = _producer(data, _SPLIT)
    if split is None or split.inputs[0] is not out:
        return False
    if shape is out:
        for reader in editor.readers(copy.outputs[0]):
            editor.order([copy], reader)
        editor.replace(copy.outputs[0], out)
        prune(editor, copy)
    size = _producer(split.inputs[-1], "CalcTensorSizeFromShape")
    if size is None or size.inputs != (out,) or editor.readers(size.outputs[0]) != [split]:
        return shape is out
    editor.set_inputs(split, split.inputs[:-1])
    editor.order([size], split)
    prune(editor, size)
    return True


def _producer(value: ValueHolder, type: str) -> DraftNode | None:
    return value.node if value.node is not None and value.node.type == type else None
