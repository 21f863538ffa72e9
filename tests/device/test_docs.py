import numpy as np
import pytest

import asyncgert as ag
from tests.test_manual import samples


async def test_the_pages_programs_do_what_it_says():
    first, _, graph = samples("docs/device.md")
    names, racy, out = {}, {}, np.zeros(4, "float32")
    exec(first + graph, names)
    exec(first.replace("b.wait(ready)", ""), racy)
    assert (await names["main"]() == 1).all()
    assert np.isnan(await racy["main"]()).all()
    async with ag.Session(device=ag.Device()) as session:
        await session.run(names["build"](), {"x": np.ones(4, "float32")}, out={"y": out})
    assert out.tolist() == [-1] * 4


async def test_the_pages_faults_can_be_injected():
    async with ag.Device() as device:
        names = {"device": device, "stream": device.stream()}
        exec(samples("docs/device.md")[1], names)
        names["stall"].release()
        with pytest.raises(ag.ExhaustedError):
            device.alloc(1)
