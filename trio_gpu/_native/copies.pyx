"""Copies between the device and ordinary memory or a file, which native threads carry out.

The device reaches only pinned memory, so every byte passes through *staging*. Threads copy between
the host and the staging in *pieces*, and the link moves *chunks* of one or more pieces. The two
overlap: an upload's first chunk goes up while its later pieces are still being copied, and a
download's pieces are copied as their chunks arrive.

A copy that is larger than its staging uses that as a ring, and each side waits for the other to be
done with the part that it needs next.

This module has the threads' side. `queues` has the link's, which it does when its stream comes to
the copy's record.
"""

cimport cython
from libc.errno cimport EINTR, errno
from libc.math cimport INFINITY
from libc.stdlib cimport calloc, free
from posix.unistd cimport pread, pwrite

from . cimport records, threads
from .threads cimport atomic_get, atomic_set, lock, unlock
from .views cimport move


cdef extern from "<sys/eventfd.h>" nogil:
    int eventfd_write(int descriptor, uint64_t value)


cdef enum:
    #: In place of an errno: the file ended too soon.
    END_OF_FILE = -1
    #: The most pieces of one copy that threads work on at once. That many saturate the link, and a
    #: slow file must leave threads for other files.
    MOST_IN_HAND = 12
    #: The fewest chunks that a copy is cut into, for overlap, and the most that its staging holds.
    FEWEST_CHUNKS = 4
    MOST_CHUNKS = 16

#: Bytes. A system call costs more than a `memcpy`, and a chunk costs the link a few microseconds.
cdef uint64_t MEMORY_PIECE = 128 << 10, FILE_PIECE = 1 << 20
cdef uint64_t SMALLEST_CHUNK = 256 << 10, LARGEST_CHUNK = 2 << 20
#: Seconds for which a thread with no work looks for more.
cdef double SPIN = 200e-6

#: Files have threads of their own, so that a slow disk holds up no copy of memory.
cdef Copiers* for_memory = NULL
cdef Copiers* for_files = NULL
cdef uint64_t copiers_forks = 0


cdef uint64_t claimable(Copy* copy) noexcept nogil:
    """How many bytes a thread could take on now."""
    if copy.stopped or copy.in_hand >= MOST_IN_HAND:
        return 0
    if copy.is_upload:
        return min(copy.nbytes, copy.arrived + copy.staging_bytes) - copy.claimed
    return copy.arrived - copy.claimed


@cython.cdivision(True)
cdef void offer(Copy* copy) noexcept nogil:
    """Wake threads for any pieces that are ready. Here and below, the lock is held."""
    cdef Copiers* copiers = copy.copiers
    cdef uint64_t nbytes = claimable(copy)
    if not nbytes:
        return
    if not copy.listed:
        copy.listed, copy.next = True, NULL
        copy.references += 1
        if copiers.first:
            copiers.last.next = copy
        else:
            copiers.first = copy
        copiers.last = copy
    threads.call(&copiers.pool, (nbytes + copy.piece - 1) // copy.piece)


cdef void release(Copy* copy) noexcept nogil:
    copy.references -= 1
    if not copy.references:
        free(copy)


cdef void finish_if_done(Copy* copy) noexcept nogil:
    """It is done once no thread will touch the host's memory or file again."""
    if not copy.done and not copy.in_hand and (copy.stopped or copy.copied == copy.nbytes):
        atomic_set(&copy.done, 1)
        if copy.eventfd >= 0:
            eventfd_write(copy.eventfd, 1)


cdef void stop(Copy* copy) noexcept nogil:
    """Stop a copy. An upload that is wholly in its staging goes on, as it needs no host memory."""
    if copy.copied < copy.nbytes:
        copy.stopped = True
        threads.call(copy.submitter, 1)
        finish_if_done(copy)


cdef int move_file(Copy* copy, uint64_t offset, uint64_t nbytes, char* staging) noexcept nogil:
    """Returns an errno, or 0."""
    cdef ssize_t count
    while nbytes:
        if copy.is_upload:
            count = pread(copy.descriptor, staging, nbytes, copy.position + offset)
        else:
            count = pwrite(copy.descriptor, staging, nbytes, copy.position + offset)
        if count > 0:
            offset, nbytes, staging = offset + count, nbytes - count, staging + count
        elif count == 0:
            return END_OF_FILE
        elif errno != EINTR:
            return errno
    return 0


@cython.cdivision(True)
cdef void copy_a_piece(Copy* copy) noexcept nogil:
    cdef uint64_t offset = copy.claimed, nbytes = min(copy.piece, copy.nbytes - offset)
    cdef char* staging = copy.staging + offset % copy.staging_bytes
    cdef int error = 0
    copy.claimed += nbytes
    copy.in_hand += 1
    copy.references += 1
    offer(copy)
    unlock()
    if copy.view:
        move(copy.view, offset, nbytes, staging, not copy.is_upload)
    else:
        error = move_file(copy, offset, nbytes, staging)
    lock()
    copy.in_hand -= 1
    cdef uint64_t chunks = copy.copied // copy.chunk
    if error:
        copy.file_error = copy.file_error or error
        stop(copy)
    else:
        copy.ended_early[offset // copy.piece % MOST_PIECES] = True
    while copy.copied < copy.nbytes and copy.ended_early[copy.copied // copy.piece % MOST_PIECES]:
        copy.ended_early[copy.copied // copy.piece % MOST_PIECES] = False
        copy.copied = min(copy.copied + copy.piece, copy.nbytes)
    cdef bint ended_a_chunk = copy.copied // copy.chunk > chunks or copy.copied == copy.nbytes
    if copy.sent < copy.nbytes and ended_a_chunk:
        threads.call(copy.submitter, 1)
    if not copy.listed:
        offer(copy)
    finish_if_done(copy)
    release(copy)


cdef void serve(ThreadPool* pool) noexcept nogil:
    cdef Copiers* copiers = <Copiers*>pool
    cdef Copy* copy
    while threads.goes_on(copiers.first != NULL):
        copy = copiers.first
        if not copy:
            threads.rest(pool, SPIN, INFINITY)
        elif claimable(copy):
            copy_a_piece(copy)
        else:
            copiers.first, copy.listed = copy.next, False
            release(copy)


cdef Copiers* new_copiers(const char* name, int most, int most_spinning) except NULL:
    cdef Copiers* copiers = <Copiers*>calloc(1, sizeof(Copiers))
    if not copiers:
        raise MemoryError
    copiers.pool.serve, copiers.pool.name = serve, name
    copiers.pool.most, copiers.pool.most_spinning = most, most_spinning
    threads.register(&copiers.pool)
    return copiers


def set_up(int cores):
    """Make the thread pools, leaving a core each to the event loop and the submitting thread."""
    global for_memory, for_files, copiers_forks
    if not for_files or copiers_forks != threads.forks():
        most = min(max(cores - 2, 2), cores, MOST_IN_HAND)
        for_memory = new_copiers("trio_gpu copy", most, min(cores - 2, cores // 2, 8))
        for_files = new_copiers("trio_gpu file", 32, 0)
        copiers_forks = threads.forks()


@cython.final
cdef class HostCopy:
    """One copy. It must be kept until its `record` is submitted, and stops if it is dropped."""

    def __init__(
        self, bint is_upload, host, uint64_t device, staging, uint64_t offset,
        uint64_t staging_bytes, size_t submitter,
    ):
        """`host` is a `HostView`, or a file's descriptor, position and number of bytes.

        It uses `staging_bytes` at `offset` in the block `staging`. If that is less than the whole
        copy, it must be a power of two.
        """
        cdef Copy* copy = <Copy*>calloc(1, sizeof(Copy))
        if not copy:
            raise MemoryError
        self.copy, self.forks, self.staging = copy, threads.forks(), staging
        copy.references, copy.eventfd, copy.submitter = 1, -1, <ThreadPool*>submitter
        copy.is_upload, copy.device = is_upload, device
        copy.staging = <char*><size_t>staging.address + offset
        if isinstance(host, HostView):
            self.host = host
            copy.view, copy.nbytes = &self.host.view, self.host.view.nbytes
            copy.copiers, copy.piece = for_memory, MEMORY_PIECE
        else:
            copy.descriptor, copy.position, copy.nbytes = host
            copy.copiers, copy.piece = for_files, FILE_PIECE
        copy.staging_bytes = min(staging_bytes, copy.nbytes)
        if self.is_ring:
            copy.chunk = staging_bytes // MOST_CHUNKS
            copy.piece = min(copy.piece, copy.chunk)
        else:
            copy.chunk = min(max(copy.nbytes // FEWEST_CHUNKS, SMALLEST_CHUNK), LARGEST_CHUNK)
            copy.chunk = (copy.chunk + copy.piece - 1) // copy.piece * copy.piece
        if not (copy.copiers and 0 < copy.staging_bytes <= MOST_PIECES * copy.piece):
            raise ValueError(f"{staging_bytes:,} bytes cannot stage {copy.nbytes:,}")
        threads.need_a_thread(&copy.copiers.pool)
        threads.need_a_thread(copy.submitter)

    def __dealloc__(self):
        """Wait for any pieces in hand. There are some only if the Trio run was torn down."""
        cdef double since = threads.now()
        if not self.copy or self.forks != threads.forks():
            return
        lock()
        self.copy.stopped, self.copy.eventfd = True, -1
        while self.copy.in_hand:
            unlock()
            threads.pause_briefly(threads.now() - since)
            lock()
        release(self.copy)
        unlock()

    def record(self, bint guards_launch):
        """If it `guards_launch` and is stopped, its stream's next launch is left out."""
        kind = records.HOST_UPLOAD if self.copy.is_upload else records.HOST_DOWNLOAD
        record = records.command(kind, <size_t>self.copy, guards_launch, self.copy.nbytes)
        return records.as_bytes(record)

    @property
    def operations(self):
        """The most that it can have in the driver at once: a copy and an event for each chunk."""
        return 2 * ((self.copy.staging_bytes + self.copy.chunk - 1) // self.copy.chunk)

    @property
    def is_upload(self):
        return self.copy.is_upload

    @property
    def is_ring(self):
        return self.copy.staging_bytes < self.copy.nbytes

    @property
    def done(self):
        """Whether the threads have finished with the host's memory or file, well or not."""
        return atomic_get(&self.copy.done) != 0

    @property
    def is_moving(self):
        """Whether the threads have work on it that needs nothing of the device."""
        lock()
        cdef bint moving = self.copy.in_hand or claimable(self.copy)
        unlock()
        return moving

    def start(self):
        """An upload's pieces are copied from now on, however far its stream has got."""
        lock()
        offer(self.copy)
        unlock()

    def start_from_staging(self):
        """For a download with no record, whose bytes are all in the staging already."""
        lock()
        self.copy.sent = self.copy.arrived = self.copy.staging_bytes
        offer(self.copy)
        unlock()

    def stop(self):
        lock()
        stop(self.copy)
        unlock()

    def notify(self, int eventfd):
        """Have 1 added to it when the copy becomes done."""
        lock()
        self.copy.eventfd = eventfd
        unlock()

    def finish(self):
        """Once it is done: let go of the host's array, and say how it went.

        Returns whether all was copied, the driver's error, and the file's errno, or -1 if the file
        ended too soon.
        """
        assert self.done
        lock()
        # The last pieces may have been in hand when it was stopped, and so are never sent.
        cdef bint is_whole = self.copy.copied == self.copy.nbytes and not self.copy.stopped
        cdef (bint, int, int) outcome = (is_whole, self.copy.device_error, self.copy.file_error)
        unlock()
        self.host = None
        return outcome


def stop_unless_begun(list copies):
    """Stop them all if no thread has touched any. Says whether it did."""
    cdef list checked = [<HostCopy?>each for each in copies]
    cdef bint begun = False
    lock()
    for each in checked:
        begun = begun or (<HostCopy>each).copy.claimed > 0
    if not begun:
        for each in checked:
            stop((<HostCopy>each).copy)
    unlock()
    return not begun
