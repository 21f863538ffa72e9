import numpy as np
import pytest

import asyncgert as ag
from tests.helpers import run_once
from tests.lowering.support import own_operators  # noqa: F401
from tests.models import FOREST, forest_feeds, minilm_path
from tests.test_manual import samples


@pytest.mark.usefixtures("own_operators")
async def test_the_pages_programs_do_what_it_says():
    names = {}
    exec("\n".join(samples("docs/onnx.md")), names)
    assert (await names["embed"](minilm_path(), [101, 7592, 102])).shape == (1, 3, 384)
    served = await run_once(names["for_serving"](FOREST), forest_feeds(2))
    assert served["output_label"].shape == (2,)
    outputs = await run_once(ag.lower(names["model"]), {"x": np.ones((1, 8), "float32"), "flag": True})
    assert outputs["y"].tolist() == [[0.5] * 4]

    model = ag.ComputeGraph()
    model.output("y", model.op("Scale", [1.0], domain="acme", attrs={"factor": 3.0}))
    assert (await run_once(ag.lower(model)))["y"].tolist() == [3]
