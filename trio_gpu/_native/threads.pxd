from libc.stdint cimport uint64_t


cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_cond_t:
        pass


cdef extern from * nogil:
    """
    #define atomic_get(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define atomic_set(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    """
    uint64_t atomic_get(uint64_t* place)
    void atomic_set(uint64_t* place, uint64_t value)


cdef struct ThreadPool:
    # What each thread does, with the lock held, until `is_stopping`.
    void (*serve)(ThreadPool*) noexcept nogil
    const char* name
    int most, most_spinning
    # How many threads exist, how many are starting or spinning and so need no waking, and how many
    # are asleep.
    int threads, looking, sleeping
    # Goes up whenever there may be new work.
    uint64_t calls
    pthread_cond_t called
    ThreadPool* next


cdef void lock() noexcept nogil
cdef void unlock() noexcept nogil
cdef double now() noexcept nogil
cdef void pause_briefly(double waited) noexcept nogil
cdef bint goes_on(bint has_work) noexcept nogil
cdef void register(ThreadPool* pool) noexcept nogil
cdef void call(ThreadPool* pool, int wanted) noexcept nogil
cdef void rest(ThreadPool* pool, double spin, double timeout) noexcept nogil
cdef int need_a_thread(ThreadPool* pool) except -1
cdef uint64_t forks() noexcept nogil
