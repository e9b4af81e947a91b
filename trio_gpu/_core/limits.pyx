"""How much work an executor's streams may have in the driver.

The driver blocks its caller once about 1,020 operations are pending on a hardware channel, and
streams share channels. So we stop short of that, and wait in Trio instead.
"""

#: A stream may have `DEEP` operations in the driver while its executor has fewer than `DEEP_TOTAL`,
#: and otherwise only `SHALLOW`. At `TOTAL`, all the executor's streams wait.
DEEP = 640
DEEP_TOTAL = 800
SHALLOW = 16
TOTAL = 4096
#: How many operations of `launch_nowait` may wait in a stream's buffers beyond those.
BACKLOG = 16_384


cdef class Limits:
    """Shared by the streams of one executor.

    `in_flight` counts the operations that have been submitted, and are not yet known to have ended.
    """

    cpdef add(self, Py_ssize_t operations):
        self.in_flight += operations

    cpdef Py_ssize_t room(self, Py_ssize_t queued) except? -1:
        """How many more operations a stream may take, if it has `queued` already."""
        if self.in_flight < DEEP_TOTAL:
            return DEEP - queued
        return min(SHALLOW - queued, TOTAL - self.in_flight)

    def is_congested(self):
        """Whether the executor has so much in flight that its streams are limited to `SHALLOW`."""
        return self.in_flight >= DEEP_TOTAL

    def is_full(self):
        return self.in_flight >= TOTAL
