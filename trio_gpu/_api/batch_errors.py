"""What a failed batch tells its submitters and the log, and what it must not keep alive.

The text of a batch's error may quote any of its items, and a server may send an error's text to
its client. So that text is shown only to a submitter whose item was alone.
"""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections.abc import Iterable, Mapping, MappingView, Sequence, Set
from types import CoroutineType
from typing import Any

import trio

from .._arrays.mistakes import check_awaited

#: These end the batcher. Any other error fails only its batch, even a Rust panic, which is not an
#: `Exception`.
_STOPPING = (trio.Cancelled, KeyboardInterrupt, SystemExit, GeneratorExit)
#: How many characters of the cause a submitter's message repeats.
_LONGEST_QUOTE = 500


class BadResults(ValueError):
    """The batch function did not return a result for each item. The text quotes no item."""


def checked_results(results: Any, count: int) -> list[Any]:
    """Refuse what can be iterated, but would give keys, characters, bytes, columns or any order."""
    if isinstance(results, CoroutineType):
        try:
            check_awaited(results, "what the batch function returned")
        except TypeError as error:
            raise BadResults(*error.args) from None
    if (
        isinstance(results, Mapping | str | bytes | bytearray | memoryview | None)
        or (isinstance(results, Set) and not isinstance(results, MappingView | Sequence))
        or hasattr(type(results), "columns")
    ):
        raise BadResults(
            f"the batch function returned a {type(results).__name__}: return a list with a result "
            "for each item, in the items' order"
        )
    listed = list(results)
    if len(listed) != count:
        raise BadResults(f"the batch function returned {len(listed)} results for {count} items")
    return listed


def stops_the_batcher(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(_STOPPING) is not None
    return isinstance(error, _STOPPING)


def failures(cause: BaseException, count: int) -> list[RuntimeError]:
    """An error for each of a batch's submitters. They share one message."""
    message = f"this item's batch failed with {type(cause).__name__}"
    if count == 1 or isinstance(cause, BadResults):
        with contextlib.suppress(Exception):  # `str` runs the user's code
            message += f": {str(cause)[:_LONGEST_QUOTE]}"
    else:
        message += f", which is this error's __cause__. Any of its {count} items may be to blame"
    errors = [RuntimeError(message) for _ in range(count)]
    for error in errors:
        error.__cause__ = cause
    return errors


def without_text(error: BaseException) -> str:
    """An error's type, and where it was raised."""
    return "".join([f"{type(error).__name__}\n", *traceback.format_tb(error.__traceback__)]).strip()


def clear_locals(errors: Iterable[BaseException]) -> None:
    """Let go of the arrays in these errors' frames, whose memory the next batch may need."""
    seen: set[int] = set()
    unseen: list[BaseException | None] = list(errors)
    while unseen:
        if (error := unseen.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        unseen += error.__cause__, error.__context__
        if isinstance(error, BaseExceptionGroup):
            unseen += error.exceptions
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Before Python 3.13, `traceback.clear_frames` would also close the coroutine of a task
            # that caught the error and lives on. The collector tracks only frames that have ended.
            if gc.is_tracked(frame):
                with contextlib.suppress(RuntimeError):
                    frame.clear()
