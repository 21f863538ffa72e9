"""GE's Pruner: deleting kernels that nothing needs, and then those that only they needed."""

from collections import deque

from asyncgert.errors import GraphError
from asyncgert.graph.draft import DraftNode
from asyncgert.lowering.passes.editor import Editor

_DELETABLE = frozenset(
    {"CalcTensorSizeFromShape", "InferShape", "FindInferShapeFunc", "EnsureTensorAtOutMemory"}
    | {"AllocMemory", "AllocBatchHbm"}
)


def prune(editor: Editor, start: DraftNode) -> None:
    """`start` has to go, so it is an error if it cannot."""
    if not _can_delete(editor, start):
        raise GraphError(f"{start} cannot be pruned: it has an effect, or something still reads it")
    queue = deque([start])
    while queue:
        node = queue.popleft()
        if node not in editor.removed and _can_delete(editor, node):
            for doomed in (*(guarder for value in node.outputs for guarder in editor.readers(value)), node):
                queue += [value.node for value in doomed.inputs if value.node is not None]
                editor.remove(doomed)


def _can_delete(editor: Editor, node: DraftNode) -> bool:
    is_outermost = node.frame.container is None
    return node.type in _DELETABLE and is_outermost and not any(map(editor.is_used, node.outputs))
