"""Gives a stream's records to the driver: on the caller's thread, or on the submitting thread.

The driver takes as long over a launch as all our other work on a small job does. So a busy stream
*posts* its records to its device's submitting thread, which needs no GIL.

Some records are always posted, because they cannot go to the driver at once. A host copy has to
wait for its pieces, and a wait for another stream's event for that event to be recorded. Such a
record holds up its own queue, and no other.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memcpy

from . cimport copies, records, threads
from .copies cimport Copy
from .drivers cimport NOT_READY, OUT_OF_MEMORY, Driver, Target
from .records cimport Command
from .threads cimport ThreadPool, atomic_get, atomic_set, lock, unlock


cdef extern from "<string.h>" nogil:
    void explicit_bzero(void* memory, size_t nbytes)


#: The thread spins for `SPIN` seconds after its last work. If chunks are still in flight, it then
#: polls them, pausing for a share of the time that it has waited so far, within the two bounds.
cdef double SPIN = 300e-6, SHARE_OF_WAIT = 1.0 / 20, SHORTEST_PAUSE = 20e-6, LONGEST_PAUSE = 5e-3
cdef int LONGEST_CHAIN = 1024


cdef struct Post:
    # The header of some posted records, which follow it in memory.
    Post* next
    size_t size, submitted


cdef struct Chunk:
    # A chunk that the device is copying, and whose arrival its copy is waiting for.
    Chunk* next
    uint64_t event, end
    Copy* copy


cdef struct Thread:
    ThreadPool pool
    # The queues that have posts or chunks.
    State* busy
    # Unused chunks, kept for their events. Only the thread itself touches these.
    Chunk* spare


cdef struct State:
    Target target
    Thread* thread
    Post* first_post
    Post* last_post
    Chunk* first_chunk
    Chunk* last_chunk
    bint is_busy
    State* next
    # These three are read without the lock. The first two count posts.
    uint64_t posted, done
    # The first error that the thread met. There was no caller to tell, so it stays.
    uint64_t error
    # What the queue is blocked on, if anything: a host copy, or another queue.
    Copy* copy
    State* leader
    # Whether an upload was stopped, so that the launch which was to read it must be left out.
    bint skips_launch


# The submitting thread. It holds the lock, except where it calls the driver.


cdef inline bint is_plain(Command* record) noexcept nogil:
    return record.kind < records.HOST_UPLOAD


cdef void fail(State* queue, int error) noexcept nogil:
    if error and not queue.error:
        atomic_set(&queue.error, error)


cdef size_t submit_plain(State* queue, char* start, size_t size) noexcept nogil:
    """Submit records up to the first that may have to wait. Returns how many bytes they took."""
    cdef Target* target = &queue.target
    cdef Command* record
    cdef size_t used = 0
    cdef int error = queue.error
    unlock()
    cdef int entered = target.table.enter(target)
    while used < size and is_plain(<Command*>(start + used)):
        record = <Command*>(start + used)
        used += record.size
        if record.kind <= records.COOPERATIVE_LAUNCH and queue.skips_launch:
            queue.skips_launch = False
        elif not error:
            error = target.table.submit(target, record)
    target.table.leave(target, entered)
    lock()
    fail(queue, error)
    return used


@cython.cdivision(True)
cdef void send_chunk(State* queue, Copy* copy, uint64_t nbytes, bint is_awaited) noexcept nogil:
    cdef Target* target = &queue.target
    cdef uint64_t device = copy.device + copy.sent
    cdef uint64_t staging = <uint64_t>copy.staging + copy.sent % copy.staging_bytes
    cdef Command record = records.command(records.DOWNLOAD, staging, device, nbytes)
    if copy.is_upload:
        record = records.command(records.UPLOAD, device, staging, nbytes)
    cdef Chunk* chunk = NULL
    copy.sent += nbytes
    unlock()
    cdef int entered = target.table.enter(target)
    cdef int error = target.table.submit(target, &record)
    if is_awaited and not error:
        error = mark_chunk(queue, &chunk)
    target.table.leave(target, entered)
    lock()
    fail(queue, error)
    if is_awaited and not error:
        chunk.copy, chunk.end, chunk.next = copy, copy.sent, NULL
        copy.references += 1
        if queue.first_chunk:
            queue.last_chunk.next = chunk
        else:
            queue.first_chunk = chunk
        queue.last_chunk = chunk


cdef int mark_chunk(State* queue, Chunk** marked) noexcept nogil:
    """Record the event of a spare chunk, and take that."""
    cdef Target* target = &queue.target
    cdef Thread* thread = queue.thread
    cdef int error = 0
    if not thread.spare:
        thread.spare = <Chunk*>calloc(1, sizeof(Chunk))
        if not thread.spare:
            return OUT_OF_MEMORY
    if not thread.spare.event:
        error = target.table.new_event(target, &thread.spare.event)
    cdef Command record = records.command(records.RECORD_EVENT, thread.spare.event, 0, 0)
    error = error or target.table.submit(target, &record)
    if not error:
        marked[0], thread.spare = thread.spare, thread.spare.next
    return error


cdef bint send_copy(State* queue, Copy* copy) noexcept nogil:
    """Give the driver every chunk of the copy that is ready. Returns whether none is left."""
    cdef bint is_ring = copy.staging_bytes < copy.nbytes
    cdef uint64_t nbytes
    queue.copy = copy
    while copy.sent < copy.nbytes and not (copy.stopped or queue.error):
        nbytes = min(copy.chunk, copy.nbytes - copy.sent)
        if copy.sent + nbytes > copy.copied + (0 if copy.is_upload else copy.staging_bytes):
            return False
        if not copy.is_upload:
            send_chunk(queue, copy, nbytes, True)
        elif is_ring:
            send_chunk(queue, copy, nbytes, copy.sent + copy.staging_bytes < copy.nbytes)
        else:
            send_chunk(queue, copy, copy.copied - copy.sent, False)
    if queue.error:
        copy.device_error = queue.error
        copies.stop(copy)
    queue.copy = NULL
    return True


cdef bint submit_post(State* queue) noexcept nogil:
    """Submit as much of the first post as possible. Returns whether that made progress."""
    cdef Post* post = queue.first_post
    cdef Command* record
    cdef Copy* copy
    cdef State* leader
    cdef uint64_t sent
    cdef size_t before = post.submitted
    while post.submitted < post.size:
        record = <Command*>(<char*>(post + 1) + post.submitted)
        if is_plain(record):
            post.submitted += submit_plain(queue, <char*>record, post.size - post.submitted)
            continue
        if record.kind == records.MOVE:
            queue.target.handle = record.first
        elif record.kind == records.WAIT_QUEUE:
            leader = <State*>record.first
            queue.leader = leader if leader.done < record.second else NULL
            if queue.leader:
                return post.submitted > before
            fail(queue, leader.error)
        else:
            copy = <Copy*>record.first
            sent = copy.sent
            if not send_copy(queue, copy):
                return post.submitted > before or copy.sent > sent
            if record.second and copy.sent < copy.nbytes:
                queue.skips_launch = True
            copies.release(copy)
        post.submitted += record.size
    queue.first_post = post.next
    explicit_bzero(post + 1, post.size)  # a kernel's parameters can be keys
    free(post)
    atomic_set(&queue.done, queue.done + 1)
    return True


cdef bint watch_chunk(State* queue) noexcept nogil:
    """Poll the oldest chunk, since they arrive in order. Returns whether it is finished with."""
    cdef Target* target = &queue.target
    cdef Chunk* chunk = queue.first_chunk
    cdef Copy* copy = chunk.copy
    cdef int entered, result
    if not copy.stopped:
        unlock()
        entered = target.table.enter(target)
        result = target.table.query(target, chunk.event)
        target.table.leave(target, entered)
        lock()
        if result == NOT_READY:
            return False
        if result:
            copy.device_error = result
            copies.stop(copy)
        else:
            copy.arrived = chunk.end
            copies.offer(copy)
    queue.first_chunk = chunk.next
    chunk.next, queue.thread.spare = queue.thread.spare, chunk
    copies.release(copy)
    return True


cdef void serve(ThreadPool* pool) noexcept nogil:
    cdef Thread* thread = <Thread*>pool
    cdef State** link
    cdef State* queue
    cdef bint progress, watching
    cdef uint64_t calls
    cdef double quiet, pause, last_progress = threads.now()
    while threads.goes_on(thread.busy != NULL):
        progress, watching, calls = False, False, pool.calls
        link = &thread.busy
        while link[0]:
            queue = link[0]
            while queue.first_chunk and watch_chunk(queue):
                progress = True
            if queue.first_post and submit_post(queue):
                progress = True
            watching |= queue.first_chunk != NULL
            while link[0] != queue:  # others have been put in front of it meanwhile
                link = &link[0].next
            if queue.first_post or queue.first_chunk:
                link = &queue.next
            else:
                link[0], queue.is_busy = queue.next, False
        if progress:
            last_progress = threads.now()
        elif pool.calls == calls:
            quiet = threads.now() - last_progress
            if not watching:
                threads.rest(pool, SPIN - quiet, INFINITY)
            elif quiet < SPIN and pool.most_spinning:
                threads.rest(pool, 1e-6, 0)
            else:
                pause = min(max(quiet * SHARE_OF_WAIT, SHORTEST_PAUSE), LONGEST_PAUSE)
                threads.rest(pool, 0, pause)


# The callers' side.


cdef bint is_held_up(State* queue, bint only_by_ring) noexcept nogil:
    """Whether it waits for a host copy: its own, or that of a queue which it follows.

    With `only_by_ring`, only its own copy through a ring counts. It cannot be waiting for another
    queue's ring, because we submit no work that comes after a ring until that has ended.
    """
    cdef int steps = 0
    # `leader` is cleared only when the thread next looks at a queue, so stale links may form a
    # loop. Hence the bound on steps.
    while queue.leader and steps < LONGEST_CHAIN and not only_by_ring:
        queue, steps = queue.leader, steps + 1
    cdef Copy* copy = queue.copy
    return copy and not copy.done and (copy.staging_bytes < copy.nbytes or not only_by_ring)


@cython.final
cdef class Submitter:
    """A device's submitting thread. It and its queues last as long as the process."""

    cdef Thread* thread
    cdef Driver driver

    def __init__(self, Driver driver not None, int cores):
        self.driver = driver
        self.thread = <Thread*>calloc(1, sizeof(Thread))
        if not self.thread:
            raise MemoryError
        self.thread.pool.serve, self.thread.pool.name = serve, "trio_gpu submit"
        self.thread.pool.most, self.thread.pool.most_spinning = 1, cores > 1
        threads.register(&self.thread.pool)
        threads.need_a_thread(&self.thread.pool)


cdef class Queue:
    """One stream. `explain` raises the exception for one of the driver's results."""

    cdef State* state

    def __init__(self, Submitter submitter not None, uint64_t handle, uint64_t event):
        """To wait for another library's stream, it records `event` on that stream."""
        self.state = <State*>calloc(1, sizeof(State))
        if not self.state:
            raise MemoryError
        self.state.thread = submitter.thread
        self.state.target = Target(submitter.driver.table, submitter.driver.context, handle, event)

    @property
    def submitter(self):
        """The address of the submitting thread's pool, which a `HostCopy` wakes."""
        return <size_t>&self.state.thread.pool

    @property
    def has_lost_records(self):
        return atomic_get(&self.state.error) != 0

    def submit(self, bytes work not None, bint background):
        cdef State* queue = self.state
        cdef char* start = work
        cdef size_t size = len(work), used = 0
        cdef Target* target = &queue.target
        cdef int error = atomic_get(&queue.error), entered
        # With one core, the submitting thread would gain us nothing. But once it has records of
        # this stream, later ones must be posted too, or they would overtake.
        cdef bint post = background and queue.thread.pool.most_spinning
        post = post or atomic_get(&queue.done) < atomic_get(&queue.posted)
        while used < size and not post:
            post = not is_plain(<Command*>(start + used))
            used += (<Command*>(start + used)).size
        if post and not error:
            return self.post(work)
        used = 0
        with nogil:
            entered = target.table.enter(target)
            while used < size and not error:
                error = target.table.submit(target, <Command*>(start + used))
                used += (<Command*>(start + used)).size
            target.table.leave(target, entered)
        if error:
            self.explain(error, is_refusal=not atomic_get(&queue.error))
        return atomic_get(&queue.posted)

    cpdef post(self, bytes work):
        """As `submit`, always by the thread. Any number of threads may call this at once."""
        cdef State* queue = self.state
        cdef size_t size = len(work)
        cdef Post* post = <Post*>malloc(sizeof(Post) + size)
        if not post:
            self.explain(OUT_OF_MEMORY, is_refusal=True)
        post[0] = Post(NULL, size, 0)
        memcpy(post + 1, <char*>work, size)
        cdef char* start = work
        cdef size_t used = 0
        cdef Command* record
        lock()
        while used < size:
            record = <Command*>(start + used)
            used += record.size
            if record.kind == records.HOST_UPLOAD or record.kind == records.HOST_DOWNLOAD:
                (<Copy*>record.first).references += 1  # its `HostCopy` may be dropped first
        if queue.first_post:
            queue.last_post.next = post
        else:
            queue.first_post = post
        queue.last_post = post
        cdef uint64_t receipt = queue.posted + 1
        atomic_set(&queue.posted, receipt)
        if not queue.is_busy:
            queue.is_busy, queue.next, queue.thread.busy = True, queue.thread.busy, queue
        threads.call(&queue.thread.pool, 1)
        unlock()
        return receipt

    def flush(self, bint past_uploads=True):
        cdef State* queue = self.state
        cdef uint64_t posted = atomic_get(&queue.posted)
        cdef double since
        if atomic_get(&queue.done) < posted:
            with nogil:
                since = threads.now()
                lock()
                while queue.done < posted and not is_held_up(queue, past_uploads):
                    unlock()
                    threads.pause_briefly(threads.now() - since)
                    lock()
                unlock()
        return atomic_get(&queue.done) >= posted

    def wait_until_submitted(self, uint64_t receipt):
        if atomic_get(&self.state.done) >= receipt and not atomic_get(&self.state.error):
            return b""
        return records.as_bytes(records.command(records.WAIT_QUEUE, <size_t>self.state, receipt, 0))

    cdef int ask(self, uint64_t event, uint64_t receipt) noexcept:
        cdef Target* target = &self.state.target
        cdef int entered, result
        # Until the event's record is submitted, the driver would answer for its previous use.
        if atomic_get(&self.state.done) < receipt:
            return NOT_READY
        with nogil:
            entered = target.table.enter(target)
            result = target.table.query(target, event)
            target.table.leave(target, entered)
        return result

    def query(self, uint64_t event, uint64_t receipt):
        cdef int result = self.ask(event, receipt if event else atomic_get(&self.state.posted))
        result = atomic_get(&self.state.error) or result
        if result and result != NOT_READY:
            self.explain(result, is_refusal=False)
        return not result

    def idle(self):
        return self.ask(0, atomic_get(&self.state.posted)) != NOT_READY

    def finds_idle(self, uint64_t other):
        cdef Target* target = &self.state.target
        cdef int entered, result
        with nogil:
            entered = target.table.enter(target)
            result = target.table.query_other(target, other)
            target.table.leave(target, entered)
        return not result

    def _move(self, uint64_t old, uint64_t handle):
        """Later records go to that stream, and start after all the earlier ones."""
        move = records.as_bytes(records.command(records.MOVE, handle, 0, 0))
        self.post(move + records.as_bytes(records.command(records.WAIT_STREAM, old, 0, 0)))

    def _renew(self, uint64_t handle):
        """Prepare this idle queue for the next context that takes it."""
        lock()
        self.state.target.handle = handle
        atomic_set(&self.state.error, 0)
        self.state.skips_launch = False
        unlock()
