"""The inputs that `asyncgert run` makes up, and what it says about them."""

import linecache
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import asyncgert as ag
from asyncgert.cli import app
from asyncgert.cli.dimensions import Dimensions
from asyncgert.ordering.edits import CitedOp
from asyncgert.ordering.findings import quote
from tests.ops.support import parse

# Like a real decoder, it runs only if the mask covers the cache and the new tokens.
DECODER = """g (float[batch, sequence] ids, float[batch, past] cache, float[batch, total] mask)
        => (float[?, ?] present, float[?, ?] masked) {
    present = Concat<axis = 1>(cache, ids)
    masked = Concat<axis = 0>(present, mask)
}"""


def invoke(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def outputs(options):
    result = invoke(f"run m.onnx {options} -o out.npz")
    assert result.exit_code == 0, result.stderr
    with np.load("out.npz") as saved:
        return dict(saved)


def rows(text):
    return [re.split("  +", line) for line in text.splitlines()]


@pytest.fixture(autouse=True)
def decoder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = parse(DECODER)
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "past + sequence"
    onnx.save(model, "m.onnx")
    np.save("ids.npy", np.float32([[1, 2, 3], [4, 5, 6]]))
    np.save("mask.npy", np.ones((2, 10), np.float32))


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("", (1, 2)),
        ("--dim past=7 --dim sequence=2 --dim batch=3", (3, 9)),
        ("--dim past=0", (1, 1)),
        ("--dim 'past + sequence=5'", (1, 5)),
        ("--shape ids=4,5", (4, 6)),
        ("--shape 'ids=(4, 5)' --shape mask=4,5", (4, 5)),
        ("-i ids.npy --dim past=4", (2, 7)),
        ("-i ids.npy -i mask.npy", (2, 10)),
    ],
)
def test_made_up_inputs_fit_each_other_and_the_given_ones(options, shape):
    assert outputs(options)["present"].shape == shape


def test_a_given_input_is_used_and_the_made_up_ones_are_named():
    assert outputs("-i ids.npy")["present"][:, 1:].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert "No file gives cache, mask" in invoke("run m.onnx -i ids.npy").stderr


@pytest.mark.parametrize(
    ("declared", "known", "expected"),
    [
        (["n", "2*n + 1"], {"n": 4}, [4, 9]),
        (["n", "2*n + 1"], {"2*n + 1": 7}, [3, 7]),
        (["n", "n // 8"], {}, [8, 1]),
        (["n", "floor(n/2 - 1/2) + 1"], {"n": 9}, [9, 5]),
        (["n", "Min(512, n)"], {"n": 600}, [600, 512]),
        (["a", "b", "a-b"], {"a": 5, "b": 2}, [5, 2, 3]),
        (["batch-size", "batch size", "?", "p2o.Dynamic.0", "exit(3)", "n**9", "1in", "\0"], {}, [1] * 8),
    ],
)
def test_formulas(declared, known, expected):
    sizes = Dimensions(declared).sizes(known)
    assert [sizes[text] for text in declared] == expected


def test_a_failure_shows_the_names_and_the_shapes_chosen():
    result = invoke("run m.onnx --dim past=4 --shape mask=1,2")
    assert result.exit_code == 1
    assert ["ids", "float32[batch, sequence]", "(1, 1)"] in rows(result.stderr)
    assert ["mask", "float32[batch, past + sequence]", "(1, 2)"] in rows(result.stderr)
    assert "batch=1, past=4, sequence=1" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape nope=1,2", "a name from ['ids', 'cache', 'mask']"),
        ("--shape ids=1x2", "takes NAME=SIZE,SIZE"),
        ("--shape ids=-1,2", "takes NAME=SIZE,SIZE"),
        ("--shape ids=2", "which is float32[batch, sequence]"),
        ("--shape ids=2,3 -i ids.npy", "both a file and a --shape"),
        ("--shape ids=2,3 --dim batch=4", "sets batch to 4, but the input 'ids' has 2"),
        (f"--shape ids=1,{2**58}", "does not fit in memory"),
    ],
)
def test_a_bad_shape(options, message):
    result = invoke(f"run m.onnx {options}")
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("declared", ["float[?, ?]", "float[]"])
def test_a_shape_sizes_what_has_no_name_or_no_rank(declared):
    onnx.save(parse(f"g ({declared} x) => (float[] y) {{ y = Relu(x) }}"), "m.onnx")
    assert outputs("--shape x=1,576")["y"].shape == (1, 576)


def test_a_long_list_is_one_row_and_is_saved_whole():
    onnx.save(parse("g (float[n, 2] x) => (seq(float[1, 2]) y) { y = SplitToSequence(x) }"), "m.onnx")
    assert rows(invoke("run m.onnx --dim n=2").stdout)[-1] == ["y.1", "float32", "(1, 2)"]
    shown = rows(invoke("run m.onnx --dim n=1200").stdout)
    assert shown[-2:] == [
        ["output", "dtype", "shape"],
        ["y.0 to y.1199", "float32", "1,200 arrays, each (1, 2)"],
    ]
    assert len(outputs("--dim n=20")) == 20


@pytest.mark.parametrize("option", ["", "--streams 2"])
def test_errors_and_traces_cite_the_model_and_not_our_source(option):
    assert "(added at m.onnx)" in invoke(f"run m.onnx {option} --dim past=4 --shape mask=1,2").stderr
    assert invoke(f"run m.onnx {option} --trace run.json").exit_code == 0
    sources = {span.details.get("source") for span in ag.Trace.load("run.json").spans} - {None}
    assert sources == {"m.onnx"}


def test_a_finding_cites_a_model_without_a_line_and_without_reading_it():
    Path("text.onnx").write_text("what linecache could keep")
    model = str(Path("text.onnx").resolve())
    assert quote((model, 0)) == model and model not in linecache.cache
    assert str(CitedOp("Add", 1, (model, 0))) == f"'Add' ({model})"


@pytest.mark.parametrize("options", [{}, {"placement": "device", "streams": 2}])
def test_every_kernel_of_a_lowered_model_cites_the_users_file(options):
    graph = ag.lower(ag.load_onnx("m.onnx"), **options)
    assert {Path(node.location.file) for node in graph.nodes} == {Path(__file__)}
