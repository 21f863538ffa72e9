import asyncio
import re
from pathlib import Path

import asyncgert as ag
from examples import traced_service
from tests.trace.support import names

PAGE = Path(__file__).parents[2] / "docs" / "tracing.md"


def test_the_pages_programs_run_as_they_stand(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())), {})
    assert "Contention by key" in capsys.readouterr().out and Path("run.html").exists()
    assert names(ag.Trace.load("run.json").critical_path("req-42")) == ["profile", "history"]


def test_the_example_traces_both_clocks():
    trace = asyncio.run(traced_service.main())
    assert names(trace.critical_path("request 1", "wall"))[-2:] == ["featurize", "infer"]
    assert names(trace.spans).count("MatMul") == len(trace.runs) == 5
