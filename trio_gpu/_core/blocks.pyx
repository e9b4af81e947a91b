"""The pieces of a pool's memory, and the counts of how many bytes are in use.

Destructors release blocks, on any thread and at any moment. Compiled code that calls no Python is
never interrupted by another thread, so these counts need no lock.
"""

cimport cython

ALIGNMENT = 256


def padded(nbytes):
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


cdef class Account:
    """A count of bytes in use. Accounts form a tree, and an allocator's limit applies to the root.

    An account counts in its parent for its `reserved` bytes, or for its `used` bytes if those are
    more. So an allocation that fits within the reservation adds nothing to the parent.
    """

    def __init__(self, Account parent=None):
        self.parent = parent

    cpdef add(self, Py_ssize_t nbytes):
        """Count more bytes as in use, or with a negative number, release some."""
        cdef Py_ssize_t before = self.used
        self.used += nbytes
        if self.parent is not None:
            self.parent.add(max(self.used, self.reserved) - max(before, self.reserved))
        # A release within a reservation reaches the parent as 0 bytes. That must notify too,
        # because a waiting request may be able to use the room in the reservation.
        if self.on_release is not None and nbytes <= 0:
            notify, self.on_release = self.on_release, None
            notify()

    def reserve(self, Py_ssize_t nbytes):
        """Change the reservation. With 0, what is still in use counts as in any other account."""
        assert self.parent is not None
        cdef Py_ssize_t before = self.reserved
        self.reserved = nbytes
        self.parent.add(max(self.used, nbytes) - max(self.used, before))

    def lineage(self):
        """Itself, its parent, and so on."""
        return [self] + ([] if self.parent is None else self.parent.lineage())

    def undrawn(self):
        return max(self.reserved - self.used, 0)

    def cost(self, nbytes):
        """Return how much the root's `used` would grow if `nbytes` were taken from this account."""
        for account in self.lineage():
            nbytes = max(nbytes - account.undrawn(), 0)
        return nbytes

    def when_released(self, notify):
        """Call `notify` once, from any thread, when this account or a child next releases bytes."""
        self.on_release = notify


@cython.final
cdef class Segment:
    """One allocation of the driver's. `used` counts its bytes that are in blocks."""

    def __init__(self, size_t address, size_t size, bint for_small_spans):
        self.address, self.size, self.for_small_spans = address, size, for_small_spans

    def grow_older(self):
        """Add 1 to its `age` if it is unused, and otherwise reset that."""
        self.age = 0 if self.used else self.age + 1


@cython.final
cdef class Span:
    """A piece of a segment. When no block holds it, it lies in the pool's list `spares`."""

    def __init__(self, size_t address, size_t size, Segment segment not None, list spares not None):
        self.address, self.size, self.segment, self.spares = address, size, segment, spares

    def mark_wiped(self):
        self.secret = False


@cython.final
cdef class Block:
    """A span in use. Arrays and queued work refer to it, and the last to let go releases it."""

    def __init__(self, Span span not None, size_t nbytes, Account account not None):
        self.span, self.address, self.nbytes, self.account = span, span.address, nbytes, account
        span.segment.used += span.size
        account.add(nbytes)

    def defer_free_by(self, inherit):
        """When this block is dropped, pass its memory to `inherit` in a new block.

        That is for memory which other libraries' work may still be using.
        """
        self.on_drop = inherit

    def mark_secret(self):
        """Keep the memory's next user from seeing what it holds now."""
        self.span.secret = True

    def __del__(self):
        cdef Span span = self.span
        if span is None:
            return
        if self.on_drop is None:
            span.spares.append(span)
        else:
            self.on_drop(Block(span, self.nbytes, self.account))
        span.segment.age = 0
        span.segment.used -= span.size
        self.account.add(-<Py_ssize_t>self.nbytes)
