import importlib

import numpy as np
import pytest

from tests.lowering.support import floats, own_operators  # noqa: F401


@pytest.mark.usefixtures("own_operators")
async def test_the_attached_event_is_what_orders_the_mailbox():
    example = importlib.reload(importlib.import_module("examples.custom_operators"))
    x = floats(48, 8)
    for seed in range(8):
        got, findings = await example.deliver(x, with_event=True, seed=seed)
        assert np.array_equal(got, 3 * x) and not findings

    got, [finding] = await example.deliver(x, with_event=False)
    assert np.isnan(got).all()
    assert (finding.kind, set(finding.ops)) == ("race", {"fill the mailbox", "Collect"})
