import re

import numpy as np
import pytest

import asyncgert as ag
from tests.device.support import peers
from tests.test_manual import ROOT, samples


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


async def test_the_multi_device_guides_programs():
    first, ring, replay = samples("docs/multi-device.md")
    assert ring in (ROOT / "examples/ring_all_reduce.py").read_text()
    exec(first + replay, names := {})
    await names["main"]()
    async with ag.Device(check=True) as device:
        await names["replay_twice"](device)
    assert device.findings == []


async def test_the_guides_ring_hangs_as_shown_without_its_batch():
    ring = samples("docs/multi-device.md")[1].replace("with group.batch():", "if True:")
    exec(compile(ring, "ring.py", "exec"), names := {"np": np})
    async with ag.Device() as first:
        group = ag.Communicator(peers(first, 2), "ring")
        for device in group.devices:
            names["ring_all_reduce"](group, device.default_stream, device.alloc((2, 2), "int64"))
        with pytest.raises(ag.DeadlockError) as hang:
            await first.synchronize()
    [shown] = re.findall(r"(?s)```text\n(.*?)```", (ROOT / "docs/multi-device.md").read_text())
    assert str(hang.value).startswith(shown)
