"""Each planted bug is found, told briefly and replayed, and its twin is clean."""

import re
from functools import partial

import pytest

import asyncgert as ag
from tests.explorer import planted


@pytest.mark.parametrize("bug", planted.BUGS, ids=lambda bug: bug.__name__)
def test_it_is_found_and_its_twin_is_clean(bug):
    kind, options = planted.BUGS[bug]
    report = ag.explore(partial(bug, False), 25, **options)
    [finding] = report.findings
    assert finding.kind == kind and any(step.is_departure for step in finding.story)
    assert len(str(report).splitlines()) < 15
    [again] = ag.replay(partial(bug, False), finding.schedule).findings
    assert (again.story, str(again)) == (finding.story, str(finding))
    assert not ag.explore(partial(bug, True), 25, **options).findings
    if options:
        assert not ag.explore(partial(bug, False), 25).findings
    if bug is planted.stale_cache:
        assert re.search(r"`put` ran at planted.py:\d+, (between|while) `get`", str(finding))
        assert "cache.pop(" in str(finding) and 'cache["price"] = row[0]' in str(finding)
