import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from typer.testing import CliRunner

import asyncgert as ag
from asyncgert.cli import app, demo
from asyncgert.lowering import mutation
from tests.models import FOREST, oracle
from tests.ops.support import parse

MODEL = """
<ir_version: 8, opset_import: ["" : 18]>
pick (float[rows, 3] x, int64[1] index) => (float[1, 3] file, float[rows, 3] soft) {
    file = Gather(x, index)
    soft = Softmax(x)
}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def invoke(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "m.onnx")
    np.save("x.npy", X)
    np.save("one.npy", [1])
    np.save("nine.npy", [9])
    np.save("swapped.npy", np.asfortranarray(X.astype(">f8")))
    np.save("pickled.npy", np.array([None]))
    np.savez_compressed("all.npz", x=X, index=[1])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "all.npz").read_bytes()[:100])
    (tmp_path / "empty.npy").touch()
    (tmp_path / "x.json").write_text("[[1, 2, 3]]")


@pytest.mark.parametrize(
    "inputs", ["-i all.npz", "-i x.npy -i index=one.npy", "-i x=swapped.npy -i index=one.npy"]
)
def test_run_reads_arrays_and_saves_what_onnxruntime_computes(inputs):
    result = invoke(f"run m.onnx {inputs} --requests 20 --concurrency 5 --output out.npz")
    assert result.exit_code == 0
    for words in "20 in", "5 at a time", "throughput", "p50", "p99":
        assert words in result.stdout
    with np.load("out.npz") as saved:
        for name, expected in oracle("m.onnx")({"x": X, "index": np.array([1])}).items():
            np.testing.assert_allclose(saved[name], expected, rtol=1e-6)


def test_made_up_inputs_follow_the_seed_and_the_sizes():
    def soft(seed):
        assert invoke(f"run m.onnx --dim rows=5 --seed {seed} -o out.npz").exit_code == 0
        with np.load("out.npz") as saved:
            return saved["soft"].tolist()

    assert len(soft(1)) == 5
    assert soft(1) == soft(1) != soft(2)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("run nope.onnx", 2, "nope.onnx"),
        ("run x.npy", 2, "x.npy"),
        ("graph empty.npy", 2, "empty.npy"),
        ("run m.onnx -i nope.npy", 2, "cannot read nope.npy: No such file or directory; --input takes"),
        ("run m.onnx -i x.json", 2, "x.json is not a whole .npy"),
        ("run x.json", 2, "convert a text form"),
        (f"run m.onnx --dim rows={2**58}", 2, "does not fit in memory"),
        (f"run m.onnx --dim rows={2**70}", 2, "does not fit in memory"),
        ("run m.onnx --dim rows=0", 1, "The inputs were made up"),
        ("run m.onnx -i cut.npz", 2, "cut.npz is not a whole"),
        ("run m.onnx -i x=empty.npy", 2, "empty.npy is not a whole"),
        ("run m.onnx -i x=pickled.npy", 2, "plain arrays"),
        ("run m.onnx -i x=all.npz", 2, "names its own arrays"),
        ("run m.onnx -i all.npz -i x.npy", 2, "'x' is given twice"),
        ("run m.onnx -i x.npy -i one.npy", 2, "unknown ['one']; it takes ['x', 'index']"),
        ("run m.onnx -i x=one.npy -i index=one.npy", 2, "rank 2"),
        ("run m.onnx --dim cols=2", 2, "['rows']"),
        ("run m.onnx --dim rows=3 -i all.npz", 2, "drop --dim"),
        ("run m.onnx -o nowhere/out.npz", 2, "folder that exists"),
        ("run m.onnx --streams 0", 2, "--streams"),
        ("run m.onnx --trace run.txt", 2, ".json or .html"),
        ("graph m.onnx --streams 2 --after nope", 2, "zero_copy"),
        ("run m.onnx -i x.npy -i index=nine.npy -s 2", 1, "tiling key"),
        ("run m.onnx --requests 0", 2, "--requests"),
        ("run m.onnx -i x.npy -i index=nine.npy -n 8", 1, "Gather"),
    ],
)
def test_trouble_gets_a_message_and_a_status(arguments, status, message):
    result = invoke(arguments)
    assert result.exit_code == status
    assert message in result.stderr


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("", "float32[rows, 3]"),
        ("-f text", "= Softmax("),
        ("-f dot", "digraph"),
        ("-f mermaid", "flowchart"),
        ("--streams 2 -f text", "= WaitEvents("),
        ("-s 1 --after lowering -f text", "= AllocMemory("),
    ],
)
def test_graph_formats(option, expected):
    result = invoke(f"graph m.onnx {option}")
    assert result.exit_code == 0
    assert expected in result.stdout and "Gather" in result.stdout


@pytest.mark.parametrize("command", ["graph", "graph -f text", "run --dim rows=2"])
def test_names_stay_text_in_the_terminal(command):
    save_with_output_named("[red]:smile:\x1b[2J")
    assert r"[red]:smile:\x1b[2J" in invoke(f"{command} m.onnx").stdout


def test_the_outputs_never_replace_the_inputs():
    before = Path("all.npz").read_bytes()
    result = invoke("run m.onnx -i all.npz -o ./all.npz")
    assert result.exit_code == 2 and "would overwrite" in result.stderr
    assert Path("all.npz").read_bytes() == before


@pytest.mark.parametrize(
    "inputs", ["-i xs.0.npy -i xs.1.npy", "-i xs.1=~/xs.1.npy -i xs.0=x.npy", "-i xs.npz"]
)
def test_a_sequence_is_read_as_it_is_saved(inputs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    onnx.save(parse("g (seq(float[n, 3]) xs) => (seq(float[n, 3]) ys) { ys = Identity(xs) }"), "m.onnx")
    items = {"xs.0": X, "xs.1": X[1:]}
    np.savez("xs.npz", **items)
    for name, item in items.items():
        np.save(f"{name}.npy", item)
    assert "as xs.0, xs.1" in invoke("run m.onnx").stderr
    assert invoke(f"run m.onnx {inputs} -o out.npz").exit_code == 0
    with np.load("out.npz") as saved:
        assert [saved[name].tolist() for name in ("ys.0", "ys.1")] == [X.tolist(), X[1:].tolist()]


def test_a_dimension_without_a_name_cannot_be_set():
    onnx.save(parse("g (float[?] x) => (float[?] y) { y = Relu(x) }"), "m.onnx")
    assert "names no dimension" in invoke("run m.onnx --dim n=2").stderr


def save_with_output_named(name):
    model = onnx.parser.parse_model(MODEL)
    model.graph.node[1].output[0] = model.graph.output[1].name = name
    onnx.save(model, "m.onnx")


def test_a_long_name_stays_on_one_line():
    save_with_output_named("layer/" * 30)
    assert "layer/" * 30 in invoke("graph m.onnx").stdout


@pytest.mark.parametrize(
    ("command", "shown"),
    [("run --dim rows=2", r"\u8f93"), ("graph -f text", r"\u8f93"), ("graph -f dot", "输")],
)
def test_a_name_that_the_locale_lacks_is_spelled_out_or_written_as_utf8(command, shown):
    save_with_output_named("输")
    result = subprocess.run(
        [sys.executable, "-m", "asyncgert", *command.split(), "m.onnx"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        check=True,
    )
    assert shown.encode() in result.stdout


@pytest.mark.parametrize(
    ("option", "step"),
    [
        ("", "--trace demo.html"),
        ("--trace t.html", "open t.html"),
        ("--trace t.json", "asyncgert trace t.json"),
    ],
)
def test_the_demo_ends_with_what_to_do_next(option, step):
    assert step in invoke(f"demo -n 1 {option}").stdout.partition("Next:")[2]


def test_the_demo_needs_no_extra():
    program = "import sys; sys.modules['onnx'] = None; from asyncgert.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", program, "demo", "-n", "40"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "All 40 answers equal" in result.stdout


def test_the_demo_notices_a_wrong_answer(monkeypatch):
    network = demo._network
    monkeypatch.setattr(demo, "_network", lambda weights: network(-weights))
    result = invoke("demo -n 3")
    assert result.exit_code == 1
    assert "3 of 3 answers differ" in result.stderr


def test_the_demo_writes_a_trace_and_shows_the_race_with_its_fix(tmp_path):
    result = invoke("demo -n 4 --trace demo.html")
    assert result.exit_code == 0
    for words in "on 4 streams", "All 4 answers equal", "nothing misordered", "race:", "'join'", "fix:":
        assert words in result.stdout
    assert "relu3" in (tmp_path / "demo.html").read_text()


def test_the_demo_cites_the_lines_that_built_its_operators():
    cited = re.findall(r"(\w+\.py):\d+: (.*)", invoke("demo -n 1").stdout)
    assert [file for file, _ in cited] == ["demo.py", "demo.py"]
    assert '"MatMul"' in cited[0][1] and '"Concat"' in cited[1][1]


def test_run_on_streams_checks_and_traces():
    result = invoke("run m.onnx -i all.npz -n 3 --streams 2 --check --trace run.json -o out.npz")
    assert result.exit_code == 0
    assert "virtual microseconds" in result.stdout and "nothing misordered" in result.stdout
    launches = [span for span in ag.Trace.load("run.json").spans if span.kind == "launch"]
    assert len(launches) == 6 and len({span.track for span in launches}) > 1
    with np.load("out.npz") as saved:
        np.testing.assert_allclose(saved["soft"], oracle("m.onnx")({"x": X, "index": [1]})["soft"], rtol=1e-6)


def test_a_finding_gives_status_1(monkeypatch):
    def lower_badly(*args, **options):
        graph = lower(*args, **options)
        return mutation.without(graph, mutation.waits(graph)[0])

    lower = ag.lower
    monkeypatch.setattr(ag, "lower", lower_badly)
    result = invoke("run m.onnx --streams 2 --check")
    assert result.exit_code == 1 and "race:" in result.stdout
    assert "m.onnx" in result.stdout and ".py" not in result.stdout


@pytest.mark.parametrize("options", ["--threads 1", "--streams 2 --check"])
def test_run_takes_a_backend_with_operators_of_its_own(options):
    text = MODEL.replace("18]", '18, "com.microsoft" : 1]').replace("Softmax", "com.microsoft.Gelu")
    onnx.save(onnx.parser.parse_model(text), "m.onnx")
    refused = invoke("run m.onnx -i all.npz")
    assert refused.exit_code == 2 and "--backend onnxruntime" in refused.stderr
    assert invoke(f"run m.onnx -i all.npz -o out.npz --backend onnxruntime {options}").exit_code == 0
    with np.load("out.npz") as saved:
        np.testing.assert_array_equal(saved["soft"], oracle("m.onnx")({"x": X, "index": [1]})["soft"])


def test_a_missing_backend_is_bad_input(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = invoke("run m.onnx --backend onnxruntime")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    requirement = project["project"]["optional-dependencies"]["onnxruntime"][-1]
    assert result.exit_code == 2 and f'pip install "{requirement}"' in result.stderr


def test_graph_takes_a_backend():
    assert "1 kernels in the main graph" in invoke("graph m.onnx --backend onnxruntime").stdout
    wrong = invoke("graph m.onnx --backend tvm")
    assert wrong.exit_code == 2 and "'onnxruntime'" in wrong.stderr


def test_a_sequence_of_maps_is_shown_without_its_undeclared_element():
    Path("forest.onnx").write_bytes(FOREST.read_bytes())
    rows = map(str.split, invoke("graph forest.onnx").stdout.splitlines())
    assert ["output", "output_probability", "sequence"] in rows
