import re
from pathlib import Path

import numpy as np

import asyncgert as ag

PAGE = Path(__file__).parents[2] / "docs" / "device.md"


async def test_the_pages_programs_do_what_it_says():
    first, _, graph = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text())
    names, racy, out = {}, {}, np.zeros(4, "float32")
    exec(first + graph, names)
    exec(first.replace("b.wait(ready)", ""), racy)
    assert (await names["main"]() == 1).all()
    assert np.isnan(await racy["main"]()).all()
    async with ag.Session(device=ag.Device()) as session:
        await session.run(names["build"](), {"x": np.ones(4, "float32")}, out={"y": out})
    assert out.tolist() == [-1] * 4
