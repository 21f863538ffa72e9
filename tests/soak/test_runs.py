from tests.soak.runs import run_ticking, soak

ENDINGS = {"answered", "streamed", "ingested", "left", "Planted", "CancelledError", "TimeoutError"}
ERRORS = {"DeviceError", "OverloadedError", "StalledError", "DeadlockError"}


def test_a_short_soak():
    outcomes, objects = run_ticking(soak(2400, rounds=3))
    assert outcomes.keys() - {"StateError"} == ENDINGS | ERRORS
    assert objects[-1] - objects[0] < 1200  # one object a run would show


async def test_a_shorter_one_on_the_real_clock():
    outcomes, _ = await soak(400, rounds=1)
    assert outcomes.keys() >= {"answered", "streamed", "ingested", "Planted", "CancelledError"}
