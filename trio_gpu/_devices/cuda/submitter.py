"""Queues a batch of small jobs from native code, on this thread or on one of its own.

A launch costs the driver a quarter of all the time that a small job may take. The loop would spend
that waiting, and a Python thread could not take it over without fighting the loop for the GIL.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from .driver import Context

#: The stream; the upload's and the download's target, source and size; the number of launches.
_batch_header = struct.Struct("<8Q").pack
#: The function, the shape, and the number of 8-byte parameter slots that follow.
_launch_header = struct.Struct("<Q8I").pack


class _Mailbox(ctypes.Structure):
    _fields_ = (
        ("posted", ctypes.c_uint64 * 8),
        ("finished", ctypes.c_uint64 * 8),
        ("context", ctypes.c_void_p),
        ("batch", ctypes.c_char_p),
        ("done", ctypes.c_int64),
    )


def _compile(libc: ctypes.CDLL) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module = llvm.parse_assembly(Path(__file__).with_suffix(".ll").read_text())
    libcuda = ctypes.CDLL("libcuda.so.1")
    for function in module.functions:
        if function.is_declaration:
            library = libcuda if function.name.startswith("cu") else libc
            address = ctypes.cast(getattr(library, function.name), ctypes.c_void_p).value
            function.name = f"trio_gpu.{function.name}"
            llvm.add_symbol(function.name, address)
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


class Submitter:
    def __init__(self, context: Context) -> None:
        """Slow."""
        libc = ctypes.CDLL(None)
        self._engine = _compile(libc)
        submit = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
        self._submit = submit(self._engine.get_function_address("submit"))
        self._post, self._wait = libc.sem_post, libc.sem_wait
        #: Held while the thread has a batch; and for good, if there is no thread.
        self._busy = threading.Lock()

        # From the C library and never freed, since the thread outlives the interpreter's objects.
        libc.calloc.restype = ctypes.c_void_p
        address = libc.calloc(1, ctypes.sizeof(_Mailbox))
        self._mailbox = _Mailbox.from_address(address)
        self._mailbox.context = int(context.handle)
        self._posted = ctypes.c_void_p(address + _Mailbox.posted.offset)
        self._finished = ctypes.c_void_p(address + _Mailbox.finished.offset)
        serve = ctypes.c_void_p(self._engine.get_function_address("serve"))
        if (
            len(os.sched_getaffinity(0)) == 1
            or libc.sem_init(self._posted, 0, 0)
            or libc.sem_init(self._finished, 0, 0)
            or libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, serve, self._posted)
        ):
            self._busy.acquire()

    def submit(
        self, stream: Any, copies: Sequence[int], launches: Sequence[Any], background: bool
    ) -> int | Callable[[], int]:
        parts = [_batch_header(stream, *copies, len(launches))]
        for kernel, shape, parameters in launches:
            parts += _launch_header(kernel.plain_function, *shape, len(parameters) >> 3), parameters
        batch = b"".join(parts)
        if not (background and self._busy.acquire(blocking=False)):
            return self._submit(batch)  # type: ignore[no-any-return]
        self._mailbox.batch = batch
        self._post(self._posted)
        return self._collect

    def _collect(self) -> int:
        while self._wait(self._finished):
            pass  # interrupted by a signal
        done: int = self._mailbox.done
        self._mailbox.batch = b""
        self._busy.release()
        return done
