"""Write docs/api.md from the package's signatures and docstrings.

An attribute's docstring is the string below its assignment, which is also where editors look.
"""

import ast
import functools
import inspect
import itertools
from pathlib import Path

import asyncgert as ag
from asyncgert import hooks, lowering, ops
from asyncgert.device import GraphPool
from asyncgert.graph import compute
from asyncgert.ordering.coverage import StreamCoverage
from asyncgert.runtime import snapshot
from asyncgert.runtime.calling import Caller
from asyncgert.scheduler.limits import KeyStats

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
HEAD = """# API

Every public name, with its signature. The [guides](../README.md#manual) say how they work together.
Anything that is neither here nor there may change. `python -m tests.api_page` writes this page.
"""
OPS = [
    "operator",
    "on_device",
    "LaunchContext",
    "LegacyTiling",
    "OpRunInfo",
    "TensorSpec",
    "Tiling",
    "TilingContext",
    "Work",
]
LOWERING = ["assign_attached_events", "PassDump"]
# Classes that users get from a call or an attribute, and never import.
_device = ag.Device()
HANDED_OUT = [
    type(_device.inject),
    type(_device.inject.stall(_device.default_stream)),
    type(_device.usage()),
    type(_device.usage().memory),
    type(ag.Session().variables),
    *[compute.Operator, compute.Value],
    *[snapshot.LiveRun, snapshot.RunningKernel, snapshot.WaitingKernel, snapshot.KeyState],
    *[KeyStats, Caller, hooks.Production, hooks.Wait],
    *[hooks.NodeInfo, hooks.UserSpan, hooks.KeyRequest],
    *[hooks.DeviceOperation, hooks.DeviceStream, hooks.DeviceRegion, hooks.DeviceAllocation],
    *[hooks.Replayed, hooks.Collective, hooks.CollectivePart],
    GraphPool,
    StreamCoverage,
]
MARKER_INTERNALS = [
    "captured",
    "device_state",
    "latest_record",
    "quota",
    "resource",
    "signal",
    "unused_record",
]
# What one folder of the package uses of another's public class.
INTERNAL = {
    "Buffer": ["allocation", "known_ranges", "layout"],
    "ComputeGraph": ["captures", "scopes", "unused_name"],
    "CapturedGraph": ["replay_on"],
    "Communicator": ["group"],
    "Device": ["checking", "lender", "memory", "state"],
    "GraphPool": ["engine", "graphs"],
    "Event": MARKER_INTERNALS,
    "ExecuteGraph": ["init", "main", "deinit", "load_inputs", "run_inputs"],
    "HostBuffer": ["allocation", "known_ranges", "layout"],
    "Kernel": ["argument_for", "check_call", "check_expects", "checked_runs_on", "identity"],
    "Notify": MARKER_INTERNALS,
    "OpenTelemetrySubscriber": dir(ag.Subscriber),
    "Stream": ["resource", "state"],
    "Trace": ["add_finding", "device_observer", "recorder"],
    "ValueHolder": ["constant", "frame", "declared_placement", "has_value", "is_flow", "label", "node"],
}
MISSING = "(no description)"


def signature(fn):
    """Without annotations, whose spelling depends on the version of Python."""
    parameters = []
    for parameter in inspect.signature(fn).parameters.values():
        if parameter.name in ("self", "cls") or parameter.name.startswith("_"):
            continue
        if parameter.kind is parameter.VAR_KEYWORD and (names := unpacked(fn, parameter)):
            parameters += [inspect.Parameter(name, parameter.KEYWORD_ONLY, default=...) for name in names]
            continue
        default = parameter.default
        is_plain = default is parameter.empty or isinstance(default, int | float | str | tuple | None)
        parameters.append(parameter.replace(annotation=parameter.empty, default=default if is_plain else ...))
    text = str(inspect.Signature(parameters)).replace("Ellipsis", "...")
    return text.replace("<class '", "").replace("'>", "")


def unpacked(fn, parameter):
    """The keywords that `**options: Unpack[Options]` stands for."""
    name = str(parameter.annotation).removeprefix("Unpack[").removesuffix("]")
    options = vars(inspect.getmodule(fn)).get(name)
    return list(options.__annotations__) if hasattr(options, "__optional_keys__") else []


def first_paragraph(text):
    return " ".join((text or MISSING).split("\n\n")[0].split()).replace("|", r"\|")


def purpose(thing):
    is_made_up = (thing.__doc__ or "").startswith(f"{getattr(thing, '__name__', '')}(")  # by dataclasses
    return first_paragraph(None if is_made_up else thing.__doc__)


def assigned(tree):
    """The fields and constants of a class or module, and what `__init__` sets, with their docstrings."""
    bodies = [tree.body, *(each.body for each in tree.body if getattr(each, "name", "") == "__init__")]
    for body in bodies:
        for statement, following in itertools.pairwise([*body, None]):
            text = getattr(getattr(following, "value", None), "value", None)
            text = text if isinstance(following, ast.Expr) and isinstance(text, str) else None
            targets = getattr(statement, "targets", None) or [getattr(statement, "target", None)]
            for node in (node for target in targets if target for node in ast.walk(target)):
                if isinstance(node, ast.Name) and body is tree.body:
                    yield node.id, text
                elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self":
                    yield node.attr, text


def parsed(thing):
    """A class is looked for in its module, since from Python 3.13 `inspect` cannot find a compiled one."""
    tree = ast.parse(inspect.getsource(inspect.getmodule(thing)))
    if not inspect.isclass(thing):
        return tree
    return next(each for each in tree.body if isinstance(each, ast.ClassDef) and each.name == thing.__name__)


def entry(name, fn):
    is_awaited = inspect.iscoroutinefunction(fn) or name == ".synchronize"
    return f"| `{'await ' * is_awaited}{name}{signature(fn)}` | {purpose(fn)} |"


def members(kind):
    """The rows of its attributes, and then of its methods."""
    attributes, methods = {}, {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("asyncgert"):
            attributes |= {name: text or attributes.get(name) for name, text in assigned(parsed(base))}
            for name, value in vars(base).items():
                if isinstance(value, property | functools.cached_property):
                    attributes[name] = value.__doc__
                elif hasattr(getattr(value, "__func__", value), "__code__"):  # a function, compiled or not
                    methods[name] = getattr(kind, name)
    rows = {name: f"| `.{name}` | {first_paragraph(text)} |" for name, text in attributes.items()}
    rows |= {name: entry(f".{name}", methods[name]) for name in sorted(methods)}
    internal = INTERNAL.get(kind.__name__, ())
    return [row for name, row in rows.items() if not name.startswith("_") and name not in internal]


def section(name, kind):
    lines = [
        f"\n### {name}\n",
        *([f"`{name}{signature(kind)}`\n"] if kind.__name__ in MADE_BY_USERS else []),
        purpose(kind),
    ]
    return lines + (["\n| Member | |", "|---|---|", *rows] if (rows := members(kind)) else [])


MADE_BY_USERS = {
    *["ComputeGraph", "Device", "DeviceProfile", "GraphBuilder", "Kernel", "OpenTelemetrySubscriber"],
    *["Communicator", "Retry", "Session", "Trace", "LegacyTiling", "TensorSpec", "Tiling"],
}


def render():
    things = {f"ag.{name}": getattr(ag, name) for name in ag.__all__}
    things |= {f"ops.{name}": getattr(ops, name) for name in OPS}
    things |= {f"lowering.{name}": getattr(lowering, name) for name in LOWERING}
    classes = {name: thing for name, thing in things.items() if inspect.isclass(thing)}
    errors = {name: kind for name, kind in classes.items() if issubclass(kind, BaseException)}

    constants = dict(assigned(parsed(inspect.getmodule(ag.Kernel))))
    lines = [HEAD, "## Functions and constants\n", "| Name | |", "|---|---|"]
    for name, thing in things.items():
        if name not in classes:
            constant = (
                f"| `{name} = {thing!r}` | {first_paragraph(constants.get(name.removeprefix('ag.')))} |"
            )
            lines.append(entry(name, thing) if callable(thing) else constant)
    lines += ["\n## Errors\n", "| Error | Is a | |", "|---|---|---|"]
    for name, kind in errors.items():
        lines.append(
            f"| `{name}` | {', '.join(base.__name__ for base in kind.__bases__)} | {purpose(kind)} |"
        )
    lines.append("\n## Classes")
    for name, kind in classes.items():
        if name not in errors or (members(kind) and not any(map(members, kind.__bases__))):
            lines += section(name, kind)
    lines.append("\n## Classes that you get but do not import")
    for kind in HANDED_OUT:
        lines += section(kind.__name__, kind)
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
