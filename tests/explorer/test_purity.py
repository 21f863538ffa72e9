"""Which launched functions an exhaustive search may take for independent of each other."""

import builtins
import functools
import math
import operator
import types

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.explorer import footprints, harmless
from asyncgert.explorer.purity import variables_if_pure


class CallableNumber(int):
    def __call__(self, *_):
        pass


class TupleWithState(tuple):
    pass


def with_attribute(value, name):
    setattr(value, name, [])
    return value


NAMES = {
    "np": np,
    "math": math,
    "operator": operator,
    "builtins": builtins,
    "partial": functools.partial,
    "SCALE": np.float32(2),
    "WINDOW": (slice(1, None), ...),
    "DTYPE": np.dtype("int8"),
    "total": np.add.reduce,
    "save": np.save,
    "LOG": [],
    "NESTED": (1, (2, ((([],),),))),
    "ROW": np.zeros(1, "i4,i4")[0],
    "NUMBER": CallableNumber(),
    "TUPLE": TupleWithState(),
    "wrapped": np.frompyfunc(print, 1, 1),
    "counted": with_attribute(lambda: None, "count"),
    "FAKE_MATH": types.ModuleType("math"),
}


def kernel(body):
    names = dict(NAMES)
    exec(f"def kernel(x, out):\n    {body}", names)
    return names["kernel"]


@pytest.mark.parametrize(
    "body",
    [
        "out.fill(1)",
        "out[:] = x * SCALE + math.sqrt(2)",
        "np.matmul(x, x.T, out=out)",
        "e = np.exp(x - x.max(axis=-1, keepdims=True)); out[...] = e / e.sum(-1)",
        "np.copyto(out, np.where(x > 0, x, 0).astype(np.float16).reshape(out.shape))",
        "out[WINDOW] = np.linalg.norm(np.fft.rfft(x)) + np.finfo(x.dtype).eps + total(x.view(DTYPE))",
        "out[:] = [max(abs(v), len(x)) for v in sorted(x.tolist())]",
        "for i in range(x.size): out.flat[i] = operator.add(i, 1)",
        "with np.errstate(all='ignore'): out /= x",
        "if not np.isfinite(x).all(): raise ValueError(f'bad {x.shape}')",
        "assert x.ndim; x.ndim > 1 and kernel(x[0], out[0])",
        "n = 0\n    def count():\n        nonlocal n\n        n += 1\n    count(); out[0] = n",
    ],
)
def test_ordinary_kernels_are_pure(body):
    assert variables_if_pure(kernel(body)) is not None


@pytest.mark.parametrize(
    "body",
    [
        *(f"{name}(x)" for name in ("open", "input", "print", "next", "id", "hash", "eval", "exec", "exit")),
        *(f"{name}(x)" for name in ("getattr", "setattr", "vars", "globals", "type", "__import__")),
        *(f"np.{name}(x)" for name in ("save", "load", "savetxt", "fromfile", "memmap", "random.rand")),
        *(f"np.{name}(x)" for name in ("seterr", "set_printoptions", "lib.stride_tricks.as_strided")),
        *(f"x.{name}" for name in ("tofile", "dump", "base", "ctypes", "setflags", "__class__")),
        *(f"{name}(x)" for name in ("save", "NUMBER", "wrapped", "not_defined_yet")),
        *(f"{name}[0]" for name in ("LOG", "NESTED", "ROW", "TUPLE")),
        "builtins.open",
        "FAKE_MATH.sqrt",
        "counted.count.append(1)",
        "kernel.__globals__",
        "operator.methodcaller('tofile', 'f')(x)",
        "'{0.base}'.format(x)",
        "import os",
        "global SCALE; SCALE = 1",
        "global SCALE; del SCALE",
        "kernel.size = 1",
        "del kernel.size",
        "[(lambda: open(v))() for v in x]",
        "match x:\n        case np.ndarray(base=whole): pass",
    ],
)
def test_whatever_may_reach_further_is_not(body):
    assert variables_if_pure(kernel(body)) is None


def test_a_function_need_not_be_written_in_python():
    for pure in None, np.negative, np.copyto, np.ndarray.fill, functools.partial(np.clip, min=0):
        assert variables_if_pure(pure) is not None
    for impure in open, np.save, np.ndarray.tofile, np.zeros(1).fill, [].append, NAMES["NUMBER"]:
        for function in impure, functools.partial(impure), lambda x, call=impure: call(x):
            assert variables_if_pure(function) is None


def test_listed_names_lead_to_no_other_module_and_to_nothing_mutable():
    modules = [math, operator, np]
    for module in modules:
        for value in (getattr(module, name) for name in harmless.ATTRIBUTES & {*dir(module)}):
            if isinstance(value, types.ModuleType):
                modules += [value] if value not in modules else []
            else:
                assert callable(value) or isinstance(value, float | None)
    in_some_versions = "math.integer", "numpy.linalg.linalg"  # Python 3.15's, and NumPy 2.0's
    modules = [module for module in modules if module.__name__ not in in_some_versions]
    assert set(modules) == {math, operator, np, np.linalg, np.fft, np.lib, np.lib.stride_tricks}


def outcomes_of(program):
    """What `program` returns, over a search that calls itself exhausted."""
    outcomes = set()

    async def scenario(device):
        outcomes.add(await program(device))

    report = ag.explore(scenario, 1000, strategy="exhaustive")
    assert report.exhausted
    return outcomes


def test_writes_to_one_file_are_tried_in_both_orders(tmp_path):
    path = str(tmp_path / "log")

    def append(text):
        with open(path, "a") as file:
            file.write(text)

    async def program(device):
        (tmp_path / "log").write_text("")
        for text in "ab":
            device.stream().launch(functools.partial(append, text))
        await device.synchronize()
        return (tmp_path / "log").read_text()

    assert outcomes_of(program) == {"ab", "ba"}


def test_the_objects_of_an_array_that_is_only_read_can_change():
    async def program(device):
        lists = np.array([None])
        lists[0] = []
        for text in "ab":
            device.stream().launch(lambda x, text=text: x[0].append(text), reads=[lists])
        await device.synchronize()
        return "".join(lists[0])

    assert outcomes_of(program) == {"ab", "ba"}


@pytest.mark.parametrize("most_watched", [0, 64])
@pytest.mark.parametrize("later_values", [[2], [2, 1]])
def test_a_launch_sees_each_value_that_the_host_gives_its_variable(monkeypatch, later_values, most_watched):
    monkeypatch.setattr(footprints, "_MOST_WATCHED", most_watched)

    async def program(device):
        stream, other, result = device.stream(), device.stream(), device.alloc_host(1, "int32")
        value = 1
        stream.launch(lambda out: out.fill(value), writes=[result])
        for value in later_values:  # noqa: B007
            other.launch(None)
        await device.synchronize()
        return int(result.read()[0])

    assert outcomes_of(program) == {1, 2}
