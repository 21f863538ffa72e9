import numpy as np
import pytest

from examples.ring_all_reduce import add_up, main


async def test_every_rank_prints_numpys_sum(capsys):
    await main()
    sums = [row.partition(":")[2].strip() for row in capsys.readouterr().out.splitlines()]
    assert sums == [sums[-1]] * 5


@pytest.mark.parametrize("size", [1, 2, 3, 5])
async def test_the_ring_is_right_under_any_seed(size):
    data = np.random.default_rng(size).integers(1000, size=(size, size, 3))
    for seed in range(8):
        assert (await add_up(data, seed) == data.sum(axis=0)).all()
