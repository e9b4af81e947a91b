"""The batcher's rules, with no tasks and no clock."""

import math

import pytest

from trio_gpu._core.batch_estimates import MARGIN, REMEMBERED, BatchTimes
from trio_gpu._core.batch_queue import BatchQueue, Entry


def estimate(*batches):
    times = BatchTimes()
    for batch in (1, 99), *batches:
        times.add(*batch)
    return times.estimate()


def test_the_line_is_found_in_spite_of_a_stall():
    found = estimate(*[(weight, 2 + weight) for weight in (1, 1, 1, 9, 9, 9)], (9, 110))
    assert found.usual(20) == pytest.approx(MARGIN * 22)
    assert found.longest(20) == pytest.approx(MARGIN * 220)


def test_a_stall_is_forgotten():
    assert estimate((4, 50), *[(4, 1)] * REMEMBERED).longest(4) == pytest.approx(MARGIN)


def test_a_size_that_has_not_been_tried_is_not_ruled_out():
    found = estimate((8, 4))
    assert [found.usual(2), found.usual(80)] == pytest.approx([MARGIN, 4 * MARGIN])


def test_one_slow_batch_of_a_new_size_does_not_rule_out_the_way_there():
    batches = [(1, 1), (2, 1), (1, 1), (32, 50)]
    assert estimate(*batches).usual(32) >= 50
    for weight in 4, 8, 16, 32:
        assert estimate(*batches).usual(weight) == pytest.approx(MARGIN)
        batches.append((weight, 1))


def test_weights_that_are_nearly_equal_do_not_undo_a_known_slope():
    times = BatchTimes()
    for batch in (1, 99), (10, 1), (100, 10), *[(10, 1), (11, 1)] * REMEMBERED:
        times.add(*batch)
        found = times.estimate()
    assert found.usual(100) > 8 * found.usual(10)


@pytest.mark.parametrize(
    "batches",
    [
        [(0, 1)],
        [(3, 0)],
        [(0, 0), (1, 0)],
        [(1, 9), (9, 1)],
        [(8, 1), (9, 9)],
        [(0, 1), (0, 2), (4, 0)],
    ],
)
def test_odd_times_give_a_sane_line(batches):
    found = estimate(*batches)
    assert 0 <= found.usual(0) <= found.usual(5) <= found.longest(50) < math.inf


def queue_that_has_seen(*batches):
    queue = BatchQueue(10, 0, math.inf)
    for weight, seconds in (1, 99), *batches:
        teach(queue, weight, seconds)
    return queue


def teach(queue, weight, seconds, succeeded=True):
    queue.add(Entry(None, weight, math.inf), float)
    queue.finish(queue.take(0), seconds, succeeded)


def add(queue, *deadlines):
    entries = [Entry(None, 1, deadline) for deadline in deadlines]
    for entry in entries:
        queue.add(entry, float)
    return entries


def take(queue):
    return [entry.deadline for entry in queue.take(0).entries]


def test_short_deadlines_get_a_small_batch():
    queue = queue_that_has_seen((1, 1), (10, 10))
    add(queue, 1, 2, 3, 4, 5, 6)
    assert take(queue) == [6, 5, 4]


@pytest.mark.parametrize(("seconds_for_one", "expected"), [(1, [99]), (10, [99, 0.1])])
def test_a_hopeless_item_joins_only_for_free(seconds_for_one, expected):
    queue = queue_that_has_seen((1, seconds_for_one), (10, 10))
    add(queue, 0.1, 99)
    assert take(queue) == expected


def test_hopeless_items_do_not_make_a_long_batch_of_their_own():
    queue = queue_that_has_seen((1, 1), (10, 10))
    add(queue, *[0.1] * 10)
    assert take(queue) == [0.1]


def test_a_quick_failure_does_not_count_as_a_quick_batch():
    queue = queue_that_has_seen((10, 5))
    for _ in range(REMEMBERED):
        teach(queue, 10, 0, succeeded=False)
    add(queue, 1, *[99] * 10)
    assert take(queue) == [99] * 10


def test_an_item_gets_its_place_back_when_batches_turn_out_quicker():
    queue = queue_that_has_seen()
    add(queue, 0.5, 50, *[math.inf] * 30)
    first = queue.take(0)
    assert [entry.deadline for entry in first.entries] == [math.inf] * 10
    queue.finish(first, 1, True)
    assert take(queue) == [50, *[math.inf] * 9]


def test_entries_that_have_left_do_not_pile_up():
    queue = queue_that_has_seen((10, 5))
    for _ in range(50):
        late = add(queue, *[1] * 5, *[99] * 10)[:5]
        take(queue)
        for entry in late:
            queue.remove(entry)
    assert len(queue._by_deadline) <= 10
