import re
import runpy
from pathlib import Path

import asyncgert as ag
from tests.frontends.torch.support import clean, findings

PAGE = (Path(__file__).parents[3] / "docs" / "pytorch.md").read_text()


def test_the_pages_programs_do_what_it_says(tmp_path, capsys):
    script = tmp_path / "step.py"
    script.write_text("\n".join(re.findall(r"(?s)```python\n(.*?)```", PAGE)))
    names = runpy.run_path(str(script))
    [shown] = re.findall(r"(?s)```text\n(.*?)```", PAGE)
    assert capsys.readouterr().out.replace(str(script), script.name) == shown
    assert [
        finding.kind for finding in ag.check_torch(names["test_the_download_is_read_too_early"]).findings
    ] == ["race"]
    clean(names["program"])
    assert [finding.kind for finding in findings(names["serve"])] == ["use-after-free"]
