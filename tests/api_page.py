"""Write docs/api.md from the package's signatures and docstrings."""

import dataclasses
import inspect
from pathlib import Path

import asyncgert as ag
from asyncgert import lowering, ops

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
# What one folder of the package uses of another's public class.
INTERNAL = {
    "ComputeGraph": ["captures", "unused_name"],
    "ExecuteGraph": ["init", "main", "deinit", "load_sources", "run_sources"],
    "Kernel": ["check_call", "checked_runs_on"],
    "OpenTelemetrySubscriber": dir(ag.Subscriber),
}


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


def purpose(thing):
    text = " ".join((thing.__doc__ or "").split("\n\n")[0].split())
    return "" if text.startswith(f"{getattr(thing, '__name__', '')}(") else text.replace("|", r"\|")


def entry(name, fn):
    is_awaited = inspect.iscoroutinefunction(fn) or name == ".synchronize"
    return f"| `{'await ' * is_awaited}{name}{signature(fn)}` | {purpose(fn)} |"


def members(kind):
    own = [base for base in reversed(kind.__mro__) if base.__module__.startswith("asyncgert")]
    found = {name: value for base in own for name, value in vars(base).items() if not name.startswith("_")}
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    attributes = [name for name in [*fields, *getattr(kind, "_fields", ())] if not name.startswith("_")]
    attributes += [name for name, value in found.items() if isinstance(value, property)]
    methods = [name for name, value in found.items() if inspect.isfunction(getattr(value, "__func__", value))]
    internal = INTERNAL.get(kind.__name__, ())
    return (
        [name for name in attributes if name not in internal],
        [entry(f".{name}", getattr(kind, name)) for name in sorted(methods) if name not in internal],
    )


def section(name, kind, is_made_by_users):
    attributes, methods = members(kind)
    lines = [
        f"\n### {name}\n",
        *([f"`{name}{signature(kind)}`\n"] if is_made_by_users else []),
        purpose(kind),
    ]
    lines += ["\nAttributes: " + ", ".join(f"`{each}`" for each in attributes)] if attributes else []
    return lines + (["\n| Method | |", "|---|---|", *methods] if methods else [])


MADE_BY_USERS = {
    *["ComputeGraph", "Device", "DeviceProfile", "GraphBuilder", "Kernel", "OpenTelemetrySubscriber"],
    *["Retry", "Session", "Trace", "LegacyTiling", "TensorSpec", "Tiling"],
}


def render():
    things = {f"ag.{name}": getattr(ag, name) for name in ag.__all__}
    things |= {f"ops.{name}": getattr(ops, name) for name in OPS}
    things |= {f"lowering.{name}": getattr(lowering, name) for name in LOWERING}
    classes = {name: thing for name, thing in things.items() if inspect.isclass(thing)}
    errors = {name: kind for name, kind in classes.items() if issubclass(kind, BaseException)}

    lines = [HEAD, "## Functions and constants\n", "| Name | |", "|---|---|"]
    for name, thing in things.items():
        if name not in classes:
            lines.append(entry(name, thing) if callable(thing) else f"| `{name}` | `{thing!r}` |")
    lines += ["\n## Errors\n", "| Error | Is a | |", "|---|---|---|"]
    for name, kind in errors.items():
        lines.append(
            f"| `{name}` | {', '.join(base.__name__ for base in kind.__bases__)} | {purpose(kind)} |"
        )
    lines.append("\n## Classes")
    for name, kind in classes.items():
        if name not in errors:
            lines += section(name, kind, kind.__name__ in MADE_BY_USERS)
    return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
