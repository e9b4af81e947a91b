"""The errors for arguments that are not what their caller takes them for.

People follow an error's advice as it stands, so none here may lead to a result that is silently
wrong. No message shows a value, since that may be a key.
"""

from __future__ import annotations

import io
import operator
import os
from collections.abc import Iterable
from inspect import CORO_CREATED, getcoroutinestate
from types import CoroutineType
from typing import Any

_READ_A_FILE = "`Path(path).read_bytes()`, or `await gpu.read_file(path)`"


def check_awaited(value: object, name: str) -> None:
    """Refuse a call whose `await` was forgotten, be it the value or an item of a tuple or list."""
    for item in value if isinstance(value, tuple | list) else (value,):
        if isinstance(item, CoroutineType):
            verb = "is" if item is value else "holds"
            raise TypeError(
                f"{name} {verb} a call of {item.__qualname__}: `await` it first"
            ) from None


def check_our_calls_awaited(values: Iterable[object], name: str) -> None:
    """Refuse an unawaited trio_gpu call among a thread's arguments.

    Other coroutines are allowed, because the thread may mean to run them.
    """
    for value in values:
        if isinstance(value, CoroutineType) and value.cr_frame is not None:
            module = value.cr_frame.f_globals.get("__name__", "")
            if module.partition(".")[0] == __name__.partition(".")[0]:
                check_awaited(value, name)


def note_unawaited(error: Exception, values: Iterable[object], name: str) -> None:
    """Add a note to the error of a user's function, if it was passed an unawaited call.

    We cannot refuse such a value beforehand, because the function might expect a coroutine.
    """
    for value in values:
        if isinstance(value, CoroutineType) and getcoroutinestate(value) == CORO_CREATED:
            error.add_note(f"{name} is a call of {value.__qualname__}: `await` it first")
            return


def whole_number(value: Any, meaning: str) -> int:
    """`value` as an `int`. `meaning` begins the error, as in "offset is a whole number"."""
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    check_awaited(value, f"{meaning}, but this")
    raise TypeError(f"{meaning}, not {type(value).__name__}")


def not_data(value: object, name: str) -> TypeError:
    """The error for something that has no bytes of its own."""
    check_awaited(value, name)
    kind = type(value).__name__
    if isinstance(value, str):
        return TypeError(
            f"{name} is a str, and what to pass depends on what it stands for. If it names a file, "
            f"pass the contents: {_READ_A_FILE}. If it is hex or base64, pass `bytes.fromhex(s)` "
            "or `base64.b64decode(s)`. Only if the text itself is meant, pass `s.encode()`"
        )
    if isinstance(value, os.PathLike):
        return TypeError(f"{name} is a path, not the file's contents: pass {_READ_A_FILE}")
    if isinstance(value, io.IOBase):
        return TypeError(
            f'{name} is a file, not its contents: open it with mode "rb", and pass its `.read()`'
        )
    advice = ""
    if isinstance(value, list | tuple | range):
        # Left to choose, NumPy would round large integers that stand beside a float.
        advice = ": for numbers, pass `np.array(values, dtype)` with a dtype that holds them all"
    return TypeError(f"{name} must be bytes-like or an array, not {kind}{advice}")
