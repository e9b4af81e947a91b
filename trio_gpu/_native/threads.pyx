"""Pools of native threads, which need no GIL, and the one lock that guards all their work.

Nobody holds the lock while copying, calling the driver or waiting for the GIL. So it is always
free again within microseconds, and an event loop may take it.

A thread starts when it is first needed. When it runs out of work it spins for a moment, since
waking a sleeping thread takes longer than a small job does, and then it sleeps.
"""

import atexit
from queue import SimpleQueue

from libc.math cimport INFINITY
from posix.signal cimport SIG_SETMASK, sigfillset, sigset_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec


cdef extern from "Python.h":
    int Py_AtExit(void (*)() noexcept)

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_condattr_t:
        pass
    ctypedef unsigned long pthread_t
    int pthread_atfork(void (*)() noexcept, void (*)() noexcept, void (*)() noexcept)
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_detach(pthread_t)
    int pthread_setname_np(pthread_t, const char*)
    int pthread_sigmask(int, sigset_t*, sigset_t*)
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_condattr_init(pthread_condattr_t*)
    int pthread_condattr_setclock(pthread_condattr_t*, int)
    int pthread_cond_init(pthread_cond_t*, pthread_condattr_t*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_timedwait(pthread_cond_t*, pthread_mutex_t*, timespec*)
    int pthread_cond_signal(pthread_cond_t*)
    int pthread_cond_broadcast(pthread_cond_t*)
    int sched_yield()


cdef extern from * nogil:
    """
    #if defined(__x86_64__)
    #define relax() __builtin_ia32_pause()
    #else
    #define relax() __asm__ volatile("" ::: "memory")
    #endif
    """
    void relax()


cdef pthread_mutex_t mutex
cdef ThreadPool* pools = NULL
#: With `stopping`, threads end once they have no work. With `exiting`, they end at once.
cdef bint stopping = False, exiting = False
cdef uint64_t fork_count = 0


cdef void lock() noexcept nogil:
    cdef int _attempt
    for _attempt in range(200):
        if pthread_mutex_trylock(&mutex) == 0:
            return
        relax()
    pthread_mutex_lock(&mutex)


cdef void unlock() noexcept nogil:
    pthread_mutex_unlock(&mutex)


cdef double now() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec + time.tv_nsec * 1e-9


cdef void pause_briefly(double waited) noexcept nogil:
    """Pause while polling for another thread's progress. Call it without the lock."""
    cdef timespec time = timespec(tv_sec=0, tv_nsec=50_000)
    if waited < 1e-3:
        sched_yield()
    else:
        nanosleep(&time, NULL)


cdef bint goes_on(bint has_work) noexcept nogil:
    return not exiting and (has_work or not stopping)


cdef uint64_t forks() noexcept nogil:
    """Counts forks, so that a child can tell its parent's unfinished work from its own."""
    return fork_count


cdef void reset(ThreadPool* pool) noexcept nogil:
    cdef pthread_condattr_t attributes
    pthread_condattr_init(&attributes)
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC)
    pthread_cond_init(&pool.called, &attributes)
    pool.threads = pool.looking = pool.sleeping = 0


cdef void register(ThreadPool* pool) noexcept nogil:
    """A pool is never freed."""
    global pools
    reset(pool)
    lock()
    pool.next, pools = pools, pool
    unlock()


cdef void* run(void* argument) noexcept nogil:
    cdef ThreadPool* pool = <ThreadPool*>argument
    lock()
    pool.looking -= 1
    pool.serve(pool)
    pool.threads -= 1
    unlock()
    return NULL


cdef void start(ThreadPool* pool) noexcept nogil:
    cdef pthread_t thread
    cdef sigset_t every, before
    sigfillset(&every)  # signals are for Python's threads, and a new thread inherits this mask
    pthread_sigmask(SIG_SETMASK, &every, &before)
    if pthread_create(&thread, NULL, run, pool) == 0:
        pthread_setname_np(thread, pool.name)
        pthread_detach(thread)
        pool.threads += 1
        pool.looking += 1
    pthread_sigmask(SIG_SETMASK, &before, NULL)


cdef void call(ThreadPool* pool, int wanted) noexcept nogil:
    """Announce work for `wanted` threads. Call it with the lock held.

    Waking a thread takes the caller's time, so this wakes at most two. Each of those wakes more if
    work remains.
    """
    cdef int turn
    atomic_set(&pool.calls, pool.calls + 1)
    for turn in range(min(wanted - pool.looking, 2)):
        if turn < pool.sleeping:
            pthread_cond_signal(&pool.called)
        elif pool.threads < pool.most and not exiting:
            start(pool)


cdef void rest(ThreadPool* pool, double spin, double timeout) noexcept nogil:
    """For a thread of the pool: wait, without the lock, until it is called or the time is up."""
    cdef uint64_t calls = pool.calls
    cdef double until
    cdef timespec time
    if spin > 0 and pool.looking < pool.most_spinning:
        pool.looking += 1
        unlock()
        until = now() + spin
        while atomic_get(&pool.calls) == calls and now() < until:
            relax()
        lock()
        pool.looking -= 1
    if pool.calls != calls or exiting or timeout <= 0:
        return
    pool.sleeping += 1
    if timeout == INFINITY:
        pthread_cond_wait(&pool.called, &mutex)
    else:
        until = now() + timeout
        time.tv_sec = <long>until
        time.tv_nsec = <long>((until - time.tv_sec) * 1e9)
        pthread_cond_timedwait(&pool.called, &mutex, &time)
    pool.sleeping -= 1


cdef class SpinningQueue:
    """The jobs of one Python thread. Its `get` spins, without the GIL, before it sleeps.

    It spins for no longer than the last job took, so at worst it doubles the thread's time.
    """

    cdef object jobs
    cdef uint64_t puts
    cdef double longest_spin, job_began

    def __init__(self, double longest_spin):
        self.jobs, self.longest_spin, self.job_began = SimpleQueue(), longest_spin, INFINITY

    def put(self, job):
        self.jobs.put(job)
        atomic_set(&self.puts, self.puts + 1)

    def get(self):
        cdef uint64_t puts = self.puts
        cdef double ended = now()
        cdef double until = ended + min(ended - self.job_began, self.longest_spin)
        if until > ended and self.jobs.empty():
            with nogil:
                while atomic_get(&self.puts) == puts and now() < until:
                    sched_yield()
        job = self.jobs.get()
        self.job_began = now()
        return job


cdef int need_a_thread(ThreadPool* pool) except -1:
    """Raise now, before any work depends on it, if the pool has no thread and can start none."""
    lock()
    if not pool.threads:
        start(pool)
    cdef int threads = pool.threads
    unlock()
    if not threads:
        raise RuntimeError("can't start a new thread: raise the limit on processes (ulimit -u)")
    return 0


cdef int count_threads() noexcept nogil:
    cdef int count = 0
    cdef ThreadPool* pool = pools
    while pool:
        count += pool.threads
        pthread_cond_broadcast(&pool.called)
        pool = pool.next
    return count


cdef void wait_for_threads() noexcept nogil:
    """Wait, with the lock held, for all threads to end. Give up after a second if one is stuck."""
    cdef double since = now()
    while count_threads() and now() < since + 1:
        unlock()
        pause_briefly(now() - since)
        lock()


@atexit.register
def stop():
    """Let the threads finish their work and end, so that none uses Python while that is shut down.

    They start again if they are needed, as by a later handler that waits for a Trio run.
    """
    global stopping
    with nogil:
        lock()
        stopping = True
        wait_for_threads()
        stopping = False
        unlock()


cdef void at_exit() noexcept nogil:
    """Python has been shut down, and the driver is about to be."""
    global exiting
    lock()
    exiting = True
    wait_for_threads()
    unlock()


cdef void before_fork() noexcept nogil:
    pthread_mutex_lock(&mutex)


cdef void in_parent() noexcept nogil:
    unlock()


cdef void in_child() noexcept nogil:
    """A forked child has none of the threads."""
    global fork_count
    fork_count += 1
    cdef ThreadPool* pool = pools
    while pool:
        reset(pool)
        pool = pool.next
    unlock()


pthread_mutex_init(&mutex, NULL)
pthread_atfork(before_fork, in_parent, in_child)
Py_AtExit(at_exit)
