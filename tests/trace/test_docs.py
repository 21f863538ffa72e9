import asyncio
import re
from pathlib import Path

import asyncgert as ag
from examples import traced_service
from tests.test_manual import samples
from tests.trace.support import names


def test_the_pages_programs_run_as_they_stand(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(samples("docs/tracing.md")), {})
    printed = capsys.readouterr().out
    assert "Contention by key" in printed and Path("run.html").exists()
    assert re.search(r"Trouble: 1 failed run\n\nFailures\n.*\n  req-7  lookup  KeyError .* 'ada'\n", printed)
    assert "device waited 30 us for backward on device:1" in printed
    assert names(ag.Trace.load("run.json").critical_path("req-42")) == ["profile", "history"]


def test_the_example_traces_both_clocks():
    trace = asyncio.run(traced_service.main())
    assert names(trace.critical_path("request 1", "wall"))[-2:] == ["featurize", "infer"]
    assert names(trace.spans).count("MatMul") == len(trace.runs) == 5
