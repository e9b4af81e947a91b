"""Accounts, against sums worked out afresh."""

from hypothesis import given, settings
from hypothesis import strategies as st

from trio_gpu._core.blocks import Account

#: The parent of each account after the root.
PARENTS = [0, 0, 1, 1, 3]
STEP = st.tuples(
    st.sampled_from(["take", "release", "reserve"]), st.integers(0, 5), st.integers(0, 9)
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(STEP, min_size=10, max_size=40))
def test_an_account_counts_for_its_use_or_its_reservation_whichever_is_more(steps):
    accounts, own, reserved = [Account()], [0] * 6, [0] * 6
    for parent in PARENTS:
        accounts.append(Account(accounts[parent]))

    def used(index):
        children = (child for child, parent in enumerate(PARENTS, 1) if parent == index)
        return own[index] + sum(max(used(child), reserved[child]) for child in children)

    for call, index, nbytes in steps:
        account = accounts[index]
        if call == "take":
            expected = used(0) + account.cost(nbytes)
            account.add(nbytes)
            own[index] += nbytes
            assert used(0) == expected
        elif call == "release":
            account.add(-min(nbytes, own[index]))
            own[index] -= min(nbytes, own[index])
        elif index:
            account.reserve(nbytes)
            reserved[index] = nbytes
        assert [each.used for each in accounts] == [used(each) for each in range(6)]
        assert account.undrawn() == max(reserved[index] - used(index), 0)


def test_a_release_is_told_once_even_from_within_a_reservation():
    root, told = Account(), []
    child = Account(root)
    child.reserve(100)
    child.add(30)
    root.when_released(lambda: told.append(child.used))
    root.add(5)
    assert not told
    child.add(-10)
    child.add(-10)
    assert told == [20]


def test_the_end_of_a_reservation_is_a_release():
    root, told = Account(), []
    child = Account(root)
    child.reserve(100)
    child.add(30)
    root.when_released(lambda: told.append(root.used))
    child.reserve(0)
    assert told == [30]
