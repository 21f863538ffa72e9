"""Ranges against plain sets and dicts of bytes."""

import random
from itertools import pairwise

import numpy as np

from asyncgert.ranges import RangeMap, merged, merged_runs


def covered(ranges):
    return {byte for start, stop in ranges for byte in range(start, stop)}


def some_ranges(rng):
    return [(start, start + rng.randint(1, 9)) for start in rng.choices(range(40), k=rng.randrange(5))]


def test_merging_covers_the_same_bytes_with_ranges_that_do_not_touch():
    rng = random.Random(0)
    for _ in range(300):
        ranges = some_ranges(rng)
        assert covered(merged(ranges)) == covered(ranges)
        assert all(stop < start for (_, stop), (start, _) in pairwise(merged(ranges)))
        starts = [start for start, _ in ranges]
        assert merged_runs(np.array(starts, int), 3) == merged((start, start + 3) for start in starts)


def test_a_range_map_agrees_with_a_dict_of_bytes():
    rng, actual, expected = random.Random(0), RangeMap(), {}
    for _ in range(500):
        ranges, value = merged(some_ranges(rng)), rng.choice([None, "a", "b"])
        actual.assign(ranges, value)
        expected |= dict.fromkeys(covered(ranges), value)
        listed = [(byte, value) for start, stop, value in actual for byte in range(start, stop)]
        assert listed == sorted((byte, value) for byte, value in expected.items() if value)
        for start, stop in some_ranges(rng):
            assert actual.overlapping(start, stop) == [e for e in actual if e[0] < stop and start < e[1]]
