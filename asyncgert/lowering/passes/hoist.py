"""Constant folding: kernels that would give the same result in every run move to Init."""

from asyncgert.graph.draft import DraftNode, ValueHolder
from asyncgert.graph.frame import MISSING
from asyncgert.kernels.pure import PureKernel
from asyncgert.lowering.passes.editor import Editor


def hoist_constants(editor: Editor) -> bool:
    """A kernel's guarders move too, and so run at unload. Subgraphs, which may never run, are left alone."""
    init, main = editor.init, editor.main

    def is_constant(value: ValueHolder) -> bool:
        if value.node is None:
            return value.constant is not MISSING or value.frame is init
        # A variable is Init's too, but may be written between runs.
        return value.frame is init and isinstance(value.node.action, PureKernel)

    moved: dict[DraftNode, None] = {}
    for node in main.nodes:
        may_move = node.inputs[0].node in moved if node.is_guarder else isinstance(node.action, PureKernel)
        if may_move and all(map(is_constant, node.inputs)) and not node.after:
            moved[node] = None
            node.frame = init
            for value in node.outputs:
                value.frame = init
    if not moved:
        return False
    init.nodes += moved
    main.nodes = [node for node in main.nodes if node not in moved]
    for node in main.nodes:
        node.after = [before for before in node.after if before not in moved]
    return True
