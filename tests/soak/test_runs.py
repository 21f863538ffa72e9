from tests.soak.runs import soak


async def test_a_short_soak(caplog):
    outcomes, objects = await soak(3000, rounds=3)
    assert outcomes.keys() == {"answered", "Planted", "DeviceError", "CancelledError", "TimeoutError"}
    assert objects[-1] - objects[0] < 2000  # one object a run would show
    assert not caplog.records
