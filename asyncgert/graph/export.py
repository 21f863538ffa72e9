"""A graph as text, DOT and Mermaid."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from asyncgert.text import printable

if TYPE_CHECKING:
    from asyncgert.graph.execute_graph import ExecuteGraph, Frame, Node


def to_text(graph: ExecuteGraph) -> str:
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
        notes.append(f"run-time keys in the last {node.key_inputs} of its inputs")
    if node.policy and node.policy.timeout:
        notes.append(f"timeout {node.policy.timeout:g} s")
    if node.policy and node.policy.retry:
        notes.append(f"{node.policy.retry.attempts} attempts")
    if node.policy and node.policy.fallback:
        notes.append(f"fallback {node.policy.fallback.type}")
    return notes


@dataclass
class _Box:
    """A frame of the drawing. Shapes are (id, label lines, whether it is a value rather than a node)."""

    id: str
    label: str
    shapes: list[tuple[str, list[str], bool]] = field(default_factory=list)
    boxes: list[_Box] = field(default_factory=list)


class _Drawing:
    """What both picture formats show. Ids are made up, so users' text appears only in labels."""

    def __init__(self, graph: ExecuteGraph) -> None:
        self.edges: list[tuple[str, str, bool]] = []  # (from, to, whether it is a control edge)
        init, outer = self._draw(graph.init, "i", {})
        main, sources = self._draw(graph.main, "m", outer)
        deinit, _ = self._draw(graph.deinit, "d", outer)
        for index, (name, slot) in enumerate(zip(graph.outputs, graph.main.results, strict=True)):
            main.shapes.append((f"out{index}", [f"output {name!r}"], True))
            if slot in sources:
                self.edges.append((sources[slot], f"out{index}", False))
        self.boxes = [box for box in (init, main, deinit) if box.shapes]

    def _draw(self, frame: Frame, prefix: str, outer: dict[int, str]) -> tuple[_Box, dict[int, str]]:
        box = _Box(prefix, frame.name)
        sources = {slot: outer[source] for source, slot in frame.captures if source in outer}
        for slot, label in zip(frame.parameters, frame.labels, strict=True):
            sources[slot] = f"{prefix}p{slot}"
            box.shapes.append((sources[slot], [label], True))
        for index, node in enumerate(frame.nodes):
            shape = f"{prefix}n{index}"
            box.shapes.append((shape, [node.name, "; ".join([node.type, *_notes(node)])], False))
            self.edges += [(sources[slot], shape, False) for slot in node.inputs if slot in sources]
            self.edges += [(f"{prefix}n{before}", shape, True) for before in node.after]
            for number, subgraph in enumerate(node.subgraphs):
                inner, results = self._draw(subgraph, f"{shape}s{number}", sources)
                box.boxes.append(inner)
                self.edges += [(results[slot], shape, False) for slot in subgraph.results if slot in results]
            sources.update(dict.fromkeys(node.outputs, shape))
        return box, sources


def to_dot(graph: ExecuteGraph) -> str:
    def quoted(*lines: str) -> str:
        escaped = (re.sub(r'["\\]', r"\\\g<0>", printable(line)).replace("&", "&amp;") for line in lines)
        return '"' + "\\n".join(escaped) + '"'

    def box_lines(box: _Box) -> Iterator[str]:
        yield f"subgraph cluster_{box.id} {{ label={quoted(box.label)};"
        for shape, label, is_value in box.shapes:
            yield f"  {shape} [label={quoted(*label)}{', shape=ellipse' if is_value else ''}];"
        for inner in box.boxes:
            yield from box_lines(inner)
        yield "}"

    drawing = _Drawing(graph)
    lines = [f"digraph {quoted(graph.name)} {{", "node [shape=box];"]
    lines += [line for box in drawing.boxes for line in box_lines(box)]
    lines += [f"{a} -> {b}{' [style=dashed]' if control else ''};" for a, b, control in drawing.edges]
    return "\n".join([*lines, "}\n"])


def to_mermaid(graph: ExecuteGraph) -> str:
    def quoted(*lines: str) -> str:
        # Labels are read as HTML and as Markdown, so anything but plain words goes as a character code.
        escaped = (
            re.sub(r"[^\w ,./']|\b_|_\b", lambda m: f"#{ord(m[0])};", printable(line)) for line in lines
        )
        return '"' + "<br>".join(escaped) + '"'

    def box_lines(box: _Box) -> Iterator[str]:
        yield f"subgraph {box.id} [{quoted(box.label)}]"
        for shape, label, is_value in box.shapes:
            yield f"  {shape}([{quoted(*label)}])" if is_value else f"  {shape}[{quoted(*label)}]"
        for inner in box.boxes:
            yield from box_lines(inner)
        yield "end"

    drawing = _Drawing(graph)
    lines = ["flowchart TD", *(line for box in drawing.boxes for line in box_lines(box))]
    lines += [f"{a} {'-.->' if control else '-->'} {b}" for a, b, control in drawing.edges]
    return "\n".join([*lines, ""])
