from .._compilers.plan cimport LaunchPlan, Shape


cdef class Config:
    cdef Shape shape
    # One count for each axis that the call gave, if it gave `threads`.
    cdef int dimensions
    cdef long long threads[3]

    cdef int parse(self, kernel, grid, block, threads, shared_bytes) except -1
    cdef void choose_block(self, long long most) noexcept
    cdef int cover_threads(self) except -1
    cdef int fit(self, LaunchPlan plan, list layouts, bint compiled_for_it) except -1
    cdef int check_axes(self, LaunchPlan plan) except -1
    cdef int check_position(self, LaunchPlan plan, int axis) except -1
    cdef int check_items(self, LaunchPlan plan, list layouts) except -1
    cdef long long block_threads(self) noexcept
    cdef double all_threads(self) noexcept
