"""The cases that need only torch and transformers. They share a process here, to save the imports."""

import re
from functools import partial

import pytest

pytest.importorskip("transformers")

import asyncgert as ag
from tests.field.declaring import all_cases
from tests.field.judging import EDITS, ROOT, variants_of, verdict_on

RUNS = [
    pytest.param(case, variant, id=f"{name}-{variant or 'use'}")
    for name, case in all_cases().items()
    if name.startswith(("torch.", "transformers."))
    for _, variant in variants_of(case)
]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("case", "variant"), RUNS)
def test_the_verdict_is_the_expected_one(case, variant):
    report = ag.check_torch(partial(case.run, *EDITS[variant]), **case.options)
    is_expected, _ = verdict_on(case, variant, report.to_dict())
    assert is_expected, str(report)


def test_the_page_lists_each_bug_once_and_each_has_a_test_for_a_gpu():
    cases, page = all_cases(), (ROOT / "docs" / "found.md").read_text()
    listed = [name for name in re.findall(r"`(\w+\.\w+)`", page) if name in cases]
    assert sorted(listed) == sorted(name for name, case in cases.items() if case.finds)
    assert all(cases[name].stall for name in listed)
