"""`bind`: from a kernel, its arguments and its configuration to the records of its launch.

Every launch comes this way, whatever its arguments and whichever library its kernel is from. All
that is remembered is keyed by the arguments' types. Shapes, strides and the grid are values.

The host arrays of a small call go into an arena, and so share their copies with other launches.
Larger ones get device memory and copies of their own.
"""

cimport cython
from libc.string cimport memset

from .._arrays.layout cimport Layout
from .._core.blocks cimport Block, round_up
from .._core.commands cimport Arena, CommandBuffer
from .._compilers.plan cimport LaunchPlan
from .._runtime.claims cimport Claim, Claims
from .arguments cimport Arguments
from .config cimport Config
from .staged cimport Copies, HostEnd, inline_bytes

from .._arrays.host import check_arrays_apart, check_items_apart
from .._compilers import kernel_for
from .._compilers.interface import Depends
from .._runtime.errors import NotReady
from . import first_launches

cdef enum:
    #: Up to this many accesses of pinned memory by a kernel are quicker than a copy each way.
    FEW_ACCESSES = 4096
    POINTER_BYTES = 8

cdef list NONE_READ = []


@cython.final
cdef class Form:
    """One kernel, for arguments of some types: its signature, and the plans found so far."""

    cdef object signature, variant, depends
    cdef dict plans

    def __init__(self, kernel, tuple descriptions):
        with kernel.release_check:
            self.signature = kernel.signature(descriptions)
            self.variant = kernel.variant(self.signature)
        self.plans, self.depends = {}, None

    cdef key(self, variant, Config config):
        if self.depends is None:
            return variant
        if self.depends is Depends.ON_BLOCK:
            block = config.shape.block
            return variant, block[0], block[1], block[2], config.shape.shared_bytes
        return variant, config.as_tuple()


@cython.final
cdef class Call(Arguments):
    """One launch. It has no `plan` while its kernel has yet to be compiled or loaded."""

    cdef Form form
    cdef readonly Config config
    cdef readonly LaunchPlan plan
    cdef readonly object signature
    #: Whether it is a `run`, whose caller waits for it and gets its host arrays back.
    cdef readonly bint awaited
    #: How much device memory its host arrays take if they lie apart, and whether any share memory.
    cdef readonly size_t host_bytes
    cdef readonly bint has_aliases
    cdef size_t result_bytes
    cdef bint is_placed
    # While its host arrays are in an arena.
    cdef Block staging
    cdef size_t staged_at
    cdef Claim claim

    def __init__(self, queue, kernel, tuple args not None, bint awaited):
        try:
            known = queue.device.kernels[kernel]
        except (KeyError, TypeError):
            known = None
        if known is None:
            known = kernel_for(queue.device, kernel)
        cdef tuple descriptions = self.split(queue, known, args)
        cdef dict forms = known.forms
        self.form, self.awaited = forms.get(descriptions), awaited
        if self.form is None:
            self.form = forms[descriptions] = Form(known, descriptions)
        self.config = Config.__new__(Config)

    def configure(self, grid, block, shared_bytes):
        """For `prepare`, which needs only the signature."""
        self.config.parse(self.kernel, grid, block, None, shared_bytes)
        self.look_up()

    cdef LaunchPlan look_up(self):
        cdef Form form = self.form
        variant = None if form.variant is None else form.variant(self.values)
        cdef LaunchPlan plan = form.plans.get(form.key(variant, self.config))
        if plan is not None:
            return plan
        kernel, request = self.kernel, self.config.as_tuple()
        self.signature = form.signature if form.variant is None else (form.signature, variant)
        kernel.check_request(request)
        plan = kernel.find(self.signature, request)
        if plan is not None:
            form.depends = kernel.depends_on(self.signature)
            form.plans[form.key(variant, self.config)] = plan
        elif self.signature not in kernel.checked:
            # Refuse bad arguments now, or `launch_nowait` would ask for a `prepare` that cannot
            # succeed. We check only once, since thousands of tasks may meet one cold kernel in a
            # round.
            with kernel.release_check:
                kernel.check_signature(self.signature)
            kernel.checked.add(self.signature)
        return plan

    cpdef find_plan(self):
        """If the kernel is warm, check all that depends on its code."""
        cdef LaunchPlan plan = self.look_up()
        if plan is not None:
            self.config.fit(plan, self.layouts, self.form.depends is Depends.ON_CONFIG)
            if self.hosts is not None:
                self.lay_out(plan)
            self.plan = plan

    cdef lay_out(self, LaunchPlan plan):
        """Give each host array an offset. Written ones go first, so one download covers them."""
        cdef HostEnd end, other
        cdef Layout layout
        cdef int turn
        for end in self.hosts:
            layout = self.layouts[end.index]
            end.is_written = self.awaited and end.is_wanted and may_write(plan, end.index)
            if end.is_written and end.view.view.ndim:
                check_items_apart(end.view.array)
            if layout.item.is_record and self.kernel.records_by_value:
                check_no_lone_record(plan, end.index, layout)
        for turn in range(2):
            for end in self.hosts:
                if end.is_written == (turn == 0):
                    end.offset = self.host_bytes
                    self.host_bytes += round_up(end.view.view.nbytes)
            if turn == 0:
                self.result_bytes = self.host_bytes
        for end in self.hosts:
            for other in self.hosts:
                if end.is_written and other is not end:
                    self.has_aliases |= max(end.view.start, other.view.start) < min(
                        end.view.stop, other.view.stop
                    )
            for index in (self.in_place or ()) if self.awaited else ():
                layout = self.layouts[index]
                is_written = may_write(plan, index) and not layout.readonly
                if layout.size and (end.is_written or is_written):
                    check_arrays_apart(end.view.array, self.values[index], layout)

    @property
    def is_empty(self):
        return not self.config.all_threads()

    cpdef place(self, size_t address, owner):
        """Point the host arrays' values at their copies, which lie at offsets from `address`."""
        cdef HostEnd end
        for end in self.hosts:
            self.values[end.index] = address + end.offset
        if owner is not None:
            self.owners.append(owner)
            self.is_placed = True

    cdef Arena stage_in_arena(self, queue, CommandBuffer buffer, list written):
        cdef HostEnd end
        cdef bint is_plain = True
        cdef list read = []
        for end in self.hosts:
            (written if end.is_written else read).append(end.view)
            is_plain &= end.pinned is None
            if end.pinned is not None and not end.is_direct:
                raise NotReady  # it has to wait for queued copies to it
        if self.has_aliases or self.host_bytes > inline_bytes():
            raise NotReady
        if self.awaited and not (<Claims?>queue.claims).are_free(written, read):
            raise NotReady
        cdef Arena arena = buffer.run_arena
        if arena is None or arena.used + self.host_bytes > arena.size:
            # A kernel that touches its arrays very little may do so across the link.
            accesses = self.plan.most_accesses
            light = accesses is not None and accesses * self.config.all_threads() <= FEW_ACCESSES
            arena = queue.staging.new_run_arena(buffer, self.host_bytes, light and is_plain)
        cdef size_t offset = arena.take(self.host_bytes, self.result_bytes), at, packed
        self.staging, self.staged_at = arena.block, arena.address + offset
        for end in self.hosts:
            at, packed = self.staged_at + end.offset, end.view.view.nbytes
            if not end.is_direct:
                end.view.pack(at)
            else:
                packed = 0
            # The padding is uploaded too, so zero it: the staging may still hold a secret.
            memset(<char*>(at + packed), 0, round_up(end.view.view.nbytes) - packed)
        self.place(arena.mirror + offset, None)
        return arena

    cdef add_record(self, queue, CommandBuffer buffer, bytes record):
        buffer.retained.update(self.owners)
        for producer in self.producers or ():
            if producer != buffer.last_wait:
                queue.add_stream_wait(buffer, producer)
        if self.plan.routine or self.plan.report is not None:
            buffer.add(record)
        else:
            first_launches.add_first(queue, buffer, self, record)
        queue.counters.launches += 1

    cpdef encode(self, queue, CommandBuffer buffer):
        if self.hosts is None or self.is_placed:
            record = self.plan.encode(&self.config.shape, self.values, self.layouts)
            return self.add_record(queue, buffer, record)
        cdef HostEnd end
        cdef list written = []
        self.stage_in_arena(queue, buffer, written)
        record = self.plan.encode(&self.config.shape, self.values, self.layouts)
        for end in self.hosts:
            if end.is_direct:
                end.add_plain_copy(buffer, True, self.values[end.index], 0)
        self.add_record(queue, buffer, record)
        for end in self.hosts:
            if end.is_direct and end.is_written:
                end.add_plain_copy(buffer, False, self.values[end.index], 0)
        if written:
            self.claim = (<Claims>queue.claims).join(written, NONE_READ)
        # Thousands of calls may now wait, and every garbage collection would visit these.
        self.values = self.layouts = self.owners = self.config = None

    cpdef finish(self, bint succeeded):
        """Copy back the results of a `run` that succeeded, and let go of the call's arrays.

        Always call this: after queueing a launch, after waiting for a `run`, or after an error.
        """
        cdef HostEnd end
        if self.claim is not None:
            for end in self.hosts:
                if succeeded and end.is_written and not end.is_direct:
                    end.view.unpack(self.staged_at + end.offset)
            (<Claims>self.queue.claims).release(self.claim)
        # An error that is kept must keep none of these.
        self.claim = self.staging = self.hosts = self.owners = None
        if succeeded:
            for action in self._afterwards or ():
                action()


cdef inline bint may_write(LaunchPlan plan, index) except -1:
    return plan.written is None or index in <frozenset>plan.written


cdef check_no_lone_record(LaunchPlan plan, Py_ssize_t index, Layout layout):
    """Refuse an array of one 8-byte record, which could be meant as a struct or as a pointer.

    CuPy's own launch would pass it by value. At any other size, the parameter's size tells which.
    """
    if layout.size == 1 and layout.nbytes == POINTER_BYTES:
        raise TypeError(
            f"argument {index} of {plan.name} is an array of one record, which is as large as a "
            "pointer: pass `array[0]` for a struct, or `array.view(np.uint8)` for a pointer"
        )


def bind(queue, kernel, tuple args, grid, block, threads, shared_bytes, bint awaited):
    """`awaited` makes it a `run`. Whatever happens next, the caller must `finish` the call."""
    cdef Call call = Call(queue, kernel, args, awaited)
    call.config.parse(call.kernel, grid, block, threads, shared_bytes)
    if call.has_host_arrays and not awaited:
        raise TypeError(
            "launch takes arrays on the device, and this one is on the host: use "
            "`gpu.run`, which copies it up and back, or `gpu.to_device` first"
        )
    call.find_plan()
    return call


def add_launch(queue, CommandBuffer buffer not None, Call call not None):
    """The op. Unless its host arrays have been placed, they must go in an arena."""
    if call.plan is None:
        raise first_launches.not_prepared(call)
    if not call.config.all_threads():
        return
    if call.plan.report is None:
        call.encode(queue, buffer)
    else:
        first_launches.add_with_report(queue, call)


def add_launch_with_copies(queue, CommandBuffer buffer not None, tuple operand not None):
    """The op for a call with a routine plan, and the `Copies` of its host arrays."""
    cdef Call call = <Call?>operand[0]
    cdef Copies copies = <Copies?>operand[1]
    copies.prepare(queue, buffer)
    call.place(copies.address, copies.owner)
    record = call.plan.encode(&call.config.shape, call.values, call.layouts)
    copies.add_uploads(buffer, True)
    call.add_record(queue, buffer, record)
    copies.add_downloads(queue, buffer)
