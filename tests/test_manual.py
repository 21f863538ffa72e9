"""The manual's samples run, its links lead somewhere, and its API page is the package's surface."""

import importlib.util
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import api_page

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    return re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))


def test_the_public_names_and_signatures_are_pinned():
    assert api_page.render() == api_page.PAGE.read_text(encoding="utf-8")
    assert api_page.MISSING not in api_page.render()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


@pytest.mark.interpreted  # compiled, a private method is only a C function
def test_the_architecture_page_names_code_that_exists():
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    folders = "|".join(path.parent.name for path in ROOT.glob("asyncgert/*/__init__.py"))
    names = [name for name in re.findall(rf"`((?:{folders})(?:\.\w+)+)`", text) if not name.endswith(".py")]
    assert len(names) > 30
    extras = {".torch.": "torch", ".ort.": "onnxruntime"}
    for name in names:
        if all(importlib.util.find_spec(extra) for folder, extra in extras.items() if folder in name):
            pkgutil.resolve_name(f"asyncgert.{name}")


def test_the_readmes_program(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(samples("README.md")[0], {})
    assert "profile of 9, history of 9" in capsys.readouterr().out
    assert Path("run.html").exists()


def test_the_readmes_story_is_the_guides():
    readme, guide = ((ROOT / page).read_text(encoding="utf-8") for page in ("README.md", "docs/exploring.md"))
    [story] = re.findall(r"(?s)```text\n(  story: .*?)```", readme)
    assert story in guide  # whose own test runs the program


def test_the_readmes_test_passes_and_fails_as_it_says(tmp_path):
    sample = samples("README.md")[1]
    (tmp_path / "test_fixed.py").write_text(sample)
    (tmp_path / "test_racy.py").write_text(sample.replace("    b.wait_stream(a)\n", ""))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "1 failed, 1 passed" in result.stdout
    assert "`b.wait_stream(a)`" in result.stdout


@pytest.mark.parametrize(
    "sample",
    [*samples("docs/graphs.md"), *samples("docs/pipelines.md")[:2], *samples("docs/serving.md")],
    ids=lambda _: "sample",
)
def test_the_graph_guides_programs(sample):
    assert "assert" in sample
    exec(sample, {})


def test_the_pipeline_guide_quotes_its_examples():
    for sample, name in zip(samples("docs/pipelines.md")[2:], ["with_graph", "with_asyncio"], strict=True):
        assert sample in (ROOT / f"examples/crawl_and_index/{name}.py").read_text()
