import random

import pytest

from trio_gpu.crypto._small import Ranges


@pytest.mark.parametrize("seed", range(20))
def test_it_agrees_with_a_set(seed):
    rng, ranges, members = random.Random(seed), Ranges(), set()
    for _ in range(12):
        start = rng.randrange(30)
        stop = start + rng.randrange(5)
        ranges.add(start, stop)
        members.update(range(start, stop))
        for start in range(36):
            for stop in range(start, start + 6):
                assert ranges.overlaps(start, stop) != members.isdisjoint(range(start, stop))
