"""How much may be in the driver."""

import pytest

from trio_gpu._core.limits import DEEP, DEEP_TOTAL, SHALLOW, TOTAL, Limits

#: The driver blocks its caller at about this many.
CHANNEL = 1020


def fill(limits):
    """A new stream takes all that it may."""
    queued = 0
    while limits.room(queued) > 0:
        limits.add(1)
        queued += 1
    return queued


def test_the_first_streams_go_deep_and_many_more_still_get_some_room():
    limits = Limits()
    assert fill(limits) == DEEP and not limits.is_congested()
    assert fill(limits) == DEEP_TOTAL - DEEP and limits.is_congested()
    assert fill(limits) == SHALLOW and limits.in_flight < CHANNEL
    while not limits.is_full():
        assert 0 < fill(limits) <= SHALLOW
    assert limits.in_flight == TOTAL and fill(limits) == 0
    limits.add(-TOTAL)
    assert fill(limits) == DEEP


@pytest.mark.parametrize("in_flight", [0, DEEP_TOTAL, TOTAL + 5])
def test_a_stream_that_is_over_its_bound_has_no_room(in_flight):
    limits = Limits()
    limits.add(in_flight)
    assert limits.room(DEEP + 5) <= 0
