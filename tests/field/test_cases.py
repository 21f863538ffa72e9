"""The cases that need only torch and transformers. They share a process here, to save the imports."""

from functools import partial

import pytest

pytest.importorskip("transformers")

import asyncgert as ag
from tests.field.declaring import all_cases
from tests.field.judging import variants_of, verdict_on

RUNS = [
    pytest.param(case, variant, id=f"{name}-{variant or 'use'}")
    for name, case in all_cases().items()
    if name.startswith(("torch.", "transformers."))
    for _, variant in variants_of(case)
]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("case", "variant"), RUNS)
def test_the_verdict_is_the_expected_one(case, variant):
    report = ag.check_torch(partial(case.run, *filter(None, [variant])), **case.options)
    is_expected, _ = verdict_on(case, variant, report.to_dict())
    assert is_expected, str(report)
