from typing import final

from typing_extensions import disjoint_base

from .drivers import Driver

@final
class Submitter:
    def __init__(self, driver: Driver, cores: int) -> None: ...

@disjoint_base
class Queue:
    def __init__(self, submitter: Submitter, handle: int, event: int) -> None: ...
    @property
    def submitter(self) -> int: ...
    @property
    def has_lost_records(self) -> bool: ...
    def submit(self, work: bytes, background: bool) -> int:
        """Queue some records, and return a receipt for `query`. Only one thread may call at a time.

        With `background`, another thread may be the one to tell the driver, a moment later. If the
        caller's thread does, a record that the driver will not take is a `Refusal`.
        """
    def post(self, work: bytes) -> int: ...
    def flush(self, past_uploads: bool = True) -> bool:
        """Wait until the driver has all that was submitted, and say whether it has. Never raises.

        It does not wait for a copy in a ring, which goes only as fast as the device does. Unless
        it is to get `past_uploads`, it does not wait for threads to copy any other upload either.
        """
    def wait_until_submitted(self, receipt: int) -> bytes:
        """A record that holds up another queue until the driver has that work, or b"" if it has."""
    def query(self, event: int, receipt: int) -> bool:
        """Whether the work before an event is done. Event 0 stands for the end of the stream."""
    def idle(self) -> bool:
        """Whether nothing is running or will run, be it done or lost in a fault. Never raises."""
    def finds_idle(self, other: int) -> bool:
        """Whether all the work of any library's stream is known to have ended well."""
    def _move(self, old: int, handle: int) -> None: ...
    def _renew(self, handle: int) -> None: ...
