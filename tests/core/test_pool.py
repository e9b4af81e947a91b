"""A pool's spans, over addresses that stand for no memory."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from trio_gpu._core.blocks import Account, Block
from trio_gpu._core.pool import SEGMENT, Pool


class Addresses:
    """Hands out neighbouring ranges, as a driver may."""

    def __init__(self):
        self.next, self.live = 1 << 40, {}
        #: The addresses of the spans that hold secrets.
        self.secrets = set()

    def allocate(self, nbytes):
        address, self.next = self.next, self.next + nbytes
        self.live[address] = nbytes
        return address

    def free(self, address):
        del self.live[address]

    def wipe(self, ranges):
        for address, nbytes in ranges:
            self.secrets -= {at for at in self.secrets if address <= at < address + nbytes}


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 27), st.floats(0.5, 1), st.integers(0, 5)), max_size=60))
def test_a_pools_spans_never_overlap_and_all_come_back(steps):
    memory, account, blocks = Addresses(), Account(), []
    pool = Pool(memory)
    for bits, fraction, drop in steps:
        nbytes = int(2**bits * fraction)
        while (span := pool.take(nbytes)) is None:
            pool.grow(nbytes)
        blocks.append(Block(span, nbytes, account))
        assert span.secret or not any(0 <= at - span.address < span.size for at in memory.secrets)
        if bits % 3 == 0:
            blocks[-1].mark_secret()
            memory.secrets.add(span.address)
        assert span.size >= nbytes
        assert span.address % 256 == 0
        if drop < min(len(blocks), 4):
            del blocks[drop]
        elif drop == 5:
            pool.shrink()
        spans = sorted((b.address, b.address + b.span.size, b.span.segment.address) for b in blocks)
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))
        assert pool.free_bytes() == sum(memory.live.values()) - sum(b - a for a, b, _ in spans)
        assert all(at <= start and end <= at + memory.live[at] for start, end, at in spans)
    blocks.clear()
    pool.shrink(keep=1)
    assert account.used == 0 and not memory.secrets
    assert sum(memory.live.values()) <= SEGMENT
