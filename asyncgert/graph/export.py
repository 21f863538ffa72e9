"""A graph as text, DOT and Mermaid."""

import re
import reprlib
from collections.abc import Iterator

from asyncgert.graph.frame import Frame, Frames, Node
from asyncgert.text import printable


def to_text(graph: Frames) -> str:
    lines = [f"graph {graph.name}"]
    outer = _slot_names(graph.init, {})
    for frame in graph.init, graph.main, graph.deinit:
        if frame.nodes or frame is graph.main:
            lines += _frame_lines(frame, outer, "  ", graph.outputs if frame is graph.main else ())
    return "\n".join(map(printable, lines))


def _slot_names(frame: Frame, outer: dict[int, str]) -> dict[int, str]:
    names = dict(zip(frame.parameters, frame.labels, strict=True))
    names.update({slot: outer.get(source, "a constant") for source, slot in frame.captures})
    for node in frame.nodes:
        for index, slot in enumerate(node.outputs):
            names[slot] = node.name if len(node.outputs) == 1 else f"{node.name}[{index}]"
    return names


def _frame_lines(
    frame: Frame, outer: dict[int, str], indent: str, outputs: tuple[str, ...] | None = None
) -> Iterator[str]:
    names = _slot_names(frame, outer)

    def show(slot: int) -> str:
        return names.get(slot) or " ".join(reprlib.repr(frame.initial[slot]).split())

    yield f"{indent}{frame.name}:"
    for node in frame.nodes:
        notes = _notes(node)
        if node.after:
            notes.append("after " + ", ".join(frame.nodes[index].name for index in node.after))
        remark = f"  [{'; '.join(notes)}]" if notes else ""
        yield f"{indent}  {node.name} = {node.type}({', '.join(map(show, node.inputs))}){remark}"
        for subgraph in node.subgraphs:
            yield from _frame_lines(subgraph, names, indent + "    ")
    if outputs is None:
        yield f"{indent}  return {', '.join(map(show, frame.results))}".rstrip()
    else:
        for name, slot in zip(outputs, frame.results):  # noqa: B905 (Init's results have no names)
            yield f"{indent}  output {name} = {show(slot)}"


def _notes(node: Node) -> list[str]:
    notes = ["guarder"] if node.is_guarder else []
    if node.phase:
        notes.append(node.phase.name.lower())
    if node.runs_on != "loop":
        notes.append(node.runs_on)
    if node.keys:
        notes.append("keys " + ", ".join(node.keys))
    if node.key_inputs:
        what = ["run-time keys"] * (node.key_inputs > len(node.costs)) + ["costs"] * bool(node.costs)
        notes.append(f"{' and '.join(what)} in the last {node.key_inputs} of its inputs")
    if node.flow:
        notes.append(f"flow with a buffer of {node.flow.buffer}")
    if node.cache:
        notes.append("cached")
    if node.batch:
        notes.append(f"batches of {node.batch.size}")
    if node.policy and node.policy.timeout:
        notes.append(f"timeout {node.policy.timeout:g} s")
    if node.policy and node.policy.retry:
        notes.append(f"{node.policy.retry.attempts} attempts")
    if node.policy and node.policy.fallback:
        notes.append(f"fallback {node.policy.fallback.type}")
    return notes


class _Drawing:
    """What both picture formats show: a box for each frame, shapes for nodes and values, and edges.

    A subclass spells them. Ids are made up, so users' text appears only in labels.
    """

    box: str
    end_of_box: str
    node: str
    value: str
    data_edge: str
    control_edge: str

    def quoted(self, *lines: str) -> str:
        raise NotImplementedError

    def lines(self, graph: Frames) -> list[str]:
        self._edges: list[str] = []
        init, outer = self._draw(graph.init, "i", {})
        main, _ = self._draw(graph.main, "m", outer, graph.outputs)
        deinit, _ = self._draw(graph.deinit, "d", outer)
        return [line for box in (init, main, deinit) if len(box) > 2 for line in box] + self._edges

    def _draw(
        self, frame: Frame, prefix: str, outer: dict[int, str], outputs: tuple[str, ...] = ()
    ) -> tuple[list[str], dict[int, str]]:
        """The lines of the frame's box, and the shape that each of its slots comes from."""
        lines, inner_boxes = [self.box.format(prefix, self.quoted(frame.name))], []
        shapes = {slot: outer[source] for source, slot in frame.captures if source in outer}
        for slot, label in zip(frame.parameters, frame.labels, strict=True):
            shapes[slot] = f"{prefix}p{slot}"
            lines.append(self.value.format(shapes[slot], self.quoted(label)))
        for index, node in enumerate(frame.nodes):
            shape = f"{prefix}n{index}"
            lines.append(
                self.node.format(shape, self.quoted(node.name, "; ".join([node.type, *_notes(node)])))
            )
            self._connect(shapes, node.inputs, shape)
            self._edges += [self.control_edge.format(f"{prefix}n{before}", shape) for before in node.after]
            for number, subgraph in enumerate(node.subgraphs):
                box, inner_shapes = self._draw(subgraph, f"{shape}s{number}", shapes)
                inner_boxes += box
                self._connect(inner_shapes, subgraph.results, shape)
            shapes.update(dict.fromkeys(node.outputs, shape))
        for index, name in enumerate(outputs):
            lines.append(self.value.format(f"out{index}", self.quoted(f"output {name!r}")))
            self._connect(shapes, frame.results[index : index + 1], f"out{index}")
        return [*lines, *inner_boxes, self.end_of_box], shapes

    def _connect(self, shapes: dict[int, str], slots: tuple[int, ...], to: str) -> None:
        self._edges += [self.data_edge.format(shapes[slot], to) for slot in slots if slot in shapes]


class _Dot(_Drawing):
    box, end_of_box = "subgraph cluster_{} {{ label={};", "}"
    node, value = "  {} [label={}];", "  {} [label={}, shape=ellipse];"
    data_edge, control_edge = "{} -> {};", "{} -> {} [style=dashed];"

    def quoted(self, *lines: str) -> str:
        escaped = (re.sub(r'["\\]', r"\\\g<0>", printable(line)).replace("&", "&amp;") for line in lines)
        return '"' + "\\n".join(escaped) + '"'


class _Mermaid(_Drawing):
    box, end_of_box = "subgraph {} [{}]", "end"
    node, value = "  {}[{}]", "  {}([{}])"
    data_edge, control_edge = "{} --> {}", "{} -.-> {}"

    def quoted(self, *lines: str) -> str:
        # Labels are read as HTML and as Markdown, so anything but plain words goes as a character code.
        escaped = (
            re.sub(r"[^\w ,./']|\b_|_\b", lambda m: f"#{ord(m[0])};", printable(line)) for line in lines
        )
        return '"' + "<br>".join(escaped) + '"'


def to_dot(graph: Frames) -> str:
    dot = _Dot()
    return "\n".join([f"digraph {dot.quoted(graph.name)} {{", "node [shape=box];", *dot.lines(graph), "}\n"])


def to_mermaid(graph: Frames) -> str:
    return "\n".join(["flowchart TD", *_Mermaid().lines(graph), ""])
