"""The copies between host arrays and the device that one call makes, as records.

The device never touches the caller's ordinary memory. We copy it to or from pinned staging, and
only while the call lasts; that is what makes cancelling safe. A few small arrays are copied on the
spot, which is quicker than handing them over. Any others are left to native threads.
"""

cimport cython
cimport numpy as np

from .._arrays.layout cimport item_of
from .._core.blocks cimport round_up
from .._native cimport records
from .._native.records cimport as_bytes, command
from .._native.views cimport view_of

from .._arrays.host import pinned_owner
from .._core.dependencies import Gate
from .._errors import GpuMemoryError
from .._native.copies import HostCopy, stop_unless_begun
from .._runtime.errors import NotReady

np.import_array()

#: A call copies up to this many bytes on the loop. Native threads copy anything larger.
INLINE = 128 << 10
#: The most staging that one array takes. A larger array uses its staging as a ring buffer.
RING = 32 << 20


cdef size_t inline_bytes() noexcept:
    return INLINE


@cython.final
@cython.no_gc
cdef class HostEnd:
    """A host array, and its `offset` in the device memory that it is copied to or from.

    If it lies in our pinned memory, `pinned` is that block. The device then copies it directly,
    provided that it is contiguous.
    """

    def place(self, size_t offset):
        self.offset = offset

    cdef add_plain_copy(self, CommandBuffer buffer, bint up, size_t device, size_t staging):
        cdef size_t nbytes = self.view.view.nbytes
        if self.is_direct:
            staging = self.view.start
            buffer.retained.add(self.pinned)
        if nbytes and up:
            buffer.add(as_bytes(command(records.UPLOAD, device, staging, nbytes)))
        elif nbytes:
            buffer.add(as_bytes(command(records.DOWNLOAD, staging, device, nbytes)))


cdef HostEnd host_end(device, np.ndarray array, bint fortran, tuple fields):
    cdef HostEnd end = HostEnd.__new__(HostEnd)
    end.view = view_of(array, fortran, fields)
    # A broadcast array can claim any size, and the sum of a call's sizes must not overflow.
    if end.view.view.nbytes >> 48:
        raise GpuMemoryError(f"no device has room for an array of {array.nbytes:,} bytes")
    if not end.view.owns_memory:
        end.pinned = pinned_owner(device, array)
        end.is_direct = end.pinned is not None and not (end.view.view.ndim or fields)
    return end


def host_end_of(device, np.ndarray array not None, bint is_callers_target=False):
    """Only the fields of a caller's records may be written."""
    fields = item_of(array.dtype).fields if is_callers_target and array.dtype.names else ()
    return host_end(device, array, False, fields)


@cython.final
cdef class Copies:
    """One call's copies. Once prepared, `uploads` and `downloads` list those made by threads."""

    def __init__(
        self, list up not None, list down not None, bint awaited, owner, size_t address,
        size_t memory_bytes=0, account=None,
    ):
        """The ends' offsets count from `address`, in device memory that `owner` keeps valid.

        With no owner, the op allocates `memory_bytes` from `account`. `awaited` says that the call
        goes on to wait for its context.
        """
        self.up, self.down, self.awaited = up, down, awaited
        self.owner, self.address = owner, address
        self.memory_bytes, self.account = memory_bytes, account
        cdef HostEnd end
        # An array that goes both ways needs its staging only once, since those take turns.
        cdef list ends = up + [end for end in down if end not in up] if down and up else up or down
        cdef size_t total = 0, most = RING, small = inline_bytes()
        for end in ends:
            total += 0 if (<HostEnd?>end).is_direct else min(<size_t>end.view.view.nbytes, most)
        cdef bint is_small = total <= small
        while total > 2 * most and len(ends) * most > 2 * <size_t>RING:
            most //= 2
        for end in ends:
            end.staged_at = self.staging_bytes
            end.staging_bytes = 0 if end.is_direct else min(<size_t>end.view.view.nbytes, most)
            is_ring = 0 < end.staging_bytes < <size_t>end.view.view.nbytes
            end.is_threaded = is_ring or (end.staging_bytes > small // 8 and not is_small)
            self.staging_bytes += round_up(end.staging_bytes)
            self.uses_threads |= end.is_threaded
            self.has_ring |= is_ring

    def use_memory(self, Block block not None):
        self.owner, self.address = block, block.address

    def use_staging(self, Block block not None):
        self.staging = block

    cdef prepare(self, queue, CommandBuffer buffer):
        """Allocate all that the copies need. If any of it is lacking, raise and keep nothing."""
        cdef Block memory = None
        if self.owner is None:
            memory = queue.resources.memory.take_nowait(self.memory_bytes, self.account)
            if memory is None:
                raise NotReady(
                    "there is no memory at hand for its record: use `await gpu.launch(...)`"
                )
        if self.staging is None and self.uses_threads:
            self.staging = queue.staging.take_nowait(self.staging_bytes)
        elif self.staging is None and self.staging_bytes:
            arena = buffer.staging
            if arena is None or arena.used + self.staging_bytes > arena.size:
                arena = queue.staging.new_arena(buffer, self.staging_bytes)
            self.staging, self.staging_offset = arena.block, arena.take(self.staging_bytes)
        if memory is not None:
            self.owner, self.address = memory, memory.address
        if self.uses_threads and self.uploads is None:
            uploads = self.threaded_copies(queue, self.up, True)
            self.uploads, self.downloads = uploads, self.threaded_copies(queue, self.down, False)

    cdef list threaded_copies(self, queue, list ends, bint is_upload):
        cdef HostEnd end
        submitter = queue.state.stream.submitter
        return [
            HostCopy(
                is_upload, end.view, self.address + end.offset, self.staging,
                self.staging_offset + end.staged_at, end.staging_bytes, submitter,
            )
            for end in ends
            if end.is_threaded
        ]

    cdef add_uploads(self, CommandBuffer buffer, bint guards_launch):
        cdef HostEnd end
        cdef size_t staging = self.staging.address + self.staging_offset if self.staging else 0
        self.is_queued = True
        buffer.retained.add(self.owner)
        if self.staging is not None:
            buffer.retained.add(self.staging)
        for copy in self.uploads or ():
            copy.start()
        for end in self.up:
            if not end.is_threaded:
                if not end.is_direct:
                    end.view.pack(staging + end.staged_at)
                end.add_plain_copy(buffer, True, self.address + end.offset, staging + end.staged_at)
        for copy in self.uploads or ():
            buffer.retained.add(copy)
            buffer.add(copy.record(guards_launch), copy.operations)

    cdef add_downloads(self, queue, CommandBuffer buffer):
        """Add the downloads.

        Those without threads come first, so they have all arrived by the time that a thread starts
        to write the caller's memory.
        """
        cdef HostEnd end
        cdef size_t staging = self.staging.address + self.staging_offset if self.staging else 0
        for end in self.down:
            if not end.is_threaded:
                end.add_plain_copy(
                    buffer, False, self.address + end.offset, staging + end.staged_at
                )
        for copy in self.downloads or ():
            buffer.retained.add(copy)
            buffer.add(copy.record(False), copy.operations)
        if self.downloads:
            self.earlier_work = queue.state.work_before_buffer()
        if self.has_ring:
            self.gate, self.end = close_gate(queue)

    def cancel(self):
        """Stop what can be stopped at no loss. Says whether the call can still succeed.

        An upload that fits its staging ends in a moment, so it goes on. So does such a download
        once it has begun, because finishing it leaves no array half written.
        """
        if not self.is_queued:
            for copy in self.downloads + self.uploads:
                copy.stop()
            return False
        cdef bint goes_on = not self.awaited
        if self.downloads:
            goes_on = not stop_unless_begun(self.downloads)
        for copy in self.downloads + self.uploads:
            if copy.is_ring:
                copy.stop()
        return goes_on

    def write_back(self):
        """After the work has succeeded, copy the small downloads to the caller's arrays."""
        cdef HostEnd end
        for end in self.down:
            if end.staging_bytes and not end.is_threaded:
                end.view.unpack(self.staging.address + self.staging_offset + end.staged_at)


cpdef tuple close_gate(stream):
    """Hold back work after a copy through a ring. Returns the gate, and a submission behind it.

    Such a copy goes only as fast as the device or a disk does. Work behind it could not be given to
    the driver on demand, as an export needs. So later calls wait until its caller opens the gate.
    """
    gate = Gate()
    stream.enqueuer.wait_for(gate)
    return gate, stream.enqueuer.record()


def start_uploads(queue, buffer, Copies copies not None):
    """An op that adds no record. It only has the threads begin to fill the staging."""
    copies.prepare(queue, buffer)
    for copy in copies.uploads:
        copy.start()


def add_copies(queue, CommandBuffer buffer not None, Copies copies not None):
    """The op."""
    copies.prepare(queue, buffer)
    copies.add_uploads(buffer, False)
    copies.add_downloads(queue, buffer)
