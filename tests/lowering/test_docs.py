import numpy as np
import pytest

import asyncgert as ag
from tests.lowering.support import floats, own_operators, serve  # noqa: F401
from tests.test_manual import samples


@pytest.mark.usefixtures("own_operators")
async def test_the_pages_programs_do_what_it_says():
    names = {}
    exec("\n".join(samples("docs/lowering.md")), names)
    np.testing.assert_allclose(await names["main"](), np.full((4, 8), 1 / (1 + np.exp(-1))), rtol=1e-6)

    model = ag.ComputeGraph()
    model.output("y", model.op("RowSums", model.input("x", "float32"), domain="acme"))
    [outputs], watcher = await serve(ag.lower(model, "device"), [{"x": floats(2, 3)}])
    assert outputs["y"].tolist() == floats(2, 3).sum(1).tolist() and "RowSums" in watcher.launches()
