"""The same calls from asyncio. Trio stays the runtime, as a guest of the asyncio loop.

Both libraries then run on one thread, so either may wake the other's tasks. There are three ways
across, and whatever can be opened uses them like this:

    def open_thing(async_fn):
        return either_library(_open(async_fn), "open_thing")  # blocks: `portal.py`

    @asynccontextmanager
    async def _open(async_fn):  # always runs in a Trio task
        # Only here is it known which library has entered the block: `callbacks.py`
        yield Thing(as_trio_function(async_fn), Bridge.current())

    class Thing:
        async def work(self, item):
            return await self._bridge.call(self._work, item)  # calls: `calls.py`

`bridge.call` raises a clear error for a task of another asyncio loop, and `ClosedResourceError`
once the guest has ended. Cancelling an asyncio caller cancels the Trio task that acts for it, and
waits for that task's clean-up. Such calls are like those of Trio tasks outside the block: leaving
it neither cancels them nor waits for them, unless the thing itself does.

Crossing costs more than a small job. So the few calls that a job is made of stay in their caller's
task, on the bridge's checkpoints and `parking.park`, which suit both libraries. They cross only
when they have to wait for something other than the device and their own copies.
"""

from .._runtime.bridge import Bridge
from .callbacks import as_trio_function
from .portal import either_library

__all__ = ["Bridge", "as_trio_function", "either_library"]
