"""From a call's `grid`, `block`, `threads` and `shared_bytes` to the shape of its launch."""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyNumber_Index
from libc.limits cimport LLONG_MAX
from libc.stdint cimport uint32_t

import math

from .._arrays.mistakes import check_awaited
from .._backends.records import LaunchConfig

cdef long long[3] MOST_BLOCKS = [0x7FFF_FFFF, 65535, 65535]
cdef long long[3] MOST_THREADS = [1024, 1024, 64]
#: The threads in a block for `threads`, on every device. Such blocks can fill any multiprocessor.
cdef long long USUAL_BLOCK = 256


cdef long long number(value) except? -1:
    """Convert an integer, clamping it to C's range. A clamped one still fails our limits."""
    cdef int overflow = 0
    cdef long long result = PyLong_AsLongLongAndOverflow(PyNumber_Index(value), &overflow)
    return overflow * LLONG_MAX if overflow else result


cdef int read_numbers(str name, value, long long* numbers) except -1:
    """Returns how many were given. The rest of the three are 1."""
    cdef int axis
    numbers[1] = numbers[2] = 1
    try:
        if type(value) is int or not isinstance(value, (tuple, list)):
            numbers[0] = number(value)
            return 1
        given = tuple(value)
        if not 1 <= len(given) <= 3:
            raise ValueError(f"{name} has one to three dimensions, not {len(given)}")
        for axis in range(len(given)):
            numbers[axis] = number(given[axis])
        return len(given)
    except TypeError:
        check_awaited(value, name)
        if callable(value):
            raise TypeError(f"{name} is a function: pass the numbers that it gives") from None
        raise TypeError(f"{name} is an int or a tuple of up to three, not {value!r}") from None


cdef int read_extent(str name, value, long long least, long long* most, uint32_t* extent) except -1:
    cdef long long[3] numbers
    cdef int axis
    read_numbers(name, value, numbers)
    for axis in range(3):
        if not least <= numbers[axis] <= most[axis]:
            raise ValueError(
                f"{name} {'xyz'[axis]} must be from {least} to {most[axis]}, not {numbers[axis]}"
            )
        extent[axis] = numbers[axis]
    return 0


@cython.final
cdef class Config:
    """A launch's shape. `parse` makes the one to compile for, and `fit` the one to launch."""

    def as_tuple(self):
        grid, block = tuple(self.shape.grid), tuple(self.shape.block)
        return LaunchConfig(grid, block, self.shape.shared_bytes)

    cdef long long block_threads(self) noexcept:
        return self.shape.block[0] * self.shape.block[1] * self.shape.block[2]

    cdef double all_threads(self) noexcept:
        cdef uint32_t* grid = self.shape.grid
        return <double>grid[0] * grid[1] * grid[2] * self.block_threads()

    cdef int parse(self, kernel, grid, block, threads, shared_bytes) except -1:
        """Read the call's shape, and check all that does not depend on the compiled code."""
        if threads is not None and not (grid is None and block is None):
            raise TypeError("give either `threads`, or `grid` and `block`, but not both")
        if block is None:
            block = kernel.default_block
        if threads is None and (grid is None or block is None):
            raise TypeError(f"to launch {kernel.name}, give `grid` and `block`, or `threads`")
        if threads is None:
            read_extent("grid", grid, 0, MOST_BLOCKS, self.shape.grid)
        else:
            self.dimensions = read_numbers("threads", threads, self.threads)
        if block is None:
            self.choose_block(MOST_THREADS[0])
        else:
            read_extent("block", block, 1, MOST_THREADS, self.shape.block)
        if threads is not None:
            self.cover_threads()
        try:
            self.shape.shared_bytes = number(shared_bytes)
        except TypeError:
            check_awaited(shared_bytes, "shared_bytes")
            raise TypeError(f"shared_bytes is an int, not {shared_bytes!r}") from None
        return 0

    cdef void choose_block(self, long long most) noexcept:
        """Choose a block of at most `most` threads, as near to a square or a cube as can be."""
        cdef uint32_t* block = self.shape.block
        cdef long long usual = min(most, USUAL_BLOCK)
        cdef int axis, shortest
        block[0] = block[1] = block[2] = 1
        if max(self.threads[1], self.threads[2]) <= 1:
            block[0] = usual
            return
        # A grid has at most 65,535 blocks along y and z, so a large count there needs a long block.
        for axis in range(3):
            while (
                block[axis] * MOST_BLOCKS[axis] < self.threads[axis]
                and can_double(self, axis, most)
            ):
                block[axis] *= 2
        while True:
            shortest = -1
            for axis in range(3):
                is_shorter = shortest < 0 or block[axis] < block[shortest]
                if is_shorter and can_double(self, axis, usual):
                    shortest = axis
            if shortest < 0:
                return
            block[shortest] *= 2

    @cython.cdivision(True)
    cdef int cover_threads(self) except -1:
        cdef int axis
        cdef long long most, length
        for axis in range(3):
            length = self.shape.block[axis]
            most = MOST_BLOCKS[axis] * length
            if not 0 <= self.threads[axis] <= most:
                along = f" along {'xyz'[axis]}" if self.dimensions > 1 else ""
                raise ValueError(
                    f"threads{along} must be from 0 to {most}, not {self.threads[axis]}"
                )
            self.shape.grid[axis] = (self.threads[axis] + length - 1) // length
        return 0

    cdef int fit(self, LaunchPlan plan, list layouts, bint compiled_for_it) except -1:
        """Adjust the shape to the compiled kernel, and check it against that kernel's limits."""
        if self.dimensions:
            if self.block_threads() > plan.max_threads and not compiled_for_it:
                self.choose_block(plan.max_threads)
                self.cover_threads()
            self.check_axes(plan)
            if plan.items_per_block is not None:
                self.check_items(plan, layouts)
        if plan.configure is not None:
            _, block, self.shape.shared_bytes = plan.apply_configure(self)
            self.shape.block[0], self.shape.block[1], self.shape.block[2] = block
        if self.block_threads() > plan.max_threads:
            raise ValueError(
                f"{plan.name} can run at most {plan.max_threads} threads a block, not "
                f"{self.block_threads()}: use a smaller block and a larger grid"
            )
        if not 0 <= self.shape.shared_bytes <= plan.max_shared_bytes:
            raise ValueError(
                f"shared_bytes for {plan.name} is from 0 to {plan.max_shared_bytes}, not "
                f"{self.shape.shared_bytes}"
            )
        if plan.cooperative and not plan.function.fits(self.as_tuple()):
            raise self.cannot_run(plan, "its blocks must all be on the GPU at once")
        return 0

    cdef int check_axes(self, LaunchPlan plan) except -1:
        """Too few counts would leave most items out, and too many would do each item many times."""
        cdef int axis
        if plan.indexed_axes >> self.dimensions:
            missing = sorted(plan.axes.indexed - set("xyz"[: self.dimensions]))
            needed = "xyz".index(missing[-1]) + 1
            raise ValueError(
                f"{plan.name} indexes in {needed} dimensions, and threads={given(self)} has no "
                f"count for {' or '.join(missing)}: give one for each, such as "
                f"`threads=array.shape`. If one thread along {' and '.join(missing)} is enough, as "
                "for a kernel that loops over the rest, pass "
                f"`threads={tuple(self.threads)[:needed]}`"
            )
        for axis in range(1, self.dimensions):
            if self.threads[axis] > 1 and plan.indexed_axes and not plan.seen_axes >> axis & 1:
                raise ValueError(
                    f"{plan.name} does not index along {'xyz'[axis]}, so with "
                    f"threads={given(self)} it would do the same work {self.threads[axis]} times: "
                    "give counts only for the dimensions that it has, such as "
                    "`threads=array.size` for one"
                )
        for axis in range(self.dimensions):
            if self.threads[axis] > 1 and plan.indexed_axes >> axis & 1:
                self.check_position(plan, axis)
        return 0

    cdef int check_position(self, LaunchPlan plan, int axis) except -1:
        """We split a count between the block and the grid, so a kernel has to read both parts."""
        if self.shape.block[axis] > 1 and not plan.thread_axes >> axis & 1:
            used = "blockIdx"
        elif self.shape.grid[axis] > 1 and not plan.block_axes >> axis & 1:
            used = "threadIdx"
        else:
            return 0
        name = "xyz"[axis]
        raise ValueError(
            f"{plan.name} indexes along {name} by {used}.{name} alone, so with "
            f"threads={given(self)} it would repeat some items and leave others out: give `grid` "
            "and `block`"
        )

    cdef int check_items(self, LaunchPlan plan, list layouts) except -1:
        """Refuse `threads` if blocks take fewer items than they have threads.

        A grid that is worked out from a count of items would then miss some.
        """
        grid = tuple(self.shape.grid)
        largest = max([layout.size for layout in layouts if layout is not None], default=0)
        if math.prod(grid) * plan.items_per_block < min(math.prod(tuple(self.threads)), largest):
            raise ValueError(
                f"each program of {plan.name} has {self.shape.block[0]} threads but takes only "
                f"{plan.items_per_block} item(s) at once, so `threads` cannot count its items: "
                f"give `grid`, the number of programs. These threads would be `grid={grid}`"
            )
        return 0

    def cannot_run(self, LaunchPlan plan, reason):
        grid, block, _ = self.as_tuple()
        return ValueError(
            f"the GPU cannot run {plan.name} with grid {grid} and block {block} ({reason}): use "
            "fewer blocks or threads"
        )


cdef bint can_double(Config config, int axis, long long most) noexcept:
    cdef long long longest = min(config.threads[axis], MOST_THREADS[axis])
    return config.shape.block[axis] < longest and 2 * config.block_threads() <= most


cdef given(Config config):
    counts = tuple(config.threads)[: config.dimensions]
    return counts[0] if config.dimensions == 1 else counts
